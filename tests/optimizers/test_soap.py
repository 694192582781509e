"""SOAP's trajectory is unique only while its Gram matrices repeat no eigenvalue."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from tests import references
from tests.helpers import FULL, all_finite, by_names, grid, normal, ramp, scan, take

STACK = {"*": ot.Matrix((1,), (2,))}


def trained(tx, x, grads):
    return scan(tx, x, lambda p, t: grads[t], len(grads))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((5, 5), float, {"every": 3}),
        ((5, 5), complex, {"every": 3}),
        ((5, 5), float, {"every": 1, "b1": 0.9, "b2": 0.5, "eps": 1e-3, "weight_decay": 0.1}),
        ((4, 9), float, {"every": 3, "max_side": 4}),
        ((9, 4), float, {"every": 3, "max_side": 4}),
        ((3, 4), float, {"max_side": 0}),
    ],
)
def test_step_by_step_in_float64(x64, shape, dtype, options):
    x, grads = normal(0, *shape, dtype=dtype), np.array(normal(1, 25, *shape, dtype=dtype))
    grads = grads + 1j * np.array(normal(2, 25, *shape)) if dtype is complex else grads
    grads[7] = 0  # M outlives V here, so where β₂ is small the clip acts
    rate, stream = ramp(0.1, 0.01, 20), iter(grads)
    updates = trained(ot.soap(rate, **options), x, jnp.array(grads))[2]
    expected = take(references.soap(np.asarray(x), lambda _: next(stream), rate, **options), 25)
    np.testing.assert_allclose(
        np.asarray(x) + np.cumsum(np.asarray(updates), 0), expected, atol=1e-9
    )


def test_the_fallback_is_adam_with_the_same_settings_from_the_first_call():
    x, grads = normal(0, 4), normal(1, 5, 4)
    ours, adam = ot.soap(0.1, 0.8, 0.9, eps=0.1, weight_decay=0.5), ot.adam(0.1, 0.8, 0.9, 0.1)
    np.testing.assert_allclose(trained(ours, x, grads)[0], trained(adam, x, grads)[0], rtol=1e-6)


@FULL
@pytest.mark.parametrize("scale", [1.0, 1e20, 1e-20, 0.0])
def test_the_step_is_bounded_where_the_trajectory_is_not_unique(scale):
    rank_one = normal(0, 12, 6, 1) * normal(1, 12, 1, 9)
    grads = (scale * rank_one).at[4:9].set(0)
    _, state, updates = trained(ot.soap(1.0, every=2), jnp.zeros((6, 9)), grads)
    largest = np.sqrt(np.mean(np.square(updates), (1, 2))).max()
    assert all_finite(state)
    assert largest <= (0.05**-0.5 if scale >= 1 else 1e-9)
    assert largest > 0.1 or scale < 1


def test_huge_gradients_give_the_step_of_ordinary_ones():
    grads = normal(0, 6, 4, 4)
    grads /= jnp.linalg.norm(grads, axis=(1, 2), keepdims=True)
    usual, huge = (
        trained(ot.soap(1.0, every=2), jnp.zeros((4, 4)), s * grads)[0] for s in (1, 1e25)
    )
    np.testing.assert_allclose(huge, usual, atol=1e-3)


def test_a_stack_is_its_layers(x64):
    x, grads = normal(0, 3, 4, 4, dtype=float), normal(1, 8, 3, 4, 4, dtype=float)
    stacked = trained(ot.soap(0.1, every=3, matrices=STACK), x, grads)[0]
    apart = scan(by_names(ot.soap, 0.1, every=3), list(x), lambda p, t: list(grads[t]), 8)[0]
    np.testing.assert_allclose(stacked, apart, atol=1e-10)


@FULL
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, "x", "y")], ids=["layers", "rows"])
def test_on_a_mesh(x64, kind, spec):
    x, grads = normal(0, 4, 8, 8, dtype=float), normal(1, 5, 4, 8, 8, dtype=float)
    tx, sharding = ot.soap(0.1, every=2, matrices=STACK), NamedSharding(grid(kind), spec)
    start = jax.device_put(x, sharding)
    first = state = tx.init(start)
    update, total = jax.jit(tx.update), 0
    for g in grads:
        step, state = update(jax.device_put(g, sharding), state)
        total += np.asarray(step)
    for old, new in zip(*map(jax.tree.leaves, ((start, first), (step, state))), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    np.testing.assert_allclose(np.asarray(x) + total, trained(tx, x, grads)[0], atol=1e-9)


def test_the_factorizations_lie_in_branches_and_every_product_is_exact():
    tx, x = ot.soap(0.1, matrices=STACK), jnp.ones((2, 4, 4))

    def unconditional(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            if "jaxpr" in equation.params:
                yield from unconditional(equation.params["jaxpr"].jaxpr)

    with jax.default_matmul_precision(None):
        traced = jax.jit(tx.update).trace(x, tx.init(x))
    names = list(unconditional(traced.jaxpr.jaxpr))
    assert (names.count("dot_general"), names.count("cond")) == (6, 1)
    assert not {"eigh", "qr"} & {*names}
    products = [line for line in traced.lower().as_text().splitlines() if "dot_general" in line]
    assert all("HIGHEST" in line for line in products)


def test_a_long_side_has_no_buffers_and_the_state_moves():
    tx, x = ot.soap(0.1, max_side=4, every=2), normal(0, 4, 9)
    assert ot.explain(tx, x).rows[0].bytes == 4 * (2 * 36 + 2 * 16)
    state = trained(tx, x, normal(1, 3, 4, 9))[1]
    assert optax.tree.get(state, "right") is None
    chex.assert_trees_all_equal(ot.transfer_state(state, tx, x), state)


@FULL
def test_a_derivative_passes_through_the_moments():
    def end(rate):
        return trained(ot.soap(rate, every=2), jnp.zeros((3, 3)), normal(0, 5, 3, 3))[0].sum()

    assert float(jax.grad(end)(0.5)) == pytest.approx(float(end(1.0)), rel=1e-5)
    assert all_finite(
        jax.grad(lambda g: trained(ot.soap(0.1, every=2), g[0], g)[0].sum())(normal(0, 5, 3, 3))
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_a_row_or_column_that_has_no_gradient_stays(axis):
    grads = jnp.swapaxes(normal(0, 30, 8, 8).at[:, 3].set(0), 1, 1 + axis)
    moved = scan(ot.soap(0.01), jnp.zeros((8, 8)), lambda p, t: grads[t], 30)[0]
    np.testing.assert_array_equal(np.abs(moved).sum(1 - axis) == 0, np.arange(8) == 3)


def test_gradients_too_small_to_square_give_no_step_without_eps():
    grads = 1e-30 * normal(0, 3, 4, 4)
    assert not np.any(scan(ot.soap(1.0, eps=0), grads[0], lambda p, t: grads[t], 3)[2])


@FULL
@pytest.mark.parametrize(("steps", "noise"), [(2, 0), (6, 1)])
def test_the_derivative_follows_the_bases(x64, steps, noise):
    start, nudge, weights = (normal(seed, 2, 2, dtype=float) for seed in range(3))
    offsets = noise * normal(3, steps, 2, 2, dtype=float)

    @jax.jit
    @jax.value_and_grad
    def loss(along):
        tx, w = ot.soap(0.1, eps=1e-4, every=2), start + along * nudge
        return jnp.sum(weights * scan(tx, w, lambda w, t: 2 * w + offsets[t], steps)[0] ** 2)

    difference = (loss(1e-5)[0] - loss(-1e-5)[0]) / 2e-5
    assert loss(0.0)[1] == pytest.approx(float(difference), rel=1e-5)
