"""What a field of a state can be. The classes in `states` annotate their fields with these."""

import collections
import enum
import functools
import inspect
import typing
from typing import Annotated, Any, TypeAlias

import jax


class Role(enum.Enum):
    """The meaning of a field, which decides how it is shown and transferred."""

    COUNTER = "the number of steps taken"
    BUFFERS = "a tree like the parameters"
    BUFFER_GROUP = "a dict of such trees, by name"
    LOOSE_BUFFERS = "such a tree, whose leaves may each start afresh in mid-run"
    CARRIED = "a scalar that later steps depend on, and that goes wherever any buffers go"
    DERIVED = "a value that follows from the step and the settings"
    REPORT = "a value that no later step depends on"
    WINDOW = "the last few values of a scalar, which start afresh if their number changes"
    TALLY = "the number of gradients that the buffers hold"
    INNER = "the states of the transformations inside"
    MARKER = "an empty field that tells loaders the kind of state"
    # Only the states of other libraries have these two.
    SETTING = "a hyperparameter that is kept in the state"
    UNKNOWN = "an array that belongs to no parameter"


Counter: TypeAlias = Annotated[jax.Array, Role.COUNTER]
Buffers: TypeAlias = Annotated[Any, Role.BUFFERS]
BufferGroup: TypeAlias = Annotated[dict[str, Any], Role.BUFFER_GROUP]
LooseBuffers: TypeAlias = Annotated[Any, Role.LOOSE_BUFFERS]
Carried: TypeAlias = Annotated[jax.Array, Role.CARRIED]
Derived: TypeAlias = Annotated[jax.Array, Role.DERIVED]
Report: TypeAlias = Annotated[jax.Array, Role.REPORT]
Window: TypeAlias = Annotated[jax.Array, Role.WINDOW]
Tally: TypeAlias = Annotated[jax.Array, Role.TALLY]
Inner: TypeAlias = Annotated[Any, Role.INNER]
Marker: TypeAlias = Annotated[tuple[()], Role.MARKER]


def of(state: Any) -> dict[str, Role]:
    """The role of each field of one of our states. It is empty for anything else."""
    return _of_class(type(state)) if isinstance(state, tuple) else {}


@functools.lru_cache(maxsize=256)
def _of_class(kind: type) -> dict[str, Role]:
    hints = collections.ChainMap(*(inspect.get_annotations(base) for base in kind.__mro__))
    notes = {field: typing.get_args(hint)[-1:] for field, hint in hints.items()}
    return {field: note[0] for field, note in notes.items() if note and isinstance(note[0], Role)}
