"""Stochastic rounding of buffers, and the wrappers for half-precision parameters."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from optim_transforms._numerics import rounding
from tests.helpers import all_finite, apply, constant, first_update, normal, scan

BF16 = jnp.bfloat16
HALVES = pytest.mark.parametrize("dtype", [BF16, jnp.float16])
WRAPPERS = pytest.mark.parametrize("wrapper", [ot.compensated, ot.stochastically_rounded])


@HALVES
@pytest.mark.parametrize("value", [1.001, -3.14159, 1e-7, -2.5e-6, 1.9999, 1234.5])
def test_rounds_to_a_neighbour_without_bias(dtype, value):
    count, value = 200_000, float(np.float32(value))
    bits = rounding.random_bits((count,), 0, 1)
    rounded = np.asarray(rounding.round_stochastically(jnp.full(count, value), bits, dtype))
    low, high = np.unique(rounded)
    assert low < value < high
    assert np.nextafter(low.astype(dtype), high.astype(dtype)).astype(np.float32) == high
    assert abs(np.float64(rounded).mean() - value) < 2 * (high - low) / count**0.5


@HALVES
def test_every_representable_value_is_left_alone(dtype):
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    for bits in (0, 2**32 - 1):
        rounded = rounding.round_stochastically(jnp.asarray(values), jnp.uint32(bits), dtype)
        np.testing.assert_array_equal(rounded, values)


def test_bits_differ_between_entries_leaves_buffers_and_steps():
    # Every value lies halfway between two neighbours, so each entry shows one fair bit.
    grads = {name: jnp.full((100, 200), 1 + 2.0**-8) for name in "ab"}
    tx = ot.parallel(jnp.add, ot.first_moment(0.0, dtype=BF16), ot.momentum(0.0, dtype=BF16))
    state, coins = tx.init(grads), []
    for _ in range(3):
        _, state = tx.update(grads, state)
        coins += [np.float32(x) > 1 for x in jax.tree.leaves(state) if x.ndim]
    coins += [np.roll(coins[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef([coin.ravel() for coin in coins])
    assert np.abs(correlations - np.eye(len(coins))).max() < 0.035


@pytest.mark.parametrize("muon", [ot.muon, ot.adamuon, ot.normuon, ot.adam])
def test_bfloat16_buffers_are_reproducible_and_close(muon):
    params = {"w": normal(0, 16, 8), "b": normal(1, 8)}
    runs = [
        constant(muon(0.01, mu_dtype=dtype), params, params, 20) for dtype in (BF16, BF16, None)
    ]
    chex.assert_trees_all_equal(runs[0], runs[1])
    chex.assert_trees_all_close(runs[0][0], runs[2][0], atol=5e-3)
    for _, mu in optax.tree.get_all_with_path(runs[0][1], "mu"):
        assert {leaf.dtype for leaf in jax.tree.leaves(mu)} == {jnp.dtype(BF16)}


@WRAPPERS
@HALVES
def test_the_update_lands_on_a_representable_value(wrapper, dtype):
    params = (normal(0, 5000) * 10 ** (2 * normal(1, 5000)).clip(-7, 3)).astype(dtype)
    updates = first_update(wrapper(ot.sgd(1e-3)), params, params)
    assert updates.dtype == jnp.float32
    np.testing.assert_array_equal(np.float32(apply(params, updates)), np.float32(params) + updates)


@HALVES
@pytest.mark.parametrize(
    "inner", [ot.adamw(1e-4, weight_decay=1.0), optax.adamw(1e-4, weight_decay=1.0)]
)
def test_compensated_follows_float32_master_weights(standard_promotion, dtype, inner):
    start, grads = normal(0, 100, dtype=dtype), normal(1, 500, 100, dtype=dtype)
    x, state, _ = scan(ot.compensated(inner), start, lambda x, t: grads[t], 500)
    master, _, _ = scan(inner, jnp.float32(start), lambda x, t: jnp.float32(grads[t]), 500)
    np.testing.assert_allclose(np.float32(x) + state.compensation, master, atol=1e-5)


@WRAPPERS
def test_float32_leaves_pass_through_at_no_cost(wrapper):
    params, inner = {"half": normal(0, 4, dtype=BF16), "full": normal(1, 7)}, ot.sgd(1e-3)
    wrapped, plain = (first_update(tx, params, params) for tx in (wrapper(inner), inner))
    np.testing.assert_array_equal(wrapped["full"], plain["full"])
    assert ot.explain(wrapper(inner), params).rows[0].buffers == ()


@WRAPPERS
def test_apply_if_finite_goes_inside(wrapper):
    tx, x = wrapper(optax.apply_if_finite(ot.sgd(0.25), 3)), jnp.ones(2, BF16)
    x, state, _ = scan(tx, x, lambda x, t: jnp.where(t == 1, jnp.nan, jnp.ones_like(x)), 3)
    np.testing.assert_array_equal(x, 0.5)
    assert all_finite(state)


@WRAPPERS
@HALVES
def test_a_nan_is_seen_and_params_are_needed(wrapper, dtype):
    tx, x = wrapper(ot.sgd(1.0)), jnp.ones(3, dtype)
    updates = first_update(tx, x, jnp.array([np.nan, np.inf, -np.inf], dtype))
    assert not np.isfinite(updates).any()
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(x, tx.init(x))


def test_the_seed_picks_the_bits():
    x = jnp.ones(100, BF16)
    a, b, c = (
        first_update(ot.stochastically_rounded(ot.sgd(2e-3), seed=s), x, x) for s in (0, 0, 1)
    )
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)
