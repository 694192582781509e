"""The block that sends the matrices to one transformation and the other leaves to another."""

from collections.abc import Callable
from typing import Any

import optax

from optim_transforms._core import checks, paths
from optim_transforms._core.settings import Setting
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation
from optim_transforms._engine import introspection, leaves, protocol
from optim_transforms._engine.float32_chain import in_float32
from optim_transforms._engine.optimizer import optimizer_with_rate_inside
from optim_transforms._routing.find_matrices import finder
from optim_transforms._routing.tables import Routing


def route(
    on_matrices: Callable[[Routing], AnyTransformation],
    on_others: AnyTransformation,
    *,
    matrices: Routing | None = None,
    layout: str | None = None,
) -> Transformation:
    """Sends the leaves that `find_matrices` picks to one block, and the rest to another.

    It is a block, and so are both its sides: neither has a rate or a minus sign. The state is that
    of an `optax.partition` into `"matrices"` and `"fallback"`.

    Args:
        on_matrices: A function that takes the routing of the whole tree and returns the block for
            the matrices. Pass that routing on as `matrices=`: a side cannot find it again, because
            it does not see the biases that tell a convolution from a stack.
        on_others: The block for every other leaf.
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`.
        layout: As for `find_matrices`.

    Examples:
        >>> def on_matrices(found):
        ...     return optax.chain(ot.first_moment(0.95), ot.orthogonalize(matrices=found))
        >>> tx = ot.make_optimizer(1.0, ot.route(on_matrices, ot.scale_by_adam()))
        >>> params = {"kernel": jnp.eye(25), "bias": jnp.ones(25)}
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> print(f"{updates['kernel'][0, 0]:.1f} {updates['bias'][0]:.1f}")
        -0.7 -1.0
    """
    if not callable(on_matrices):
        raise ValueError(
            "on_matrices must be a function of the routing, such as lambda found: "
            f"orthogonalize(matrices=found), got a {type(on_matrices).__name__}"
        )
    checks.transformation("on_others", on_others)

    def partition(found: Routing) -> Transformation:
        checks.transformation("The result of on_matrices", block := on_matrices(dict(found)))

        def labels(tree: PyTree) -> PyTree:
            names, _, structure = paths.flatten_with_names(tree)
            return structure.unflatten("matrices" if found.get(n) else "fallback" for n in names)

        sides = {"matrices": in_float32(block), "fallback": in_float32(on_others)}
        tx = optax.partition(sides, labels)
        return tx._replace(init=lambda params: introspection.attach(tx.init(params), routing=found))

    routed = for_routing(finder(matrices, layout), partition)

    def update(
        updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        checks.state(state, optax.PartitionState)
        working = leaves.broadcast_nones(leaves.align(updates, params))
        return routed.update(working, state, params, **extra)

    return protocol.transformation(routed.init, update)


def for_routing(
    find: Callable[[PyTree], Routing], block_for: Callable[[Routing], Transformation]
) -> Transformation:
    """A block that can be built only once the matrices of the tree are known."""

    def update(updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]) -> Any:
        block = block_for(find(updates if params is None else params))
        # A leaf that does not train is None in the updates, and Optax's blocks need the same here.
        floating = leaves.map_floating(lambda param: param, params)
        return block.update(updates, state, floating, **extra)

    return protocol.transformation(lambda params: block_for(find(params)).init(params), update)


def matrix_optimizer(
    rate: Setting,
    on_matrices: Callable[[Routing], AnyTransformation],
    fallback: AnyTransformation,
    matrices: Routing | None,
    layout: str | None,
) -> Transformation:
    """An optimizer with two sides, each of which applies a learning rate itself."""
    checks.transformation("fallback", fallback)
    sides = route(on_matrices, fallback, matrices=matrices, layout=layout)
    return optimizer_with_rate_inside(rate, sides)
