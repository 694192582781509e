"""The block that sends the matrices to one transformation and the other leaves to another."""

from collections.abc import Callable
from typing import Any

import optax

from optim_transforms._core import checks, paths
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import OptimizerState
from optim_transforms._core.types import AnyTransformation, Extra, Mask, PyTree, Transformation
from optim_transforms._engine import introspection, leaves, masks, optimizer, protocol
from optim_transforms._engine.optimizer import in_float32, optimizer_with_rate_inside
from optim_transforms._routing import tables
from optim_transforms._routing.find_matrices import finder
from optim_transforms._routing.tables import Finder, Routing

BlockFor = Callable[[Routing, PyTree], AnyTransformation]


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

    def block_for(found: Routing, params: PyTree) -> AnyTransformation:
        block = on_matrices(dict(found))
        checks.transformation("The result of on_matrices", block)
        return block

    return _route(finder(matrices, layout), block_for, on_others)


def for_routing(find: Finder, block_for: BlockFor) -> Transformation:
    """A block that can be built only once the tree and its matrices are known."""

    def init(params: PyTree) -> PyTree:
        return block_for(find.in_init(params), params).init(params)

    def update(
        updates: PyTree, state: PyTree, params: PyTree, extra: Extra
    ) -> tuple[PyTree, PyTree]:
        model = updates if params is None else params
        block = block_for(find.in_update(model), model)
        # A leaf that does not train is None in the updates, and Optax's blocks need the same here.
        floating = leaves.map_floating(lambda param: param, params)
        return block.update(updates, state, floating, **extra)

    return protocol.transformation(init, update)


def matrix_optimizer(
    rate: Setting,
    on_matrices: Callable[[Routing, Transformation], AnyTransformation],
    fallback: AnyTransformation,
    *,
    decay_for: Callable[[Mask], Transformation],
    mask: Mask,
    matrices: Routing | None,
    layout: str | None,
) -> Transformation:
    """An optimizer with two sides, each of which applies a learning rate itself.

    `on_matrices` gets the routing, and the weight decay that `decay_for` makes of a mask.
    """
    decay_for(mask)  # checks the arguments

    def block_for(found: Routing, params: PyTree) -> AnyTransformation:
        # A side does not see the other's leaves, and a mask is written for the whole model.
        return on_matrices(found, decay_for(masks.resolved(mask, params)))

    find = finder(matrices, layout)

    def in_update(params: PyTree) -> Routing:
        # A table with matrices gives another state, so `init` must still give this one.
        tables.refuse_empty_trace(matrices)
        return find.in_update(params)

    sides = _route(find._replace(in_update=in_update), block_for, fallback)
    return optimizer_with_rate_inside(rate, sides)


def checked_fallback(fallback: AnyTransformation) -> Transformation:
    """A user's `fallback`, which is refused in `update` if it has no learning rate."""
    checks.transformation("fallback", fallback)
    stage = optax.with_extra_args_support(fallback)
    trial = optimizer.Trial(fallback)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        has_rate = paths.find(lambda node: isinstance(node, OptimizerState), state)
        if not has_rate and trial.sign(updates) > 0:
            raise ValueError(
                "fallback must be a complete optimizer, such as adam(1e-3), but it has no "
                "learning rate and no minus sign, so its parameters would ascend."
            )
        return stage.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(stage.init, update)


def _route(find: Finder, on_matrices: BlockFor, on_others: AnyTransformation) -> Transformation:
    def partition(found: Routing, params: PyTree) -> Transformation:
        def labels(tree: PyTree) -> PyTree:
            names, _, structure = paths.flatten_with_names(tree)
            return structure.unflatten("matrices" if found.get(n) else "fallback" for n in names)

        block = on_matrices(found, params)
        tx = optax.partition(
            {"matrices": in_float32(block), "fallback": in_float32(on_others)}, labels
        )
        return tx._replace(init=lambda params: introspection.attach(tx.init(params), routing=found))

    routed = for_routing(find, partition)

    def update(
        updates: PyTree, state: PyTree, params: PyTree, extra: Extra
    ) -> tuple[PyTree, PyTree]:
        checks.state(state, optax.PartitionState)
        working = leaves.broadcast_nones(leaves.align(updates, params))
        return routed.update(working, state, params, **extra)

    return protocol.transformation(routed.init, update)
