"""The tables that say where each leaf goes: the user's overrides, and ours, which keep reasons."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias

import jax.numpy as jnp

from optim_transforms._core import dtypes, freezing, paths, patterns
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import PyTree
from optim_transforms._routing.axes import check_fits

Routing: TypeAlias = Mapping[str, Matrix | None]
Role: TypeAlias = Literal["hidden", "input", "output", "table", "vector", "unused"]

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


class WholePath(str):
    """A key of a whole table that has no vector to mark it. Pickles of it name this module."""

    __slots__ = ()


class Traced(dict[str, Matrix | None]):
    """The result of `trace_matrices`. A copy or a pickle of it is a plain dict.

    Attributes:
        readings: Each entry, with its reason.
        roles: Each leaf's place in the model, whatever the overrides say.
        outer_layers: The axes of the input and output layers.
        is_by_hand: Whether the overrides decide every leaf that could be a matrix.
    """

    def __init__(
        self,
        readings: Mapping[str, Reading],
        *,
        roles: dict[str, Role],
        outer_layers: Mapping[str, Matrix],
        is_by_hand: bool,
        names_a_vector: bool,
    ) -> None:
        super().__init__((name, reading.matrix) for name, reading in readings.items())
        self.readings = readings
        self.roles = roles
        self.outer_layers = outer_layers
        self.is_by_hand = is_by_hand
        self._names_a_vector = names_a_vector

    def __reduce__(self) -> tuple[type, tuple[Routing]]:
        key = str if self._names_a_vector else WholePath
        return dict, ({key(name): matrix for name, matrix in self.items()},)


def check(argument: str, table: object) -> None:
    """Refuses what is neither a table nor `None`."""
    if table is not None and not (
        isinstance(table, Mapping)
        and all(isinstance(k, str) and isinstance(v, Matrix | None) for k, v in table.items())
    ):
        raise ValueError(
            f"{argument} must map glob patterns to a Matrix or None, such as "
            f"{{'output/*': None}}, got {table!r}"
        )


def rank(leaf: object) -> int:
    """The number of a leaf's axes. A Python value has none."""
    return len(getattr(leaf, "shape", ()))


def is_vector(leaf: object) -> bool:
    """Whether a leaf is a floating-point array with fewer than two axes."""
    return hasattr(leaf, "shape") and dtypes.is_floating(leaf) and rank(leaf) < 2


def is_whole(table: Routing, params: PyTree) -> bool:
    """Whether `table` is that of a whole model, of which `params` may be only a part."""
    if isinstance(table, Traced) or any(isinstance(key, WholePath) for key in table):
        return True
    names = set(paths.every_name(params))
    if not table or any(_is_pattern(key) and key not in names for key in table):
        return False
    leaves = paths.named_leaves(params)
    frozen = freezing.hidden_leaves(params)
    ranks = {name: rank(leaf) for name, leaf in leaves.items()}
    ranks |= {name: len(shape) for name, shape in frozen.items() if shape is not None}
    if any(ranks[key] < 2 for key in table if key in ranks):
        return True
    # The vectors may lie outside this part of the tree.
    return all(name in table for name, leaf in leaves.items() if dtypes.is_floating(leaf))


def given(argument: str, table: Routing, params: PyTree) -> dict[str, Reading]:
    """The leaves that need no reading: those in `table`, and those that are not floating point.

    A whole table leaves none to be read.
    """
    if not is_whole(table, params):
        return overridden(argument, table, params)
    names = set(paths.every_name(params))
    traced = table.readings if isinstance(table, Traced) else {}
    here = {
        key: matrix
        for key, matrix in table.items()
        if key in names or (_is_pattern(key) and key not in traced)
    }
    readings = overridden(argument, here, params)
    for name, reading in readings.items():
        if name in traced and traced[name].matrix == reading.matrix:
            readings[name] = traced[name]
    rest = {name: leaf for name, leaf in paths.named_leaves(params).items() if name not in readings}
    missing = [name for name, leaf in rest.items() if rank(leaf) > 1]
    if missing:
        raise ValueError(_not_in_the_table(argument, table, missing))
    return readings | dict.fromkeys(rest, Reading(None, "a vector"))


def overridden(argument: str, table: Routing, params: PyTree) -> dict[str, Reading]:
    """The leaves that a pattern of `table` matches, and those that are not floating point."""
    leaves = paths.named_leaves(params)
    chosen = patterns.look_up(argument, table, paths.every_name(params)) if leaves else {}
    readings = {}
    for name, leaf in leaves.items():
        if not dtypes.is_floating(leaf):
            readings[name] = Reading(None, "not floating point")
        elif name in chosen:
            matrix = chosen[name]
            if matrix:
                check_fits(matrix, name, jnp.shape(leaf), argument)
            readings[name] = Reading(matrix, f"given in {argument}=")
    return readings


def refuse_empty_trace(table: Routing | None) -> None:
    """Refuses a fresh trace that gives every leaf to the fallback."""
    if not isinstance(table, Traced) or table.is_by_hand or any(table.values()):
        return
    remedy = ""
    if table.outer_layers:
        entries = ", ".join(
            f"{name!r}: ot.Matrix({matrix.inputs}, {matrix.outputs})"
            for name, matrix in table.outer_layers.items()
        )
        remedy = (
            f"To take the input and output layers too, trace with\n    overrides={{{entries}}}\n"
        )
    raise ValueError(
        "trace_matrices found no hidden matrix, so the fallback would train every parameter, and "
        f"weight_decay would act on none. {remedy}If the fallback alone is what you want, pass "
        "matrices={'*': None}."
    )


def _is_pattern(key: str) -> bool:
    return not isinstance(key, WholePath) and any(character in key for character in "*?[")


def _not_in_the_table(argument: str, table: Routing, missing: list[str]) -> str:
    message = (
        f"{paths.some(missing, 3)} {'is' if len(missing) == 1 else 'are'} not in the table of "
        f"{argument}=, which is that of a whole model. Trace the model that has these parameters."
    )
    if isinstance(table, Traced):
        return message
    return (
        f"{message} A dict of exact paths is whole if it names a vector. If it only holds "
        f"overrides, leave out its vectors, or pass {argument}=ot.find_matrices(params, overrides)."
    )
