"""The tables of `grouped`: their checks, what they say of each leaf, and the state for that."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, freezing, paths, patterns
from optim_transforms._core.settings import POSITIVE, Setting, Time, setting
from optim_transforms._core.states import GroupedState, GroupState
from optim_transforms._core.surroundings import Surroundings
from optim_transforms._core.types import Arrays, Init, Mask, PyTree, Scalar
from optim_transforms._engine import introspection, leaves, masks, protocol
from optim_transforms._numerics import elementwise


class Factor(NamedTuple):
    """An entry of `rates`: a setting, or an array that broadcasts to its leaves."""

    name: str
    source: Any

    def __call__(self, time: Time) -> Any:
        return self.source(time) if isinstance(self.source, Setting) else self.source

    @property
    def given(self) -> Any:
        """The number, schedule or array that the user wrote."""
        return self.source.source if isinstance(self.source, Setting) else self.source


class Group(NamedTuple):
    """The leaves that share a start, and the factor of each floating one that `rates` names."""

    start: int
    present: set[str]
    factors: dict[str, Factor | None]

    def factors_at(self, time: Time) -> dict[str, Any]:
        """The value of each leaf's factor, if it has one."""
        given = {name: factor for name, factor in self.factors.items() if factor}
        distinct = {factor.name: factor for factor in given.values()}
        values = {name: factor(time) for name, factor in distinct.items()}
        return {name: values[factor.name] for name, factor in given.items()}


@dataclasses.dataclass(frozen=True)
class Groups:
    """The checked arguments of `grouped`. `frozen` is a tuple of patterns, unless it is a mask."""

    rates: dict[str, Factor]
    frozen: tuple[str, ...]
    frozen_mask: Mask
    starts: dict[str, int]
    max_norm: Setting | None

    state_class = GroupedState

    @classmethod
    def checked(cls, rates: Any, frozen: Any, starts: Any, max_norm: Any) -> "Groups":
        """Checks all that can be checked without the parameters."""
        rates = _table("rates", rates, "0.1")
        starts = _table("starts", starts, "500")
        for pattern, start in starts.items():
            if isinstance(start, jax.Array):
                raise ValueError(f"starts[{pattern!r}] must be a Python int, got an array")
            checks.step(f"starts[{pattern!r}]", start, least=0)
        frozen = list(frozen) if isinstance(frozen, Iterator) else frozen
        is_mask = not patterns.are_patterns(frozen)
        if is_mask and isinstance(frozen, list | tuple) and any(isinstance(x, str) for x in frozen):
            raise ValueError(f"frozen takes patterns or one mask, and no mix, got {frozen!r}")
        if is_mask:
            masks.check(frozen, "frozen", "patterns, a tree of booleans")
        return cls(
            rates={key: _factor(f"rates[{key!r}]", value) for key, value in rates.items()},
            frozen=() if is_mask else patterns.as_tuple("frozen", frozen),
            frozen_mask=frozen if is_mask else None,
            starts={pattern: int(start) for pattern, start in starts.items()},
            max_norm=None if max_norm is None else setting("max_norm", max_norm, POSITIVE),
        )

    @property
    def settings(self) -> list[Setting]:
        """The limit, and the factors that are scalars."""
        sources = [self.max_norm, *(factor.source for factor in self.rates.values())]
        return [source for source in sources if isinstance(source, Setting)]

    @property
    def has_late_leaves(self) -> bool:
        """Whether the state has several groups."""
        return any(self.starts.values())

    def init(self, inner_init: Init, params: PyTree) -> GroupedState:
        groups = tuple(_new_group(inner_init, group, params) for group in self._groups(params))
        state = GroupedState(step=protocol.new_counter(), groups=groups)
        return introspection.attach(state, frozen=freezing.frozen_leaves(state, params))

    def of_step(self, state: GroupedState, model: PyTree) -> list[Group]:
        """The groups of a call of `update`, which must be those that `state` was made for."""
        # Mending these changes the state, so `init` must still give the old one.
        patterns.refuse_shadowed("starts", self.starts, paths.every_name(model))
        masks.refuse_function_of_a_path(self.frozen_mask, model, "frozen")
        # An Equinox module may hold Python floats, such as a dropout's rate, that `init` never saw.
        floats = {name for name, x in paths.named_leaves(model).items() if isinstance(x, float)}
        groups = self._groups(model, floats.difference(*map(freezing.members, state.groups)))
        _check_members(groups, state, model)
        return groups

    def _groups(self, params: PyTree, constants: Collection[str] = ()) -> list[Group]:
        """A group for start 0 and for each other start, earliest first, even if it is empty.

        The leaves in `constants` are treated as if they were not floating point.
        """
        named = paths.named_leaves(params)
        groups = {start: Group(start, set(), {}) for start in sorted({0, *self.starts.values()})}
        if not named:
            return list(groups.values())
        every = paths.every_name(params)
        patterns.refuse_shadowed("rates", self.rates, every)
        factors = patterns.look_up("rates", self.rates, every)
        starts = patterns.look_up("starts", self.starts, every)
        frozen = patterns.matched("frozen", self.frozen, every)
        if self.frozen_mask is not None:
            frozen = set(masks.picked(self.frozen_mask, params, "frozen"))
        for name, leaf in named.items():
            if dtypes.is_floating(leaf) and name not in frozen and name not in constants:
                group = groups[starts.get(name, 0)]
                group.present.add(name)
                group.factors[name] = factors.get(name)
                _check_fit(factors.get(name), name, jnp.shape(leaf))
        # Optax would keep buffers for integer leaves, but a curvature method's model needs them.
        if not frozen and len(groups) == 1:
            groups[0].present.update(named)
        return list(groups.values())


def inside(around: Surroundings, missed: jax.Array, factors: Mapping[str, Any]) -> Surroundings:
    """What the blocks of a group are told, given what `grouped` itself was told."""
    outer = around.factors
    products = {name: factors[name] * outer[name] for name in factors.keys() & outer.keys()}
    return dataclasses.replace(around, missed=missed, factors={**outer, **factors, **products})


def scaled(steps: Arrays, factors: Mapping[str, Any]) -> Arrays:
    """`steps`, each times its factor if it has one, in at least float32."""

    def times(step: jax.Array, factor: Scalar) -> jax.Array:
        wide = dtypes.as_array(step, dtypes.working_dtype(step))
        return leaves.apply(elementwise.broadcast_product, wide, by=factor)

    return {name: times(x, factors[name]) if name in factors else x for name, x in steps.items()}


def advanced(state: GroupedState, started: list[Any], factors: Mapping[str, Any]) -> GroupedState:
    """The state after a step with these `factors`, in which the `started` groups moved."""

    def advance(old: GroupState, has_started: jax.Array | None) -> GroupState:
        kept = paths.named_leaves(old.factors)
        last = {name: protocol.typed_like(factors.get(name, 1), x) for name, x in kept.items()}
        step = optax.safe_increment(old.step)
        return old._replace(
            step=step if has_started is None else jnp.where(has_started, step, old.step),
            factors=paths.replace_leaves(old.factors, last),
        )

    groups = tuple(map(advance, state.groups, started))
    return GroupedState(step=optax.safe_increment(state.step), groups=groups)


def _new_group(inner_init: Init, group: Group, params: PyTree) -> GroupState:
    dtype = dtypes.scalar_dtype(params)

    def factors_after(time: Time) -> dict[str, Any]:
        values = dict.fromkeys(group.factors, 1) | group.factors_at(time.last_step)
        arrays = {name: jnp.array(value, dtype) for name, value in values.items()}
        return {"factors": paths.figures_like(params, arrays)}

    absent = freezing.placeholders(paths.named_leaves(params), group.present)
    state = GroupState(
        step=protocol.new_counter(),
        factors=factors_after(Time(0))["factors"],
        inner_state=freezing.to_stored(inner_init(paths.replace_leaves(params, absent))),
    )
    given = {name: factor.given if factor else 1.0 for name, factor in group.factors.items()}
    return introspection.attach(
        state, scalars_after=factors_after, start=group.start, factors=given
    )


def _check_members(groups: list[Group], state: GroupedState, model: PyTree) -> None:
    remedy = "To change frozen= or starts= in mid-run, move the state with transfer_state."
    if len(groups) != len(state.groups):
        raise ValueError(
            f"starts= makes {len(groups)} groups, but the state has {len(state.groups)}. {remedy}"
        )
    named = paths.named_leaves(model)
    for group, old in zip(groups, state.groups, strict=True):
        moved = (freezing.members(old) & named.keys()) ^ group.factors.keys()
        if moved:
            raise ValueError(
                f"The state has {paths.label(min(moved))} in another group, or frozen. {remedy}"
            )


def _table(argument: str, table: Any, example: str) -> Mapping[str, Any]:
    if table is None:
        return {}
    if not isinstance(table, Mapping) or not all(isinstance(key, str) for key in table):
        raise ValueError(
            f"{argument} must be a dict with patterns for keys, such as "
            f"{{'encoder/*': {example}}}, got {table!r}"
        )
    return table


def _factor(name: str, value: Any) -> Factor:
    if not isinstance(value, np.ndarray | jax.Array | list | tuple) or not np.ndim(value):
        return Factor(name, setting(name, value))
    array: Any = value if isinstance(value, jax.core.Tracer) else np.array(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, got {array.dtype}")
    if isinstance(array, np.ndarray):
        array = array.astype(float)
        wrong = array[~(np.isfinite(array) & (array >= 0))]
        if wrong.size:
            raise ValueError(f"{name} must be finite and at least 0, got an entry of {wrong[0]}")
    return Factor(name, array)


def _check_fit(factor: Factor | None, name: str, shape: tuple[int, ...]) -> None:
    if factor is None or isinstance(factor.source, Setting):
        return
    own = factor.source.shape
    pairs = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(mine not in (1, other) for mine, other in pairs):
        raise ValueError(
            f"{factor.name} has shape {own}, which does not broadcast to {paths.label(name)}, of "
            f"shape {shape}. Give it length 1 on each axis along which it does not vary."
        )
