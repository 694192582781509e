"""The Newton-Schulz iteration in full precision, its tables, and the layouts of matrices."""

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import optim_transforms as ot
from optim_transforms._optimizers.muon import polar_factor
from tests import references as ref
from tests.helpers import by_names, constant, first_update, normal
from tests.spectra import error_on_ones, worst_error

TABLES = {"jordan": tuple(ref.JORDAN), "polar_express": ot.polar_express()}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("shape", [(16, 64), (300, 601), (512, 512), (2048, 512)])
def test_float32_is_close_to_float64(shape, table):
    tx = ot.orthogonalize(coefficients=table)
    lift = jax.jit(lambda g: tx.update(g, tx.init(g))[0])
    assert worst_error(lift, shape, ref.polynomial(table)) < 2e-3
    assert error_on_ones(lift, shape, ref.polynomial(table)) < 1.5e-2


def test_a_long_table_restarts_and_converges():
    tx, g = ot.orthogonalize(coefficients=ot.polar_express(10)), normal(0, 32, 128)
    np.testing.assert_allclose(np.linalg.svd(first_update(tx, g, g))[1], 1, atol=1e-3)


def test_polar_express_is_derived_right():
    table = ot.polar_express()
    np.testing.assert_allclose(
        table[0], (8.156554524902461, -22.48329292557795, 15.878769915207462), 1e-9
    )
    np.testing.assert_allclose(
        table[-1], (2.3465413258596377, -1.7097828382687081, 0.42323551169305323), 1e-9
    )
    image = ref.polynomial(table)(np.geomspace(1e-3, 1, 10_000))
    assert (image.min(), image.max()) == pytest.approx((0.859, 1.141), abs=1e-3)
    assert np.isfinite(ot.polar_express(40)).all()


@hypothesis.settings(max_examples=10, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    st.sampled_from([(4, 4), (3, 9), (9, 3)]), st.integers(0, 999), st.integers(-20, 20)
)
def test_ignores_scale_and_commutes_with_rotations(shape, seed, exponent):
    g, tx = normal(seed, *shape), ot.orthogonalize()
    left, right = (jnp.linalg.qr(normal([seed, i], n, n))[0] for i, n in enumerate(shape))
    actual, plain = (tx.update(x, tx.init(g))[0] for x in (10.0**exponent * (left @ g @ right), g))
    np.testing.assert_allclose(actual, left @ plain @ right, atol=2e-3)


def test_other_leaves_pass_through():
    grads = {"bias": normal(0, 4), "embedding": normal(1, 5, 4)}
    chex.assert_trees_all_equal(first_update(ot.orthogonalize(), grads, grads), grads)


@pytest.mark.parametrize("name", ["muon", "adamuon", "normuon"])
@pytest.mark.parametrize(
    ("shape", "matrix", "as_matrices"),
    [
        ((2, 3, 5), ot.Matrix((1,), (2,)), lambda x: x),
        ((5, 3, 2), ot.Matrix((1, 2), (0,)), lambda x: x.reshape(1, 5, 6).swapaxes(1, 2)),
        ((3, 2, 4), ot.Matrix((0,), (-1,)), lambda x: x.swapaxes(0, 1)),
        ((4, 9), ot.Matrix((0,), (1,), blocks=3), lambda x: np.stack(np.split(x, 3, 1))),
        ((6, 4), ot.Matrix((1,), (0,), blocks=2), lambda x: np.stack(np.split(x.T, 2, 1))),
    ],
)
def test_each_matrix_of_a_leaf_is_treated_on_its_own(x64, name, shape, matrix, as_matrices):
    x, g = (normal(seed, *shape, dtype=np.float64) for seed in (0, 1))
    moved, _, _ = constant(getattr(ot, name)(0.1, matrices={"w": matrix}), {"w": x}, {"w": g}, 1)
    for start, grad, end in zip(
        *(as_matrices(np.asarray(a)) for a in (x, g, moved["w"])), strict=True
    ):
        expected = next(getattr(ref, name)(start, lambda _, grad=grad: grad, 0.1))
        np.testing.assert_allclose(end, expected, rtol=0, atol=1e-9)


def test_the_iteration_is_traced_once_for_each_shape():
    def count(layers):
        params, tx = [jnp.ones((8, 32)), jnp.ones((8, 8))] * layers, by_names(ot.muon, 0.1)
        return jax.jit(tx.update).lower(params, tx.init(params)).as_text().count("dot_general")

    assert count(12) == count(2)


@pytest.mark.parametrize("most", [0, 2, 3, 7, 9])
def test_pieces_treat_each_matrix_once(most):
    stack = normal(0, 7, 2, 2)
    np.testing.assert_array_equal(
        polar_factor.in_pieces(lambda x: 2 * x, stack, 16 * most), 2 * stack
    )
