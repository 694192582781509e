"""Keeps a buffer as `Quantized`: cuts it into blocks, on whatever devices it lies."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optim_transforms._core.states import Quantized
from optim_transforms._engine import sharding
from optim_transforms._numerics import int8_codec, rounding


def create(value: jax.Array, *, squares: bool, is_zero: bool) -> Quantized | jax.Array:
    """`value` as a new buffer, sharded like it. One that cannot be coded stays as it is."""
    length = int8_codec.block_length(value.shape)
    if jnp.iscomplexobj(value) or length is None:
        return value
    dtype = jnp.uint8 if squares else jnp.int8
    peaks = jnp.max(_in_blocks(value, length), -1)
    zeros = Quantized(
        codes=sharding.full_like(value, 0, dtype), scales=sharding.full_like(peaks, 0, jnp.float32)
    )
    return zeros if is_zero else write(value, zeros, 0)


def read(stored: Quantized) -> jax.Array:
    """The float32 values."""
    codes, scales = map(jnp.asarray, jax.tree.leaves(stored))
    return int8_codec.decode(codes, _for_each(jax.lax.stop_gradient(scales), codes))


def write(value: jax.Array, old: Quantized, *counters: int | jax.Array) -> Quantized:
    """`value`, coded and sharded as `old`. A hash of `counters` rounds it."""
    (codes, scales), structure = jax.tree.flatten(old)
    value = jax.lax.stop_gradient(value).astype(jnp.float32)
    length = codes.shape[-1] // scales.shape[-1]
    new_scales = int8_codec.scales_of(_in_blocks(value, length))
    bits = rounding.random_bits(value.shape, *counters)
    new_codes = int8_codec.encode(value, _for_each(new_scales, value), bits, codes.dtype)
    return jax.tree.unflatten(
        structure, (sharding.like(new_codes, codes), sharding.like(new_scales, scales))
    )


def floored(squares: jax.Array) -> jax.Array:
    """A second moment that is safe to divide an int8 first moment by.

    The first rounds an entry that is tiny beside its neighbours up to its least level, so the
    second must not be tinier. One in int8 has such a floor by itself.
    """
    length = int8_codec.block_length(squares.shape)
    if length is None:
        return squares
    peaks = jnp.max(_in_blocks(jax.lax.stop_gradient(squares), length), -1)
    return jnp.maximum(squares, int8_codec.LEAST_LEVEL**2 * _for_each(peaks, squares))


def fits(stored: Quantized) -> bool:
    """Whether there is a whole number of codes for each scale."""
    codes, scales = map(jnp.shape, jax.tree.leaves(stored))
    if not scales or codes[:-1] != scales[:-1]:
        return False
    return math.gcd(codes[-1], scales[-1]) == scales[-1]


def _in_blocks(array: jax.Array, length: int) -> jax.Array:
    shape = (*array.shape[:-1], array.shape[-1] // length, length)
    given = jax.typeof(array).sharding
    if not any(given.spec):
        return array.reshape(shape)
    *leading, last = given.spec
    devices = array.shape[-1] // given.shard_shape(array.shape)[-1]
    # If a block would lie on two devices, that axis is gathered.
    spec = PartitionSpec(*leading, None if shape[-2] % devices else last, None)
    return jax.lax.reshape(array, shape, out_sharding=given.update(spec=spec))


def _for_each(by_block: jax.Array, like: jax.Array) -> jax.Array:
    """A number for each entry of `like`, from one for each block.

    The codes themselves are never reshaped, or XLA could not write the new ones over the old. The
    length of a block is read off the shapes, which inside a `shard_map` are those of one part.
    """
    given = jax.typeof(like).sharding
    length = like.shape[-1] // by_block.shape[-1]
    spread = jax.lax.broadcast_in_dim(by_block, (*by_block.shape, length), range(by_block.ndim))
    return jax.lax.reshape(spread, like.shape, out_sharding=given if any(given.spec) else None)
