"""`transfer_state`: from Optax in mid-run, and between our own optimizers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.catalog import FEW, OPTIMIZERS, WRAPPERS, each, tree_for
from tests.helpers import by_names, constant, normal, ramp, scan, types

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Much higher, and RMSProp oscillates, which magnifies a last-bit difference ten million times.
RATE = ramp(0.005, 0.0005, 100)
SMALL = {"w": np.ones((2, 3), np.float32), "b": np.ones(3, np.float32)}


def train(tx, params, steps, state=None):
    x, y = normal(0, 32, 4, dtype=np.float64), normal(1, 32, 2, dtype=np.float64)

    def loss(p, _):
        return jnp.mean((jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] - y) ** 2)

    return scan(optax.with_extra_args_support(tx), params, jax.grad(loss), steps, state)[:2]


def network():
    shapes = {"w1": (4, 8), "b1": (8,), "w2": (8, 2)}
    return {name: normal(i, *s, dtype=np.float64) for i, (name, s) in enumerate(shapes.items())}


def stepped(tx, params=SMALL, steps=3):
    return constant(optax.with_extra_args_support(tx), params, params, steps)[1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9}),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("adagrad", {}),
        ("rmsprop", {}),
        ("rmsprop", {"momentum": 0.5, "centered": True, "bias_correction": True, "eps": 1e-3}),
        ("adam", {}),
        ("nadam", {}),
        ("adamw", {"weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("rate", [0.005, RATE], ids=["constant", "schedule"])
def test_a_run_of_optax_continues_here(x64, name, options, rate):
    theirs, ours = (getattr(library, name)(rate, **options) for library in (optax, ot))
    params, old = train(theirs, network(), 50)
    state = ot.transfer_state(old, ours, params, step=None if callable(rate) else 50)
    assert state.count == 50
    expected, _ = train(theirs, params, 50, old)
    chex.assert_trees_all_close(train(ours, params, 50, state)[0], expected, atol=1e-9, rtol=0)


@each(OPTIMIZERS, WRAPPERS, quick=FEW)
def test_a_stage_added_to_the_chain(row):
    params, old = tree_for(row, dtype=row.narrowest), row.at_rate(ramp(0.1, 0.01, 10))
    tx = optax.chain(optax.clip_by_global_norm(1e9), old)
    old_state = stepped(old, params)
    state = ot.transfer_state(old_state, tx, params)
    assert types(state) == types(tx.init(params))
    chex.assert_trees_all_close(state[1], old_state, rtol=1e-6)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (optax.sgd(RATE), ot.compensated(ot.sgd(RATE))),
        (optax.sgd(RATE), ot.accumulate(ot.sgd(RATE), 2)),
        (optax.rmsprop(RATE), ot.rmsprop(RATE, momentum=0.9)),
    ],
)
def test_an_added_buffer_does_not_restart_the_schedules(old, new):
    params = optax.tree.cast(SMALL, jnp.bfloat16)
    tx = optax.chain(new, optax.ema(0.9))
    state, average = ot.transfer_state(stepped(old), tx, params)
    for name in ("count", "step"):
        assert all(value == 3 for _, value in optax.tree.get_all_with_path(state, name))
    assert optax.tree.get(state, "count") == 3
    assert average.count == 0


def test_the_old_state_is_neither_changed_nor_shared():
    old = stepped(optax.adam(0.1))
    copy = jax.tree.map(np.array, old)
    state = ot.transfer_state(old, ot.adam(0.1), SMALL)
    jax.jit(ot.adam(0.1).update, donate_argnums=1)(SMALL, state)
    chex.assert_trees_all_equal(old, copy)


def test_another_buffer_dtype():
    tx, old = ot.adam(0.1, mu_dtype=jnp.bfloat16), stepped(ot.adam(0.1))
    mu = optax.tree.get(ot.transfer_state(old, tx, SMALL), "mu")
    chex.assert_trees_all_equal(mu, optax.tree.cast(optax.tree.get(old, "mu"), jnp.bfloat16))


def test_a_new_head_starts_fresh_in_its_own_partition():
    params, adam = SMALL | {"head": np.ones(5, np.float32)}, ot.adam(RATE)
    tx = optax.partition({"old": adam, "new": adam}, {"w": "old", "b": "old", "head": "new"})
    old = stepped(optax.adam(RATE))
    state = ot.transfer_state(old, tx, params)
    for _ in range(2):  # the second time, from a state with two counts
        chex.assert_trees_all_equal(state.inner_states["new"], tx.init(params).inner_states["new"])
        assert optax.tree.get(state.inner_states["old"], "count") == 3
        state = ot.transfer_state(state, tx, params)
    with pytest.raises(ValueError, match=r"not for params\['head'\].*partition of its own"):
        ot.transfer_state(old, adam, params)


def test_a_replaced_head_is_discarded_on_purpose():
    old, params = stepped(ot.adam(0.1)), SMALL | {"b": np.ones(7, np.float32)}
    tx = optax.partition({0: ot.adam(0.1), 1: ot.adam(0.1)}, {"w": 0, "b": 1})
    with pytest.raises(ValueError, match=r"params\['b'\] has shape \(3,\).*\(7,\)"):
        ot.transfer_state(old, tx, params)
    state = ot.transfer_state(old, tx, params, discard=["b"])
    assert [optax.tree.get(s, "count") for s in state.inner_states.values()] == [3, 0]
    with pytest.raises(ValueError, match="matches nothing"):
        ot.transfer_state(old, tx, params, discard=["c"])


def test_partitions_with_different_counts_cannot_merge():
    tx = optax.partition({0: ot.adam(0.1), 1: ot.adam(0.1)}, {"w": 0, "b": 1})
    old = ot.transfer_state(stepped(ot.adam(0.1)), tx, SMALL, discard=["b"])
    with pytest.raises(ValueError, match=r"taken 0 steps.*taken 3"):
        ot.transfer_state(old, ot.adam(0.1), SMALL)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (optax.adam(0.1), ot.sgd(0.1, 0.9), "'mu'.*would be dropped"),
        (optax.adam(0.1), ot.rmsprop(0.1), "'mu'.*would be dropped"),
        (optax.rmsprop(0.1), ot.adam(0.1), "no 'mu'.*another kind"),
        (optax.sgd(0.1), ot.adam(0.1), "another kind"),
        (optax.adabelief(0.1), ot.adam(0.1), "ScaleByBeliefState.*another kind"),
        (optax.adadelta(0.1), ot.sgd(0.1), "'e_g'.*would be dropped"),
        (optax.sgd(0.1, 0.9), ot.heavy_ball(0.1), "the new one is.*includes the"),
        (optax.sgd(RATE, 0.9), ot.nesterov(0.1), "the new one is.*includes the"),
        (ot.heavy_ball(0.1), ot.sgd(0.1, 0.9), "includes the.*but the new one"),
        (
            optax.rmsprop(0.1, momentum=0.9),
            ot.pytorch.rmsprop(momentum=0.9),
            "includes the.*but the new",
        ),
        (
            optax.rmsprop(RATE, momentum=0.9),
            ot.pytorch.rmsprop(momentum=0.9),
            "includes the.*but the new",
        ),
    ],
)
def test_what_would_be_lost_or_misread_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        ot.transfer_state(stepped(old), new, SMALL, step=3)


def test_the_step_must_be_known_and_consistent():
    with pytest.raises(ValueError, match="step="):
        ot.transfer_state(stepped(optax.sgd(0.1, 0.9)), ot.sgd(0.1, 0.9), SMALL)
    with pytest.raises(ValueError, match="step is 9, but the old state has taken 3"):
        ot.transfer_state(stepped(optax.adam(0.1)), ot.adam(0.1), SMALL, step=9)
    with pytest.raises(ValueError, match="no optimizer state"):
        ot.transfer_state({"mu": SMALL}, ot.adam(0.1), SMALL)


def test_optax_counters_around_our_optimizer_are_set():
    tx = optax.chain(optax.inject_hyperparams(ot.adam)(RATE), optax.scale_by_schedule(RATE))
    state = ot.transfer_state(stepped(optax.adam(0.1)), tx, SMALL)
    assert {int(count) for _, count in optax.tree.get_all_with_path(state, "count")} == {3}


def test_multi_steps_moves_between_real_steps_only():
    old, tx = (
        optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation(),
        ot.accumulate(ot.adam(0.1), 2),
    )
    state = ot.transfer_state(stepped(old, steps=6), tx, SMALL)
    assert (state.step, state.mini_step, state.inner_state.count) == (3, 0, 3)
    with pytest.raises(ValueError, match=r"'acc_grads'.*would be dropped"):
        ot.transfer_state(stepped(old, steps=5), tx, SMALL)


@pytest.mark.parametrize("adam", [ot.adam, ot.nadam])
def test_new_decays_keep_the_old_bias_corrections(adam):
    old, tx = stepped(adam(1.0), steps=50), adam(1.0, b1=0.5, b2=0.95)
    updates, _ = tx.update(SMALL, ot.transfer_state(old, tx, SMALL))
    chex.assert_trees_all_close(updates, tx.update(SMALL, old)[0], rtol=1e-6)
    np.testing.assert_allclose(updates["w"], -1, rtol=1e-2)


def test_a_matrix_moves_from_muon_to_the_fallback():
    params = SMALL | {"output": np.ones((3, 2), np.float32)}
    old, tx = stepped(by_names(ot.muon, 1.0), params), ot.muon(1.0, matrices={"output": None})
    state = ot.transfer_state(old, tx, params, discard=["output", "b"])
    updates, _ = tx.update(params, state, params)
    np.testing.assert_array_equal(updates["w"], ot.muon(1.0).update(params, old, params)[0]["w"])
    chex.assert_trees_all_close(updates["output"], -params["output"], rtol=1e-6)
