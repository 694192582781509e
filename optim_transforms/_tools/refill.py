"""Fills a new optimizer's state from saved buffers, and refuses what would be lost or misread."""

import collections
import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import init_context, leaves, paths, states
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._tools import anatomy
from optim_transforms._tools.anatomy import Node

# Without one of these, a state is that of another kind of optimizer.
STATISTICS = ("mu", "nu", "nu_max", "sum_of_squares")
# The classes of Optax whose buffers mean what ours of the same name mean.
_ALIKE = {
    "TraceState",
    "ScaleByAdamState",
    "ScaleByAmsgradState",
    "ScaleByRssState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
    "MuonState",
}
# These follow from the step and the settings, and no setting is read back from a state.
_REBUILT = {*anatomy.COUNTERS, "weight", "reach", "hyperparams"}
_VELOCITIES = (states.VelocityState, states.LookAheadVelocityState)


class Saved(NamedTuple):
    """One buffer of one parameter, with the steps behind it and, if known, its block."""

    field: str
    name: str
    array: Any
    step: int
    node: Node | None = None


def refill(
    tx: AnyTransformation,
    params: PyTree,
    saved: Iterable[Saved],
    step: int,
    *,
    required: Collection[str],
    old: Node | None = None,
    remedy: str = "",
) -> Any:
    """A state for `tx` that continues from `saved`.

    Args:
        tx: The new transformation.
        params: Its parameters.
        saved: The buffers to carry.
        step: The step of blocks that nothing else dates.
        required: Buffers that may start fresh only for parameters that are new.
        old: The old state, if it is one of JAX.
        remedy: Ends the error for a buffer that would be dropped.
    """
    root = anatomy.dissect(tx.init(params), params)
    sources = _match(root, list(saved), required, remedy)
    twins = _twins(root, old)

    @functools.cache
    def scalars_at(step: int) -> dict[Node, dict[str, Any]]:
        # Under jit the buffers, which are not returned, are never allocated.
        def scalars(arrays: dict[str, Any]) -> list[dict[str, Any]]:
            with init_context.starting_at(step):
                state = tx.init(paths.replace_leaves(params, arrays))
            return [node.shared for node in anatomy.dissect(state, params).walk()]

        values = jax.jit(scalars, keep_unused=True)(leaves.named_arrays(params))
        return dict(zip(root.walk(), values, strict=True))

    def new_fields(node: Node) -> dict[str, Any]:
        fields = {}
        for field in {source.field for source in sources[node]}:
            arrays = {s.name: s.array for s in sources[node] if s.field == field}
            carried = {name: _like(x, node.buffers[field][name]) for name, x in arrays.items()}
            fields[field] = paths.replace_leaves(getattr(node.value, field), carried)
        if not node.shared or (taken := _step_of(node, sources, twins, step)) is None:
            return fields
        shared = scalars_at(taken)[node] | {n: taken for n in anatomy.COUNTERS if n in node.shared}
        origin = sources[node][0].node if sources[node] else twins.get(node)
        if origin is not None and origin.kind == node.kind:
            shared |= {name: value for name, value in origin.shared.items() if name not in _REBUILT}
        for name in shared.keys() & node.shared.keys():
            targets, structure = jax.tree.flatten(node.shared[name])
            values = map(_like, jax.tree.leaves(shared[name]), targets)
            fields[name] = jax.tree.unflatten(structure, values)
        return fields

    return root.rebuild(new_fields)


def _step_of(
    node: Node, sources: dict[Node, list[Saved]], twins: dict[Node, Node], overall: int
) -> int | None:
    """The steps behind a node, or `None` if it starts fresh."""
    if node in twins and not node.buffers and (counters := twins[node].counters()):
        return counters[0]
    # A stage of Optax may correct its empty buffer's bias by its count.
    is_foreign = not hasattr(states, node.kind) and "mini_step" not in node.shared
    if is_foreign and node.buffers and not sources[node]:
        return None
    known = {source.name for taken in sources.values() for source in taken}
    for scope in node.lineage():
        if steps := [source.step for inner in scope.walk() for source in sources[inner]]:
            return max(steps)
        trained = {n for inner in scope.walk() for named in inner.buffers.values() for n in named}
        if known and trained and known.isdisjoint(trained):
            return None
    return overall


def _match(
    root: Node, saved: list[Saved], required: Collection[str], remedy: str
) -> dict[Node, list[Saved]]:
    """The saved buffers that each node takes. Buffers of one name pair up in chain order."""
    waiting = collections.defaultdict(list)
    for source in saved:
        waiting[source.field, source.name].append(source)
    known = {source.name for source in saved}
    sources: dict[Node, list[Saved]] = {node: [] for node in root.walk()}
    lacking = []
    for node in sources:
        for field, named in node.buffers.items():
            found = [waiting[field, name].pop(0) for name in named if waiting[field, name]]
            missing = sorted(named.keys() - {source.name for source in found})
            if found:
                _check_block(node, found, missing)
            elif field in required and (not known or known.intersection(missing)):
                lacking.append((field, min(known.intersection(missing) or missing)))
            sources[node] += found
    if lacking:
        field, name = lacking[0]
        raise ValueError(
            f"The old state has no {field!r} for {paths.label(name)}, so it belongs to another "
            "kind of optimizer. Use the same kind, or start afresh with tx.init(params)."
        )
    if dropped := [source for queue in waiting.values() for source in queue]:
        raise ValueError(
            f"The old state's {dropped[0].field!r} for {paths.label(dropped[0].name)} would be "
            f"dropped: the new optimizer keeps no such buffer. {remedy}"
        )
    return sources


def _check_block(node: Node, found: list[Saved], missing: list[str]) -> None:
    first = found[0]
    apart = "Leaves of one block share its step count: give it an optax.partition of its own."
    if missing:
        raise ValueError(
            f"The old state has {first.field!r} for {paths.label(first.name)} but not for "
            f"{paths.label(missing[0])}, which is missing or new. {apart}"
        )
    for source in found:
        where, shape = paths.label(source.name), jnp.shape(node.buffers[source.field][source.name])
        if jnp.shape(source.array) != shape:
            raise ValueError(
                f"The old state's {source.field!r} for {where} has shape "
                f"{jnp.shape(source.array)}, but the new one needs {shape}."
            )
        if source.step != first.step:
            raise ValueError(
                f"{paths.label(first.name)} has taken {first.step} steps and {where} has taken "
                f"{source.step}. {apart}"
            )
    for origin in {source.node for source in found}:
        _check_meaning(node, origin, first.field)


def _check_meaning(node: Node, origin: Node | None, field: str) -> None:
    if origin is not None and origin.kind != node.kind:
        for side in (origin, node):
            if side.kind not in _ALIKE and not hasattr(states, side.kind):
                raise ValueError(
                    f"{field!r} of {origin.kind} and of {node.kind} are different quantities: the "
                    "old state is that of another kind of optimizer."
                )
    if field == "trace" and _includes_rate(node) != (origin is not None and _includes_rate(origin)):
        inside = "new" if _includes_rate(node) else "old"
        raise ValueError(
            f"The {inside} optimizer's momentum ('trace') includes the learning rate, as in "
            "heavy_ball and rmsprop, and the other's does not, as in sgd. They cannot be "
            "exchanged: continue with an optimizer of the same kind."
        )


def _includes_rate(node: Node) -> bool:
    """Whether a momentum comes after the learning rate."""
    if isinstance(node.value, _VELOCITIES):
        return True
    if any(isinstance(above.value, states.OptimizerState) for above in node.lineage()):
        return False
    # In Optax only the place in the chain tells, and the stage of a constant rate has no state.
    rates = (optax.EmptyState, optax.ScaleByScheduleState)
    for stage in node.lineage():
        if stage.parent is None or type(stage.parent.value) is not tuple:
            break
        siblings = stage.parent.children
        index = siblings.index(stage)
        before = [n.value for sibling in siblings[:index] for n in sibling.walk()]
        after = [n.value for sibling in siblings[index + 1 :] for n in sibling.walk()]
        if any(isinstance(value, optax.ScaleByScheduleState) for value in before):
            return not any(isinstance(value, optax.ScaleByScheduleState) for value in after)
        if any(isinstance(value, rates) for value in after):
            return False
        if any(isinstance(value, (*rates, states.OptimizerState)) for value in before):
            return True
    return False


def _twins(new: Node, old: Node | None) -> dict[Node, Node]:
    """Pairs the blocks whose class occurs once in each state."""

    def unique(root: Node) -> dict[str, Node]:
        counts = collections.Counter(node.kind for node in root.walk())
        return {node.kind: node for node in root.walk() if counts[node.kind] == 1}

    olds = {} if old is None else unique(old)
    return {node: olds[kind] for kind, node in unique(new).items() if kind in olds}


def _like(value: Any, target: Any) -> jax.Array:
    """`value`, typed and placed as `target`; a copy, so that either state may be donated."""
    array = jnp.array(value, target.dtype)
    return jax.device_put(array, target.sharding) if getattr(target, "committed", False) else array
