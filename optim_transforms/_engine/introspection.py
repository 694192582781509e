"""Lets `explain` and a transfer read what only `init` knows: the hyperparameters.

A transformation is two closures, and `optax.chain` drops any attribute. So while `init` is being
inspected, each state comes back as an instance of a subclass that carries its `BlockInfo`. At any
other time `attach` returns the state untouched.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax

from optim_transforms._core.matrix import Matrix
from optim_transforms._core.settings import Setting, Time

_collecting = contextvars.ContextVar("collecting", default=False)


@dataclasses.dataclass(frozen=True)
class BlockInfo:
    """What a block says about one state that it made.

    Attributes:
        scalars_after: Gives the state's derived scalars at a given time, by field.
        statistics: The buffers that are misread if they start afresh in mid-run.
        routing: The matrices, and the other leaves, among the parameters that it saw.
        decayed: Gives the parameters that it decays.
        rounded: The half-precision parameters whose updates it rounds.
        applies_rate: Whether it multiplies the output of its blocks by minus the rate.
        is_branch: Whether it feeds the `merge` function of `parallel`.
        start: The step at which a group of `grouped` begins.
        factors: What `rates` gives for each of that group's leaves.
        frozen: The parameters that a `grouped` freezes.
        only_freezes: Whether a `grouped` does nothing but freeze leaves.
        trains: The parameters that an optimizer was given.
        warnings: Gives the lines that `explain` should print about its arguments.
        settings: A block's hyperparameters.
        imitates: For each parameter, the other library's optimizer whose numbers it gives.
    """

    scalars_after: Callable[[Time], dict[str, jax.Array]] | None = None
    statistics: Collection[str] = ()
    routing: Mapping[str, Matrix | None] | None = None
    decayed: Callable[[], Collection[str]] | None = None
    rounded: Collection[str] = ()
    applies_rate: bool = False
    is_branch: bool = False
    start: int = 0
    factors: Mapping[str, Any] | None = None
    frozen: Collection[str] = ()
    only_freezes: bool = False
    trains: Callable[[], Collection[str]] = tuple
    warnings: Callable[[], Iterable[str]] = tuple
    settings: Mapping[str, Setting] | None = None
    imitates: Mapping[str, str] | None = None


class _Annotated(type):
    """A subclass that equals its base, so that `jax.tree.map` takes two such states together."""

    def __eq__(cls, other: object) -> bool:
        return cls.__mro__[1] is (other.__mro__[1] if isinstance(other, _Annotated) else other)

    def __hash__(cls) -> int:
        return hash(cls.__mro__[1])


@contextlib.contextmanager
def collecting() -> Iterator[None]:
    """Turns `attach` on. A jitted `init` would answer from its cache, so `jit` is off meanwhile."""
    token = _collecting.set(True)
    try:
        with jax.disable_jit():
            yield
    finally:
        _collecting.reset(token)


def attach(state: Any, **facts: Any) -> Any:
    """The named tuple `state`, which under `collecting` also carries `facts`."""
    if not _collecting.get():
        return state
    kind = type(state).__mro__[1] if read(state) else type(state)
    info = dataclasses.replace(read(state) or BlockInfo(), **facts)
    return _Annotated(kind.__name__, (kind,), {"_info": info})(*state)


def attach_to_each(kind: type, tree: Any, **facts: Any) -> Any:
    """`attach` for the outermost states of one class in `tree`."""
    if not _collecting.get():
        return tree
    return jax.tree.map(
        lambda node: attach(node, **facts) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )


def read(state: Any) -> BlockInfo | None:
    """The info that `state` carries."""
    info = vars(type(state)).get("_info")
    return info if isinstance(info, BlockInfo) else None
