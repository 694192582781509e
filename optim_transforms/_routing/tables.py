"""The tables that say where each leaf goes: the user's overrides, and ours, which keep reasons."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp

from optim_transforms._core import dtypes, paths, patterns
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import PyTree
from optim_transforms._routing.axes import check_fits

Routing: TypeAlias = Mapping[str, Matrix | None]

HOW_TO_OVERRIDE = (
    "None for the fallback, or Matrix(inputs=(..), outputs=(..)) with all of one layer's input "
    "axes and all of its output axes. The other axes are a stack of layers."
)


class Reading(NamedTuple):
    """A leaf's axes, or `None` for the fallback, and the reason in a few words."""

    matrix: Matrix | None
    reason: str


UNUSED = Reading(None, "not used")


class Found(dict[str, Matrix | None]):
    """A routing, with what `explain` says of it."""

    reasons: dict[str, str]


class Finder(NamedTuple):
    """How a block finds the matrices of a tree. The two read alike, but refuse other faults."""

    in_init: Callable[[PyTree], Routing]
    in_update: Callable[[PyTree], Routing]

    @classmethod
    def of(cls, found: Routing) -> "Finder":
        """The finder of a routing that is known already."""
        return cls(in_init=lambda _: found, in_update=lambda _: found)


class Traced(dict[str, Matrix | None]):
    """The result of `trace_matrices`. A copy or a pickle of it is a plain dict."""

    def __init__(self, readings: Mapping[str, Reading]) -> None:
        super().__init__((name, reading.matrix) for name, reading in readings.items())
        self.readings = readings

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def check(argument: str, table: Any) -> None:
    """Refuses what is neither a table nor `None`."""
    if table is not None and not (
        isinstance(table, Mapping)
        and all(isinstance(k, str) and isinstance(v, Matrix | None) for k, v in table.items())
    ):
        raise ValueError(
            f"{argument} must map glob patterns to a Matrix or None, such as "
            f"{{'output/*': None}}, got {table!r}"
        )


def given(argument: str, table: Routing, params: PyTree) -> dict[str, Reading]:
    """The leaves that need no reading: those in `table`, and those that are not floating point."""
    leaves, readings = paths.named_leaves(params), {}
    chosen = patterns.look_up(argument, table, paths.every_name(params)) if leaves else {}
    for name, leaf in leaves.items():
        if not dtypes.is_floating(leaf):
            readings[name] = Reading(None, "not floating point")
        elif name in chosen:
            if matrix := chosen[name]:
                check_fits(matrix, name, jnp.shape(leaf), argument)
            traced = table.readings.get(name) if isinstance(table, Traced) else None
            is_traced = traced is not None and traced.matrix == matrix
            reason = traced.reason if traced and is_traced else f"given in {argument}="
            readings[name] = Reading(matrix, reason)
        elif isinstance(table, Traced) and jnp.ndim(leaf) > 1:
            raise ValueError(
                f"{paths.label(name)} is not in the table of trace_matrices. Trace the model with "
                "the very tree that the optimizer gets."
            )
    return readings
