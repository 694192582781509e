"""Eight-bit codes for blocks of numbers. docs/state-format.md specifies them.

A code picks a level, and a value is its level times the scale of its block. The levels are the
float32 numbers with three bits of mantissa, so coding takes shifts and no root or logarithm. The
least signed level is about the root of the least level for squares. So where Adam's v can no longer
follow an entry that is small beside its neighbours, neither can m, and the step does not blow up.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms import _xla
from optim_transforms._core.types import DType

LEAST_BLOCK = 32
LEAST_SIZE = 4096
_DROPPED = 20
# The pattern of 1.0, without its dropped bits. The top code has this level.
_ONE = 1016
# The level of the signed code 1.
LEAST_LEVEL = float(np.int32((_ONE - 126) << _DROPPED).view(np.float32))
# XLA may divide by multiplying with the reciprocal, which must not be subnormal.
_LARGEST_SCALE = 2.0**126


def block_length(shape: tuple[int, ...]) -> int | None:
    """The length of the blocks along the last axis, or `None` if the array is too small to code."""
    if np.prod(shape) < LEAST_SIZE or shape[-1] < LEAST_BLOCK:
        return None
    return next(n for n in range(LEAST_BLOCK, shape[-1] + 1) if shape[-1] % n == 0)


def scales_of(blocks: jax.Array) -> jax.Array:
    """The scale of each block on the last axis: its largest magnitude, or NaN if not finite."""
    # On a CPU, XLA would write out the input of a maximum of floats, or of more than 32 entries.
    patterns = _pattern(jnp.abs(blocks))
    if blocks.shape[-1] == LEAST_BLOCK:
        largest = jnp.max(patterns, -1)
    else:
        pair = patterns, patterns >> 1
        largest = jnp.maximum(*_xla.fused_reduce(pair, jnp.maximum, (blocks.ndim - 1,)))
    peak = jax.lax.bitcast_convert_type(largest, jnp.float32)
    return jnp.minimum(peak, _LARGEST_SCALE) + 0 * peak


def encode(x: jax.Array, scales: jax.Array, bits: jax.Array, dtype: DType) -> jax.Array:
    """The codes of `x`, with a scale for each entry. `bits` rounds them without bias.

    `dtype` is int8 for signed values and uint8 for squares.
    """
    top = np.iinfo(dtype).max
    noise = (bits >> (32 - _DROPPED)).astype(jnp.int32)
    ratio = _pattern(jnp.abs(x) / jnp.where(scales == 0, 1, scales))
    least = (_ONE - top + 1) << _DROPPED
    codes = jnp.minimum(((ratio + noise) >> _DROPPED) - (_ONE - top), top)
    if dtype == jnp.uint8:
        # What will be divided by must not round to 0.
        return jnp.where(ratio >= least, codes, (x != 0).astype(jnp.int32)).astype(dtype)
    # Under the least level, code 1 has the probability that keeps the mean.
    step = np.int32(least).view(np.float32) * np.float32(2.0**-_DROPPED)
    is_raised = _pattern(noise.astype(jnp.float32) * step) < ratio
    codes = jnp.where(ratio >= least, codes, is_raised.astype(jnp.int32))
    return jnp.where(x < 0, -codes, codes).astype(dtype)


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 values of `codes`, with a scale for each."""
    offset = _ONE - np.iinfo(codes.dtype).max
    wide = codes.astype(jnp.int32)
    size, sign = (
        (wide, 0) if codes.dtype == jnp.uint8 else (jnp.abs(wide), wide & np.int32(-(2**31)))
    )
    pattern = jnp.where(wide == 0, 0, (size + offset) << _DROPPED | sign)
    return jax.lax.bitcast_convert_type(pattern, jnp.float32) * scales


def _pattern(size: jax.Array) -> jax.Array:
    """The bits of a magnitude, as an integer. These are ordered as the magnitudes are."""
    return jax.lax.bitcast_convert_type(size, jnp.int32)


@jax.custom_jvp
def straight_through(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `exact`."""
    return rounded


straight_through.defjvps(None, lambda tangent, *_: tangent)
