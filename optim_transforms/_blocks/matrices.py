"""Blocks that treat a leaf as a batch of matrices."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._blocks import rules
from optim_transforms._core import init_context, leaves, paths, protocol, sharding
from optim_transforms._core import matrix as layouts
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.routing.find import Routing, check_overrides, find_matrices
from optim_transforms._core.settings import Setting
from optim_transforms._core.types import PyTree, Transformation
from optim_transforms._numerics import elementwise
from optim_transforms._numerics.coefficients import Table, as_table
from optim_transforms._numerics.distribution import orthogonalize_all

Matrices = dict[str, Matrix]

# Adam's updates have about this RMS, so its rate and weight decay carry over.
ADAM_RMS = 0.2

SCALINGS: dict[str, Callable[[int, int], float]] = {
    "match_adamw": lambda inputs, outputs: ADAM_RMS * math.sqrt(max(inputs, outputs)),
    "width": lambda inputs, outputs: math.sqrt(max(1, outputs / max(inputs, 1))),
}


def orthogonalize(*, coefficients: Any = None, matrices: Routing | None = None) -> Transformation:
    """Moves the singular values of each matrix close to 1, by the Newton-Schulz iteration.

    From X = N/‖N‖, each row (a, b, c) sets A = XXᵀ and X ← aX + (bA + cA²)X. The result ignores
    the scale of N, and 0 gives 0. Leaves that are not matrices pass through. On a mesh, each
    device takes a share of whole matrices.

    Args:
        coefficients: One row (a, b, c) for each iteration, such as `polar_express()`. The default
            is five rows of (3.4445, -4.7750, 2.0315), which send [0.01, 1] to [0.68, 1.14].
        matrices: Overrides for `find_matrices`.

    Examples:
        >>> tx, grads = ot.orthogonalize(), jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [0.7 0.7]
    """
    check_overrides(matrices)
    block = orthogonalize_routed(
        lambda tree: find_matrices(tree, matrices), as_table("coefficients", coefficients)
    )

    def init(params: PyTree) -> Any:
        init_context.announce("routing", find_matrices(params, matrices))
        return block.init(params)

    return block._replace(init=init)


def orthogonalize_routed(
    route: Callable[[PyTree], Routing], table: Table, least_norm: Setting | None = None
) -> Transformation:
    """`orthogonalize` for the matrices that `route` finds in the parameters."""

    def on_trees(updates: PyTree, params: PyTree, step: jax.Array) -> PyTree:
        routing = route(updates if params is None else params)
        working = leaves.map_leaves(lambda leaf: leaf.update, updates, params)
        arrays = {name: x for name, x in paths.named_leaves(working).items() if routing.get(name)}
        results = orthogonalize_all(
            list(arrays.values()),
            None if least_norm is None else jnp.asarray(least_norm(step), float),
            tuple(routing[name] for name in arrays),
            table,
        )
        return paths.replace_leaves(working, dict(zip(arrays, results, strict=True)))

    return rules.stepped(on_trees, *filter(None, [least_norm]))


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
        return ADAM_RMS * elementwise.divide(x, elementwise.root(mean_square))

    return _per_matrix(matrices, rescale)


def per_neuron(matrices: Matrices, statistic: Transformation) -> Transformation:
    """Runs `statistic` on each output neuron's RMS. The input axes are kept, with length 1."""

    def rms(tree: PyTree) -> PyTree:
        return leaves.map_leaves(
            lambda leaf: elementwise.root(_mean_square(leaf.update, matrices[leaf.name].inputs)),
            tree,
        )

    return protocol.transformation(
        lambda params: statistic.init(rms(params)),
        lambda updates, state, params, extra: statistic.update(rms(updates), state, **extra),
    )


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
