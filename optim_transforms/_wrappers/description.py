"""What is known of a nest of wrappers and of the optimizer inside, and which nests are refused.

Each wrapper fills one slot of a description. The order in which they were nested shapes the state,
and changes nothing about the step. The optimizer inside may be any library's, so only its state can
tell what it is.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, freezing, nesting, paths, patterns, states
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import (
    GroupedState,
    GuardedState,
    OptimizerState,
    WeightedAccumulateState,
)
from optim_transforms._core.surroundings import Surroundings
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

    def init(self, inner_init: Init, params: PyTree) -> PyTree:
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

    def init(self, params: PyTree) -> PyTree:
        """The state, nested as the wrappers are."""
        init: Init = self.core.init
        for slot in reversed(self.order):
            if slot == "for_nnx":
                init = functools.partial(_without_empty_boxes, init)
            elif slot != "placement":
                init = functools.partial(self.wrappers[slot].init, init)
        return init(params)

    def take_apart(self, state: PyTree) -> "States":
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

    def put_together(self, states: "States") -> PyTree:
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

    by_slot: dict[Slot, list[PyTree]]
    cores: list[PyTree]

    def of(self, slot: Slot) -> PyTree:
        """The state of a wrapper that has one copy."""
        (state,) = self.by_slot[slot]
        return state

    def replace(self, slot: Slot, copies: list[PyTree]) -> "States":
        """These states, with new ones for one wrapper."""
        return States(self.by_slot | {slot: copies}, self.cores)


def _holding(state: PyTree, inner_states: Iterator[PyTree]) -> PyTree:
    """A wrapper's state, with the next of `inner_states` in each place that it has for one."""
    if not isinstance(state, GroupedState):
        return state._replace(inner_state=next(inner_states))
    return state._replace(groups=tuple(_holding(group, inner_states) for group in state.groups))


def _without_empty_boxes(init: Init, params: PyTree) -> PyTree:
    return jax.tree.map(paths.unboxed, init(params), is_leaf=paths.is_empty_box)


_BRANCHING = (
    optax.ApplyIfFiniteState,
    optax.MultiStepsState,
    optax.ConditionallyMaskState,
    optax.ConditionallyTransformState,
)


class Core(NamedTuple):
    """Facts of the transformation inside.

    Attributes:
        holds_ours: Whether any of its stages is of this library.
        has_optimizer: Whether one is a complete optimizer, which rounds half-precision parameters.
        is_rigid: Whether it needs the user's dtypes, since Optax branches between new and old
            buffers there, and keeps some in half precision.
        wrappers: The states of our wrappers in it, behind a chain or a slot that was taken.
    """

    holds_ours: bool
    has_optimizer: bool
    is_rigid: bool
    wrappers: list[PyTree]

    @classmethod
    def of(cls, states: list[PyTree]) -> "Core":
        """The facts that the copies of its state show."""
        stages = list(nesting.stages(states, stop_at=OptimizerState))
        foreign = nesting.foreign_arrays(states, stop_at=OptimizerState)
        return cls(
            holds_ours=bool(stages),
            has_optimizer=any(isinstance(stage, OptimizerState) for stage in stages),
            is_rigid=any(map(dtypes.is_half, foreign)) and _holds(states, _BRANCHING),
            wrappers=[stage for stage in stages if isinstance(stage, nesting.WRAPPERS)],
        )

    def holding(self, kind: type | tuple[type, ...]) -> list[PyTree]:
        """The states of the wrappers of one kind."""
        return [state for state in self.wrappers if isinstance(state, kind)]

    @property
    def frozen(self) -> set[str]:
        """The leaves whose gradients a `grouped` in it ignores."""
        frozen: set[str] = set()
        for grouped in self.holding(GroupedState):
            seen, _, _ = paths.flatten_with_names(grouped.groups[0].factors)
            frozen |= set(seen).difference(*map(freezing.members, grouped.groups))
        return frozen


def optimizer_count(state: PyTree) -> jax.Array:
    """The count from which the optimizers in `state` would draw their rounding bits."""
    optimizers = paths.find(lambda node: isinstance(node, OptimizerState), state)
    return functools.reduce(jnp.maximum, [optimizer.count for optimizer in optimizers])


def refuse_late_groups_around_one_decision(description: Description) -> None:
    """Refuses an order whose state has a copy of a guard or an accumulator for each start."""
    if description.groups is None or not description.groups.has_late_leaves:
        return
    names: dict[Slot, str] = {"guard": "guarded", "accumulation": "accumulate"}
    for slot, name in names.items():
        if description.is_around("groups", slot):
            raise ValueError(
                f"With starts=, each group would have a copy of {name} that decides by itself. "
                f"Nest them as {name}(grouped(tx, starts=..)), and move a saved state there with "
                "transfer_state."
            )


def refuse_hidden_stages(
    description: Description, core: Core, states: list[PyTree], starts: Collection[str]
) -> None:
    """Refuses wrappers that cannot be right around a stage which they cannot see into.

    `starts` has the late leaves that the description knows of.
    """
    counter = _counting_steps(description)
    clipper = _judging_gradients(description)
    wrapper = counter or clipper
    if wrapper and any(map(nesting.accumulates, _in_series(states))):
        raise ValueError(
            f"{wrapper} would act on micro-batches, since it is around optax.MultiSteps, or around "
            "an accumulate that it cannot see. Use one accumulate, with no other stage in between."
        )
    groups = description.groups
    skips = core.holding(GuardedState) or _holds(states, optax.ApplyIfFiniteState)
    if groups and groups.has_late_leaves and skips:
        raise ValueError(
            "With starts=, each group would skip steps by itself, and their schedules would drift "
            "apart. Take the guard or optax.apply_if_finite out, and put guarded around grouped."
        )
    for guard in (stage for stage in _in_series(states) if isinstance(stage, GuardedState)):
        if counter or (clipper and guard.scaling):
            raise ValueError(
                f"{wrapper} would see skipped steps or scaled gradients, since another stage lies "
                "between it and guarded. Put guarded outside."
            )
    late = (group for grouped in core.holding(GroupedState) for group in grouped.groups[1:])
    unknown = set().union(*map(freezing.members, late)).difference(starts)
    if unknown and (description.guard or description.limits):
        raise ValueError(
            f"A guard or a clip cannot tell when {paths.label(min(unknown))} starts, since another "
            "stage lies between it and grouped. Put that stage inside grouped."
        )


def refuse_unused_weight(
    core: Core, states: list[PyTree], around: Surroundings, extra: Mapping[str, Any]
) -> None:
    """Refuses a `weight` that no stage reads, for an accumulator that has none."""
    if extra.get("weight") is None or around.is_weighted or core.holding(WeightedAccumulateState):
        return
    if _is_all_ours(states):
        raise ValueError(
            "update got weight=, which accumulate would ignore. Pass weighted=True to accumulate, "
            "or leave weight= out."
        )


def _counting_steps(description: Description) -> str | None:
    """A wrapper that must know which steps are really taken."""
    if description.average:
        return "averaged"
    if description.monitor:
        return "monitored"
    groups = description.groups
    if groups and (groups.has_late_leaves or any(callable(x.source) for x in groups.settings)):
        return "grouped"
    return None


def _judging_gradients(description: Description) -> str | None:
    """A wrapper that must see the gradient of the whole batch, at its true size."""
    if description.guard and description.guard.settings:
        return "guarded"
    return "grouped" if description.limits else None


def _in_series(states: list[PyTree]) -> list[PyTree]:
    """The states that act on the whole step, and not on one side of a partition."""
    found = []

    def ends(node: PyTree) -> bool:
        found.append(node)
        return isinstance(node, OptimizerState | optax.MaskedState)

    paths.find(ends, states)
    return found


def _holds(states: list[PyTree], kind: type | tuple[type, ...]) -> bool:
    return bool(paths.find(lambda node: isinstance(node, kind), states))


def _is_all_ours(state: PyTree) -> bool:
    if type(state) in (tuple, list):
        return bool(state) and all(map(_is_all_ours, state))
    if isinstance(state, GroupedState):
        return _is_all_ours([group.inner_state for group in state.groups])
    if isinstance(state, nesting.WRAPPERS):
        return _is_all_ours(state.inner_state)
    return bool(states.roles_of(state)) and next(nesting.foreign_arrays(state), None) is None
