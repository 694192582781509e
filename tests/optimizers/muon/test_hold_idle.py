import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_transforms as ot
from tests.helpers import normal, run, types

FAMILY = pytest.mark.parametrize("build", [ot.muon, ot.adamuon, ot.normuon])


@FAMILY
@pytest.mark.parametrize(
    ("matrix", "idle"),
    [
        (ot.Matrix((1,), (2,)), np.s_[1]),
        (ot.Matrix((0,), (2,)), np.s_[:, 2]),
        (ot.Matrix((0, 1), (2,), blocks=(2, 4)), np.s_[..., :2]),
    ],
)
def test_an_idle_matrix_only_decays_and_all_else_goes_on(build, matrix, idle):
    params, busy = {"w": normal(0, 3, 4, 6)}, {"w": normal(1, 3, 4, 6)}
    held, plain = (
        build(0.1, weight_decay=0.5, matrices={"w": matrix}, hold_idle=flag)
        for flag in (True, False)
    )
    params, state, _ = run(plain, params, busy, 2)
    assert types(held.init(params)) == types(state)
    # A gradient too small to square, or one that sums to zero, is not idle.
    grads = {"w": 1e-25 * busy["w"].at[idle].set(0)}
    (actual, new), (expected, usual) = (
        jax.jit(t.update)(grads, state, params) for t in (held, plain)
    )
    decay = -0.05 * params["w"][idle]
    assert np.abs(expected["w"][idle] - decay).mean() > 0.005
    np.testing.assert_allclose(actual["w"], expected["w"].at[idle].set(decay), atol=1e-7)
    chex.assert_trees_all_close(new, usual, rtol=1e-6)


@pytest.mark.parametrize("gradient", [None, jnp.full((3, 3), jnp.nan)])
def test_a_missing_gradient_and_a_nan_are_as_without_it(gradient):
    params = {"a": normal(0, 3, 3), "b": normal(1, 3, 3)}
    pair = (ot.muon(0.1, weight_decay=0.5, hold_idle=flag) for flag in (True, False))
    results = [jax.jit(tx.update)(params | {"a": gradient}, tx.init(params), params) for tx in pair]
    jax.tree.map(np.testing.assert_array_equal, *results)
