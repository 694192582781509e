"""Sends the matrices to one transformation and the other leaves to another."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, init_context, leaves, paths, protocol
from optim_transforms._core.matrix import Matrices
from optim_transforms._core.routing.find import Routing, check_overrides, route
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation

Recipe = Callable[[Matrices], AnyTransformation]


def matrices_or_fallback(
    overrides: Routing | None, recipe: Recipe, fallback: AnyTransformation
) -> Transformation:
    """An `optax.partition` by `find_matrices`."""

    def partition(tree: PyTree, matrices: Matrices) -> AnyTransformation:
        names, _, structure = paths.flatten_with_names(tree)
        labels = structure.unflatten("matrices" if n in matrices else "fallback" for n in names)
        # Labels shaped like an Equinox module can be called, so they go in behind a function.
        return optax.partition(
            {"matrices": recipe(matrices), "fallback": fallback}, lambda _: labels
        )

    return _routed(overrides, partition, by_role=True)


def all_matrices(overrides: Routing | None, recipe: Recipe) -> Transformation:
    """Takes every leaf of rank 2 as a matrix, and refuses what is no matrix, as PyTorch does."""

    def whole(tree: PyTree, matrices: Matrices) -> AnyTransformation:
        for name, leaf in paths.named_leaves(tree).items():
            if dtypes.is_floating(leaf) and name not in matrices:
                raise ValueError(
                    f"{paths.label(name)}, of shape {jnp.shape(leaf)}, is not a matrix, and "
                    "PyTorch's Muon has no fallback. Give it to another optimizer with "
                    "optax.partition, or use ot.muon."
                )
        return recipe(matrices)

    return _routed(overrides, whole, by_role=False)


def _routed(
    overrides: Routing | None,
    build: Callable[[PyTree, Matrices], AnyTransformation],
    *,
    by_role: bool,
) -> Transformation:
    """Builds the blocks from the routing of the whole tree, at each call.

    They could not find it themselves: their part of a partition lacks the biases that tell a
    convolution from a stack.
    """
    check_overrides(overrides)
    build({}, {})  # checks the blocks' arguments now

    def blocks(tree: PyTree, routing: Routing) -> AnyTransformation:
        return build(tree, {name: matrix for name, matrix in routing.items() if matrix})

    def init(params: PyTree) -> Any:
        routing = route(params, overrides, by_role=by_role)
        init_context.announce("routing", routing)
        return blocks(params, routing).init(params)

    def update(
        updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        routing = route(updates if params is None else params, overrides, by_role=by_role)
        # A leaf that does not train is None in the updates, and Optax's blocks need the same here.
        floating = leaves.map_floating(lambda param: param, params)
        return blocks(updates, routing).update(updates, state, floating, **extra)

    return protocol.transformation(init, update)
