"""Moves the singular values of a stack of matrices towards 1, with a path for each platform."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optim_transforms._numerics import elementwise, newton_schulz, products, rational
from optim_transforms._numerics.coefficients import Coefficients, Rational

Method = Callable[[jax.Array], jax.Array]

# How much of a stack is worked on at once. An accelerator wants large products, and needs a few
# times this much for their results. A CPU is fastest on one matrix at a time, which stays in its
# cache, except that the many tiny steps of a small inverse are best shared.
CPU_PIECE_BYTES, ACCELERATOR_PIECE_BYTES = 4 * 2**20, 64 * 2**20
_SMALL_MATRIX_BYTES = 2**19


def polar_factors(
    stack: jax.Array, least_norm: jax.Array | None, coefficients: Coefficients
) -> jax.Array:
    """Divides each matrix by its norm, or by `least_norm` if that is more, and then lifts it."""
    if isinstance(coefficients, Rational):
        is_small = stack.size // len(stack) * stack.dtype.itemsize <= _SMALL_MATRIX_BYTES
        cpu_bytes = CPU_PIECE_BYTES if is_small else 0
        cpu, gpu, tpu = (
            functools.partial(rational.apply, function=coefficients, base=base)
            for base in (rational.ON_CPU, rational.ON_ACCELERATOR, rational.ON_ACCELERATOR)
        )
    else:
        cpu_bytes = 0
        on_gpu = products.float16 if newton_schulz.suits_float16(coefficients) else products.full
        cpu = functools.partial(newton_schulz.with_least_work, table=coefficients)
        gpu, tpu = (
            functools.partial(newton_schulz.plain, table=coefficients, fast_product=product)
            for product in (on_gpu, products.three_pass)
        )

    def path(method: Method, piece_bytes: int) -> Callable[[], jax.Array]:
        return lambda: in_pieces(lambda x: _normalized(method, x, least_norm), stack, piece_bytes)

    return jax.lax.platform_dependent(
        cpu=path(cpu, cpu_bytes),
        tpu=path(tpu, ACCELERATOR_PIECE_BYTES),
        default=path(gpu, ACCELERATOR_PIECE_BYTES),
    )


def in_pieces(method: Method, stack: jax.Array, piece_bytes: int) -> jax.Array:
    """`method` on a few matrices at a time, or on one, each result written over its input."""
    most = max(piece_bytes * len(stack) // (stack.size * stack.dtype.itemsize), 1)
    pieces = math.ceil(len(stack) / most)
    length = math.ceil(len(stack) / pieces)

    def replace(index: jax.Array, stack: jax.Array) -> jax.Array:
        start = jnp.minimum(index * length, len(stack) - length)
        piece = jax.lax.dynamic_slice_in_dim(stack, start, length)
        result = method(piece[0])[None] if length == 1 else method(piece)
        if len(stack) % length:
            # The last piece overlaps the one before it.
            is_done = start + jnp.arange(length, dtype=start.dtype) < index * length
            result = jnp.where(is_done[:, None, None], piece, result)
        return jax.lax.dynamic_update_slice_in_dim(stack, result, start, 0)

    return jax.lax.fori_loop(0, pieces, replace, stack)


def _normalized(method: Method, x: jax.Array, least_norm: jax.Array | None) -> jax.Array:
    """`method` on `x`, which for the call has a norm of 1 and is wide."""
    x, peak = elementwise.unit_peak(x, (-2, -1))
    norm = elementwise.root(jnp.sum(elementwise.abs_square(x), (-2, -1), keepdims=True))
    if least_norm is not None:
        norm = jnp.maximum(norm, elementwise.divide(least_norm.astype(peak.dtype), peak))
    x = elementwise.divide(x, norm)
    return method(x.mT).mT if x.shape[-2] > x.shape[-1] else method(x)
