"""The one step that every nest of wrappers takes."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_transforms import _xla
from optim_transforms._core import dtypes, paths, surroundings
from optim_transforms._core.settings import Time
from optim_transforms._core.states import GroupedState, GuardedState
from optim_transforms._core.types import Arrays, Extra, PyTree, Scalar
from optim_transforms._engine import half_params, leaves, masks
from optim_transforms._wrappers import groups
from optim_transforms._wrappers.accumulation import Batch
from optim_transforms._wrappers.call import Call, run_core, run_foreign, selected, with_old_buffers
from optim_transforms._wrappers.description import (
    Core,
    Description,
    Slot,
    States,
    optimizer_count,
    refuse_hidden_stages,
    refuse_late_groups_around_one_decision,
    refuse_unused_weight,
)
from optim_transforms._wrappers.guard import Loss, global_norm, unscaled
from optim_transforms._wrappers.rounding import Compensation


def update(
    description: Description, updates: PyTree, state: PyTree, params: PyTree, extra: Extra
) -> tuple[PyTree, PyTree]:
    """Lines the call up, and takes a step now or, with an accumulator, when one is due."""
    refuse_late_groups_around_one_decision(description)
    states = description.with_real_steps(description.take_apart(state))
    if description.wrappers.keys() <= {"average"} and not Core.of(states.cores).holds_ours:
        return _without_reading_gradients(description, updates, states, params, extra)
    call = Call.of(description, states, updates, params)
    refuse_hidden_stages(description, call.core, states.cores, description.starts(call.model))
    scale = None
    if description.guard:
        description.guard.check(states.of("guard"))
        scale = getattr(states.of("guard").scaling, "loss_scale", None)
    if scale is not None and "grad" in extra:
        extra = extra | {"grad": unscaled(extra["grad"], scale)}
    loss = Loss.of(extra) if description.guard or call.core.holding(GuardedState) else None

    if description.accumulation:
        steps, states = _accumulated(description, call, states, scale, loss, extra)
    else:
        steps, states = step(description, call, states, call.gradients, scale, loss, {}, extra)
    return call.outputs(steps), description.put_together(states)


def step(
    description: Description,
    call: Call,
    old: States,
    gradients: Arrays,
    scale: jax.Array | None,
    loss: Loss | None,
    sits_out: Arrays,
    extra: Extra,
) -> tuple[Arrays, States]:
    """One real step: its updates by path, and the new states.

    A skipped step is a selection, since a GPU waits for its host at every branch.

    Args:
        description: The wrappers, and the optimizer inside.
        call: The trees that `update` got.
        old: The states before the step.
        gradients: Those of the whole batch.
        scale: The loss scale, if the gradients still have it.
        loss: That of the batch, if a guard needs it.
        sits_out: For some leaves, whether they are left as they are.
        extra: The other arguments of `update`.
    """
    new = old

    def time(slot: Slot) -> Time:
        return Time.of(old.by_slot[slot][0].step, extra)

    # One norm, of the leaves that move, serves the guard, the clips and the figures.
    guard = description.guard
    limits = description.limits
    ignored = call.core.frozen
    has_started = _has_started(description, call, old, extra)
    if guard or limits or description.monitor:
        counted = {name: x for name, x in gradients.items() if name not in ignored}
        norm = global_norm(counted, dtypes.scalar_dtype(gradients), has_started)
    if scale is not None:
        gradients = unscaled(gradients, scale)
        norm = norm._replace(shifted=norm.shifted / scale.astype(norm.shifted.dtype))

    # The verdict.
    taken = None
    if guard and loss:
        taken, judged = guard.judge(old.of("guard"), norm, loss, time("guard"))
        new = new.replace("guard", [judged])
        gradients |= {name: jnp.zeros_like(x) for name, x in gradients.items() if name in ignored}

    # The clips. The figures see the guard's, and not that of `grouped`.
    if "guard" in limits:
        gradients, norm = norm.clip(gradients, limits["guard"](time("guard")))
    clipped = gradients
    if "groups" in limits:
        clipped, _ = norm.clip(gradients, limits["groups"](time("groups")))

    params = _exact_params(description, call, old)
    moved = _move(description, call, old, clipped, params, taken, sits_out, extra)
    new = States(new.by_slot, moved.cores)
    steps = moved.steps

    # The rounding, once and last.
    rounding = description.rounding
    advanced_by_slot: dict[Slot, list[PyTree]] = {}
    to_round = {name: steps[name] for name in call.halves if name in steps}
    if rounding:
        rounded, advanced_by_slot["rounding"] = rounding.round(
            old.by_slot["rounding"], call.halves, to_round, call.output_types
        )
        rounded = _or_zeros(taken, rounded)
    else:
        rounded = {
            name: half_params.stochastic_step(name, call.halves[name], x, moved.counts[name])
            for name, x in to_round.items()
        }
    updates = call.cast(steps | rounded)

    # What the wrappers keep of a step that is taken.
    if description.groups:
        advanced_by_slot["groups"] = [
            groups.advanced(old.of("groups"), moved.started, moved.factors)
        ]
    if description.average:
        advanced_by_slot["average"] = [
            description.average.advance(copy, paths.named_leaves(params), time("average"))
            for copy in old.by_slot["average"]
        ]
    if description.monitor:
        advanced_by_slot["monitor"] = description.monitor.record(
            old.by_slot["monitor"],
            call.params,
            params={name: x.param for name, x in call.trained.items() if name not in ignored},
            gradients=gradients,
            gradient_norm=norm.value,
            steps=steps,
            updates=updates,
        )
        record = advanced_by_slot["monitor"][0]
        never = _xla.false_once_measured(record.param_norm + record.update_norm)
        updates = {name: _xla.after(never, update) for name, update in updates.items()}
    for slot, copies in advanced_by_slot.items():
        new = new.replace(slot, selected(taken, copies, old.by_slot[slot]))
    return updates, new


def _exact_params(description: Description, call: Call, states: States) -> PyTree:
    """The parameters that the optimizer sees: float32 in place of those that are rounded here."""
    if description.rounding:
        exact = description.rounding.exact(states.by_slot["rounding"], call.halves)
    else:
        exact = dtypes.widen_half(call.halves)
    return paths.replace_leaves(call.params, exact) if exact else call.params


class _Moved(NamedTuple):
    """What the optimizer inside has done.

    Attributes:
        steps: Those of the leaves, with their factors, before any rounding.
        cores: Its new state, for each group.
        factors: Those of `grouped`, by path.
        started: For each group, whether its start has come, or `None` if it has no late one.
        counts: The count from which each leaf's rounding bits are drawn.
    """

    steps: Arrays
    cores: list[PyTree]
    factors: dict[str, Scalar]
    started: list[jax.Array | None]
    counts: Arrays


def _move(
    description: Description,
    call: Call,
    old: States,
    gradients: Arrays,
    params: PyTree,
    taken: jax.Array | None,
    sits_out: Arrays,
    extra: Extra,
) -> _Moved:
    """Runs the optimizer inside, once for each group."""
    outside = masks.with_dtypes_of(call.params, surroundings.current(extra))
    if isinstance(description.rounding, Compensation):
        outside = dataclasses.replace(outside, is_compensated=True)
    steps: Arrays = {}
    factors: dict[str, Scalar] = {}
    counts: Arrays = {}
    started = []
    cores = []
    for index, (group, state) in enumerate(zip(call.groups, old.cores, strict=True)):
        around = outside
        moves = taken
        if description.groups:
            now = Time.of(old.of("groups").step, extra)
            factors |= group.factors_at(now)
            # `transfer_state` may have started any group late, so its count says what it missed.
            missed = now.in_run - old.of("groups").groups[index].step
            around = groups.inside(around, missed, factors)
            started.append(now.in_run >= group.start if group.start else None)
            moves = _both(taken, started[-1])
        own = {name: x for name, x in gradients.items() if name in group.present}
        if moves is not None:
            around = dataclasses.replace(around, taken=moves, selected=[])
            # Ones keep a NaN away from solvers, and a root's infinite slope away from derivatives.
            own = {name: jnp.where(moves, gradient, 1) for name, gradient in own.items()}
        own_steps, advanced = run_core(
            description,
            call,
            group,
            state,
            gradients=own,
            params=params,
            around=around,
            extra=extra,
        )
        advanced = selected(moves, advanced, state, around.selected)
        cores.append(with_old_buffers(sits_out, advanced, state, call.model))
        steps |= _or_zeros(moves, own_steps)
        if call.halves and not description.rounding:
            counts |= dict.fromkeys(own_steps, optimizer_count(state))
    steps |= {name: jnp.where(sits_out[name], 0, steps[name]) for name in sits_out.keys() & steps}
    steps = groups.scaled(steps, factors)
    return _Moved(steps=steps, cores=cores, factors=factors, started=started, counts=counts)


def _without_reading_gradients(
    description: Description, updates: PyTree, states: States, params: PyTree, extra: Extra
) -> tuple[PyTree, PyTree]:
    """At most an average, around an optimizer such as Optax's `dpsgd` or `lookahead`."""
    outputs, new = run_foreign(description, updates, states.cores[0], params, extra)
    if description.average:
        leaves.require_params(params, "averaged")
        refuse_hidden_stages(description, Core.of(states.cores), states.cores, ())
        old = states.of("average")
        time = Time.of(old.step, extra)
        averaged = description.average.advance(old, paths.named_leaves(params), time)
        states = states.replace("average", [averaged])
    return outputs, description.put_together(States(states.by_slot, [new]))


def _accumulated(
    description: Description,
    call: Call,
    states: States,
    scale: jax.Array | None,
    loss: Loss | None,
    extra: Extra,
) -> tuple[Arrays, States]:
    """Adds the gradients to the sums, and takes `step` on their mean if it is due."""
    accumulation = description.accumulation
    assert accumulation is not None
    state = states.of("accumulation")
    others = states.replace("accumulation", [])
    if not accumulation.weighted:
        refuse_unused_weight(call.core, states.cores, surroundings.current(extra), extra)
    gradients = call.gradients
    real_steps = state.step
    # Inside a guard, the state has its sums without the loss scale, and does not count skips.
    is_inside_guard = description.is_around("guard", "accumulation")
    if is_inside_guard:
        gradients = gradients if scale is None else unscaled(gradients, scale)
        scale = None
        real_steps = state.step + states.of("guard").skipped_steps
    batch = accumulation.add(state, gradients, loss, extra)

    def real_step() -> tuple[Arrays, States]:
        means = {name: x for name, x in batch.means().items() if name in call.trained}
        sits_out = {name: jnp.all(means[name] == 0) for name in batch.absent & means.keys()}
        arguments = _arguments_of_batch(call, batch, extra)
        return step(description, call, others, means, scale, batch.loss, sits_out, arguments)

    time = Time.of(real_steps, extra)
    is_due, updates, sums, new = accumulation.when_due(
        batch, time, real_step, others, call.integers
    )
    counts = new.of("guard").step > state.step if is_inside_guard else is_due
    state = accumulation.stored(state, batch._replace(sums=sums), is_due, counts)
    return updates, new.replace("accumulation", [state])


def _arguments_of_batch(call: Call, batch: Batch, extra: Extra) -> dict[str, Any]:
    """The extra arguments of the last micro-batch, as they hold for the whole batch."""
    extra = dict(extra)
    if batch.loss and call.core.holding(GuardedState) and {"value", "loss"} & extra.keys():
        known = jnp.where(jnp.isnan(batch.loss.value), 0, batch.loss.value)
        extra["value"] = jnp.where(batch.loss.is_bad, jnp.nan, known)
    if batch.weight is None:
        return extra
    extra["weight"] = batch.weight
    # Optax's line searches refuse an argument that `value_fn` does not take.
    if "value_fn" in extra and "weight" not in inspect.signature(extra["value_fn"]).parameters:
        del extra["weight"]
    around = dataclasses.replace(surroundings.current(extra), is_weighted=True)
    return around.added_to(extra) if call.core.holds_ours else extra


def _has_started(description: Description, call: Call, states: States, extra: Extra) -> Arrays:
    """For each late leaf, of this `grouped` or of one directly inside, whether it moves now."""
    starts = description.starts(call.model)
    if not starts:
        return {}
    grouped = states.by_slot.get("groups") or call.core.holding(GroupedState)
    now = Time.of(grouped[0].step, extra).in_run
    flags = {start: now >= start for start in set(starts.values())}
    return {name: flags[start] for name, start in starts.items()}


def _both(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    """Whether two conditions hold, where `None` is one that always does."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _or_zeros(condition: jax.Array | None, arrays: Arrays) -> Arrays:
    if condition is None:
        return arrays
    return {name: jnp.where(condition, array, 0) for name, array in arrays.items()}
