"""Derivatives through `least_squares`, against finite differences of whole fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_transforms as ot
from tests.helpers import FULL

X = np.linspace(0, 1, 12)
# Large residuals, so that JᵀJ alone would give the wrong derivative.
Y = 2 * np.exp(-3 * X) + 0.5 + 0.2 * np.random.default_rng(0).normal(size=12)


def differences(function, point, step=1e-5):
    shifts = step * np.eye(len(point))
    return np.transpose([(function(point + h) - function(point - h)) / (2 * step) for h in shifts])


def outputs(fit):
    return jnp.append(fit.params, fit.loss)


def decay(inputs, *, is_bounded=True):
    """`inputs` has a value for `batch`, one that is closed over, and an upper and a lower bound."""
    tilt, power, fastest, lowest = inputs

    def residuals(w, y):
        return w[0] * jnp.exp(-w[1] * (X + 0.1) ** power) + w[2] - y

    bounds = jnp.array([0, 0, lowest]), jnp.array([np.inf, fastest, np.inf])
    batch = Y + tilt * X**2
    return outputs(
        ot.least_squares(residuals, jnp.ones(3), batch, bounds=bounds if is_bounded else None)
    )


# No bound holds, the upper one does, and the lower one does.
POINTS = np.array([[0.1, 1.2, 50, -5], [0.1, 1.2, 2, -5], [0.1, 1.2, 50, 0.9]])


@FULL
@pytest.mark.parametrize("derive", [jax.jacrev, jax.jacfwd])
def test_a_batch_of_derivatives_with_bounds(x64, derive):
    actual = jax.jit(jax.vmap(derive(decay)))(POINTS)
    solve = jax.jit(decay)
    np.testing.assert_allclose(
        actual, [differences(solve, p) for p in POINTS], rtol=1e-5, atol=1e-7
    )
    assert (actual[0, 1, 2], actual[1, 1, 2], actual[2, 2, 3]) == (0, 1, 1)


@FULL
def test_the_gradient_of_a_jitted_batch_and_the_hessian(x64):
    def rate(inputs):
        return decay(inputs, is_bounded=False)[1]

    slopes = jax.jit(jax.grad(rate))
    total = jax.grad(lambda points: jax.jit(jax.vmap(rate))(points).sum())(POINTS)
    np.testing.assert_allclose(total[0], differences(jax.jit(rate), POINTS[0]), rtol=1e-5)
    np.testing.assert_allclose(
        jax.jit(jax.hessian(rate))(POINTS[0]), differences(slopes, POINTS[0]), rtol=1e-5
    )


def test_forward_from_an_exact_fit_in_float32():
    x = np.float32(X)  # JAX would remember X itself as float32, and use that in the other tests.

    def line(y):
        return ot.least_squares(lambda w, y: w[0] + w[1] * x - y, jnp.array([1.0, 0]), y).params

    expected = np.linalg.pinv(np.stack([1 + 0 * X, X], 1))
    np.testing.assert_allclose(jax.jit(jax.jacfwd(line))(jnp.ones(12)), expected, atol=1e-6)


@FULL
def test_a_dose_of_zero_with_a_baseline_near_zero_in_float32():
    doses = np.float32([0, 0.1, 0.2, 0.3, 0.6, 1, 2, 3, 10, 30])

    def response(w, doses=doses):
        return w[0] / (1 + (doses / w[1]) ** w[2]) + w[3]

    def potency(y):
        fit = ot.least_squares(lambda w, y: response(w) - y, jnp.array([1.0, 1, 1, 0]), y)
        return fit.params[1]

    derivative = jax.jit(jax.grad(potency))
    for baseline in (1, 1e-2, 1e-4, 0):
        truth = np.array([5, 2, 0.7, baseline])
        jacobian = differences(lambda w: response(w, np.float64(doses)), truth)
        expected = np.linalg.pinv(jacobian)[1]
        error = derivative(np.float32(response(truth))) - expected
        assert np.linalg.norm(error) < 5e-3 * np.linalg.norm(expected)


def by_a_loop(x):
    return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * c[1]), (0, x))[1]


@jax.custom_vjp
def in_reverse(x):
    return x**4


in_reverse.defvjp(lambda x: (in_reverse(x), x), lambda x, g: (4 * x**3 * g,))

CURVES = {
    "a dose of 0": lambda w: w[0] / (1 + (X / w[1]) ** 0.7),
    "a while_loop": lambda w: w[0] * by_a_loop(1 - w[1] * X / 4),
    "a custom_vjp": lambda w: w[0] * in_reverse(1 - w[1] * X / 4),
    "a redundant parameter": lambda w: w[0] * jnp.exp(-(w[1] + w[2]) * X),
}


@FULL
@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_awkward_models(x64, curve):
    def height(inputs):
        def residuals(w, y):
            return (1 + inputs[1] * X) * (curve(w) - y)

        fit = ot.least_squares(residuals, jnp.array([2, 0.5, 0.5]), Y + inputs[0] * X)
        return jnp.where(fit.converged, fit.params[0] + fit.loss, jnp.nan)

    point = np.array([0.1, 0.2])
    expected = differences(jax.jit(height), point, 1e-4)
    actual = jax.jit(jax.grad(height))(point)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, equal_nan=False)


@FULL
def test_without_the_matrix(x64):
    def total(inputs):
        def residuals(w, _):
            return [jnp.sinh(w) - inputs[0] * np.linspace(1, 2, 1100), inputs[1] * jnp.diff(w), w]

        return ot.least_squares(residuals, jnp.zeros(1100), bounds=(0, 0.8)).params.sum()

    point = np.array([1.0, 2.0])
    expected = differences(jax.jit(total), point, 1e-6)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(point), expected, rtol=1e-4)
