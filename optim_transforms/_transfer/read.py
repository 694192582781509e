"""Reads from a state what a run has built up: its buffers, and the steps behind each."""

from collections.abc import Collection
from typing import Any, NamedTuple

from optim_transforms._core.states import Role
from optim_transforms._core.types import PyTree
from optim_transforms._inspect import optax_states, state_tree
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._transfer import quantities
from optim_transforms._transfer.match import SavedBuffer
from optim_transforms._transfer.step_counts import counts


class SavedRun(NamedTuple):
    """What is known of the run so far.

    Attributes:
        saved: The buffers to carry.
        step: The step of blocks that nothing else dates.
        is_stated: Whether the user gave `step`.
        old: The old state, if it is one of JAX.
        idle: The parameters of accumulators, and of waiting groups, that hold nothing just now.
        unknown: The old fields of unknown meaning, which must find their own stage again.
        discarded: The buffers that the user left behind by their field's name.
    """

    saved: list[SavedBuffer]
    step: int
    is_stated: bool = True
    old: Stage | None = None
    idle: Collection[str] = ()
    unknown: Collection[tuple[Stage, str]] = ()
    discarded: Collection[SavedBuffer] = ()


def parse_users_state(argument: str, state: Any, params: PyTree) -> Stage:
    """`parse_state` for a state that the user gave."""
    root = state_tree.parse_state(state, params)
    if not any(optax_states.is_named_tuple(node.value) for node in root.walk()):
        raise ValueError(
            f"{argument} holds no optimizer state, got a {type(state).__name__}. Restore a "
            "checkpoint with its optimizer's init(params) as the loader's target."
        )
    return root


def read_run(old: Stage, overall: int, *, is_stated: bool = False) -> SavedRun:
    """The run in a state of JAX. `overall` is the step of a stage that no counter dates."""
    saved: list[SavedBuffer] = []
    idle: set[str] = set()
    for node in old.walk():
        # A group that is still waiting for its start holds nothing.
        if node.group and node.group.integers(Role.COUNTER) == [0] and overall:
            idle |= node.group.members
            continue
        for field, named in node.buffers.items():
            # Between real steps an accumulator holds gradients. Right after one it holds nothing.
            if node.integers(Role.TALLY) == [0]:
                idle |= named.keys()
                continue
            # A stage with no count of its own has that of the nearest stages.
            nearest = (counts([scope]) or counts(scope.walk()) for scope in node.lineage())
            step = max(next(filter(None, nearest), [overall]))
            holds = quantities.held(node, field)
            saved += [SavedBuffer(field, name, x, step, holds, node) for name, x in named.items()]
    unknown = [(node, field) for node in old.walk() for field in node.fields(Role.UNKNOWN)]
    return SavedRun(saved, overall, is_stated, old, idle, unknown)
