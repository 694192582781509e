"""Gradients that are huge, tiny, zero or not finite."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.catalog import BLOCKS, OPTIMIZERS, each, tree_for
from tests.helpers import FULL, all_finite, constant, first_update, normal, scan

MUONS = [ot.muon, ot.adamuon, ot.normuon]


@each(having="adaptive")
def test_a_spike_leaves_the_state_finite_and_the_step_its_usual_size(row):
    params, grads = tree_for(row), tree_for(row, 1)

    @jax.jit
    def run(spike):
        def grad(_, t):
            return optax.tree.scale(jnp.where(t == 3, spike, 1.0), grads)

        return scan(row.build(), params, grad, 8)

    _, _, usual = run(1e9)
    for spike in (1e21, 1e30):
        _, state, updates = run(spike)
        assert all_finite(state)
        assert optax.tree.norm(updates) == pytest.approx(float(optax.tree.norm(usual)), rel=0.05)


def test_adam_recovers_from_a_spike():
    tx = ot.adam(1.0, b2=0.9)
    _, _, updates = scan(tx, jnp.zeros(()), lambda p, t: jnp.where(t == 0, 1e30, 1.0), 1000)
    assert updates[-1] == pytest.approx(-1, rel=1e-4)


def test_a_sum_of_squares_never_overflows():
    _, state, updates = constant(ot.adagrad(1.0), jnp.zeros(1), jnp.full(1, 1e30), 1000)
    assert all_finite(state)
    assert -0.1 < updates[-1, 0] < 0


@each(OPTIMIZERS, BLOCKS, taking="eps")
def test_zero_eps_and_zero_gradient(row):
    zeros = optax.tree.zeros_like(tree_for(row))
    off = {name: 0.0 for name in row.settings if name.startswith(("eps", "initial"))}
    chex.assert_trees_all_equal(first_update(row.build(**off), zeros, zeros), zeros)


@FULL
@pytest.mark.parametrize("rmsprop", [ot.rmsprop, ot.pytorch.rmsprop])
def test_centered_rmsprop_on_constant_gradients(rmsprop):
    tx, grads = rmsprop(1.0, 0.9, centered=True), jnp.linspace(0.5, 100, 64)
    state = tx.init(grads)
    for _ in range(400):
        updates, state = tx.update(grads, state)
        assert all_finite(updates)


@pytest.mark.parametrize("muon", MUONS)
@pytest.mark.parametrize("norm", [1e-30, 1e-12, 1e20, 1e30])
def test_muon_ignores_scale(muon, norm):
    unit = normal(0, 8, 8) / jnp.linalg.norm(normal(0, 8, 8))
    expected, actual = (first_update(muon(1.0), unit, g) for g in (unit, norm * unit))
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("muon", [*MUONS, ot.pytorch.muon])
def test_muon_in_float16(muon):
    signs = jnp.sign(normal(0, 16, 16)).astype(jnp.float16)
    expected, actual = (first_update(muon(1.0), signs, g) for g in (signs, 30 * signs))
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@each(OPTIMIZERS, BLOCKS)
def test_a_non_finite_gradient_is_seen(row):
    tx, params = row.build(), tree_for(row)
    update = jax.jit(lambda grads: tx.update(grads, tx.init(params), params, batch=None)[0])
    for value in (np.nan, np.inf, -np.inf):
        for name, param in params.items():
            assert not all_finite(update(params | {name: param.at[0].set(value)})[name])


@each(having="adaptive", lacking="rough global")
def test_derivative_by_the_rate_at_a_zero_gradient(x64, row):
    off = {name: 0.0 for name in row.settings if name.startswith(("eps_root", "initial"))}

    @jax.jit
    def loss(rate):
        w, _, _ = scan(row.at_rate(rate, **off), jnp.array([0.0, 1.0]), lambda w, t: 2 * w, 2)
        return w @ w

    expected = (loss(0.1 + 1e-6) - loss(0.1 - 1e-6)) / 2e-6
    assert jax.grad(loss)(0.1) == pytest.approx(float(expected), rel=1e-6)


@FULL
@each(having="global")
def test_derivative_at_a_zero_matrix(row):
    zeros = jnp.zeros((3, 4))
    assert all_finite(jax.grad(lambda g: first_update(row.build(), zeros, g).sum())(zeros))


@pytest.mark.parametrize(
    "momentum", [0.7, lambda step: jnp.float32(0.7)], ids=["number", "schedule"]
)
def test_without_hold_idle_a_matrix_stops_when_its_momentum_underflows(momentum):
    g = normal(0, 4, 4)
    updates = scan(
        ot.muon(1.0, momentum, hold_idle=False), g, lambda p, t: jnp.where(t == 0, g, 0), 300
    )[2]
    assert np.any(updates[1])
    assert not np.any(updates[-1])


def test_a_tiny_average_reaches_zero_outside_jit():
    tx = ot.first_moment(0.95)
    state = tx.init(jnp.zeros(1))._replace(mu=jnp.full(1, 1e-37))
    assert tx.update(jnp.zeros(1), state)[0] == 0


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8, jnp.float32])
def test_a_float64_spike_beside_a_narrower_second_moment(x64, dtype):
    g = jnp.full((64, 64), 1e30)
    np.testing.assert_allclose(first_update(ot.adam(1.0, nu_dtype=dtype), g, g), -1, rtol=1e-2)
