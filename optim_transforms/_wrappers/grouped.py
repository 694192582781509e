"""Parameter groups: a factor on the step, frozen leaves, late starts, and one clip for them all."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.settings import POSITIVE, STEP_OFFSET, Time, setting, step_offset
from optim_transforms._core.states import GroupedState, GroupState
from optim_transforms._core.types import (
    AnyTransformation,
    PyTree,
    Scalar,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._engine import introspection, leaves, masks, protocol, sharding
from optim_transforms._numerics import elementwise
from optim_transforms._wrappers import global_norm
from optim_transforms._wrappers.grouped_tables import Group, Tables


def grouped(
    tx: AnyTransformation,
    *,
    rates: Mapping[str, Any] | None = None,
    frozen: Any = (),
    starts: Mapping[str, int] | None = None,
    max_norm: ScalarOrSchedule | None = None,
) -> Transformation:
    """Trains parts of a model at other rates, from a later step, or not at all.

    The keys of the tables are glob patterns over the paths that `explain` prints. In each table
    the first match wins, and the tables are independent of each other. Patterns, masks and Muon's
    routing inside `tx` are those of the whole model, whatever is frozen or late.

    Args:
        tx: A complete optimizer, ours or Optax's.
        rates: A factor on each matching leaf's finished step, its decay included, like the rate
            of a PyTorch group. It is a number, a schedule, or an array that broadcasts to the leaf.
        frozen: Patterns, or a mask as for `add_decayed_weights`. These leaves get a zero update
            and no buffer, here or in the wrappers around this one. Their gradients may be `None`.
        starts: The number of steps for which each matching leaf stays still. Leaves with one start
            share a copy of the state of `tx`, whose bias corrections begin then. Our schedules
            still read the run's step.
        max_norm: Clips the joint norm of the gradients of the leaves that move in this step.

    Examples:
        >>> params = {"body": jnp.zeros(1), "embed": jnp.zeros(1), "head": jnp.zeros(1)}
        >>> grads = {"body": jnp.array([4.0]), "embed": jnp.array([99.0]), "head": jnp.array([3.0])}
        >>> tx = ot.grouped(ot.sgd(1.0), rates={"body": 0.5}, frozen="embed", max_norm=1.0)
        >>> print(*tx.update(grads, tx.init(params), params)[0].values())
        [-0.4] [0.] [-0.6]
    """
    checks.transformation("tx", tx)
    inner, tables = optax.with_extra_args_support(tx), Tables.checked(rates, frozen, starts)
    limits = [] if max_norm is None else [setting("max_norm", max_norm, POSITIVE)]

    def init(params: PyTree) -> GroupedState:
        groups = tuple(_init(inner, group, params) for group in tables.groups(params))
        state = GroupedState(protocol.new_counter(), groups)
        only_freezes = not (limits or tables.rates or tables.starts)
        return introspection.attach(
            state,
            frozen=freezing.frozen_leaves(state, params),
            only_freezes=only_freezes,
            warnings=masks.deferred(tables.warnings, params),
        )

    def update(
        updates: PyTree, state: GroupedState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, GroupedState]:
        checks.state(state, GroupedState)
        aligned, model = leaves.align(updates, params), updates if params is None else params
        groups = tables.groups(model, _constants(aligned, state))
        time = Time.of(state.step, extra)
        _check_members(groups, state, model)
        moving = [True if group.start == 0 else time.in_run >= group.start for group in groups]
        gradients, unrounded = paths.named_leaves(updates), {}
        for limit in limits:
            flags = {n: flag for g, flag in zip(groups, moving, strict=True) for n in g.factors}
            clipped = _clipped(aligned, flags, limit(time))
            usual = {x.name: leaves.output_dtype(x) for x in aligned.leaves if x.name in clipped}
            gradients |= {name: clipped[name].astype(dtype) for name, dtype in usual.items()}
            unrounded = {name: x for name, x in clipped.items() if x.dtype != usual[name]}
        # With the structure of the parameters, since one None may stand for a subtree.
        given = paths.replace_leaves(model, dict.fromkeys(paths.named_leaves(model)) | gradients)

        steps: dict[str, jax.Array] = {}
        states = []
        for group, old, is_moving in zip(groups, state.groups, moving, strict=True):
            own, new = _update(inner, group, old, is_moving, time, given, unrounded, params, extra)
            steps |= own
            states.append(new)
        outputs = (
            steps[x.name] if x.name in steps else leaves.zero_update(x) for x in aligned.leaves
        )
        return aligned.tree(outputs), GroupedState(optax.safe_increment(state.step), tuple(states))

    return protocol.transformation(init, update, [*limits, *tables.settings])


def _init(tx: Transformation, group: Group, params: PyTree) -> GroupState:
    named, dtype = paths.named_leaves(params), dtypes.scalar_dtype(params)

    def factors_after(time: Time) -> dict[str, Any]:
        values = {
            n: jnp.array(f(time.last_step) if f else 1, dtype) for n, f in group.factors.items()
        }
        return {"factors": paths.figures_like(params, values)}

    inner_state = tx.init(paths.replace_leaves(params, freezing.placeholders(named, group.present)))
    factors = factors_after(Time(0))["factors"]
    return introspection.attach(
        GroupState(protocol.new_counter(), factors, freezing.to_stored(inner_state)),
        scalars_after=factors_after,
        start=group.start,
        factors={name: factor.given if factor else 1.0 for name, factor in group.factors.items()},
    )


def _update(
    tx: Transformation,
    group: Group,
    old: GroupState,
    is_moving: Any,
    time: Time,
    gradients: PyTree,
    unrounded: dict[str, jax.Array],
    params: PyTree,
    extra: dict[str, Any],
) -> tuple[dict[str, jax.Array], GroupState]:
    """The steps of one group's leaves, by name, and its new state."""
    model = gradients if params is None else params
    named = paths.named_leaves(model)
    absent = freezing.placeholders(named, group.present)
    shown = functools.partial(paths.replace_leaves, values=absent)
    # `transfer_state` may have started any group late, so its own count says what it has missed.
    offset = time.in_run - old.step
    if protocol.holds_ours(old.inner_state):
        extra = protocol.with_argument(extra, STEP_OFFSET, offset)
    values = {factor.name: factor(time) for factor in _distinct(group)}
    factors = {name: values[factor.name] for name, factor in group.factors.items() if factor}

    def run(gradients: PyTree) -> tuple[dict[str, jax.Array], jax.Array, Any]:
        state = old.inner_state
        state = freezing.from_stored(state, lambda: tx.init(shown(model))) if absent else state
        with step_offset(offset) if group.start else contextlib.nullcontext():
            outputs, state = tx.update(shown(gradients), state, shown(params), **extra)
        steps = {n: u for n, u in paths.named_leaves(outputs).items() if n in group.factors}
        steps = {n: sharding.like(_scaled(u, factors.get(n)), named[n]) for n, u in steps.items()}
        state = protocol.cast_like(freezing.to_stored(state), old.inner_state)
        return steps, optax.safe_increment(old.step), state

    @functools.cache
    def shapes() -> dict[str, Any]:
        return jax.eval_shape(lambda: run(gradients)[0])

    def move() -> tuple[dict[str, jax.Array], jax.Array, Any]:
        # Half precision could round a clipped gradient to 0. Optax's own stages need their dtype.
        if not (unrounded.keys() & group.present and protocol.takes_float32(old.inner_state)):
            return run(gradients)
        steps, count, state = run(paths.replace_leaves(gradients, unrounded))
        return protocol.cast_like(steps, shapes()), count, state

    def wait() -> tuple[dict[str, jax.Array], jax.Array, Any]:
        return protocol.zero_updates(shapes(), named), old.step, old.inner_state

    steps, count, inner_state = protocol.cond(is_moving, move, wait)
    kept = {n: x for n, x in paths.named_leaves(old.factors).items() if n in group.factors}
    last = {name: protocol.typed_like(factors.get(name, 1), x) for name, x in kept.items()}
    return steps, GroupState(count, paths.replace_leaves(old.factors, last), inner_state)


def _distinct(group: Group) -> list[Any]:
    return list({factor.name: factor for factor in group.factors.values() if factor}.values())


def _scaled(step: jax.Array, factor: Any) -> jax.Array:
    if factor is None:
        return step
    wide = dtypes.as_array(step, dtypes.working_dtype(step))
    return leaves.apply(elementwise.broadcast_product, wide, by=factor).astype(step.dtype)


def _clipped(aligned: leaves.Aligned, flags: dict[str, Any], limit: Scalar) -> dict[str, jax.Array]:
    arrays = {x.name: x.update for x in aligned.leaves if x.update is not None and x.name in flags}
    counted = [flags[name] for name in arrays]
    norm = global_norm.global_norm([*arrays.values()], dtypes.scalar_dtype(arrays), counted)
    return norm.clip(arrays, limit)


def _constants(aligned: leaves.Aligned, state: GroupedState) -> set[str]:
    """The Python floats of an Equinox module, such as a dropout's rate, that `init` did not see."""
    floats = {x.name for x in aligned.leaves if isinstance(x.param, float) and x.gradient is None}
    return floats.difference(*map(freezing.members, state.groups)) if floats else floats


def _check_members(groups: list[Group], state: GroupedState, model: PyTree) -> None:
    remedy = "To change frozen= or starts= in mid-run, move the state with transfer_state."
    if len(groups) != len(state.groups):
        raise ValueError(
            f"starts= makes {len(groups)} groups, but the state has {len(state.groups)}. {remedy}"
        )
    named = paths.named_leaves(model)
    for group, old in zip(groups, state.groups, strict=True):
        if moved := (freezing.members(old) & named.keys()) ^ group.factors.keys():
            raise ValueError(
                f"The state has {paths.label(min(moved))} in another group, or frozen. {remedy}"
            )
