"""Fills a new optimizer's state from saved buffers, and sets its counters and other scalars."""

import collections
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import init_context, leaves, paths, states
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._tools import anatomy
from optim_transforms._tools.anatomy import Node
from optim_transforms._tools.matching import Saved, match

# These follow from the step and the settings, and no setting is read back from a state. The
# exception is the weight of a carried average, where the old state has it.
_REBUILT = {*anatomy.COUNTERS, "weight", "reach", "hyperparams"}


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
    sources = match(root, list(saved), required, remedy)
    twins, weights = _twins(root, old), _carried_weights(root, old, sources)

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
        if not node.shared or (taken := _steps_behind(node, sources, twins, step)) is None:
            return fields
        shared = scalars_at(taken)[node] | {n: taken for n in anatomy.COUNTERS if n in node.shared}
        origin = sources[node][0].node if sources[node] else twins.get(node)
        if origin is not None and origin.kind == node.kind:
            shared |= {name: value for name, value in origin.shared.items() if name not in _REBUILT}
        if node in weights:
            shared["weight"] = weights[node]
        for name in shared.keys() & node.shared.keys():
            targets, structure = jax.tree.flatten(node.shared[name])
            values = map(_like, jax.tree.leaves(shared[name]), targets)
            fields[name] = jax.tree.unflatten(structure, values)
        return fields

    return root.rebuild(new_fields)


def _steps_behind(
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


def _twins(new: Node, old: Node | None) -> dict[Node, Node]:
    """Pairs the blocks whose class occurs once in each state."""

    def unique(root: Node) -> dict[str, Node]:
        counts = collections.Counter(node.kind for node in root.walk())
        return {node.kind: node for node in root.walk() if counts[node.kind] == 1}

    olds = {} if old is None else unique(old)
    return {node: olds[kind] for kind, node in unique(new).items() if kind in olds}


def _carried_weights(
    new: Node, old: Node | None, sources: dict[Node, list[Saved]]
) -> dict[Node, Any]:
    """The old weight for each bias correction of a carried average. It knows the old decays."""
    known = {} if old is None else {average: node for node, average in _corrections(old)}
    return {
        node: known[origin].shared["weight"]
        for node, average in _corrections(new)
        if sources[average] and (origin := sources[average][0].node) in known
    }


def _corrections(root: Node) -> Iterator[tuple[Node, Node]]:
    """Each bias correction, with the moving average that runs last before it."""
    average = None
    for node in root.walk():
        if isinstance(node.value, states.FirstMomentState | states.SecondMomentState):
            average = node
        elif isinstance(node.value, states.BiasCorrectionState) and average is not None:
            yield node, average
            average = None


def _like(value: Any, target: Any) -> jax.Array:
    """`value`, typed and placed as `target`; a copy, so that either state may be donated."""
    array = jnp.array(value, target.dtype)
    return jax.device_put(array, target.sharding) if getattr(target, "committed", False) else array
