"""What the wrappers tell the blocks inside them."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_ARGUMENT = "_optim_transforms_surroundings"


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Surroundings:
    """The facts of one step that a block cannot see in its own arguments.

    Attributes:
        missed: The steps of the run that these leaves missed by starting late.
        factors: What `grouped` will multiply each leaf's step by.
        half_dtypes: The path and the true dtype of each parameter that has been widened.
        is_compensated: Whether `compensated` keeps what rounding drops from those.
        is_weighted: Whether an accumulator has used the argument `weight`.
        taken: False if the step is skipped. Whoever sets it puts the old state back. A block may do
            that for its own buffers, which saves a copy of them, and list those in `selected`.
        selected: The arrays of the new state that are the old ones if the step is skipped.
    """

    missed: jax.Array | None = None
    factors: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    half_dtypes: tuple[tuple[str, np.dtype], ...] = ()
    is_compensated: bool = False
    is_weighted: bool = False
    taken: jax.Array | None = None
    selected: list[jax.Array] = dataclasses.field(default_factory=list)

    # `register_dataclass` would do, but JAX 0.7.2 mishandles its `drop_fields`.
    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Leaves `selected` out: the arrays of a jitted `update` must not escape from it."""
        arrays = (self.missed, self.factors, self.taken)
        return arrays, (self.half_dtypes, self.is_compensated, self.is_weighted)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: tuple[Any, ...]) -> "Surroundings":
        missed, factors, taken = arrays
        half_dtypes, is_compensated, is_weighted = static
        return cls(
            missed=missed,
            factors=factors,
            half_dtypes=half_dtypes,
            is_compensated=is_compensated,
            is_weighted=is_weighted,
            taken=taken,
        )

    def added_to(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        """The extra arguments of an `update`, with these facts among them."""
        # Optax's line searches refuse an argument that `value_fn` does not take.
        return dict(extra) if "value_fn" in extra else {**extra, _ARGUMENT: self}

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Gives the facts to `init`, and past a stage that drops its extra arguments."""
        token = _current.set(dataclasses.replace(self, taken=None))
        try:
            yield
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[Surroundings | None] = contextvars.ContextVar(
    "surroundings", default=None
)


def current(extra: Mapping[str, Any] | None = None) -> Surroundings:
    """The facts for a call that got the arguments `extra`.

    The argument comes first, since only that is safe in an `update` that is jitted by itself.
    """
    return (extra or {}).get(_ARGUMENT) or _current.get() or Surroundings()
