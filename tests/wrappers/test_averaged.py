import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import apply, constant, normal, ramp, run, stepper


@pytest.mark.parametrize("decay", [0.0, 0.3, 0.99, ramp(1.0, 0.5, 4), lambda t: t / (t + 1.0)])
def test_each_step_against_the_weighted_mean_though_a_stage_follows(x64, decay):
    tx = optax.chain(ot.averaged(ot.adam(0.1), decay), optax.scale(3.0))
    w, step = normal(0, 3, dtype=float), jax.jit(stepper(tx))
    state, history, weights = tx.init(w), [], np.zeros(0)
    np.testing.assert_array_equal(ot.averaged_params(state, w), w)
    for t in range(8):
        w, state = step(w, state, normal(t, 3, dtype=float))
        beta = float(decay(t)) if callable(decay) else decay
        history, weights = [*history, np.asarray(w)], np.append(beta * weights, 1 - beta)
        expected = np.average(history, 0, weights) if weights.any() else w
        np.testing.assert_allclose(ot.averaged_params(state, w), expected, rtol=1e-13 if t else 0)


def test_it_moves_on_real_steps_only():
    w, state, _ = run(
        ot.accumulate(ot.averaged(ot.sgd(1.0), 0.5), 2), jnp.zeros(()), jnp.ones(()), 5
    )
    assert ot.averaged_params(state, w) == pytest.approx(-5 / 3)


def test_a_slow_bfloat16_average_does_not_stick():
    def mean(dtype):
        tx = ot.averaged(ot.sgd(1e-4), 0.999, dtype=dtype)
        w, state, _ = run(tx, jnp.ones(4096), jnp.ones(4096), 3000)
        return float(ot.averaged_params(state, w).mean())

    assert mean(jnp.bfloat16) == pytest.approx(mean(None), abs=3e-3)


def test_the_result_has_the_parameters_dtypes_and_frozen_leaves():
    params = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(2, jnp.bfloat16), "n": jnp.arange(2)}
    tx = ot.compensated(ot.averaged(ot.grouped(ot.sgd(0.375), frozen="b"), 0.5))
    moved, state, _ = run(tx, params, params, 2)
    mean = jax.jit(ot.averaged_params)(state, moved)
    chex.assert_trees_all_equal(mean, params | {"a": jnp.full(2, 0.375, jnp.bfloat16)}, strict=True)


def test_it_changes_no_update():
    w = normal(0, 3)
    tx = ot.averaged(ot.adam(0.1), 0.9)
    np.testing.assert_array_equal(
        apply(w, run(tx, w, w, 3)[2]), apply(w, run(ot.adam(0.1), w, w, 3)[2])
    )


def test_bad_input():
    w, tx = {"w": jnp.ones(2)}, ot.averaged(ot.sgd(0.1), 0.9)
    for call, message in [
        (lambda: ot.averaged(tx, 1.0), r"decay must be in \[0, 1\)"),
        (lambda: ot.averaged(tx, 0.9, dtype=jnp.int8), "dtype"),
        (lambda: tx.update(w, tx.init(w)), "needs the parameters"),
        (lambda: ot.averaged_params(ot.sgd(0.1).init(w), w), "Wrap the optimizer in averaged"),
        (lambda: ot.averaged_params(tx.init(w), {"w": jnp.ones(3)}), r"'w'.*\(2,\)"),
        (lambda: ot.averaged_params(ot.averaged(tx, 0.5).init(w), w), "two averages"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("read", [ot.averaged_params, ot.actual_params])
def test_states_from_vmap_are_read_member_by_member(read):
    def train(decay):
        tx = ot.averaged(ot.grouped(ot.nesterov(0.1, decay), rates={"*": decay}), decay)
        return constant(tx, jnp.ones(2), jnp.array([1.0, 2.0]), 3)[1::-1]

    states, params = jax.vmap(train)(jnp.array([0.5, 0.9]))
    np.testing.assert_allclose(read(states, params), jax.vmap(read)(states, params), rtol=1e-6)
    with pytest.raises(ValueError, match="vmap"):
        read(states, params[0])


def test_the_average_of_an_infinite_constant():
    w = jnp.array([0, -np.inf])
    state = constant(ot.averaged(ot.sgd(1.0), 0.9), w, jnp.zeros(2), 3)[1]
    np.testing.assert_array_equal(ot.averaged_params(state, w), w)
