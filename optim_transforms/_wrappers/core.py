"""What a step must know of the transformation inside the wrappers, and what it refuses there.

That transformation may be any library's, so only its state can tell.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, freezing, nesting, paths, states
from optim_transforms._core.states import (
    GroupedState,
    GuardedState,
    OptimizerState,
    WeightedAccumulateState,
)
from optim_transforms._core.surroundings import Surroundings
from optim_transforms._wrappers.description import Description, Slot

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
    wrappers: list[Any]

    @classmethod
    def of(cls, states: list[Any]) -> "Core":
        """The facts that the copies of its state show."""
        stages = list(nesting.stages(states, stop_at=OptimizerState))
        foreign = nesting.foreign_arrays(states, stop_at=OptimizerState)
        return cls(
            holds_ours=bool(stages),
            has_optimizer=any(isinstance(stage, OptimizerState) for stage in stages),
            is_rigid=any(map(dtypes.is_half, foreign)) and _holds(states, _BRANCHING),
            wrappers=[stage for stage in stages if isinstance(stage, nesting.WRAPPERS)],
        )

    def holding(self, kind: type | tuple[type, ...]) -> list[Any]:
        """The states of the wrappers of one kind."""
        return [state for state in self.wrappers if isinstance(state, kind)]

    @property
    def frozen(self) -> set[str]:
        """The leaves whose gradients a `grouped` in it ignores."""
        frozen: set[str] = set()
        for grouped in self.holding(GroupedState):
            seen = paths.flatten_with_names(grouped.groups[0].factors)[0]
            frozen |= set(seen).difference(*map(freezing.members, grouped.groups))
        return frozen


def optimizer_count(state: Any) -> jax.Array:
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
    description: Description, core: Core, states: list[Any], starts: Collection[str]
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
    if (
        groups
        and groups.has_late_leaves
        and (core.holding(GuardedState) or _holds(states, optax.ApplyIfFiniteState))
    ):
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
    core: Core, states: list[Any], around: Surroundings, extra: Mapping[str, Any]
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


def _in_series(states: list[Any]) -> list[Any]:
    """The states that act on the whole step, and not on one side of a partition."""
    found = []

    def ends(node: Any) -> bool:
        found.append(node)
        return isinstance(node, OptimizerState | optax.MaskedState)

    paths.find(ends, states)
    return found


def _holds(states: list[Any], kind: type | tuple[type, ...]) -> bool:
    return bool(paths.find(lambda node: isinstance(node, kind), states))


def _is_all_ours(state: Any) -> bool:
    if type(state) in (tuple, list):
        return bool(state) and all(map(_is_all_ours, state))
    if isinstance(state, GroupedState):
        return _is_all_ours([group.inner_state for group in state.groups])
    if isinstance(state, nesting.WRAPPERS):
        return _is_all_ours(state.inner_state)
    return bool(states.roles_of(state)) and next(nesting.foreign_arrays(state), None) is None
