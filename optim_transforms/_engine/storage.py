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


def is_in_pieces(block: Declaration, name: str, matrix: Matrix | None) -> bool:
    """Whether a buffer is a tuple, with an array for each of its leaf's unequal blocks."""
    has_own_shape = block.unit is Unit.MATRIX and block.buffers[name].shape is not None
    return has_own_shape and matrix is not None and axes.is_uneven(matrix)


def stored_shape(block: Declaration, name: str, leaf: Shape, matrix: Any) -> Any:
    """The shape of a block's buffer for a leaf of that shape, a list of them, or `None`."""
    if is_in_pieces(block, name, matrix):
        return [stored_shape(block, name, shape, own) for own, shape in axes.pieces(matrix, leaf)]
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


def create(block: Declaration, name: str, param: Any, matrix: Any) -> Any:
    """A parameter's new buffer, on that parameter's devices."""
    if not dtypes.is_floating(param):
        return None
    buffer, leaf = block.buffers[name], jnp.shape(param)

    def array(matrix_here: Matrix | None, leaf_here: Shape) -> jax.Array | None:
        if (shape := stored_shape(block, name, leaf_here, matrix_here)) is None:
            return None
        dtype, value = dtype_for(buffer, param), buffer.initial
        if isinstance(value, Setting):
            value = value.at_start()
        elif callable(value):
            value = _first_array(block, name, leaf_here, matrix_here).astype(dtype)
        if buffer.shape is None and not jnp.ndim(value):
            return sharding.full_like(param, value, dtype)
        return sharding.full_along(
            param, shared_axes(block, name, leaf, matrix), shape, value, dtype
        )

    if is_in_pieces(block, name, matrix):
        return tuple(array(*piece) for piece in axes.pieces(matrix, leaf))
    return array(matrix, leaf)


def drop_boxes(block: Declaration, name: str, buffers: PyTree, params: PyTree) -> PyTree:
    """A Flax box holds its parameter's sharding, which a buffer of another shape cannot take."""
    if block.buffers[name].shape is None:
        return buffers

    def unbox(param: Any, buffer: Any) -> Any:
        content = paths.children(buffer)[0][0][1] if paths.is_box(param) else buffer
        fits = dtypes.is_floating(content) and content.shape == jnp.shape(paths.unboxed(param))
        return buffer if fits and block.routing is None else content

    def is_leaf(node: Any) -> bool:
        return node is None or paths.is_box(node)

    return jax.tree.map(unbox, params, buffers, is_leaf=is_leaf)


def rounds(stored: Any) -> bool:
    """Whether writing to a buffer takes random bits."""
    return any(map(dtypes.is_half, jax.tree.leaves(stored)))


def read(stored: jax.Array, buffer: Buffer, working: np.dtype) -> jax.Array:
    """A stored array in the dtype that the rule computes in."""
    return dtypes.as_array(stored, jnp.finfo(working).dtype if buffer.squares else working)


def write(value: jax.Array, old: jax.Array, *counters: Any) -> jax.Array:
    """`value`, typed and sharded as `old`. A hash of `counters` rounds bfloat16 without bias."""
    if old.dtype == jnp.bfloat16:
        bits = rounding.random_bits(value.shape, *counters)
        value = rounding.round_stochastically(value.astype(jnp.float32), bits, jnp.bfloat16)
    return sharding.like(dtypes.as_array(value, old.dtype), old)


def dtype_for(buffer: Buffer, param: Any) -> np.dtype:
    """The dtype in which `buffer` is kept. No complex dtype is narrower than complex64."""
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
    if matrix and block.unit is Unit.MATRIX and axes.is_uneven(matrix):
        pieces = axes.pieces(matrix, leaf)
        return axes.join([_first_array(block, name, at, own) for own, at in pieces], matrix, leaf)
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
