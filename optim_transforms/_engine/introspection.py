"""Lets `explain` and a transfer read what only `init` knows: the hyperparameters.

A transformation is two closures, and `optax.chain` drops any attribute. So while `init` is being
inspected, each state comes back as an instance of a subclass that carries its `BlockInfo`. At any
other time `attach` returns the state untouched.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax

from optim_transforms._core.lookalike import lookalike
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.settings import Setting, Time
from optim_transforms._core.types import PyTree, Scalar

_collecting = contextvars.ContextVar("collecting", default=False)


@dataclasses.dataclass(frozen=True)
class BlockInfo:
    """What a block says about one state that it made.

    Attributes:
        scalars_after: Gives the state's derived scalars at a given time, by field.
        statistics: The buffers that are misread if they start afresh in mid-run.
        routing: The matrices, and the other leaves, among the parameters that it saw.
        scaling: The spectral norm that it gives an orthogonalized matrix, by inputs and outputs.
        decayed: Gives the parameters that it decays.
        start: The step at which a group of `grouped` begins.
        factors: What `rates` gives for each of that group's leaves.
        frozen: The parameters that a `grouped` freezes.
        trains: The parameters that an optimizer or a rounding wrapper was given.
        settings: A block's hyperparameters.
        is_default_fallback: Whether it is the Adam that Muon or SOAP has if the user gives none.
        imitates: For each parameter, the other library's optimizer whose numbers it gives.
    """

    scalars_after: Callable[[Time], dict[str, jax.Array]] | None = None
    statistics: Collection[str] = ()
    routing: Mapping[str, Matrix | None] | None = None
    scaling: Callable[[int, int], Scalar] | None = None
    decayed: Callable[[], Collection[str]] | None = None
    start: int = 0
    factors: Mapping[str, Any] | None = None
    frozen: Collection[str] = ()
    trains: Callable[[], Collection[str]] = tuple
    settings: Mapping[str, Setting] | None = None
    is_default_fallback: bool = False
    imitates: Mapping[str, str] | None = None

    def settled(self) -> "BlockInfo":
        """This info with its mask applied, so that it can outlive the trace of `init`."""
        if self.decayed is None:
            return self
        decayed = self.decayed()
        return dataclasses.replace(self, decayed=lambda: decayed)


@contextlib.contextmanager
def collecting() -> Iterator[None]:
    """Turns `attach` on. A jitted `init` would answer from its cache, so `jit` is off meanwhile."""
    token = _collecting.set(True)
    try:
        with jax.disable_jit():
            yield
    finally:
        _collecting.reset(token)


def attach(state: PyTree, **facts: Any) -> Any:
    """The named tuple `state`, which under `collecting` also carries `facts`."""
    if not _collecting.get():
        return state
    info = dataclasses.replace(read(state) or BlockInfo(), **facts)
    return lookalike(type(state), _info=info)(*state)


def read(state: PyTree) -> BlockInfo | None:
    """The info that `state` carries."""
    info = vars(type(state)).get("_info")
    return info if isinstance(info, BlockInfo) else None
