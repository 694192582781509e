"""How to read an array as a batch of matrices."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optim_transforms._core import checks, paths


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Says which axes of a parameter are a layer's inputs and which are its outputs.

    Any other axes are a batch of matrices, each of which Muon treats on its own.

    Args:
        inputs: The axes that join into the inputs. Negative ones count from the end.
        outputs: The axes that join into the outputs.
        blocks: Cuts the outputs into this many equal matrices: 3 for a fused query, key and
            value, 2 for a gated MLP.

    Examples:
        >>> ot.Matrix(inputs=(1,), outputs=(2,))  # (experts, inputs, outputs)
        Matrix(inputs=(1,), outputs=(2,), blocks=1)
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    blocks: int = 1

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs"):
            axes = getattr(self, name)
            is_sequence = isinstance(axes, Sequence) and len(axes) > 0
            if not is_sequence or not all(hasattr(axis, "__index__") for axis in axes):
                raise ValueError(f"{name} must be a tuple of axes, such as (0,), got {axes!r}")
            object.__setattr__(self, name, tuple(map(int, axes)))
        checks.integer("blocks", self.blocks, least=1)


Matrices = dict[str, Matrix]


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


def to_stack(array: jax.Array, matrix: Matrix) -> jax.Array:
    """`array`, which is not empty, with the axes (matrices, inputs, outputs)."""
    inputs, outputs = sides(matrix, array.shape)
    cut = jnp.transpose(array, _order(matrix, array.ndim)).reshape(
        -1, inputs, matrix.blocks, outputs
    )
    return jnp.swapaxes(cut, 1, 2).reshape(-1, inputs, outputs)


def from_stack(stack: jax.Array, matrix: Matrix, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `to_stack` for an array of `shape`."""
    order = _order(matrix, len(shape))
    joined = jnp.swapaxes(stack.reshape(-1, matrix.blocks, *stack.shape[1:]), 1, 2)
    ordered = joined.reshape([shape[axis] for axis in order])
    return jnp.transpose(ordered, [order.index(axis) for axis in range(len(shape))])


def _order(matrix: Matrix, rank: int) -> list[int]:
    named = [axis % rank for axis in matrix.inputs + matrix.outputs]
    return [axis for axis in range(rank) if axis not in named] + named
