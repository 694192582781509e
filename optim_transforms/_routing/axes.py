"""How to read an array as a batch of matrices."""

import math

import jax
import jax.numpy as jnp

from optim_transforms._core import paths
from optim_transforms._core.matrix import Matrix


def check_fits(matrix: Matrix, name: str, shape: tuple[int, ...]) -> None:
    """Refuses a `matrix` that does not describe an array of `shape`."""
    axes, rank = matrix.inputs + matrix.outputs, len(shape)
    if outside := [axis for axis in axes if not -rank <= axis < rank]:
        fault = f"it has no axis {outside[0]}"
    elif len({axis % rank for axis in axes}) < len(axes):
        fault = "an axis is named twice"
    elif (outputs := math.prod(shape[axis] for axis in matrix.outputs)) % matrix.blocks:
        fault = f"its {outputs} outputs do not divide into {matrix.blocks} blocks"
    else:
        return
    raise ValueError(
        f"{paths.label(name)} has shape {shape}, which does not fit {matrix}: {fault}. Correct "
        "its entry in matrices=."
    )


def sides(matrix: Matrix, shape: tuple[int, ...]) -> tuple[int, int]:
    """The number of inputs and of outputs of each matrix."""
    inputs, outputs = (
        math.prod(shape[a] for a in axes) for axes in (matrix.inputs, matrix.outputs)
    )
    return inputs, outputs // matrix.blocks


def batch_axes(matrix: Matrix, rank: int) -> list[int]:
    """The axes that `matrix` does not name."""
    named = {axis % rank for axis in matrix.inputs + matrix.outputs}
    return [axis for axis in range(rank) if axis not in named]


def batch_shape(matrix: Matrix, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The lengths of the batch axes, and then the number of blocks."""
    return (*(shape[axis] for axis in batch_axes(matrix, len(shape))), matrix.blocks)


def to_matrices(array: jax.Array, matrix: Matrix) -> jax.Array:
    """`array` with the axes (batch axes.., blocks, inputs, outputs)."""
    inputs, outputs = sides(matrix, array.shape)
    *batch, blocks = batch_shape(matrix, array.shape)
    cut = jnp.transpose(array, _order(matrix, array.ndim)).reshape(*batch, inputs, blocks, outputs)
    return jnp.swapaxes(cut, -3, -2)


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


def _order(matrix: Matrix, rank: int) -> list[int]:
    return batch_axes(matrix, rank) + [axis % rank for axis in matrix.inputs + matrix.outputs]
