"""Finds our own states inside one that may also hold those of other libraries."""

from collections.abc import Iterator
from typing import Any

import jax
import optax

from optim_transforms._core import dtypes, paths, states
from optim_transforms._core.types import PyTree

ACCUMULATORS = (states.AccumulateState, states.WeightedAccumulateState)
MONITORS = (states.MonitoredState, states.MonitoredLeavesState)
ROUNDERS = (states.CompensatedState, states.StochasticRoundingState)
WRAPPERS: tuple[Any, ...] = (
    *ACCUMULATORS,
    *MONITORS,
    *ROUNDERS,
    states.GuardedState,
    states.AveragedState,
    states.GroupedState,
)


def accumulates(state: PyTree) -> bool:
    """Whether `state` is that of `accumulate`, or of Optax's counterpart."""
    return isinstance(state, (*ACCUMULATORS, optax.MultiStepsState))


def stages(state: PyTree, stop_at: type | tuple[type, ...] = ()) -> Iterator[PyTree]:
    """Our states in `state`, outermost first, without those inside one of the kind `stop_at`."""
    for node in paths.find(states.roles_of, state):
        yield node
        if not isinstance(node, stop_at):
            yield from stages(_inside(node), stop_at)


def foreign_arrays(state: PyTree, stop_at: type | tuple[type, ...] = ()) -> Iterator[jax.Array]:
    """The floating arrays that other libraries keep in `state`, outside the kind `stop_at`."""
    for node in paths.find(lambda node: states.roles_of(node) or dtypes.is_floating(node), state):
        if dtypes.is_floating(node):
            yield node
        elif not isinstance(node, stop_at):
            yield from foreign_arrays(_inside(node), stop_at)


def _inside(state: PyTree) -> list[PyTree]:
    fields = states.roles_of(state).items()
    return [getattr(state, field) for field, role in fields if role is states.Role.INNER]
