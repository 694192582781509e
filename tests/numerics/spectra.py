"""Matrices with awkward singular values, for which the right result is known."""

import functools

import jax.numpy as jnp
import numpy as np

from tests.helpers import relative_error

SPECTRA = {
    "five decades": lambda n: np.logspace(0, -5, n),
    "rank 1": lambda n: np.ones(1),
    "rank 3": lambda n: np.array([1.0, 0.5, 0.1]),
    "flat": np.ones,
}


@functools.cache
def bases(shape):
    rng = np.random.default_rng(0)
    return [np.linalg.qr(rng.standard_normal((side, min(shape))))[0] for side in shape]


def worst_error(lift, shape, function):
    """Of float32 `lift`, from `function` of the normalized singular values in float64."""
    u, v = bases(shape)
    errors = []
    for spectrum in SPECTRA.values():
        s = spectrum(min(shape))
        u_, vt = u[:, : len(s)], v[:, : len(s)].T
        actual = lift(jnp.asarray((u_ * s) @ vt, jnp.float32))
        errors.append(relative_error(actual, (u_ * function(s / np.linalg.norm(s))) @ vt))
    return np.max(errors)


def error_on_ones(lift, shape, function):
    """The same for a matrix of ones, whose roundings all fall the same way."""
    ones = np.ones(shape, np.float32)
    return relative_error(lift(ones), ones * function(1.0) / np.sqrt(ones.size))
