"""Rounding from float32 to half precision, on the bits: XLA may delete a cast down and back up."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import dtypes
from optim_transforms._core.types import DType

_GOLDEN = np.uint32(0x9E3779B1)


def random_bits(shape: tuple[int, ...], *counters: int | jax.Array) -> jax.Array:
    """32 bits for each position, whose high ones are uniform: a hash of it and of `counters`.

    The hash fuses into the arithmetic around it, and does not depend on how the array is sharded.
    """
    bits = jnp.zeros((), jnp.uint32)
    for counter in counters:
        word = np.uint32(counter % 2**32) if isinstance(counter, int) else counter
        bits = _mix(_mix((bits + _GOLDEN) ^ jnp.asarray(word).astype(jnp.uint32)))
    bits = jnp.reshape(bits, (1,) * len(shape))
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) * int(_GOLDEN) % 2**32)
        line = tuple(size if other == axis else 1 for other, size in enumerate(shape))
        bits += jax.lax.broadcasted_iota(jnp.uint32, line, axis) * stride
    return _mix(bits)


def _mix(bits: jax.Array) -> jax.Array:
    # One-to-one, so uniform bits stay uniform. A second round for each entry costs a CPU 12%.
    return (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)


def is_absorbed(x: jax.Array, step: jax.Array) -> jax.Array:
    """Where `x + step`, rounded to the dtype of `x`, is `x` again."""
    wide = dtypes.working_dtype(x, step)
    moved = (x.astype(wide) + step.astype(wide)).astype(x.dtype)
    if jnp.iscomplexobj(x):
        return moved == x
    old, new = (jax.lax.bitcast_convert_type(a, f"uint{8 * x.itemsize}") for a in (x, moved))
    return (old == new) | ((old | new) << 1 == 0)  # zero has two patterns


def round_to_nearest(x: jax.Array, dtype: DType) -> jax.Array:
    """`x.astype(dtype)`, in float32: the nearest value, and of two the even one."""
    info = jnp.finfo(dtype)
    fixed = jax.lax.stop_gradient(x)
    is_odd = (jax.lax.bitcast_convert_type(fixed, jnp.uint32) >> (23 - info.nmant)) & 1
    bits = np.uint32(2**31 - 1) + is_odd
    if info.dtype == jnp.float16:
        spacings = fixed / float(info.smallest_subnormal)
        rounds_up = jnp.round(spacings) > spacings
        of_subnormal = jnp.where(rounds_up, np.uint32(3 * 2**30), np.uint32(0))
        bits = jnp.where(jnp.abs(fixed) < float(info.smallest_normal), of_subnormal, bits)
    return round_stochastically(x, bits, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def round_stochastically(x: jax.Array, bits: jax.Array, dtype: DType) -> jax.Array:
    """One of the two neighbours of `x` that `dtype` can hold, in float32, with mean `x`."""
    info = jnp.finfo(dtype)
    dropped = 23 - info.nmant
    pattern = jax.lax.bitcast_convert_type(x, jnp.uint32)
    # A carry out of a NaN's payload would make it a number.
    raised = jnp.where(jnp.isnan(x), np.uint32(0x7FC00000), pattern + (bits >> (32 - dropped)))
    kept = raised & np.uint32(2**32 - 2**dropped)
    rounded = jax.lax.bitcast_convert_type(kept, jnp.float32)
    if info.dtype == jnp.bfloat16:
        return rounded
    # Below its smallest normal number, float16 is evenly spaced.
    spacing = float(info.smallest_subnormal)
    uniform = (bits >> 19).astype(jnp.float32) * 2.0**-13
    subnormal = jnp.floor(x / spacing + uniform) * spacing
    return jnp.where(jnp.abs(x) < float(info.smallest_normal), subnormal, rounded)


@round_stochastically.defjvp
def _unbiased_jvp(
    dtype: DType, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The derivative of the mean.
    return round_stochastically(*primals, dtype), tangents[0]
