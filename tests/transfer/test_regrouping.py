"""`transfer_state` into and out of the wrappers, and across a change of groups."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import FULL, normal, ramp, rows_of, run

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = {name: normal(i, 3, 4) for i, name in enumerate("abc")}
GRADS = {name: normal(i + 3, 3, 4) for i, name in enumerate("abc")}
RATE = ramp(0.1, 0.01, 10)
INNER = {
    "adamw": ot.adamw(RATE),
    "sgd": ot.sgd(RATE),
    "nesterov": ot.nesterov(RATE, form="pytorch_note"),
    "muon": ot.muon(RATE, matrices={"c": None}),
    "optax": optax.adam(RATE),
}
EACH = pytest.mark.parametrize("inner", rows_of(INNER, "nesterov", "adamw", "optax"))


def wrapped(inner, **groups):
    averaged = ot.averaged(ot.grouped(inner, **groups), 0.75)
    return ot.accumulate(ot.monitored(ot.compensated(averaged)), 1)


def switched(old, new, params=PARAMS, steps=4, **options):
    params, state, _ = run(old, params, GRADS, steps)
    return run(new, params, GRADS, 3, ot.transfer_state(state, new, params, **options))[:2]


@FULL
@EACH
def test_into_the_wrappers_and_out(inner):
    expected = run(inner, PARAMS, GRADS, 7)[0]
    params, state = switched(inner, wrapped(inner))
    chex.assert_trees_all_close(params, expected, atol=1e-6)
    assert ot.metrics(state)["step"] == 7
    params, _ = switched(wrapped(inner), inner, discard="average")
    chex.assert_trees_all_close(params, expected, atol=1e-6)


def test_a_new_average_begins_at_the_switch():
    params, state = switched(ot.sgd(1.0), ot.averaged(ot.sgd(1.0), 0.5))
    behind = (1 * 2 + 2 * 1 + 4 * 0) / 7
    chex.assert_trees_all_close(
        ot.averaged_params(state, params), optax.tree.add_scale(params, behind, GRADS), atol=1e-5
    )


@FULL
@EACH
@pytest.mark.parametrize(
    ("old", "new", "equivalent"),
    [
        ({"frozen": "b"}, {"starts": {"b": 4}}, {"b": 4}),
        ({"frozen": "b", "starts": {"c": 2}}, {"starts": {"b": 1, "c": 2}}, {"b": 4, "c": 2}),
        ({"starts": {"b": 99, "c": 1}}, {"starts": {"b": 5, "c": 1}}, {"b": 5, "c": 1}),
    ],
    ids=["unfrozen now", "unfrozen with a start in the past", "an earlier start"],
)
def test_a_change_of_groups_is_the_run_that_planned_it(inner, old, new, equivalent):
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    moved, state = switched(wrapped(inner, **old), wrapped(inner, **new), params)
    expected, planned, _ = run(wrapped(inner, starts=equivalent), params, GRADS, 7)
    chex.assert_trees_all_equal(moved, expected)
    for name in ("compensation", "average", "share"):
        chex.assert_trees_all_close(*(optax.tree.get(s, name) for s in (state, planned)), atol=1e-6)


@FULL
@EACH
def test_the_run_goes_on_when_every_trained_leaf_changes(inner):
    old, new = ot.grouped(inner, frozen="[bc]"), ot.grouped(inner, frozen="a", starts={"*": 5})
    params, _ = switched(old, new, discard=() if inner is INNER["sgd"] else "a")
    expected = run(new, PARAMS, GRADS, 7)[0] | {"a": run(old, PARAMS, GRADS, 4)[0]["a"]}
    chex.assert_trees_all_close(params, expected, atol=1e-6)


def test_the_factors_are_those_of_the_new_groups():
    inner = INNER["nesterov"]
    new = ot.grouped(inner, rates={"a": lambda t: 1.0 + t}, starts={"a": 2})
    params, state, _ = run(new, PARAMS, GRADS, 4)
    chex.assert_trees_all_close(ot.transfer_state(state, new, params), state, rtol=1e-6)


def test_a_weighted_sum_is_carried_between_real_steps():
    tx = ot.accumulate(ot.adam(0.1), 3, weighted=True)
    params, state, _ = run(tx, PARAMS, GRADS, 4, weight=2)
    chex.assert_trees_all_close(ot.transfer_state(state, tx, params), state, rtol=1e-6)
    with pytest.raises(ValueError, match=r"'weighted_sum'.*would be dropped"):
        ot.transfer_state(state, ot.accumulate(ot.adam(0.1), 3), params)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"frozen": "b"}, {}, "'b'.*grouped's starts="),
        ({"starts": {"b": 2}}, {}, "'b'.* has taken 2.*grouped's starts="),
        ({}, {"frozen": "b"}, "'b'.*would be dropped.*discard="),
    ],
)
def test_what_would_be_misread_or_lost_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        switched(ot.grouped(ot.adam(0.1), **old), ot.grouped(ot.adam(0.1), **new))


def test_a_schedule_never_goes_back():
    with pytest.raises(ValueError, match="has taken 1 of the run's 4 steps"):
        switched(ot.grouped(INNER["adamw"], starts={"*": 3}), INNER["adamw"])


@pytest.mark.parametrize("inner", [ot.adam(RATE), ot.sgd(RATE)], ids=["adam", "sgd"])
def test_groups_that_move_inside_an_accumulator_count_real_steps(inner):
    old = ot.grouped(ot.accumulate(inner, 4), frozen="b")
    new = ot.accumulate(ot.grouped(inner, starts={"b": 5}), 4)
    params, state, _ = run(old, PARAMS, GRADS, 20)
    actual = run(new, params, GRADS, 8, ot.transfer_state(state, new, params))[0]
    chex.assert_trees_all_close(actual, run(new, PARAMS, GRADS, 28)[0], atol=1e-6)


def test_an_added_wrapper_counts_the_steps_before_any_start():
    old = ot.grouped(ot.adam(RATE), starts={"*": 7})
    params, state, _ = run(old, PARAMS, GRADS, 10)
    assert ot.metrics(ot.transfer_state(state, ot.monitored(old), params))["step"] == 10


def test_schedule_frees_mean_stays_when_a_factor_changes():
    old = ot.schedule_free_adamw(1.0)
    params, state, _ = run(old, PARAMS, GRADS, 3)
    moved = ot.transfer_state(state, ot.grouped(old, rates={"a": 10}), params)
    chex.assert_trees_all_close(*(ot.actual_params(s, params) for s in (moved, state)), atol=1e-6)


def test_the_discard_that_an_error_suggests_takes_adamw_into_muon():
    old, new = ot.adamw(RATE), ot.muon(RATE, matrices={"c": None})
    params, state, _ = run(old, PARAMS, GRADS, 3)
    with pytest.raises(ValueError, match=r"'nu'.*discard="):
        ot.transfer_state(state, new, params)
    moved = ot.transfer_state(state, new, params, discard=["nu"])
    np.testing.assert_array_equal(*(optax.tree.get(s, "nu")["c"] for s in (moved, state)))
