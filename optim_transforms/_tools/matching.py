"""Pairs saved buffers with a new state's blocks, and refuses what would be lost or misread."""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from optim_transforms._core import paths, states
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
_VELOCITIES = (states.VelocityState, states.LookAheadVelocityState)


class Saved(NamedTuple):
    """One buffer of one parameter, with the steps behind it and, if known, its block."""

    field: str
    name: str
    array: Any
    step: int
    node: Node | None = None


def match(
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
