"""The Newton-Schulz iteration with 16-bit products, on matrices of norm at most 1.

X stays float32, and only the operands of each product are rounded. What a table can bear is found
by following single singular values through it.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._numerics.elementwise import unit_peak
from optim_transforms._optimizers.muon.coefficients import Table
from optim_transforms._optimizers.muon.newton_schulz import GRAM_ASPECT
from optim_transforms._optimizers.muon.products_16_bit import (
    FLOAT16_SHIFT,
    Half,
    diagonal_and_rest,
    scale_short_side,
)

# How far one run of the Gram form may lift a singular value, and with it the rounding of Q. Three
# default rows reach 41, and the first two of Polar Express 33.
_MOST_GAIN = 42
# With fewer rows, the Gram form has too few roundings for them to cancel.
_LEAST_GRAM_ROWS = 32
# How far the later rows may magnify what one pass of bfloat16 does to a singular value, and to one
# that is 0. The default table reaches 26 and 484, and Polar Express 215 and 984.
_MOST_SENSITIVITY, _MOST_NOISE_GAIN = 30, 500


def iterate(x: jax.Array, table: Table, half: Half) -> jax.Array:
    """The iteration, in the form with the least work that the format can carry."""
    if half.dtype == jnp.bfloat16:
        sensitive = _sensitive_rows(table)
        return _plain(_plain(x, table[:sensitive], half.split()), table[sensitive:], half)
    short, long = sorted(x.shape[-2:])
    if long <= GRAM_ASPECT * short or short < _LEAST_GRAM_ROWS:
        return _plain(x, table, half)
    for rows in _between_restarts(table):
        x = _gram_form(x, rows, half)
    return x


@functools.cache
def suits_float16(table: Table) -> bool:
    """Whether the result and each operand stay clear of float16's overflow and subnormals."""
    limit = float(np.finfo(np.float16).max) / FLOAT16_SHIFT / 2
    *values, result = _singular_values(table)
    with np.errstate(all="ignore"):
        steps = zip(table, values, strict=True)
        operands = [result, *(y for (_, b, c), x in steps for y in (x, x**2, b * x**2 + c * x**4))]
    return all(1 / 16 <= np.abs(operand).max() <= limit for operand in operands if operand.any())


def _plain(x: jax.Array, rows: Table, half: Half) -> jax.Array:
    """A = XXᵀ, and X ← aX + (bA + cA²)X."""

    def step(x: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        (a, b, c), gram = row, half.gram(x)
        if half.is_split or half.dtype == jnp.float16:
            return a * x + half.on_short_side(b * gram + c * half.symmetric(gram, gram), x), None
        # Roundings that all fall the same way move a singular value, and bfloat16's move it far.
        # So the diagonals stay out of the products, and the largest other entry becomes an exact 1.
        diagonal, rest = diagonal_and_rest(gram)
        unit, peak = unit_peak(rest, (-2, -1))
        square = peak**2 * half.symmetric(unit, unit) + diagonal * gram + rest * diagonal.mT
        diagonal, rest = diagonal_and_rest(b * gram + c * square)
        unit, peak = unit_peak(rest, (-2, -1))
        # Both parts must meet the same rounded X, or their difference would raise its rank.
        bend = scale_short_side(diagonal, half.round(x)) + peak * half.on_short_side(unit, x)
        return a * x + bend, None

    return jax.lax.scan(step, x, jnp.asarray(rows, x.dtype))[0] if rows else x


def _gram_form(x: jax.Array, rows: Table, half: Half) -> jax.Array:
    """QX, where Q = sI + P comes from square products only. The large sI is never rounded.

    The matrices commute only in exact arithmetic: PZ in place of ZP loses all accuracy.
    """
    gram = half.gram(x)
    for index, (a, b, c) in enumerate(rows):
        z = b * gram + c * half.symmetric(gram, gram)
        if index == 0:
            s, p = a, z
        else:
            s, p = a * s, a * p + s * z + half.product(z, p)
        if index < len(rows) - 1:
            h = a * gram + half.symmetric(gram, z)
            gram = a * h + half.symmetric(z, h)
    return s * x + half.on_short_side(p, x)


def _singular_values(table: Table) -> list[np.ndarray]:
    """Values from 1e-6 to 1, before each row and after the last."""
    values = [x := np.geomspace(1e-6, 1, 10_000)]
    with np.errstate(all="ignore"):
        values += [x := a * x + b * x**3 + c * x**5 for a, b, c in table]
    return values


@functools.cache
def _between_restarts(table: Table) -> list[Table]:
    values, starts = _singular_values(table), [0]
    for index in range(1, len(table)):
        if np.any(np.abs(values[index + 1]) > _MOST_GAIN * np.abs(values[starts[-1]])):
            starts.append(index)
    return [table[start:end] for start, end in itertools.pairwise([*starts, len(table)])]


@functools.cache
def _sensitive_rows(table: Table) -> int:
    """The number of first rows that need three passes in bfloat16."""
    *values, result = _singular_values(table)
    with np.errstate(all="ignore"):
        slope, gain = 1 / np.abs(result).max(), 1.0
        for count in range(len(table), 0, -1):
            (a, b, c), x = table[count - 1], values[count - 1]
            sensitivity, gain = np.abs(b * x**3 * slope).max(), gain * abs(a)
            if not sensitivity <= _MOST_SENSITIVITY or gain > _MOST_NOISE_GAIN:
                return count
            slope = slope * (a + 3 * b * x**2 + 5 * c * x**4)
    return 0
