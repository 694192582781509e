"""The tables of `grouped`: their checks, and what they say of each leaf."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks, dtypes, paths, patterns
from optim_transforms._core.settings import Setting, Time, setting
from optim_transforms._core.types import PyTree
from optim_transforms._engine import masks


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


@dataclasses.dataclass(frozen=True)
class Tables:
    """The checked arguments of `grouped`. `frozen` is a tuple of patterns, unless it is a mask."""

    rates: dict[str, Factor]
    frozen: tuple[str, ...]
    frozen_mask: Any
    starts: dict[str, int]

    @classmethod
    def checked(cls, rates: Any, frozen: Any, starts: Any) -> "Tables":
        """Checks all that can be checked without the parameters."""
        rates, starts = _table("rates", rates, "0.1"), _table("starts", starts, "500")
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
            {pattern: _factor(f"rates[{pattern!r}]", value) for pattern, value in rates.items()},
            () if is_mask else patterns.as_tuple("frozen", frozen),
            frozen if is_mask else None,
            {pattern: int(start) for pattern, start in starts.items()},
        )

    @property
    def settings(self) -> list[Setting]:
        """The factors that are scalars."""
        return [f.source for f in self.rates.values() if isinstance(f.source, Setting)]

    def warnings(self, params: PyTree) -> Iterator[str]:
        """What `explain` says of entries that cannot do what they seem to."""
        yield from masks.warnings(self.frozen_mask, params, "frozen")

    def groups(self, params: PyTree, constants: Collection[str] = ()) -> list[Group]:
        """A group for start 0 and for each other start, earliest first, even if it is empty.

        The leaves in `constants` are treated as if they were not floating point.
        """
        named = paths.named_leaves(params)
        groups = {start: Group(start, set(), {}) for start in sorted({0, *self.starts.values()})}
        if not named:
            return list(groups.values())
        every = paths.every_name(params)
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
        if (wrong := array[~(np.isfinite(array) & (array >= 0))]).size:
            raise ValueError(f"{name} must be finite and at least 0, got an entry of {wrong[0]}")
    return Factor(name, array)


def _check_fit(factor: Factor | None, name: str, shape: tuple[int, ...]) -> None:
    own = () if factor is None or isinstance(factor.source, Setting) else factor.source.shape
    pairs = zip(own[::-1], shape[::-1], strict=False)
    if factor and (len(own) > len(shape) or any(mine not in (1, other) for mine, other in pairs)):
        raise ValueError(
            f"{factor.name} has shape {own}, which does not broadcast to {paths.label(name)}, of "
            f"shape {shape}. Give it length 1 on each axis along which it does not vary."
        )
