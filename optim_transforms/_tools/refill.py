"""Fills a new optimizer's state from saved buffers, and sets its counters and other scalars."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import paths
from optim_transforms._core.roles import Role
from optim_transforms._core.settings import Time
from optim_transforms._core.states import Quantized
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import storage
from optim_transforms._tools import anatomy, foreign, pairing
from optim_transforms._tools.anatomy import Node
from optim_transforms._tools.clocks import Clocks, counts, own_steps
from optim_transforms._tools.history import History
from optim_transforms._tools.pairing import Sources


def refill(
    tx: AnyTransformation,
    params: PyTree,
    history: History,
    remedy: str,
    also_required: Collection[str] = (),
) -> Any:
    """A state for `tx` that continues `history`.

    Args:
        tx: The new transformation.
        params: Its parameters.
        history: What to carry.
        remedy: Ends the error for something that would be dropped.
        also_required: Buffers, besides the statistics, that may start fresh only for new leaves.
    """
    root = anatomy.dissect(tx.init(params), params)
    declared = anatomy.trace_init(tx, params, lambda top: list(map(_statistics, top.walk())))
    statistics = dict(zip(root.walk(), declared, strict=True))
    required = {node: {*names, *also_required} for node, names in statistics.items()}
    taken = own_steps(history.old, anatomy.named_arrays(params))
    resting = {name for name, steps in taken.items() if steps == 0 and history.step}
    sources = pairing.assign_buffers(root, history.saved, required, resting, remedy)
    pairs = pairing.same_stages(root, history.old, sources)
    trained = {*history.idle, *(source.name for source in history.saved)}
    clocks = Clocks(
        sources, pairs, statistics, history.old, trained, taken, history.step, history.is_stated
    )
    steps = {node: clocks.steps_behind(node) for node in sources if node.shared}
    dated = {node: count for node, count in steps.items() if count is not None}

    _refuse_lost_time(root, history)

    shared = {
        node: _carried(node, pairs.get(node), sources, history, n) for node, n in dated.items()
    }
    for node, weight in _carried_weights(root, history.old, sources).items():
        shared[node]["weight"] = weight
    _refuse_unplaced(history, {pairs[node] for node in dated if node in pairs}, remedy)
    for node, values in _derive(tx, params, root, dated, shared).items():
        shared[node] = values | shared[node]

    def changes(node: Node) -> tuple[dict[str, Any], dict[str, Any]]:
        buffers: dict[str, Any] = {field: {} for field in node.buffers}
        for field, name, array, *_ in sources[node]:
            buffers[field][name] = _stored_like(array, node.buffers[field][name], f"{field}/{name}")
        return buffers, {f: _tree_like(node, f, value) for f, value in shared.get(node, {}).items()}

    return root.rebuild(changes)


def _statistics(node: Node) -> Collection[str]:
    return node.notes.statistics if node.is_ours else foreign.STATISTICS


def _carried(
    node: Node, old: Node | None, sources: Sources, history: History, steps: int
) -> dict[str, Any]:
    """The counters of a node, and the values that it takes from the same stage of the old state."""
    values: dict[str, Any] = dict.fromkeys(node.fields(Role.COUNTER), steps)
    if old is None:
        return values
    # A tally without the gradients that it counts would make the next mean too small.
    fields = old.fields(Role.REPORT, *[Role.TALLY] * bool(sources[node]))
    fields += old.fields(Role.CARRIED) if sources[node] or not node.buffers else []
    fields += [field for field in old.fields(Role.UNKNOWN) if (old, field) in history.unknown]
    fields += old.fields(Role.COUNTER) if len(values) > 1 else []
    return values | {field: old.shared[field] for field in fields if field in node.shared}


def _carried_weights(new: Node, old: Node | None, sources: Sources) -> dict[Node, Any]:
    """The old weight for each bias correction of a carried average. It knows the old decays."""
    olds = {} if old is None else anatomy.corrected_averages(old)
    weights = {each: node.shared["weight"] for node, averages in olds.items() for each in averages}
    return {
        node: weights[origin]
        for node, averages in anatomy.corrected_averages(new).items()
        for average in averages
        if sources[average] and (origin := sources[average][0].node) in weights
    }


def _refuse_lost_time(root: Node, history: History) -> None:
    """Only `grouped` keeps the run's step apart from the count of a leaf that started late."""
    olds = (
        [] if history.old is None else [n for n in history.old.walk() if n is n.group and n.members]
    )
    if not olds or any(node.group for node in root.walk()):
        return
    run = max(counts([list(olds[0].lineage())[2]]))
    late = [group for group in olds if 0 < max(counts([group])) < run]
    for source in history.saved:
        if source.node is not None and source.node.group in late:
            raise ValueError(
                f"{paths.label(source.name)} has taken {source.step} of the run's {run} steps, so "
                "its schedules would go back. Keep it under grouped, with its start."
            )


def _refuse_unplaced(history: History, continued: Collection[Node], remedy: str) -> None:
    for node, field in history.unknown:
        if node not in continued:
            raise ValueError(
                f"The old state's {field!r}, in {node.kind}, would be dropped: it belongs to no "
                f"parameter, and the new optimizer has fewer such stages, or more. {remedy}"
            )


def _derive(
    tx: AnyTransformation,
    params: PyTree,
    root: Node,
    dated: dict[Node, int],
    known: dict[Node, dict[str, Any]],
) -> dict[Node, dict[str, Any]]:
    """The scalars that our blocks derive from their settings, where the old state lacks them."""
    wanted = [
        node
        for node in dated
        if node.is_ours and set(node.fields(Role.DERIVED, Role.REPORT)) - known[node].keys()
    ]

    def evaluate(traced: Node) -> list[dict[str, Any]]:
        notes = {node: other.notes for node, other in zip(root.walk(), traced.walk(), strict=True)}
        values = []
        for node in wanted:
            after = notes[node].scalars_after
            if after is None and (fields := node.fields(Role.DERIVED)):
                raise ValueError(
                    f"{fields[0]!r} of {node.kind} follows from its block's settings, but tx.init "
                    "does not call that block's init. Pass the transformation itself."
                )
            values.append({} if after is None else after(_time(node, dated)))
        return values

    values = anatomy.trace_init(tx, params, evaluate, run=True) if wanted else []
    return dict(zip(wanted, values, strict=True))


def _time(node: Node, dated: dict[Node, int]) -> Time:
    groups = [above for above in node.lineage() if above is above.group]
    if not groups:
        return Time(dated[node])
    # The outermost `grouped` has the run's step. It holds its groups in a tuple.
    run = dated.get(list(groups[-1].lineage())[2], 0)
    return Time(dated[node], run - dated.get(groups[0], 0))


def _tree_like(node: Node, field: str, value: Any) -> Any:
    arrays, (targets, structure) = jax.tree.leaves(value), jax.tree.flatten(node.shared[field])
    if (old := list(map(jnp.shape, arrays))) != (new := list(map(jnp.shape, targets))):
        if node.roles[field] is Role.REPORT:
            return node.shared[field]
        raise ValueError(
            f"The old state's {field!r}, in {node.kind}, has shapes {old}, but the new one needs "
            f"{new}. To start it afresh, put its name in discard=."
        )
    return jax.tree.unflatten(structure, map(_like, arrays, targets))


def _stored_like(value: Any, target: Any, salt: str) -> Any:
    """A buffer in the storage of `target`."""
    if type(target) is tuple:
        return tuple(_stored_like(*pair, salt) for pair in zip(value, target, strict=True))
    arrays, (targets, structure) = jax.tree.leaves(value), jax.tree.flatten(target)
    if isinstance(value, Quantized) == isinstance(target, Quantized):
        return jax.tree.unflatten(structure, map(_like, arrays, targets))
    (array,) = jax.tree.leaves(storage.values(value))
    if not isinstance(target, Quantized):
        return jax.tree.unflatten(structure, [_like(array, *targets)])
    placed = _like(array, jnp.zeros_like(targets[0], jnp.float32))
    return storage.write(placed, target, paths.fingerprint(salt))


def _like(value: Any, target: Any) -> jax.Array:
    """`value`, typed and placed as `target`; a copy, so that either state may be donated."""
    array = jnp.array(value, jnp.asarray(target).dtype)
    return jax.device_put(array, target.sharding) if getattr(target, "committed", False) else array
