"""What a nest of our wrappers says about a step, and how its state is taken apart.

Each wrapper fills one slot of a description. The order in which they were nested shapes the state,
and changes nothing about the step.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal, Protocol

import jax

from optim_transforms._core import checks, paths, patterns
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import GroupedState
from optim_transforms._core.types import Init, PyTree, Transformation
from optim_transforms._wrappers.accumulation import Accumulation
from optim_transforms._wrappers.average import Average
from optim_transforms._wrappers.groups import Groups
from optim_transforms._wrappers.guard import Guard
from optim_transforms._wrappers.monitor import Monitor
from optim_transforms._wrappers.placement import Placement
from optim_transforms._wrappers.rounding import Compensation, StochasticRounding

Slot = Literal[
    "placement", "for_nnx", "accumulation", "guard", "monitor", "rounding", "average", "groups"
]


class Wrapper(Protocol):
    """What fills a slot that has a state."""

    @property
    def state_class(self) -> type:
        """The class of its state."""

    @property
    def settings(self) -> list[Setting]:
        """Its hyperparameters."""

    def init(self, inner_init: Init, params: PyTree) -> Any:
        """Its state, around that of what it wraps."""


@dataclasses.dataclass(frozen=True)
class Description:
    """An optimizer, and the wrappers that are nested directly around it.

    Attributes:
        core: The transformation inside.
        inner: Its own description, if it has one. A slot that is taken begins a new one.
        order: The slots that are filled, outermost first.
    """

    core: Transformation
    inner: "Description | None" = None
    order: tuple[Slot, ...] = ()
    placement: Placement | None = None
    for_nnx: bool = False
    accumulation: Accumulation | None = None
    guard: Guard | None = None
    monitor: Monitor | None = None
    rounding: Compensation | StochasticRounding | None = None
    average: Average | None = None
    groups: Groups | None = None

    @property
    def wrappers(self) -> dict[Slot, Wrapper]:
        """Those that have a state, outermost first."""
        stateless = ("placement", "for_nnx")
        return {slot: getattr(self, slot) for slot in self.order if slot not in stateless}

    @property
    def limits(self) -> dict[Slot, Setting]:
        """The `max_norm` of each wrapper that has one."""
        clips: dict[Slot, Guard | Groups | None] = {"guard": self.guard, "groups": self.groups}
        return {slot: each.max_norm for slot, each in clips.items() if each and each.max_norm}

    def starts(self, model: PyTree) -> dict[str, int]:
        """The step at which each late leaf begins to move."""
        starts = self.inner.starts(model) if self.inner else {}
        if self.groups and self.groups.has_late_leaves and jax.tree.leaves(model):
            own = patterns.look_up("starts", self.groups.starts, paths.every_name(model))
            starts |= {name: max(start, starts.get(name, 0)) for name, start in own.items()}
        return starts

    def with_slot(self, slot: Slot, wrapper: Any) -> "Description":
        """This description, with one more wrapper around the others."""
        return dataclasses.replace(self, order=(slot, *self.order), **{slot: wrapper})

    def is_around(self, outer: Slot, inner: Slot) -> bool:
        """Whether both slots are filled, and the state of the first holds that of the second."""
        return outer in self.order and inner in self.order[self.order.index(outer) + 1 :]

    def init(self, params: PyTree) -> Any:
        """The state, nested as the wrappers are."""
        init: Init = self.core.init
        for slot in reversed(self.order):
            if slot == "for_nnx":
                init = functools.partial(_without_empty_boxes, init)
            elif slot != "placement":
                init = functools.partial(self.wrappers[slot].init, init)
        return init(params)

    def take_apart(self, state: Any) -> "States":
        """The state of each wrapper, and that of the optimizer inside."""
        by_slot = {}
        level = [state]
        for slot, wrapper in self.wrappers.items():
            for each in level:
                checks.state(each, wrapper.state_class)
            by_slot[slot] = [_holding(each, itertools.repeat(None)) for each in level]
            holders = level[0].groups if slot == "groups" else level
            level = [holder.inner_state for holder in holders]
        return States(by_slot, level)

    def put_together(self, states: "States") -> Any:
        """Undoes `take_apart`."""
        level = states.cores
        for slot in reversed(self.wrappers):
            inner_states = iter(level)
            level = [_holding(each, inner_states) for each in states.by_slot[slot]]
        (state,) = level
        return state

    def with_real_steps(self, states: "States") -> "States":
        """`states`, where each wrapper counts the steps that were really taken.

        The innermost of the guard and the accumulator knows that number. In a state from 0.3.0 or
        before, a wrapper around either may have counted calls.
        """
        clocks = [slot for slot in self.order if slot in ("accumulation", "guard")]
        if not clocks:
            return states
        clock = clocks[-1]
        step = states.of(clock).step
        for slot in self.wrappers:
            # An accumulator around a guard also counts the steps that are skipped.
            if slot == "accumulation" or not self.is_around(slot, clock):
                continue
            state = states.of(slot)
            if slot == "groups":
                state = state._replace(groups=(state.groups[0]._replace(step=step),))
            if hasattr(state, "step"):
                states = states.replace(slot, [state._replace(step=step)])
        return states


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class States:
    """A state in pieces. What lies inside `grouped` has a copy for each group.

    Attributes:
        by_slot: The copies of each wrapper's state, with `None` for what it wraps.
        cores: The copies of the optimizer's.
    """

    by_slot: dict[Slot, list[Any]]
    cores: list[Any]

    def of(self, slot: Slot) -> Any:
        """The state of a wrapper that has one copy."""
        (state,) = self.by_slot[slot]
        return state

    def replace(self, slot: Slot, copies: list[Any]) -> "States":
        """These states, with new ones for one wrapper."""
        return States(self.by_slot | {slot: copies}, self.cores)


def _holding(state: Any, inner_states: Iterator[Any]) -> Any:
    """A wrapper's state, with the next of `inner_states` in each place that it has for one."""
    if not isinstance(state, GroupedState):
        return state._replace(inner_state=next(inner_states))
    return state._replace(groups=tuple(_holding(group, inner_states) for group in state.groups))


def _without_empty_boxes(init: Init, params: PyTree) -> Any:
    return jax.tree.map(paths.unboxed, init(params), is_leaf=paths.is_empty_box)
