"""Pairs saved buffers with a new state's blocks, and refuses what would be lost or misread."""

import collections
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

from optim_transforms._core import paths
from optim_transforms._core.states import Role
from optim_transforms._engine.leaves import shape_of
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._transfer import quantities
from optim_transforms._transfer.quantities import Quantity
from optim_transforms._transfer.read import SavedBuffer

Sources = dict[Stage, list[SavedBuffer]]

_USERS_RULE = (
    " A block of leafwise or matrixwise takes all of its buffers or none, and only from such a "
    "block with the same buffer names."
)


def assign_buffers(
    root: Stage,
    saved: list[SavedBuffer],
    required: Mapping[Stage, Collection[str]],
    resting: Collection[str],
    discarded: Collection[SavedBuffer],
    remedy: str,
) -> Sources:
    """The saved buffers that each node takes. Those that hold the same pair up in chain order.

    A buffer may start fresh if its leaf is `resting`, and has never moved, or if it takes the place
    of another quantity that was `discarded`.
    """
    waiting = collections.defaultdict(list)
    for source in saved:
        waiting[source.holds, source.name].append(source)
    known = {source.name for source in saved}
    sources: Sources = {node: [] for node in root.walk()}
    lacking = []
    vacant: dict[tuple[str, str], Quantity] = {}
    for node in sources:
        absent = []
        for field, named in node.buffers.items():
            holds = quantities.held(node, field)
            queues = (waiting[holds, name] for name in named)
            found = [queue.pop(0) for queue in queues if queue]
            missing = sorted(named.keys() - {source.name for source in found})
            replaced = {x.name for x in discarded if x.field == field and x.holds != holds}
            moved = [name for name in missing if name not in resting and name not in replaced]
            vacant |= {(field, name): holds for name in missing}
            if found:
                is_loose = node.roles.get(field) is Role.LOOSE_BUFFERS
                _check_block(node, found, [] if is_loose else missing)
                sources[node] += found
                continue
            absent.append((field, missing[0]))
            needed = known.intersection(moved) if known else moved
            if needed and field in required[node]:
                lacking.append((field, min(needed)))
        # The buffers of a user's block share its step, by which its rule may correct their bias.
        if sources[node] and quantities.user_buffers(node):
            lacking += absent
    has_users = any(map(quantities.user_buffers, [*sources, *(source.node for source in saved)]))
    users = _USERS_RULE if has_users else ""
    dropped = [source for queue in waiting.values() for source in queue]
    for source in dropped:
        if (source.field, source.name) in vacant:
            raise ValueError(
                f"The old state's {source.field!r} for {paths.label(source.name)} holds "
                f"{source.holds}, but the new one is {vacant[source.field, source.name]}: it is "
                f"another kind of optimizer. {remedy}{users}"
            )
    if lacking:
        field, name = lacking[0]
        raise ValueError(
            f"The old state has no {field!r} for {paths.label(name)} in such a block, so it "
            "belongs to another kind of optimizer. Use the same kind, or start afresh with "
            f"tx.init(params).{users}"
        )
    if dropped:
        raise ValueError(
            f"The old state's {dropped[0].field!r} for {paths.label(dropped[0].name)} would be "
            f"dropped: the new optimizer keeps no such buffer. {remedy}{users}"
        )
    return sources


def same_stages(new: Stage, old: Stage | None, sources: Sources) -> dict[Stage, Stage]:
    """For each new node that the old state also has, that old node.

    A node that takes buffers is paired by them. Others of one class pair up in order, if each state
    has as many under the same labels, or has only one.
    """
    pairs = {}
    for node, taken in sources.items():
        origin = taken[0].node if taken else None
        if origin is not None and origin.kind == node.kind:
            pairs[node] = origin
    if old is None:
        return pairs

    def is_consistent(node: Stage, other: Stage) -> bool:
        inside = set(other.walk())
        return all(source.node in inside for inner in node.walk() for source in sources[inner])

    def pair(node: Stage, other: Stage) -> None:
        is_free = node not in pairs and other not in pairs.values()
        if is_free and not _in_other_groups(node, other):
            pairs[node] = other

    for news, olds in _alike(new, old, lambda node: (node.labels, accumulators(node))):
        for node, other in zip(news, olds, strict=True):
            if is_consistent(node, other):
                pair(node, other)
    for news, olds in _alike(new, old, lambda node: None):
        if len(news) == 1:
            pair(*news, *olds)
    return pairs


def _alike(
    new: Stage, old: Stage, key: Callable[[Stage], Hashable]
) -> Iterator[tuple[list[Stage], list[Stage]]]:
    """The nodes of each class and `key`, if the two states have equally many."""

    def classes(root: Stage) -> dict[Hashable, list[Stage]]:
        found: dict[Hashable, list[Stage]] = collections.defaultdict(list)
        for node in root.walk():
            found[node.kind, tuple(node.shared), key(node)].append(node)
        return found

    olds = classes(old)
    for each, news in classes(new).items():
        if len(news) == len(olds[each]):
            yield news, olds[each]


def _in_other_groups(new: Stage, old: Stage) -> bool:
    if new.group is None or old.group is None:
        return False
    ours = new.group.members
    theirs = old.group.members
    return ours != theirs and ours.isdisjoint(theirs)


def accumulators(node: Stage) -> int:
    """How many accumulators hold `node`, itself included. Each slows the clock of what it holds."""
    return sum(bool(above.fields(Role.TALLY) and above.children) for above in node.lineage())


def _check_block(node: Stage, found: list[SavedBuffer], missing: list[str]) -> None:
    first = found[0]
    apart = (
        "Leaves of one block share its step count: give it a start of its own, with grouped's "
        "starts=, or an optax.partition of its own."
    )
    if missing and node.fields(Role.TALLY):
        apart = "It is being accumulated: transfer right after a real step."
    if missing:
        raise ValueError(
            f"The old state has {first.field!r} for {paths.label(first.name)} but not for "
            f"{paths.label(missing[0])}, which is missing or new. {apart}"
        )
    for source in found:
        where = paths.label(source.name)
        shape = shape_of(node.buffers[source.field][source.name])
        if shape_of(source.array) != shape:
            raise ValueError(
                f"The old state's {source.field!r} for {where} has shape "
                f"{shape_of(source.array)}, but the new one needs {shape}."
            )
        if source.step != first.step:
            raise ValueError(
                f"{paths.label(first.name)} has taken {first.step} steps and {where} has taken "
                f"{source.step}. {apart}"
            )
