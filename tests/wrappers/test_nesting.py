"""The wrappers together."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import FULL, HOST, normal, run, stepper

WRAPPERS = {
    "accumulate": lambda tx: ot.accumulate(tx, 2),
    "monitored": ot.monitored,
    "compensated": ot.compensated,
    "averaged": lambda tx: ot.averaged(tx, 0.5),
    "grouped": lambda tx: ot.grouped(
        tx, rates={"a": 0.3}, frozen="c", starts={"b": 2}, max_norm=1.0
    ),
}
PARAMS = {name: normal(i, 3, dtype=jnp.bfloat16) for i, name in enumerate("abc")}
GRADS = {name: normal(i + 3, 3) for i, name in enumerate("abc")}
# The pairs, outer first, that give another run or other figures.
WRONG = {
    *(("grouped", inner) for inner in ("accumulate", "monitored", "compensated", "averaged")),
    *((outer, "accumulate") for outer in ("monitored", "averaged")),
}
ORDERS = list(itertools.permutations(WRAPPERS))


def nest(order, tx=None):
    inner = tx or ot.sgd(0.01, 0.5)
    return functools.reduce(lambda tx, name: WRAPPERS[name](tx), order[::-1], inner)


def is_right(order):
    return WRONG.isdisjoint(itertools.combinations(order, 2))


def test_exactly_the_wrong_orders_are_flagged():
    for order in ORDERS:
        assert is_right(order) == (not ot.explain(nest(order), PARAMS).warnings), order


@pytest.mark.parametrize("order", list(filter(is_right, ORDERS)), ids="-".join)
def test_every_other_order_follows_a_float64_loop(order):
    moved, state, _ = run(nest(order), PARAMS, GRADS, 41)
    exact, grads = ({n: np.asarray(x, float) for n, x in t.items()} for t in (PARAMS, GRADS))
    trace, total, weight = {"a": 0, "b": 0}, dict.fromkeys(exact, 0), 0
    for t in range(20):
        moving = "ab" if t >= 2 else "a"
        norm = np.linalg.norm([grads[name] for name in moving])
        for name in moving:
            trace[name] = 0.5 * trace[name] + grads[name] / max(norm, 1)
            exact[name] = exact[name] - 0.01 * {"a": 0.3, "b": 1}[name] * trace[name]
        total, weight = {n: 0.5 * total[n] + exact[n] for n in exact}, 0.5 * weight + 1
    kept = optax.tree.get(state, "compensation")
    for name in "ab":
        np.testing.assert_allclose(np.float32(moved[name]) + kept[name], exact[name], atol=1e-6)
        mean = np.float32(ot.averaged_params(state, moved)[name])
        np.testing.assert_allclose(mean, total[name] / weight, rtol=2**-7)
    np.testing.assert_array_equal(moved["c"], PARAMS["c"])
    assert ot.metrics(state)["step"] == 20
    assert ot.metrics(state)["gradient_norm"] == pytest.approx(norm, rel=1e-6)


@pytest.mark.parametrize("inner", [ot.adamw(0.1), ot.muon(0.1), optax.adamw(0.1)])
@pytest.mark.parametrize("rounding", [ot.compensated, ot.stochastically_rounded])
def test_lora_costs_state_and_temporaries_for_the_trained_values_alone(
    standard_promotion, inner, rounding
):
    params = {"base": jnp.ones((1024, 1024), jnp.bfloat16), "lora": jnp.ones((64, 4), jnp.bfloat16)}
    groups = ot.grouped(inner, frozen=ot.matching("*", exclude="lora"), max_norm=1.0)
    tx = ot.accumulate(ot.monitored(rounding(ot.averaged(groups, 0.9))), 2, weighted=True)
    tx = tx._replace(update=functools.partial(tx.update, weight=2))
    explanation = ot.explain(tx, params)
    assert explanation.total_bytes < 5 * 4 * 256 + 200
    assert not explanation.warnings
    step = jax.jit(stepper(tx), donate_argnums=(0, 1)).lower(params, tx.init(params), params)
    assert step.compile().memory_analysis().temp_size_in_bytes < params["base"].nbytes / 20


@pytest.mark.parametrize("wrapper", ["accumulate", "compensated", "averaged"])
def test_what_hides_the_frozen_leaves_is_flagged(standard_promotion, wrapper):
    groups = ot.grouped(ot.adam(0.1), frozen="c")

    def explain(inner):
        explanation = ot.explain(WRAPPERS[wrapper](inner), PARAMS)
        return explanation.rows[2].bytes, [w for w in explanation.warnings if "keeps" in w]

    assert explain(optax.apply_if_finite(groups, 3)) == (0, [])
    sides = {"train": ot.adam(0.1), "freeze": optax.set_to_zero()}
    for inner, words in [
        (optax.chain(optax.clip(1.0), groups), "Put that stage inside grouped"),
        (optax.partition(sides, {"a": "train", "b": "train", "c": "freeze"}), "grouped(tx, frozen"),
    ]:
        size, (warning,) = explain(inner)
        assert size == 12
        assert f"{wrapper} keeps buffers for params['c']" in warning
        assert words in warning


def test_a_grouped_that_only_freezes_may_go_outside():
    tx = ot.grouped(nest(list(WRAPPERS)[:-1]), frozen="c")
    assert not ot.explain(tx, PARAMS).warnings
    usual = nest(list(WRAPPERS)[:-1], ot.grouped(ot.sgd(0.01, 0.5), frozen="c"))
    chex.assert_trees_all_equal(run(tx, PARAMS, GRADS, 9)[0], run(usual, PARAMS, GRADS, 9)[0])


def test_optaxs_accumulator_is_flagged_as_ours_is(standard_promotion):
    tx = ot.averaged(optax.MultiSteps(ot.sgd(0.1), 2), 0.9)
    assert "moves at every call" in ot.explain(tx, GRADS).warnings[0]


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_guard_goes_inside_accumulate_and_around_the_others(name):
    def warnings(tx):
        return [line for line in ot.explain(tx, GRADS).warnings if "guarded" in line]

    outside, inside = ot.guarded(nest([name])), nest([name], ot.guarded(ot.sgd(0.1)))
    assert bool(warnings(outside)) == (name == "accumulate")
    assert bool(warnings(inside)) == (name not in ("accumulate", "compensated"))


def long_run(*, guard=True, per_leaf=True, host=True):
    inner = ot.schedule_free_adamw(ot.warmup_stable_decay(0.1, 9, 2))
    tx = ot.monitored(ot.averaged(ot.grouped(inner, starts={"b": 1}), 0.5), per_leaf=per_leaf)
    tx = ot.accumulate(ot.guarded(tx, spikes=6, loss_scale=1) if guard else tx, 2)
    return ot.for_nnx(ot.placed(tx, GRADS, memory_kind=HOST) if host else tx)


@pytest.mark.parametrize(
    "option", ["guard", *(pytest.param(each, marks=FULL) for each in ("per_leaf", "host"))]
)
def test_a_run_gains_or_loses_a_wrapper_and_the_tools_see_through_it(option):
    both = long_run(), long_run(**{option: False})
    expected = run(both[1], GRADS, GRADS, 9)
    for old, new in (both, both[::-1]):
        params, state, _ = run(old, GRADS, GRADS, 5)
        params, state, _ = run(new, params, GRADS, 4, ot.transfer_state(state, new, params))
        chex.assert_trees_all_close(params, expected[0], rtol=1e-6)
        assert ot.metrics(state)["step"] == 4
        for read in (ot.actual_params, ot.averaged_params):
            chex.assert_trees_all_close(read(state, params), read(*expected[1::-1]), rtol=1e-6)
        assert not ot.explain(new, params).warnings
