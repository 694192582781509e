"""Matrices with awkward singular values, for which the right result is known."""

import functools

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


def matrix(shape, spectrum, function=lambda s: s):
    """In float64, with `function` of the normalized singular values."""
    values = SPECTRA[spectrum](min(shape))
    rank = len(values)
    left, right = bases(shape)
    mapped = function(values / np.linalg.norm(values))
    return (left[:, :rank] * mapped) @ right[:, :rank].T


def worst_error(lift, shape, function, scales=(1,)):
    """Of float32 `lift`, from `function` of the normalized singular values in float64."""
    errors = []
    for spectrum in SPECTRA:
        given = matrix(shape, spectrum)
        right = matrix(shape, spectrum, function)
        errors += [relative_error(lift(np.float32(scale * given)), right) for scale in scales]
    return np.max(errors)


def error_on_ones(lift, shape, function):
    """The same for a matrix of ones, whose roundings all fall the same way."""
    ones = np.ones(shape, np.float32)
    return relative_error(lift(ones), ones * function(1.0) / np.sqrt(ones.size))
