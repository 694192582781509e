"""A part of a layer's result: which of the layer's outputs an array holds, and where."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from optim_transforms._routing.trace import products, views
from optim_transforms._routing.trace.records import Layer
from optim_transforms._routing.trace.views import Axis, Factor, Shape, View


class Piece(NamedTuple):
    """Some outputs of a layer, as entries of the flattened leaf: `start`, and steps from it."""

    start: int
    steps: Axis

    def mask(self, shape: Shape, outputs: Sequence[int]) -> np.ndarray:
        """Which they are, in an array with the leaf's output axes."""
        entries = np.array([self.start])
        for factor in self.steps:
            entries = np.add.outer(entries, factor.stride * np.arange(factor.length)).ravel()
        indices = np.unravel_index(entries, shape)
        mask = np.zeros([shape[axis] for axis in outputs], bool)
        mask[tuple(indices[axis] for axis in outputs)] = True
        return mask


class Part(NamedTuple):
    """An array that comes from a layer's result.

    Attributes:
        view: The leaf's output axes in the array.
        piece: The outputs that are left, or `None` if nothing has been cut off.
        lost: The factors whose place in the array is no longer known.
        is_gated: Whether another activation has multiplied it.
    """

    view: View
    piece: Piece | None = None
    lost: Axis = ()
    is_gated: bool = False

    @classmethod
    def of(cls, layer: Layer, outputs: frozenset[int]) -> "Part":
        """The whole result of a layer."""
        use = layer.use
        view = products.result_of(layer.operation, use.position, use.view)
        own = (
            tuple(x if x.sources and x.sources <= outputs else _foreign(x) for x in axis)
            for axis in view.axes
        )
        view = View(view.leaf, view.shape, tuple(own))
        if not _covers(_steps(view.axes), view.shape, outputs):
            view = view.shuffled(range(len(view.axes)))
        return cls(view)

    def blurred(self, positions: Sequence[int]) -> "Part":
        """This part, with the entries along some axes in an unknown order."""
        lost = _steps(self.view.axes[at] for at in positions)
        return self._replace(view=self.view.shuffled(positions), lost=self.lost + lost)

    def fitted(self, shape: Sequence[int]) -> "Part":
        """This part, blurred along the axes that are about to get the lengths of `shape`."""
        lengths = map(views.length_of, self.view.axes)
        pairs = enumerate(zip(lengths, shape, strict=True))
        return self.blurred([at for at, (old, new) in pairs if old != new])

    def moved(self, view: View) -> "Part":
        """This part in another array. If that has lost track of some entries, all are blurred."""
        if views.length_of(_steps(view.axes)) == views.length_of(_steps(self.view.axes)):
            return self._replace(view=view)
        lost = self.lost + _steps(self.view.axes)
        return self._replace(view=view.shuffled(range(len(view.axes))), lost=lost)

    def cut(self, position: int, taken: range) -> "Part":
        """The entries at `taken` along one axis."""
        axes = list(self.view.axes)
        if len(taken) == views.length_of(axes[position]):
            return self
        sliced = _cut(axes[position], taken) if _steps([axes[position]]) else None
        if sliced is None:
            part = self.blurred([position])
            shape = [*map(views.length_of, axes)]
            shape[position] = len(taken)
            return part._replace(view=part.view.sliced(tuple(shape)))
        offset, axes[position] = sliced
        start = offset + (self.piece.start if self.piece else 0)
        piece = Piece(start, self.lost + _steps(axes))
        return self._replace(view=self.view.with_axes(axes), piece=piece)


def _cut(axis: Axis, taken: range) -> tuple[int, Axis] | None:
    """The offset and the factors of a slice, if it is made of whole factors."""
    if not axis:
        return 0, ()
    outer = axis[0]
    inner = views.length_of(axis[1:])
    first, within = divmod(taken.start, inner)
    if taken[-1] // inner == first and inner > 1:
        rest = _cut(axis[1:], range(within, within + len(taken) * taken.step, taken.step))
        return None if rest is None else (first * outer.stride + rest[0], rest[1])
    if inner == 1 or (taken.step == 1 and within == 0 and len(taken) % inner == 0):
        kept = Factor(outer.sources, len(taken) // inner, outer.stride * taken.step)
        return first * outer.stride, tuple(x for x in (kept, *axis[1:]) if x.length > 1)
    whole = functools.reduce(views.merged, axis)
    return _cut((whole,), taken) if whole.stride else None


def _foreign(factor: Factor) -> Factor:
    return Factor(frozenset(), factor.length)


def _steps(axes: Iterable[Axis]) -> Axis:
    return tuple(x for axis in axes for x in axis if x.stride and x.length > 1)


def _covers(steps: Axis, shape: Shape, outputs: frozenset[int]) -> bool:
    """Whether `steps` reach each output once. They do not in a shard, or beside another weight."""
    last = sum((factor.length - 1) * factor.stride for factor in steps)
    expected = sum((shape[axis] - 1) * math.prod(shape[axis + 1 :]) for axis in outputs)
    return last == expected and views.length_of(steps) == math.prod(shape[a] for a in outputs)
