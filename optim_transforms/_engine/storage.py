"""How a buffer is kept: its shape, dtype, first value and place, and the rounding into it."""

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks, dtypes, paths, states
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import Quantized
from optim_transforms._core.types import DType, PyTree
from optim_transforms._engine import int8_storage, sharding
from optim_transforms._engine.declaration import Buffer, Declaration, Shape
from optim_transforms._engine.leaves import shape_of
from optim_transforms._numerics import int8_codec, rounding
from optim_transforms._routing import axes


def is_in_pieces(block: Declaration, name: str, matrix: Matrix | None) -> bool:
    """Whether a buffer is a tuple, with an array for each of its leaf's unequal blocks."""
    has_own_shape = block.per_matrix and block.buffers[name].shape is not None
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
    if own is None or matrix is None or not block.per_matrix:
        return own
    return (*axes.batch_shape(matrix, leaf), *own)


def shared_axes(
    block: Declaration, name: str, leaf: Shape, matrix: Matrix | None
) -> dict[int, int]:
    """Maps each axis along which a buffer is sharded like its leaf to that axis of the leaf."""
    if matrix and block.per_matrix and block.buffers[name].shape is not None:
        return dict(enumerate(axes.batch_axes(matrix, len(leaf))))
    shape = stored_shape(block, name, leaf, matrix) or ()
    pairs = list(zip(shape, leaf, strict=False))
    if len(shape) != len(leaf) or any(own not in (1, other) for own, other in pairs):
        return {}
    return {axis: axis for axis, (own, other) in enumerate(pairs) if own == other}


def create(block: Declaration, name: str, param: Any, matrix: Any) -> PyTree:
    """A parameter's new buffer, on that parameter's devices."""
    if not dtypes.is_floating(param):
        return None
    buffer = block.buffers[name]
    leaf = jnp.shape(param)

    def array(matrix_here: Matrix | None, leaf_here: Shape) -> PyTree:
        shape = stored_shape(block, name, leaf_here, matrix_here)
        if shape is None:
            return None
        dtype = dtype_for(buffer, param)
        value = buffer.initial
        if isinstance(value, Setting):
            value = value.at_start()
        elif callable(value):
            value = _first_array(block, name, leaf_here, matrix_here).astype(dtype)
        if buffer.shape is None and not jnp.ndim(value):
            full = sharding.full_like(param, value, dtype)
        else:
            full = sharding.full_along(
                param, shared_axes(block, name, leaf, matrix), shape, value, dtype
            )
        if not is_int8(buffer.dtype):
            return full
        return int8_storage.create(
            full, squares=buffer.squares, is_zero=isinstance(value, float) and value == 0
        )

    if is_in_pieces(block, name, matrix):
        return tuple(array(*piece) for piece in axes.pieces(matrix, leaf))
    return array(matrix, leaf)


def drop_boxes(block: Declaration, name: str, buffers: PyTree, params: PyTree) -> PyTree:
    """A Flax box holds its parameter's sharding, which an array of another shape cannot take."""
    declared = block.buffers[name]
    if declared.shape is None and not is_int8(declared.dtype):
        return buffers

    def unbox(param: Any, buffer: PyTree) -> PyTree:
        if not paths.is_box(param):
            return buffer
        ((_, content),), box = paths.children(buffer)
        is_array = isinstance(content, Quantized) or dtypes.is_floating(content)
        fits = is_array and shape_of(content) == jnp.shape(paths.unboxed(param))
        if declared.shape is not None and not (fits and block.routing is None):
            return content
        if isinstance(content, Quantized):
            return content._replace(codes=box.unflatten([content.codes]))
        return buffer

    def is_leaf(node: PyTree) -> bool:
        return node is None or paths.is_box(node)

    return jax.tree.map(unbox, params, buffers, is_leaf=is_leaf)


def is_int8(dtype: DType | None) -> bool:
    """Whether a buffer's dtype asks for `Quantized`."""
    return dtype is not None and jnp.dtype(dtype) == jnp.int8


def is_coded(stored: PyTree) -> bool:
    """Whether a buffer, or one of its pieces, is `Quantized`."""
    return any(getattr(x, "dtype", None) in (np.int8, np.uint8) for x in jax.tree.leaves(stored))


def by_leaf(state: PyTree, names: Collection[str]) -> dict[str, list[PyTree]]:
    """The buffers that our blocks in `state` keep for each of the leaves `names`."""
    held: dict[str, list[PyTree]] = {name: [] for name in names}
    for stage in paths.find(states.roles_of, state, nested=True):
        for tree in _buffer_trees(stage):
            leaf_names, buffers, _ = paths.flatten_to(tree, held)
            for name, buffer in zip(leaf_names, buffers, strict=True):
                if name in held and buffer is not None:
                    held[name].append(buffer)
    return held


def _buffer_trees(stage: PyTree) -> Iterator[PyTree]:
    for field, role in states.roles_of(stage).items():
        if role is states.Role.BUFFERS:
            yield getattr(stage, field)
        elif role is states.Role.BUFFER_GROUP:
            yield from getattr(stage, field).values()


def rounds(stored: PyTree) -> bool:
    """Whether writing to a buffer takes random bits."""
    return any(array.dtype.itemsize < 4 for array in jax.tree.leaves(stored))


def values(stored: PyTree) -> PyTree:
    """A buffer, with an array in place of each `Quantized`, where it can be computed with."""
    stored = sharding.fetched(stored)
    return map_arrays(lambda x: int8_storage.read(x) if isinstance(x, Quantized) else x, stored)


def map_arrays(function: Callable[..., Any], stored: PyTree, *others: Any) -> Any:
    """`jax.tree.map` over the pieces of a buffer, where a `Quantized` is one."""
    return jax.tree.map(function, stored, *others, is_leaf=lambda x: isinstance(x, Quantized))


def read(stored: jax.Array, buffer: Buffer, working: np.dtype) -> jax.Array:
    """A stored array in the dtype that the rule computes in."""
    return dtypes.as_array(stored, dtypes.real(working) if buffer.squares else working)


def write(value: jax.Array, old: PyTree, *counters: Any) -> PyTree:
    """`value`, typed and sharded as `old`. A hash of `counters` rounds it without bias."""
    if isinstance(old, Quantized):
        return int8_storage.write(value, old, *counters)
    if old.dtype == jnp.bfloat16:
        bits = rounding.random_bits(value.shape, *counters)
        value = rounding.round_stochastically(value.astype(jnp.float32), bits, jnp.bfloat16)
    return sharding.like(dtypes.as_array(value, old.dtype), old)


def dtype_for(buffer: Buffer, param: Any) -> np.dtype:
    """The dtype of `buffer` unless it is quantized. No complex one is narrower than complex64."""
    working = dtypes.working_dtype(param)
    requested = checks.buffer_dtype("dtype", buffer.dtype)
    precision = jnp.finfo(working if requested is None or is_int8(requested) else requested).dtype
    is_complex = dtypes.is_complex(param) and not buffer.squares
    return dtypes.wider(precision, jnp.complex64) if is_complex else precision


def check_dtype(buffer: Buffer, stored: PyTree, field: str, name: str) -> None:
    """Refuses a restored buffer whose dtype is not the one asked for, which it would overrule."""
    asked = checks.buffer_dtype("dtype", buffer.dtype)
    pieces = stored if type(stored) is tuple else (stored,)
    for piece in pieces:
        if piece is not None and not _has_dtype(piece, asked):
            held = "int8" if isinstance(piece, Quantized) else piece.dtype
            raise ValueError(
                f"The state holds {field!r} for {paths.label(name)} in {held}, but this optimizer "
                f"keeps it in {asked or 'at least float32'}. Convert the state with transfer_state."
            )


def _has_dtype(stored: PyTree, asked: np.dtype | None) -> bool:
    if isinstance(stored, Quantized):
        return is_int8(asked)
    if dtypes.is_complex(stored):
        return True  # which is never narrowed
    if is_int8(asked) and int8_codec.block_length(stored.shape) is not None:
        return False
    if asked is None or is_int8(asked):
        return not dtypes.is_half(stored)
    return dtypes.dtype_of(stored) == dtypes.real(asked)


def _shape_in_rule(block: Declaration, name: str, leaf: Shape, matrix: Matrix | None) -> Any:
    given = axes.sides(matrix, leaf) if matrix and block.per_matrix else leaf
    function = block.buffers[name].shape
    if function is None:
        return given
    shape = function(given, matrix) if matrix and not block.per_matrix else function(given)
    try:
        return None if shape is None else np.broadcast_shapes(tuple(map(operator.index, shape)))
    except (TypeError, ValueError):
        raise ValueError(
            f"The shape of the buffer {name!r} must be a tuple of lengths or None, got {shape!r}"
        ) from None


def _first_array(block: Declaration, name: str, leaf: Shape, matrix: Matrix | None) -> jax.Array:
    if matrix and block.per_matrix and axes.is_uneven(matrix):
        pieces = axes.pieces(matrix, leaf)
        return axes.join([_first_array(block, name, at, own) for own, at in pieces], matrix, leaf)
    buffer = block.buffers[name]
    own = _shape_in_rule(block, name, leaf, matrix)
    value = jnp.asarray(buffer.initial(own))
    if value.shape not in (own, ()):
        raise ValueError(
            f"The initial value of the buffer {name!r} must have shape {own}, got {value.shape}"
        )
    if matrix and block.per_matrix and buffer.shape is None:
        each = jnp.broadcast_to(value, (*axes.batch_shape(matrix, leaf), *own))
        return axes.from_matrices(each, matrix, leaf)
    return value
