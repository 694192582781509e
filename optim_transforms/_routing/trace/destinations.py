"""Follows the result of a layer, and each piece that is cut from it, to the next products."""

import collections
import functools
import heapq
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optim_transforms._routing.trace import primitives, views
from optim_transforms._routing.trace.arrays import Arrays, gated_positions, is_outer, softmax_axes
from optim_transforms._routing.trace.dataflow import Node, Operation, fixed_index
from optim_transforms._routing.trace.follow import joined_operands
from optim_transforms._routing.trace.layers import Layer, Layers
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
        view = views.result_of(layer.operation, use.position, use.view)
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


_ENDS = {
    *(primitives.CONTROL, primitives.RETURN, *primitives.REDUCTIONS, *primitives.ALONG_AN_AXIS),
    *(*primitives.JOINS, *primitives.INDEXING),
}

_Moves = Iterator[tuple[Node, Part]]
_Ways = dict[Hashable, set[Piece | None]]
# The pieces in each operand of a product, by its position and by whether their outputs are summed.
_Operands = dict[tuple[int, bool], set[Piece | None]]


class Destinations(NamedTuple):
    """Where the result of one layer goes.

    Attributes:
        pieces: Each piece that is cut from it, unless a layer also reads all of it.
        ways: For each thing that is done with some pieces, those pieces.
        sides: The same for queries, keys and values. All heads are on the same side.
        batch: The factors that are a batch of weights in each of the next products.
    """

    pieces: frozenset[Piece]
    ways: frozenset[frozenset[Piece]]
    sides: frozenset[frozenset[Piece]]
    batch: Axis


def destinations(arrays: Arrays, layers: Layers, result: Node, whole: Part) -> Destinations:
    """Where `result` goes, of which `whole` shows the outputs."""
    search = _Search(arrays, layers)
    search.follow(result, whole)
    return search.summary()


class _Search:
    def __init__(self, arrays: Arrays, layers: Layers) -> None:
        self._arrays = arrays
        self._layers = layers
        self._held: dict[Node, set[Part]] = collections.defaultdict(set)
        self._is_read_whole = False
        self._attention: dict[Operation, _Operands] = collections.defaultdict(
            lambda: collections.defaultdict(set)
        )
        self._ways: _Ways = collections.defaultdict(set)
        self._sides: _Ways = collections.defaultdict(set)
        self._batches: set[Axis] = set()

    def summary(self) -> Destinations:
        if self._is_read_whole:
            return Destinations(frozenset(), frozenset(), frozenset(), ())
        self._name_the_sides()
        return Destinations(
            pieces=frozenset(x.piece for parts in self._held.values() for x in parts if x.piece),
            ways=_groups(self._ways),
            sides=_groups(self._sides),
            batch=next(iter(self._batches)) if len(self._batches) == 1 else (),
        )

    def follow(self, result: Node, whole: Part) -> None:
        # In the program's order, so that all operands are known when an operation is reached.
        pending: list[tuple[int, int, Operation, int, Part]] = []
        tickets = itertools.count()

        def hold(node: Node, part: Part) -> None:
            if part in self._held[node] or 0 in node.shape or not node.has_gradient:
                return
            self._held[node].add(part)
            for reader in node.readers:
                for position in reader.positions(node):
                    heapq.heappush(pending, (reader.order, next(tickets), reader, position, part))

        hold(result, whole)
        while pending and not self._is_read_whole:
            _, _, operation, position, part = heapq.heappop(pending)
            for node, moved in self._apply(operation, position, part):
                hold(node, moved)

    def _name_the_sides(self) -> None:
        """Tells queries from keys by their order in the weight, since einsum may swap operands."""
        for operands in self._attention.values():
            starts = {key: min(x.start if x else 0 for x in each) for key, each in operands.items()}
            for place, (position, is_summed) in enumerate(sorted(starts, key=starts.__getitem__)):
                self._sides[place, is_summed] |= operands[position, is_summed]

    def _note(self, ways: _Ways, way: Hashable, part: Part) -> None:
        if not part.is_gated:
            ways[way].add(part.piece)

    def _apply(self, operation: Operation, position: int, part: Part) -> _Moves:
        name = operation.name
        if name in primitives.ELEMENTWISE:
            yield from self._elementwise(operation, position, part)
        elif position == 0 and views.is_depthwise(operation):
            yield operation.outputs[0], _through_depthwise(operation, part)
        elif is_outer(operation) and softmax_axes(operation.inputs[1 - position]):
            view = views.unsummed(operation, position, part.view)
            yield operation.outputs[0], part.moved(view)
        elif name in primitives.PRODUCTS and position < 2:
            self._product(operation, position, part)
        elif name not in primitives.COMPARISONS and name != primitives.BACKWARD:
            moved = _moved(operation, position, part)
            if moved is not None:
                yield from zip(operation.outputs, moved, strict=True)
            elif name in _ENDS or len(operation.inputs) == 1:
                self._note(self._ways, (operation, position), part)
            else:
                self._note(self._sides, (name, position), part)  # a kernel for attention

    def _elementwise(self, operation: Operation, position: int, part: Part) -> _Moves:
        (result,) = operation.outputs
        if part.piece and self._is_pairwise(operation):
            other = operation.inputs[1 - position]
            is_compared = bool(part.view.long_at(at for at, n in enumerate(other.shape) if n > 1))
            self._attention[operation][position, is_compared].add(part.piece)
            return
        part = part.moved(part.view.broadcast(result.shape, range(len(part.view.axes))))
        if operation.name not in primitives.AFFINE:
            self._note(self._ways, operation.name, part)
        elif operation.name == "mul" and self._is_gate(operation.inputs[1 - position], part):
            self._note(self._ways, (operation, position), part)
            part = part._replace(is_gated=True)
            if sum(bool(x.sources) for axis in part.view.axes for x in axis) < 2:
                return  # it has no axis left that could count experts
        yield result, part

    def _is_pairwise(self, operation: Operation) -> bool:
        """Whether two activations are broadcast against each other, as for attention by hand."""
        shape = operation.outputs[0].shape
        return operation.name == "mul" and all(
            x in self._arrays.activations and x.shape != shape for x in operation.inputs
        )

    def _is_gate(self, factor: Node, part: Part) -> bool:
        """Whether a piece meets an activation, entry by entry, that is not made from itself."""
        if not part.piece or factor not in self._arrays.activations or not factor.shape:
            return False
        own = [at for at in range(len(factor.shape)) if part.view.long_at([at])]
        is_itself = any(other.piece == part.piece for other in self._held[factor])
        return not is_itself and all(factor.shape[at] > 1 for at in own)

    def _product(self, operation: Operation, position: int, part: Part) -> None:
        summed, _, batch = views.positions(operation, position)
        is_summed = bool(part.view.long_at(summed))
        is_layer = operation in self._layers.operations
        other = operation.inputs[1 - position]
        if not is_layer and (other in self._arrays.computed or other in self._arrays.learned):
            if not part.is_gated:
                self._attention[operation][position, is_summed].add(part.piece)
            self._batches.add(())
            return
        self._note(self._ways, (operation, position), part)
        weight = views.positions(operation, 1 - position).summed
        gated = gated_positions(operation, 1 - position)
        batch += tuple(at for at, paired in zip(summed, weight, strict=True) if paired in gated)
        own = tuple(x for at in batch for x in part.view.axes[at] if x.sources and x.length > 1)
        # A scan over the experts and their weights is a batch too.
        loops = self._layers.picks.get(operation, ())
        own += tuple(x for at, axis in part.view.picks if at in loops for x in axis if x.sources)
        outputs = views.positions(operation, 1 - position).free
        has_matrices = is_summed and any(other.shape[at] > 1 for at in outputs)
        self._batches.add(own if has_matrices else ())
        if is_summed and not own and not part.piece:
            self._is_read_whole = True


def _groups(ways: _Ways) -> frozenset[frozenset[Piece]]:
    return frozenset(frozenset(filter(None, pieces)) for pieces in ways.values())


def _through_depthwise(operation: Operation, part: Part) -> Part:
    numbers = operation.params["dimension_numbers"]
    shape = operation.outputs[0].shape
    order = [numbers.lhs_spec[numbers.out_spec.index(at)] for at in range(len(shape))]
    return _resized(part.moved(part.view.with_axes(part.view.axes[at] for at in order)), shape)


def _resized(part: Part, shape: Shape) -> Part:
    part = part.fitted(shape)
    return part.moved(part.view.resized(shape))


def _moved(operation: Operation, position: int, part: Part) -> list[Part] | None:
    """The part in each result of an operation that only moves, cuts, joins or pools entries."""
    name = operation.name
    params = operation.params
    if not operation.outputs:
        return None
    shape = operation.outputs[0].shape
    if name in primitives.JOINS and position in joined_operands(operation):
        if name == "stack":
            return [part.moved(part.view.with_new_axis(shape, params["axis"]))]
        return [_resized(part, shape)] if len(shape) == len(part.view.axes) else None
    if position:
        return None
    if name in primitives.SLICES:
        return _slices(operation, part)
    if name in primitives.INDEXING:
        return [_indexed(operation, part)]
    if name in ("reduce_sum", "reduce_max") and not part.view.long_at(params["axes"]):
        return [part.moved(part.view.without(params["axes"]))]
    if name == "rev":
        return [part.blurred(params["dimensions"])]
    if name in primitives.IN_PLACE:
        return [_resized(part, shape)]
    if name == primitives.SCAN_IN:
        part = part.blurred([0])
    moved = views.rearranged(operation, part.view)
    return None if moved is None else [part.moved(view) for view in moved]


def _slices(operation: Operation, part: Part) -> list[Part]:
    params = operation.params
    if operation.name == "slice":
        steps = params["strides"] or [1] * len(params["start_indices"])
        for at, taken in enumerate(
            map(range, params["start_indices"], params["limit_indices"], steps)
        ):
            part = part.cut(at, taken) if taken else part
        return [part]
    axis = params["axis"]
    sizes = params["sizes"] if operation.name == "split" else [1] * len(operation.outputs)
    bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    parts = [part.cut(axis, range(a, b)) if a < b else part for a, b in bounds]
    if operation.name == "split":
        return parts
    return [each.moved(each.view.without([axis])) for each in parts]


def _indexed(operation: Operation, part: Part) -> Part:
    """The part in the result of a `gather` or a `dynamic_slice`. A fixed index is a cut."""
    operand, *indices = operation.inputs
    sizes = operation.params["slice_sizes"]
    starts = dict(enumerate(indices))
    if operation.name == "gather":
        starts = dict.fromkeys(operation.params["dimension_numbers"].start_index_map, indices[0])
    for at, index in starts.items():
        start = fixed_index(index)
        if start is not None and 0 <= start < start + sizes[at] <= operand.shape[at]:
            part = part.cut(at, range(start, start + sizes[at]))
    part = part.fitted(sizes)
    return part.moved(views.gathered(operation, part.view))
