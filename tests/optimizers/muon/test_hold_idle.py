import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import FULL, by_names, normal, run, scan, stepper, types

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
    held = build(0.1, weight_decay=0.5, matrices={"w": matrix})
    plain = build(0.1, weight_decay=0.5, matrices={"w": matrix}, hold_idle=False)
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
    pair = (by_names(ot.muon, 0.1, weight_decay=0.5, hold_idle=flag) for flag in (True, False))
    results = [jax.jit(tx.update)(params | {"a": gradient}, tx.init(params), params) for tx in pair]
    jax.tree.map(np.testing.assert_array_equal, *results)


@FAMILY
def test_after_one_gradient_the_weights_stay(build):
    g = normal(0, 4, 4)
    updates = scan(build(0.02), g, lambda p, t: jnp.where(t == 0, g, 0), 50)[2]
    assert np.all(updates[0] != 0)
    np.testing.assert_array_equal(updates[1:], 0)


@FULL
def test_the_idle_test_keeps_the_bits_and_takes_no_memory():
    params = [normal(seed, 256, 512) for seed in range(6)]
    steps, temporaries = [], []
    for flag in (True, False):
        tx = by_names(ot.muon, 0.1, hold_idle=flag)
        compiled = jax.jit(stepper(tx)).lower(params, tx.init(params), params).compile()
        steps.append(tx.update(params[:1], tx.init(params[:1])))
        temporaries.append(compiled.memory_analysis().temp_size_in_bytes)
    chex.assert_trees_all_equal(*steps)
    assert temporaries[0] - temporaries[1] < params[0].nbytes / 20


@FULL
@pytest.mark.parametrize("build", [ot.muon, ot.adamuon, ot.normuon, ot.soap])
def test_a_mask_for_the_whole_model_picks_the_matrices_that_decay(build):
    params = {"up": jnp.ones((2, 3)), "down": jnp.ones((3, 2)), "head": jnp.ones((2, 5))}

    def all_but_down(tree):
        return {name: leaf.shape != (3, 2) for name, leaf in tree.items()}

    for mask in (all_but_down, all_but_down(params), ot.matching("up", "head")):
        updates = run(
            build(1.0, weight_decay=0.5, mask=mask), params, optax.tree.zeros_like(params), 1
        )[2]
        assert {name: float(u[0, 0]) for name, u in updates.items()} == {
            "up": -0.5,
            "down": 0,
            "head": 0,
        }
