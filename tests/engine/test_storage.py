"""Buffers that are stored narrower than float32."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import FULL, constant, normal

BF16 = jnp.bfloat16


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


@FULL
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
