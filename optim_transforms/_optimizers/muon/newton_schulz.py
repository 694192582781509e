"""The Newton-Schulz iteration in full precision, on matrices of norm at most 1.

Each row (a, b, c) of a table sets A = XXᵀ and X ← aX + (bA + cA²)X. The rows are a loop, not
repeated code, because XLA compiles the iteration again for each shape.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._numerics.products import full
from optim_transforms._optimizers.muon import symmetric_products
from optim_transforms._optimizers.muon.coefficients import Table
from optim_transforms._optimizers.muon.symmetric_products import Bands, from_bands, symmetric

# Errors in the Gram matrix grow by the product of the rows' a². The default table reaches 2.4e5.
_MOST_GROWTH = 3e5
# The product of the rows' a up to which Q may be treated as symmetric: two default rows.
_SMALL_GAIN = 12
# The Gram form saves work on matrices that are at least this many times as wide as they are tall.
GRAM_ASPECT = 1.5


def with_least_work(x: jax.Array, table: Table) -> jax.Array:
    """The iteration, on the Gram matrix alone where that saves work."""

    def step(x: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        return full(from_bands(_polynomial(symmetric_products.gram(x), row)), x), None

    if x.shape[-2] > x.shape[-1]:
        return with_least_work(x.mT, table).mT
    if x.shape[-1] <= GRAM_ASPECT * x.shape[-2]:
        return jax.lax.scan(step, x, jnp.asarray(table, x.dtype))[0]
    for rows in _between_restarts(table):
        x = full(from_bands(_gram_form(symmetric_products.gram(x), rows)), x)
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
    (a, b, c), start, bands = row, 0, []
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
    ways, choices = [lambda z, _: z, symmetric, whole], [0, *np.where(gains < _SMALL_GAIN, 1, 2)]

    def step(index: jax.Array, carry: tuple[Bands, Bands]) -> tuple[Bands, Bands]:
        gram, q = carry
        z = _polynomial(gram, table[index])
        q = jax.lax.switch(jnp.asarray(choices)[index], ways, z, q)
        is_last = index == len(rows) - 1
        return jax.lax.cond(is_last, lambda: gram, lambda: symmetric(symmetric(z, gram), z)), q

    return jax.lax.fori_loop(0, len(rows), step, (gram, gram))[1]
