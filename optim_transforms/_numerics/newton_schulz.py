"""The Newton-Schulz iteration on a stack of matrices, with a path for each platform.

From X = N/‖N‖, each row (a, b, c) of a table sets A = XXᵀ and X ← aX + (bA + cA²)X. Every product
states its precision, because accelerators multiply float32 in less by default.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optim_transforms._numerics import elementwise
from optim_transforms._numerics.coefficients import Table

Product = Callable[[jax.Array, jax.Array], jax.Array]

# Errors in the Gram matrix grow by the product of the rows' a². The default table reaches 2.4e5.
_MOST_GROWTH = 3e5
# The product of the rows' a up to which Q may be treated as symmetric: two default rows.
_SMALL_GAIN = 12
# The Gram form saves work on matrices that are at least this many times as wide as they are tall.
_GRAM_ASPECT = 1.5
# A symmetric product is cut into at most this many tiles a side, each at least this large.
_MOST_TILES, _LEAST_TILE = 4, 128


def newton_schulz(stack: jax.Array, least_norm: jax.Array | None, table: Table) -> jax.Array:
    """Iterates on each matrix, after dividing it by its norm or by `least_norm` if that is more."""
    return jax.lax.platform_dependent(
        cpu=lambda: on_cpu(stack, least_norm, table),
        tpu=lambda: on_accelerator(stack, least_norm, table, three_pass_product),
        default=lambda: on_accelerator(stack, least_norm, table, float16_product),
    )


def on_cpu(stack: jax.Array, least_norm: jax.Array | None, table: Table) -> jax.Array:
    """Full precision, and one matrix at a time so that it stays in the cache."""

    def iterate(x: jax.Array) -> jax.Array:
        is_wide = x.shape[1] > _GRAM_ASPECT * x.shape[0]
        for rows in _between_restarts(table) if is_wide else [(row,) for row in table]:
            x = _product(_gram_form(x, rows), x)
        return x

    def replace(index: jax.Array, stack: jax.Array) -> jax.Array:
        result = _normalized_and_wide(iterate, stack[index], least_norm)
        return jax.lax.dynamic_update_index_in_dim(stack, result, index, 0)

    return jax.lax.fori_loop(0, len(stack), replace, stack)


def on_accelerator(
    stack: jax.Array, least_norm: jax.Array | None, table: Table, fast_product: Product
) -> jax.Array:
    """The whole stack at once. Float32 takes `fast_product`, and X stays float32.

    The Gram form is not used here, because it diverges with short operands.
    """
    product = fast_product if stack.dtype == jnp.float32 else _product

    def iterate(x: jax.Array) -> jax.Array:
        for a, b, c in table:
            gram = product(x, _adjoint(x))
            x = a * x + product(b * gram + c * product(gram, gram), x)
        return x

    return _normalized_and_wide(iterate, stack, least_norm)


def _normalized_and_wide(
    iterate: Callable[[jax.Array], jax.Array], x: jax.Array, least_norm: jax.Array | None
) -> jax.Array:
    x, peak = elementwise.unit_peak(x, (-2, -1))
    norm = elementwise.root(jnp.sum(elementwise.abs_square(x), (-2, -1), keepdims=True))
    if least_norm is not None:
        norm = jnp.maximum(norm, elementwise.divide(least_norm.astype(peak.dtype), peak))
    x = elementwise.divide(x, norm)
    return iterate(x.mT).mT if x.shape[-2] > x.shape[-1] else iterate(x)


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


def _gram_form(x: jax.Array, rows: Table) -> jax.Array:
    """The square Q for which QX is the result of `rows`, from products of square matrices only."""
    q = identity = jnp.eye(len(x), dtype=x.dtype)
    gram = _symmetric_product(x, x)
    for index, (a, b, c) in enumerate(rows):
        z = a * identity + b * gram + c * _symmetric_product(gram, gram)
        # Z and Q commute only in exact arithmetic. In QZ, and so in a mirrored ZQ, Q's values on
        # the null space multiply Z's errors, which is harmless only while those values are small.
        is_small = math.prod(abs(row[0]) for row in rows[:index]) < _SMALL_GAIN
        q = z if index == 0 else _symmetric_product(z, q) if is_small else _product(z, q)
        if index < len(rows) - 1:
            gram = _symmetric_product(_symmetric_product(z, gram), z)
    return q


def _symmetric_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """left @ rightᵀ where that is symmetric, from the tiles on and below the diagonal."""
    size = len(left)
    count = max(min(_MOST_TILES, size // _LEAST_TILE), 1)
    edges = [size * index // count for index in range(count + 1)]
    bands = [slice(*pair) for pair in itertools.pairwise(edges)]
    lower = [
        [_product(left[bands[i]], _adjoint(right[bands[j]])) for j in range(i + 1)]
        for i in range(count)
    ]
    return jnp.block(
        [lower[i] + [_adjoint(lower[j][i]) for j in range(i + 1, count)] for i in range(count)]
    )


def _adjoint(x: jax.Array) -> jax.Array:
    return jnp.conj(x.mT)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def float16_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """For GPUs: float16 operands, summed in float32.

    bfloat16 would be as fast, but its errors reach 3% with the default table and 10% with Polar
    Express. The iteration needs little range, and a shift keeps small entries off the subnormals.
    """
    shift = 2.0**8
    operands = ((shift * x).astype(jnp.float16) for x in (left, right))
    precision = jax.lax.Precision.DEFAULT
    return jnp.matmul(*operands, precision=precision, preferred_element_type=jnp.float32) / shift**2


def three_pass_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """For TPUs, which have no float16: each operand as the sum of two bfloat16 parts."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGH)
