"""The Newton-Schulz iteration on matrices of norm at most 1, in full precision or in 16 bits."""

import functools
import itertools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks
from optim_transforms._numerics.elementwise import unit_peak
from optim_transforms._numerics.products import full
from optim_transforms._optimizers.muon import matmuls
from optim_transforms._optimizers.muon.matmuls import (
    FLOAT16_SHIFT,
    Bands,
    Half,
    diagonal_and_rest,
    from_bands,
    scale_short_side,
    symmetric,
)

Row: TypeAlias = tuple[float, float, float]
Table: TypeAlias = tuple[Row, ...]

_JORDAN: Table = ((3.4445, -4.7750, 2.0315),) * 5

_SMALLEST = 1e-3  # the least singular value that Polar Express is designed for
_CUSHION = 0.02  # keeps a polynomial from sending the middle of its interval close to zero
_MARGIN = 1.02  # without it, an input of 1.0001 runs away

# Errors in the Gram matrix grow by the product of the rows' a². The default table reaches 2.4e5.
_MOST_GROWTH = 3e5
# The product of the rows' a up to which Q may be treated as symmetric: two default rows.
_SMALL_GAIN = 12
# The Gram form saves work on matrices that are at least this many times as wide as they are tall.
GRAM_ASPECT = 1.5


def polar_express(steps: int = 5) -> Table:
    """Derives the Polar Express table, for the `coefficients` of Muon and `orthogonalize`.

    Each row is the odd quintic nearest to 1 on the interval that the earlier rows leave (Amsel et
    al., arXiv 2505.16932). Five rows send [0.001, 1] to [0.859, 1.141], where the default table
    sends [0.01, 1] to [0.68, 1.14]. More rows converge to 1.

    Args:
        steps: The number of rows.

    Examples:
        >>> [round(coefficient, 4) for coefficient in ot.polar_express()[0]]
        [8.1566, -22.4833, 15.8788]
    """
    checks.integer("steps", steps, least=1)
    low = _SMALLEST
    high = 1.0
    rows = []
    for step in range(steps):
        row = _nearest_to_one(max(low, _CUSHION * high), high)
        if _CUSHION * high > low:
            row *= 2 / (_powers(low) @ row + _powers(high) @ row)
        if step < steps - 1:
            row /= _powers(_MARGIN)
        rows.append(row)
        low = _powers(low) @ row
        high = 2 - low
    return as_table("rows", rows)


def as_table(name: str, rows: Any) -> Table:
    """Checks a user's table. `None` gives the default."""
    if rows is None:
        return _JORDAN
    expected = "rows of three finite numbers (a, b, c), one row for each iteration"
    try:
        table = np.asarray(rows, np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be {expected}, got {rows!r}. {checks.static_args_hint(name)}"
        ) from None
    if table.ndim != 2 or table.shape[1] != 3 or not table.size or not np.isfinite(table).all():
        raise ValueError(f"{name} must be {expected}, got {rows!r}")
    return tuple((a, b, c) for a, b, c in table.tolist())


def _powers(x: float) -> np.ndarray:
    return x ** np.array([1.0, 3.0, 5.0])


def _nearest_to_one(low: float, high: float) -> np.ndarray:
    """Remez's exchange: the error alternates at the ends and at the two stationary points."""
    if low >= (1 - 5e-6) * high:
        return np.array([15, -10, 3]) / (8 * _powers(high))
    inner = np.array([3 * low + high, low + 3 * high]) / 4
    error = np.inf
    for _ in range(100):
        system = [[*_powers(x), (-1) ** i] for i, x in enumerate([low, *inner, high])]
        *row, new_error = np.linalg.solve(system, np.ones(4))
        if abs(new_error - error) < 1e-15:
            break
        squares = np.roots([5 * row[2], 3 * row[1], row[0]])
        inner = np.sqrt(np.sort(squares.real))
        error = new_error
    return np.array(row)


def with_least_work(x: jax.Array, table: Table) -> jax.Array:
    """The iteration, on the Gram matrix alone where that saves work."""

    def step(x: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        return full(from_bands(_polynomial(matmuls.gram(x), row)), x), None

    if x.shape[-2] > x.shape[-1]:
        return with_least_work(x.mT, table).mT
    if x.shape[-1] <= GRAM_ASPECT * x.shape[-2]:
        return jax.lax.scan(step, x, jnp.asarray(table, x.dtype))[0]
    for rows in _between_restarts(table):
        x = full(from_bands(_gram_form(matmuls.gram(x), rows)), x)
    return x


def _between_restarts(table: Table) -> list[Table]:
    runs: list[Table] = [()]
    growth = 1.0
    for row in table:
        growth *= row[0] ** 2
        if growth > _MOST_GROWTH and runs[-1]:
            runs.append(())
            growth = row[0] ** 2
        runs[-1] += (row,)
    return runs


def _polynomial(gram: Bands, row: jax.Array) -> Bands:
    """Z = aI + bA + cA²."""
    a, b, c = row
    start = 0
    bands = []
    for band, square in zip(gram, symmetric(gram, gram), strict=True):
        identity = jnp.eye(band.shape[-2], band.shape[-1], start, band.dtype)
        bands.append(a * jnp.broadcast_to(identity, band.shape) + b * band + c * square)
        start += band.shape[-2]
    return bands


def _gram_form(gram: Bands, rows: Table) -> Bands:
    """The square Q for which QX is the result of `rows`, from products of square matrices only."""
    table = jnp.asarray(rows, gram[0].dtype)
    if len(rows) == 1:
        return _polynomial(gram, table[0])

    def whole(z: Bands, q: Bands) -> Bands:
        right = from_bands(q)
        return [full(band, right) for band in z]

    # Z and Q commute only in exact arithmetic. In QZ, and so in a mirrored ZQ, Q's values on the
    # null space multiply Z's errors, which is harmless only while those values are small.
    gains = np.cumprod([abs(a) for a, _, _ in rows[:-1]])
    ways = [lambda z, _: z, symmetric, whole]
    choices = [0, *np.where(gains < _SMALL_GAIN, 1, 2)]

    def step(index: jax.Array, carry: tuple[Bands, Bands]) -> tuple[Bands, Bands]:
        gram, q = carry
        z = _polynomial(gram, table[index])
        q = jax.lax.switch(jnp.asarray(choices)[index], ways, z, q)
        is_last = index == len(rows) - 1
        return jax.lax.cond(is_last, lambda: gram, lambda: symmetric(symmetric(z, gram), z)), q

    return jax.lax.fori_loop(0, len(rows), step, (gram, gram))[1]


# How far one run of the Gram form may lift a singular value, and with it the rounding of Q. Three
# default rows reach 41, and the first two of Polar Express 33.
_MOST_GAIN = 42
# With fewer rows, the Gram form has too few roundings for them to cancel.
_LEAST_GRAM_ROWS = 32
# How far the later rows may magnify what one pass of bfloat16 does to a singular value, and to one
# that is 0. The default table reaches 26 and 484, and Polar Express 215 and 984.
_MOST_SENSITIVITY = 30
_MOST_NOISE_GAIN = 500


def in_16_bits(x: jax.Array, table: Table, half: Half) -> jax.Array:
    """The iteration, in the form with the least work that the format can carry."""
    if half.dtype == jnp.bfloat16:
        sensitive = _sensitive_rows(table)
        x = _plain_in_16_bits(x, table[:sensitive], half.split())
        return _plain_in_16_bits(x, table[sensitive:], half)
    short, long = sorted(x.shape[-2:])
    if long <= GRAM_ASPECT * short or short < _LEAST_GRAM_ROWS:
        return _plain_in_16_bits(x, table, half)
    for rows in _runs_in_float16(table):
        x = _gram_form_in_float16(x, rows, half)
    return x


@functools.cache
def suits_float16(table: Table) -> bool:
    """Whether the result and each operand stay clear of float16's overflow and subnormals."""
    limit = float(np.finfo(np.float16).max) / FLOAT16_SHIFT / 2
    *values, result = _singular_values(table)
    operands = [result]
    with np.errstate(all="ignore"):
        for (_, b, c), x in zip(table, values, strict=True):
            operands += [x, x**2, b * x**2 + c * x**4]
    return all(1 / 16 <= np.abs(operand).max() <= limit for operand in operands if operand.any())


def _plain_in_16_bits(x: jax.Array, rows: Table, half: Half) -> jax.Array:
    """A = XXᵀ, and X ← aX + (bA + cA²)X."""

    def step(x: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        a, b, c = row
        gram = half.gram(x)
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


def _gram_form_in_float16(x: jax.Array, rows: Table, half: Half) -> jax.Array:
    """QX, where Q = sI + P comes from square products only. The large sI is never rounded.

    The matrices commute only in exact arithmetic: PZ in place of ZP loses all accuracy.
    """
    gram = half.gram(x)
    for index, (a, b, c) in enumerate(rows):
        z = b * gram + c * half.symmetric(gram, gram)
        if index == 0:
            s = a
            p = z
        else:
            p = a * p + s * z + half.product(z, p)
            s = a * s
        if index < len(rows) - 1:
            h = a * gram + half.symmetric(gram, z)
            gram = a * h + half.symmetric(z, h)
    return s * x + half.on_short_side(p, x)


def _singular_values(table: Table) -> list[np.ndarray]:
    """Values from 1e-6 to 1, before each row and after the last."""
    values = [np.geomspace(1e-6, 1, 10_000)]
    with np.errstate(all="ignore"):
        for a, b, c in table:
            x = values[-1]
            values.append(a * x + b * x**3 + c * x**5)
    return values


@functools.cache
def _runs_in_float16(table: Table) -> list[Table]:
    values = _singular_values(table)
    starts = [0]
    for index in range(1, len(table)):
        if np.any(np.abs(values[index + 1]) > _MOST_GAIN * np.abs(values[starts[-1]])):
            starts.append(index)
    return [table[start:end] for start, end in itertools.pairwise([*starts, len(table)])]


@functools.cache
def _sensitive_rows(table: Table) -> int:
    """The number of first rows that need three passes in bfloat16."""
    *values, result = _singular_values(table)
    with np.errstate(all="ignore"):
        slope = 1 / np.abs(result).max()
        gain = 1.0
        for count in range(len(table), 0, -1):
            a, b, c = table[count - 1]
            x = values[count - 1]
            sensitivity = np.abs(b * x**3 * slope).max()
            gain = gain * abs(a)
            if not sensitivity <= _MOST_SENSITIVITY or gain > _MOST_NOISE_GAIN:
                return count
            slope = slope * (a + 3 * b * x**2 + 5 * c * x**4)
    return 0
