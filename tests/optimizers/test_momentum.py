"""Nesterov's forms, leapfrog, constant friction and Langevin."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optim_transforms as ot
from tests import references as ref
from tests.helpers import constant, first_update, ramp, scan, take, wavy_gradient

START = np.array([1.0, -2.0, 0.5])
LOOPS = {
    "sutskever": ref.sutskever,
    "pytorch_note": ref.pytorch_note,
    "pytorch": ref.pytorch_actual,
}


def actual_path(tx, steps=200):
    def body(carry, _):
        x, state = carry
        updates, state = tx.update(wavy_gradient(x, jnp), state, x)
        return (x + updates, state), ot.actual_params(state, x + updates)

    x = jnp.asarray(START)
    return np.asarray(jax.lax.scan(body, (x, tx.init(x)), length=steps)[1])


@pytest.mark.parametrize("form", LOOPS)
def test_each_form_follows_its_literal_rule_under_schedules(x64, form):
    rate, momentum = ramp(0.05, 0.005), ramp(0.5, 0.98)
    expected = take(LOOPS[form](START, wavy_gradient, rate, momentum), 200)
    actual = actual_path(ot.nesterov(rate, momentum, form=form))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


def test_the_forms_coincide_until_the_rate_drops(x64):
    def rate(step):
        return jnp.where(step < 10, 0.05, 0.005)

    paths = [actual_path(ot.nesterov(rate, 0.9, form=form), 30) for form in LOOPS]
    for one, other in zip(paths, paths[1:] + paths[:1], strict=True):
        np.testing.assert_allclose(one[:10], other[:10], rtol=0, atol=1e-12)
        assert np.abs(one - other).max() > 1e-2


@pytest.mark.parametrize(
    "tx",
    [
        ot.sgd(0.05, 0.9, nesterov=True),
        ot.pytorch.sgd(0.05, 0.9, nesterov=True),
        optax.chain(optax.clip(1e3), ot.sgd(0.05, 0.9, nesterov=True)),
        ot.compensated(ot.nesterov(0.05)),
    ],
)
def test_actual_params_gives_sutskevers_parameters(x64, tx):
    expected = take(ref.sutskever(START, wavy_gradient, 0.05, 0.9), 200)
    np.testing.assert_allclose(actual_path(tx), expected, rtol=0, atol=1e-9)


def test_actual_params_in_a_partition_leaves_other_leaves_alone():
    params = {"a": jnp.zeros(1), "b": jnp.zeros(1), "n": jnp.arange(2)}
    optimizers = {"ahead": ot.nesterov(0.5, 0.5), "plain": ot.heavy_ball(0.5)}
    tx = optax.partition(optimizers, {"a": "ahead", "b": "plain", "n": "ahead"})
    params, state, _ = constant(tx, params, optax.tree.ones_like(params), 1)
    chex.assert_trees_all_equal(ot.actual_params(state, params), params | {"a": jnp.array([-0.5])})


@pytest.mark.parametrize("tx", [ot.sgd(0.1, 0.9), ot.nadam(0.1), optax.sgd(0.1, 0.9, True)])
def test_actual_params_refuses_a_state_with_no_look_ahead(tx):
    with pytest.raises(ValueError, match="no look-ahead"):
        ot.actual_params(tx.init(jnp.ones(1)), jnp.ones(1))


def test_leapfrog_at_a_constant_step_is_heavy_ball(x64):
    h, f = 0.2, 0.7
    ball = ot.heavy_ball(h**2 / (1 + f * h / 2), (1 - f * h / 2) / (1 + f * h / 2))
    x = jnp.asarray(START)
    runs = [scan(tx, x, lambda x, t: jnp.sin(x), 200)[2] for tx in (ot.leapfrog(h, f), ball)]
    np.testing.assert_allclose(*runs, rtol=0, atol=1e-9)


def test_leapfrog_without_friction_never_settles():
    _, _, updates = scan(ot.leapfrog(0.1, 0.0), jnp.ones(()), lambda x, t: x, 5000)
    assert np.abs(1 + np.cumsum(updates)[-100:]).max() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("ratio", "expected"), [(1, 0.9), (0.25, 0.95), (4, 0.8), (0, 1), (400, 0)]
)
def test_momentum_at_constant_friction(ratio, expected):
    schedule = ot.momentum_at_constant_friction(lambda step: 0.1 * ratio, 0.9, 0.1)
    assert schedule(3) == pytest.approx(expected)


def test_constant_friction_serves_a_warm_up_from_zero():
    rate = optax.linear_schedule(0.0, 0.1, 10)
    tx = ot.heavy_ball(rate, ot.momentum_at_constant_friction(rate, 0.9, 0.1))
    assert abs(scan(tx, jnp.ones(()), lambda x, t: x, 300)[0]) < 1e-4


def test_langevin_reaches_the_variance_of_the_gibbs_density():
    temperature, stiffness = 0.3, {"a": 1.0, "b": 1.0, "c": 4.0}
    tx = ot.langevin(0.05, temperature, seed=0)

    def body(_, carry):
        updates, state = tx.update(jax.tree.map(jnp.multiply, stiffness, carry[0]), carry[1])
        return optax.tree.add(carry[0], updates), state

    zeros = {name: jnp.zeros(20_000) for name in stiffness}
    samples, _ = jax.lax.fori_loop(0, 80, body, (zeros, tx.init(zeros)))
    for name, k in stiffness.items():
        # A step of η widens the density by a known factor.
        assert np.var(samples[name]) == pytest.approx(temperature / k / (1 - 0.025 * k), rel=0.03)
    assert abs(np.corrcoef(samples["a"], samples["b"])[0, 1]) < 0.03


def test_langevin_resumes_exactly_and_depends_on_its_seed():
    def run(seed, x, state=None, steps=5):
        return scan(ot.langevin(0.1, 1.0, seed=seed), x, lambda x, t: x, steps, state)

    x, state, _ = run(7, jnp.zeros(4))
    state = serialization.from_bytes(state, serialization.to_bytes(state))
    np.testing.assert_array_equal(run(7, x, state)[0], run(7, jnp.zeros(4), steps=10)[0])
    assert not np.allclose(run(8, jnp.zeros(4))[0], x)


@pytest.mark.parametrize("new_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_for_a_seed_gives_separate_chains_under_vmap(new_key):
    w = jnp.zeros(3)

    def chain(seed):
        return first_update(ot.langevin(1.0, 1.0, seed=seed), w, w)

    np.testing.assert_allclose(
        jax.vmap(chain)(jax.vmap(new_key)(jnp.arange(2))), [chain(0), chain(1)], rtol=1e-6
    )
    assert np.all(chain(0) != chain(1))


def test_langevin_needs_a_seed():
    with pytest.raises(ValueError, match="needs a seed"):
        ot.langevin(0.05, 1.0)


def test_a_factor_on_langevin_is_a_learning_rate_and_keeps_the_temperature():
    x = jnp.ones((2, 50))
    inner = ot.grouped(ot.langevin(0.1, 1.0, seed=0), rates={"*": 0.5})
    grouped = scan(ot.grouped(inner, rates={"*": np.array([[0.5], [0.0]])}), x, lambda x, t: x, 3)[
        0
    ]
    alone = scan(ot.langevin(0.025, 1.0, seed=0), x, lambda x, t: x, 3)[0]
    np.testing.assert_allclose(grouped, alone.at[1].set(1), atol=1e-6)
