"""Sends the matrices to one transformation and the other leaves to another."""

from collections.abc import Callable
from typing import Any

import optax

from optim_transforms._blocks.matrices import Matrices
from optim_transforms._core import init_context, paths, protocol
from optim_transforms._core.routing.find import Routing
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation


def routed(
    route: Callable[[PyTree], Routing],
    for_matrices: Callable[[Matrices], AnyTransformation],
    fallback: AnyTransformation,
) -> Transformation:
    """An `optax.partition` by `route`.

    The matrices' blocks are built from the routing of the whole tree, because their own part of it
    lacks the biases that tell a convolution from a stack.
    """
    for_matrices({})  # checks the blocks' arguments now

    def partition(tree: PyTree, routing: Routing) -> Transformation:
        matrices = {name: matrix for name, matrix in routing.items() if matrix is not None}
        names, _, structure = paths.flatten_with_names(tree)
        labels = structure.unflatten("matrices" if n in matrices else "fallback" for n in names)
        # Labels shaped like an Equinox module can be called, so they go in behind a function.
        return optax.partition(
            {"matrices": for_matrices(matrices), "fallback": fallback}, lambda _: labels
        )

    def init(params: PyTree) -> Any:
        routing = route(params)
        init_context.announce("routing", routing)
        return partition(params, routing).init(params)

    def update(
        updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        routing = route(updates if params is None else params)
        return partition(updates, routing).update(updates, state, params, **extra)

    return protocol.transformation(init, update)
