"""How to read an array as a batch of matrices.

A leaf with unequal blocks is first cut into pieces, one for each block. Any other is one piece.
The functions that speak of one size of matrix take a piece.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from optim_transforms._core import paths
from optim_transforms._core.matrix import Matrix


def check_fits(matrix: Matrix, name: str, shape: tuple[int, ...], argument: str) -> None:
    """Refuses a `matrix` that does not describe an array of `shape`."""
    axes = matrix.inputs + matrix.outputs
    rank = len(shape)
    outside = [axis for axis in axes if not -rank <= axis < rank]
    if outside:
        fault = f"it has no axis {outside[0]}"
    elif len({axis % rank for axis in axes}) < len(axes):
        fault = "an axis is named twice"
    else:
        outputs = math.prod(shape[axis] for axis in matrix.outputs)
        blocks = matrix.blocks
        divides = outputs == sum(blocks) if isinstance(blocks, tuple) else outputs % blocks == 0
        if divides:
            return
        fault = f"its {outputs} outputs do not divide into {blocks} blocks"
    raise ValueError(
        f"{paths.label(name)} has shape {shape}, which does not fit {matrix}: {fault}. Correct "
        f"its entry in {argument}=."
    )


def is_uneven(matrix: Matrix) -> bool:
    """Whether the blocks are given by their sizes."""
    return isinstance(matrix.blocks, tuple)


def pieces(matrix: Matrix, shape: tuple[int, ...]) -> list[tuple[Matrix, tuple[int, ...]]]:
    """The axes and the shape of each array that `cut` gives."""
    if not isinstance(matrix.blocks, tuple):
        return [(matrix, shape)]
    whole = dataclasses.replace(matrix, blocks=1)
    batch = batch_shape(whole, shape)[:-1]
    inputs = sides(whole, shape)[0]
    return [(Matrix((-2,), (-1,)), (*batch, inputs, size)) for size in matrix.blocks]


def cut(array: jax.Array, matrix: Matrix) -> Sequence[jax.Array]:
    """The pieces of `array`."""
    if not isinstance(matrix.blocks, tuple):
        return [array]
    whole = to_matrices(array, dataclasses.replace(matrix, blocks=1))[..., 0, :, :]
    return jax.lax.split(whole, matrix.blocks, axis=whole.ndim - 1)


def join(parts: Sequence[jax.Array], matrix: Matrix, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `cut` for an array of `shape`."""
    if not is_uneven(matrix):
        return parts[0]
    whole = jnp.concatenate(parts, -1)[..., None, :, :]
    return from_matrices(whole, dataclasses.replace(matrix, blocks=1), shape)


def map_stacks(
    function: Callable[[jax.Array], jax.Array], array: jax.Array, matrix: Matrix
) -> jax.Array:
    """Runs `function` on each piece of `array`, as (matrices, inputs, outputs)."""
    pairs = zip(cut(array, matrix), pieces(matrix, array.shape), strict=True)
    parts = [from_stack(function(to_stack(x, own)), own, shape) for x, (own, shape) in pairs]
    return join(parts, matrix, array.shape)


def sides(matrix: Matrix, shape: tuple[int, ...]) -> tuple[int, int]:
    """The number of inputs and of outputs of each matrix."""
    inputs = math.prod(shape[axis] for axis in matrix.inputs)
    outputs = math.prod(shape[axis] for axis in matrix.outputs)
    return inputs, outputs // _count(matrix)


def batch_axes(matrix: Matrix, rank: int) -> list[int]:
    """The axes that `matrix` does not name."""
    named = {axis % rank for axis in matrix.inputs + matrix.outputs}
    return [axis for axis in range(rank) if axis not in named]


def batch_shape(matrix: Matrix, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The lengths of the batch axes, and then the number of blocks."""
    return (*(shape[axis] for axis in batch_axes(matrix, len(shape))), _count(matrix))


def to_matrices(array: jax.Array, matrix: Matrix) -> jax.Array:
    """`array` with the axes (batch axes.., blocks, inputs, outputs)."""
    inputs, outputs = sides(matrix, array.shape)
    *batch, blocks = batch_shape(matrix, array.shape)
    ordered = jnp.transpose(array, _order(matrix, array.ndim))
    apart = ordered.reshape(*batch, inputs, blocks, outputs)
    return jnp.swapaxes(apart, -3, -2)


def from_matrices(matrices: jax.Array, matrix: Matrix, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `to_matrices` for an array of `shape`."""
    order = _order(matrix, len(shape))
    ordered = jnp.swapaxes(matrices, -3, -2).reshape([shape[axis] for axis in order])
    return jnp.transpose(ordered, [order.index(axis) for axis in range(len(shape))])


def to_stack(array: jax.Array, matrix: Matrix) -> jax.Array:
    """`array`, which is not empty, with the axes (matrices, inputs, outputs)."""
    return to_matrices(array, matrix).reshape(-1, *sides(matrix, array.shape))


def from_stack(stack: jax.Array, matrix: Matrix, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `to_stack` for an array of `shape`."""
    matrices = stack.reshape(*batch_shape(matrix, shape), *stack.shape[1:])
    return from_matrices(matrices, matrix, shape)


def _count(piece: Matrix) -> int:
    assert not isinstance(piece.blocks, tuple)
    return piece.blocks


def _order(matrix: Matrix, rank: int) -> list[int]:
    return batch_axes(matrix, rank) + [axis % rank for axis in matrix.inputs + matrix.outputs]
