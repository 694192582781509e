"""How a buffer is kept: its shape, dtype, first value and place, and the rounding into it."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.settings import Setting
from optim_transforms._core.types import PyTree
from optim_transforms._engine import sharding
from optim_transforms._engine.declaration import Buffer, Declaration, Shape, Unit
from optim_transforms._numerics import rounding
from optim_transforms._routing import axes


def stored_shape(block: Declaration, name: str, leaf: Shape, matrix: Matrix | None) -> Shape | None:
    """The shape of a block's buffer for a leaf of that shape, or `None` if the leaf has none."""
    if block.routing is not None and matrix is None:
        return None
    if block.buffers[name].shape is None:
        return leaf
    own = _shape_in_rule(block, name, leaf, matrix)
    if own is None or matrix is None or block.unit is Unit.LEAF:
        return own
    return (*axes.batch_shape(matrix, leaf), *own)


def shared_axes(
    block: Declaration, name: str, leaf: Shape, matrix: Matrix | None
) -> dict[int, int]:
    """Maps each axis along which a buffer is sharded like its leaf to that axis of the leaf."""
    if matrix and block.unit is Unit.MATRIX and block.buffers[name].shape is not None:
        return dict(enumerate(axes.batch_axes(matrix, len(leaf))))
    shape = stored_shape(block, name, leaf, matrix) or ()
    pairs = list(zip(shape, leaf, strict=False))
    if len(shape) != len(leaf) or any(own not in (1, other) for own, other in pairs):
        return {}
    return {axis: axis for axis, (own, other) in enumerate(pairs) if own == other}


def create(block: Declaration, name: str, param: Any, matrix: Matrix | None) -> jax.Array | None:
    """A parameter's new buffer, on that parameter's devices."""
    if not dtypes.is_floating(param):
        return None
    buffer, leaf = block.buffers[name], jnp.shape(param)
    if (shape := stored_shape(block, name, leaf, matrix)) is None:
        return None
    dtype, value = _dtype(buffer, param), buffer.initial
    if isinstance(value, Setting):
        value = value.at_start()
    elif callable(value):
        value = _first_array(block, name, leaf, matrix).astype(dtype)
    if buffer.shape is None and not jnp.ndim(value):
        return sharding.full_like(param, value, dtype)
    return sharding.full_along(param, shared_axes(block, name, leaf, matrix), shape, value, dtype)


def drop_boxes(block: Declaration, name: str, buffers: PyTree, params: PyTree) -> PyTree:
    """A Flax box holds its parameter's sharding, which a buffer of another shape cannot take."""
    if block.buffers[name].shape is None:
        return buffers

    def unbox(buffer: Any, param: Any) -> Any:
        content = paths.unboxed(buffer)
        fits = dtypes.is_floating(content) and content.shape == jnp.shape(paths.unboxed(param))
        return buffer if fits and block.routing is None else content

    return jax.tree.map(unbox, buffers, params, is_leaf=lambda x: x is None or paths.is_box(x))


def read(stored: jax.Array, buffer: Buffer, working: np.dtype) -> jax.Array:
    """A stored array in the dtype that the rule computes in."""
    return dtypes.as_array(stored, jnp.finfo(working).dtype if buffer.squares else working)


def write(value: jax.Array, old: jax.Array, *counters: Any) -> jax.Array:
    """`value`, typed and sharded as `old`. A hash of `counters` rounds bfloat16 without bias."""
    if old.dtype == jnp.bfloat16:
        bits = rounding.random_bits(value.shape, *counters)
        value = rounding.round_stochastically(value.astype(jnp.float32), bits, jnp.bfloat16)
    return sharding.like(dtypes.as_array(value, old.dtype), old)


def _dtype(buffer: Buffer, param: Any) -> np.dtype:
    """No complex dtype is narrower than complex64."""
    working, requested = dtypes.working_dtype(param), checks.buffer_dtype("dtype", buffer.dtype)
    precision = jnp.finfo(working if requested is None else requested).dtype
    is_complex = dtypes.is_complex(param) and not buffer.squares
    return dtypes.wider(precision, jnp.complex64) if is_complex else precision


def _shape_in_rule(block: Declaration, name: str, leaf: Shape, matrix: Matrix | None) -> Any:
    given = axes.sides(matrix, leaf) if matrix and block.unit is Unit.MATRIX else leaf
    if (function := block.buffers[name].shape) is None:
        return given
    shape = function(given, matrix) if matrix and block.unit is Unit.LEAF else function(given)
    try:
        return None if shape is None else np.broadcast_shapes(tuple(map(operator.index, shape)))
    except (TypeError, ValueError):
        raise ValueError(
            f"The shape of the buffer {name!r} must be a tuple of lengths or None, got {shape!r}"
        ) from None


def _first_array(block: Declaration, name: str, leaf: Shape, matrix: Matrix | None) -> jax.Array:
    buffer, own = block.buffers[name], _shape_in_rule(block, name, leaf, matrix)
    value = jnp.asarray(buffer.initial(own))
    if value.shape not in (own, ()):
        raise ValueError(
            f"The initial value of the buffer {name!r} must have shape {own}, got {value.shape}"
        )
    if matrix and block.unit is Unit.MATRIX and buffer.shape is None:
        each = jnp.broadcast_to(value, (*axes.batch_shape(matrix, leaf), *own))
        return axes.from_matrices(each, matrix, leaf)
    return value
