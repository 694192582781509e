"""Zolotarev's function, and the inverses that apply it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_transforms as ot
from optim_transforms._optimizers.muon import zolotarev
from tests import references as ref
from tests.helpers import FULL, first_update, normal, relative_error
from tests.spectra import error_on_ones, worst_error

# The constant, the weights and the poles for lower = 1e-3, and the image of [1e-3, 1].
PUBLISHED = {
    1: ([1.577376, 0.02513982, 6.249902e-5], (0.40, 1.60)),
    2: ([1.045107, 0.00568899, 0.15209985, 6.407731e-6, 5.266379e-3], (0.80, 1.20)),
}


@pytest.mark.parametrize("poles", PUBLISHED)
def test_the_coefficients_and_the_image(poles):
    f, (coefficients, image) = ot.zolotarev(poles), PUBLISHED[poles]
    np.testing.assert_allclose([f.constant, *f.weights, *f.poles], coefficients, rtol=1e-6)
    x = np.geomspace(1e-3, 1, 10_000)
    values = x * (f.constant + sum(w / (x**2 + p) for w, p in zip(f.weights, f.poles, strict=True)))
    assert (values.min(), values.max()) == pytest.approx(image, abs=5e-3)


@pytest.mark.parametrize("poles", [1, 2])
@pytest.mark.parametrize("shape", [(5, 7), (75, 33), (512, 1024)])
def test_float32_is_close_to_the_svd(poles, shape):
    tx = ot.orthogonalize(coefficients=ot.zolotarev(poles))
    lift = jax.jit(lambda g: tx.update(g, tx.init(g))[0])
    assert worst_error(lift, shape, ref.zolotarev(poles)) < 5e-3
    assert error_on_ones(lift, shape, ref.zolotarev(poles)) < 5e-3


def test_the_accelerators_arithmetic_is_close_to_the_svd():
    lift = functools.partial(
        zolotarev.apply, function=ot.zolotarev(), base=zolotarev.ON_ACCELERATOR
    )
    lift = jax.jit(lift)
    assert worst_error(lambda g: lift(g / jnp.linalg.norm(g)), (259, 300), ref.zolotarev(2)) < 5e-3


def test_every_call_gives_the_same_result():
    lift = jax.jit(
        functools.partial(zolotarev.apply, function=ot.zolotarev(), base=zolotarev.ON_CPU)
    )
    inputs = [normal(seed, 256, 300) / 300 for seed in (0, 1)]

    def beside_other_threads(x):
        np.ones((300, 300)) @ np.ones((300, 300))
        return np.asarray(lift(x * 1))

    results = np.stack([list(map(beside_other_threads, inputs)) for _ in range(20)])
    np.testing.assert_array_equal(results, np.broadcast_to(results[0], results.shape))


@pytest.mark.parametrize(("poles", "lower"), [(3, 1e-3), (5, 0.05)])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_float64_and_complex_are_the_svd(x64, poles, lower, dtype):
    real, imaginary = (np.asarray(normal(i, 3, 21, 19, dtype=np.float64)) for i in (0, 1))
    g = real + 1j * imaginary if dtype == np.complex128 else real
    tx = ot.orthogonalize(
        coefficients=ot.zolotarev(poles, lower), matrices={"": ot.Matrix((1,), (2,))}
    )
    expected = [ref.lifted(matrix, ref.zolotarev(poles, lower)) for matrix in g]
    assert relative_error(first_update(tx, g, g), expected) < 1e-9


@FULL
def test_scale_zero_nan_and_the_derivative_through_the_halving(x64):
    tx = ot.orthogonalize(coefficients=ot.zolotarev(), matrices={"": ot.Matrix((1,), (2,))})
    g, nudge = (np.asarray(normal(i, 17, 20, dtype=np.float64)) for i in (0, 1))

    @jax.jit
    def lift(stack):
        updates, pull = jax.vjp(lambda stack: tx.update(stack, tx.init(stack))[0], stack)
        return updates, pull(jnp.ones_like(updates))[0]

    stack = [g, 1e200 * g, 1e-200 * g, 0 * g, np.where(g == g[0, 0], np.nan, g)]
    updates, slopes = jax.device_get(lift(np.stack([*stack, g + 1e-6 * nudge, g - 1e-6 * nudge])))
    np.testing.assert_allclose(updates[1:3], [updates[0]] * 2, atol=1e-10)
    assert not updates[3].any()
    assert np.isfinite(slopes[3]).all()
    assert np.isnan(updates[4]).all()
    difference = np.sum(updates[5] - updates[6]) / 2e-6
    assert np.sum(slopes[0] * nudge) == pytest.approx(difference, rel=1e-5)


def test_a_cpu_gets_no_lapack():
    tx, g = ot.orthogonalize(coefficients=ot.zolotarev()), jnp.ones((130, 140))
    assert "lapack" not in jax.jit(tx.update).lower(g, tx.init(g)).as_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((poles,), "poles must be") for poles in (0, 1.5, 10**9)),
        *(((2, lower), "lower must be") for lower in (0, 1, np.nan, "1e-3", None)),
        *((pair, "float32 would swamp") for pair in [(4, 1e-3), (2, 1e-4), (1, 1e-300)]),
    ],
)
def test_what_float32_cannot_carry_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ot.zolotarev(*arguments)
