"""Blocks that scale each matrix, or each of its neurons."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._blocks import rules
from optim_transforms._core import leaves, paths, protocol, sharding
from optim_transforms._core import matrix as layouts
from optim_transforms._core.matrix import Matrices, Matrix
from optim_transforms._core.types import PyTree, Transformation
from optim_transforms._numerics import elementwise

# Adam's updates have about this RMS, so its rate and weight decay carry over.
_ADAM_RMS = 0.2
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "match_adamw": lambda inputs, outputs: _ADAM_RMS * math.sqrt(max(inputs, outputs)),
    "width": lambda inputs, outputs: math.sqrt(max(1, outputs / max(inputs, 1))),
}


def scale_by_shape(matrices: Matrices, scaling: str) -> Transformation:
    """Multiplies each matrix by a factor from its numbers of inputs and outputs."""
    factor = SCALINGS[scaling]
    return _per_matrix(matrices, lambda x, matrix: factor(*layouts.sides(matrix, x.shape)) * x)


def scale_to_adam_rms(matrices: Matrices) -> Transformation:
    """Scales each matrix to the usual RMS of Adam's updates."""

    def rescale(x: jax.Array, matrix: Matrix) -> jax.Array:
        by_neuron = _mean_square(x, matrix.inputs)
        if matrix.blocks == 1 or not x.size:
            mean_square = _mean(by_neuron, matrix.outputs)
        else:
            stack = layouts.to_stack(sharding.replicated(by_neuron), matrix)
            by_block = jnp.broadcast_to(_mean(stack, (-1,)), stack.shape)
            mean_square = layouts.from_stack(by_block, matrix, by_neuron.shape)
        return _ADAM_RMS * elementwise.divide(x, elementwise.root(mean_square))

    return _per_matrix(matrices, rescale)


def per_neuron(matrices: Matrices, statistic: Transformation) -> Transformation:
    """Runs `statistic` on each output neuron's RMS. The input axes are kept, with length 1."""

    def rms(tree: PyTree) -> PyTree:
        def of_leaf(leaf: leaves.Leaf) -> jax.Array:
            return elementwise.root(_mean_square(leaf.update, matrices[leaf.name].inputs))

        # A Flax box holds its parameter's sharding, which an axis of length 1 cannot take.
        return paths.unboxed(leaves.map_leaves(of_leaf, tree))

    def update(
        updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        outputs, state = statistic.update(rms(updates), state, **extra)
        return jax.tree.unflatten(jax.tree.structure(updates), jax.tree.leaves(outputs)), state

    return protocol.transformation(lambda params: statistic.init(rms(params)), update)


def _per_matrix(matrices: Matrices, rule: Callable[..., jax.Array]) -> Transformation:
    return rules.stepped(
        lambda updates, params, step: leaves.map_leaves(
            lambda leaf: rule(leaf.update, matrices[leaf.name]), updates, params
        )
    )


def _mean_square(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return _mean(elementwise.abs_square(x), axes)


def _mean(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The mean, with 0 for none."""
    return jnp.sum(x, axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)
