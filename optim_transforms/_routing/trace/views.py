"""A view of a leaf: for each axis of an array, the axes of the leaf that it came from."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Factor(NamedTuple):
    """A part of an axis. Its `sources` are axes of the leaf, and a broadcast part has none."""

    sources: frozenset[int]
    length: int


# The factors that a reshape has joined, outermost first.
Axis = tuple[Factor, ...]


class View(NamedTuple):
    """A leaf, as some array holds it.

    Attributes:
        leaf: The leaf's name.
        shape: The leaf's shape.
        axes: Those of the array.
        picks: Each axis that a scan or a lookup has removed, with that operation's order.
        is_derived: Whether it has been through more than a mask or a scale, as in tanh(W).
        is_mixed: Whether it has met an activation of its own shape, as a table of positions does.
    """

    leaf: str
    shape: Shape
    axes: tuple[Axis, ...]
    picks: frozenset[tuple[int, Axis]] = frozenset()
    is_derived: bool = False
    is_mixed: bool = False

    @classmethod
    def of(cls, leaf: str, shape: Shape) -> "View":
        """The leaf itself."""
        axes = tuple((Factor(frozenset([at]), length),) for at, length in enumerate(shape))
        return cls(leaf, shape, axes)

    def with_axes(self, axes: Iterable[Axis]) -> "View":
        """This view in another array."""
        return self._replace(axes=tuple(axes))

    def sources(self, positions: Iterable[int]) -> frozenset[int]:
        """The axes of the leaf that lie at some positions of the array."""
        return sources([factor for at in positions for factor in self.axes[at]])

    def long(self, axes: Iterable[int]) -> frozenset[int]:
        """Those of the leaf's `axes` that are longer than 1."""
        return frozenset(axis for axis in axes if self.shape[axis] > 1)

    @property
    def holds_matrix(self) -> bool:
        """Whether two long axes of the leaf are left."""
        return len(self.long(self.sources(range(len(self.axes))))) > 1

    def resized(self, shape: Shape) -> "View":
        """This view padded, joined to others, gathered from the devices or divided among them."""
        return self.with_axes(map(_resized, self.axes, shape))

    def sliced(self, shape: Shape) -> "View":
        """A part of this view. An axis of which one index is left counts separate matrices."""
        return self.with_axes(
            axis if _length(axis) == n else _long_factors(_resized(axis, n))
            for axis, n in zip(self.axes, shape, strict=True)
        )

    def broadcast(self, shape: Shape, positions: Sequence[int]) -> "View":
        """This view, with its axes at `positions` in an array of `shape`."""
        own = dict(zip(positions, self.axes, strict=True))
        return self.with_axes(
            own[at] if at in own and _length(own[at]) == n else _resized((), n)
            for at, n in enumerate(shape)
        )

    def reshaped(self, shape: Shape) -> "View":
        """The same entries in another shape."""
        return self.with_axes(regroup([factor for axis in self.axes for factor in axis], shape))


def sources(factors: Iterable[Factor]) -> frozenset[int]:
    """The axes of the leaf that any of `factors` came from."""
    return frozenset().union(*(factor.sources for factor in factors))


def regroup(factors: Sequence[Factor], shape: Shape) -> list[Axis]:
    """`factors` as the axes of `shape`. Two that are cut across their grain become one."""
    pending, axes = list(_long_factors(factors)), []
    for length in reversed(shape):
        axis: Axis = ()
        while (missing := length // _length(axis)) > 1:
            last = pending.pop()
            if missing % last.length == 0:
                axis = (last, *axis)
            elif last.length % missing == 0:
                axis = (last._replace(length=missing), *axis)
                pending.append(last._replace(length=last.length // missing))
            else:
                pair = pending.pop(), last
                pending.append(Factor(sources(pair), _length(pair)))
        axes.append(axis)
    return axes[::-1]


def _length(axis: Sequence[Factor]) -> int:
    return math.prod(factor.length for factor in axis)


def _long_factors(factors: Sequence[Factor]) -> Axis:
    return tuple(factor for factor in factors if factor.length > 1)


def _resized(axis: Axis, length: int) -> Axis:
    """`axis` with another length, which goes to its outermost factor if it can."""
    if axis and length % (inner := _length(axis[1:])) == 0:
        return (axis[0]._replace(length=length // inner), *axis[1:])
    return (Factor(sources(axis), length),)
