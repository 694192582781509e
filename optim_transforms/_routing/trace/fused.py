"""Finds the separate matrices in one weight, from where the parts of its result go."""

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing.trace import primitives, products, views
from optim_transforms._routing.trace.arrays import Arrays
from optim_transforms._routing.trace.dataflow import Node, Operation, fixed_index
from optim_transforms._routing.trace.follow import joined_operands
from optim_transforms._routing.trace.layers import Layer, Layers
from optim_transforms._routing.trace.parts import Part, Piece
from optim_transforms._routing.trace.products import Product
from optim_transforms._routing.trace.views import Axis, Shape

_Moves = Iterator[tuple[Node, Part]]
_Ways = dict[Hashable, set[Piece | None]]


class Destinations:
    """Follows the result of one layer to the next products.

    Attributes:
        ways: For each thing that is done with a part, the pieces that it is done with.
        sides: The same for the sides of attention. All heads have the same side.
        batches: For each product that it reaches, the factors that are a batch of weights there.
    """

    def __init__(self, arrays: Arrays, layers: Layers, result: Node, whole: Part) -> None:
        self._arrays = arrays
        self._layers = layers
        self._held: dict[Node, set[Part]] = collections.defaultdict(set)
        self._is_read_whole = False
        self.ways: _Ways = collections.defaultdict(set)
        self.sides: _Ways = collections.defaultdict(set)
        self.batches: set[Axis] = set()
        self._follow(result, whole)

    @property
    def pieces(self) -> set[Piece]:
        """Each piece that is cut from the result, unless a layer also reads all of it."""
        if self._is_read_whole:
            return set()
        return {part.piece for parts in self._held.values() for part in parts if part.piece}

    def _follow(self, result: Node, whole: Part) -> None:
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

    def _note(self, ways: _Ways, way: Hashable, part: Part) -> None:
        if not part.is_gated:
            ways[way].add(part.piece)

    def _apply(self, operation: Operation, position: int, part: Part) -> _Moves:
        name = operation.name
        if name in primitives.ELEMENTWISE:
            yield from self._elementwise(operation, position, part)
        elif position == 0 and products.is_depthwise(operation):
            yield operation.outputs[0], _through_depthwise(operation, part)
        elif name in primitives.PRODUCTS and position < 2:
            self._product(operation, position, part)
        elif name not in primitives.COMPARISONS and name != primitives.BACKWARD:
            moved = _moved(operation, position, part)
            if moved is not None:
                yield from zip(operation.outputs, moved, strict=True)
            elif name in _ENDS or len(operation.inputs) == 1:
                self._note(self.ways, (operation, position), part)
            else:
                self._note(self.sides, (name, position), part)  # a kernel for attention

    def _elementwise(self, operation: Operation, position: int, part: Part) -> _Moves:
        (result,) = operation.outputs
        part = part.moved(part.view.broadcast(result.shape, range(len(part.view.axes))))
        if operation.name not in primitives.AFFINE:
            self._note(self.ways, operation.name, part)
        elif operation.name == "mul" and self._is_gate(operation.inputs[1 - position], part):
            self._note(self.ways, (operation, position), part)
            part = part._replace(is_gated=True)
            if sum(bool(x.sources) for axis in part.view.axes for x in axis) < 2:
                return  # it has no axis left that could count experts
        yield result, part

    def _is_gate(self, factor: Node, part: Part) -> bool:
        """Whether a piece meets an activation, entry by entry, that is not made from itself."""
        if not part.piece or factor not in self._arrays.activations or not factor.shape:
            return False
        own = [at for at in range(len(factor.shape)) if part.view.long_at([at])]
        is_itself = any(other.piece == part.piece for other in self._held[factor])
        return not is_itself and all(factor.shape[at] > 1 for at in own)

    def _product(self, operation: Operation, position: int, part: Part) -> None:
        summed, _, batch = products.positions(operation, position)
        is_summed = bool(part.view.long_at(summed))
        is_layer = operation in self._layers.operations
        if not is_layer and operation.inputs[1 - position] in self._arrays.computed:
            self._note(self.sides, (position, is_summed), part)
            self.batches.add(())
            return
        self._note(self.ways, (operation, position), part)
        own = tuple(x for at in batch for x in part.view.axes[at] if x.sources and x.length > 1)
        self.batches.add(own if is_summed else ())
        if is_summed and not own and not part.piece:
            self._is_read_whole = True


_ENDS = {
    *(primitives.CONTROL, primitives.RETURN, *primitives.REDUCTIONS, *primitives.ALONG_AN_AXIS),
    *(*primitives.JOINS, *primitives.INDEXING),
}


def separated(arrays: Arrays, layers: Layers, layer: Layer, product: Product) -> Matrix:
    """The axes of a hidden layer's weight, with its stack of experts and its blocks."""
    shape = layer.use.view.shape
    whole = Part.of(layer, product.outputs)
    found = Destinations(arrays, layers, layer.operation.outputs[0], whole)
    outputs = sorted(product.outputs)
    ways = _number_the_ways(found, shape, outputs) if found.pieces else None
    if len(found.batches) == 1:
        (batch,) = found.batches
        stack = views.sources(batch)
        rest = whole.view.held - stack
        in_stack = [x for axis in whole.view.axes for x in axis if x.sources & stack]
        if batch and rest and views.length_of(in_stack) == views.length_of(batch):
            product = product.with_stack(stack)
            if ways is not None:
                ways = ways[tuple(0 if axis in stack else slice(None) for axis in outputs)]
        elif len(batch) == 1 and batch[0].stride and ways is None:
            ways = _number_the_experts(batch[0], shape, outputs)
    return product.matrix if ways is None else _with_blocks(product.matrix, ways)


def _number_the_ways(found: Destinations, shape: Shape, outputs: Sequence[int]) -> np.ndarray:
    """For each output, a number that it shares with those that go the same way, or 0."""
    masks = {piece: piece.mask(shape, outputs) for piece in found.pieces}

    def of(ways: _Ways) -> list[np.ndarray]:
        cut = ([masks[piece] for piece in pieces if piece] for pieces in ways.values())
        return [np.any(each, axis=0) for each in cut if each]

    sides = of(found.sides)
    others = of(found.ways) + [mask for mask in masks.values() if _is_one_index(mask)]
    numbers = np.zeros([shape[axis] for axis in outputs], int)
    attends = np.any([numbers, *sides], axis=0)
    for mask in (*sides, *(mask & ~attends for mask in others)):
        # The leading 0 keeps that number for the outputs that go nowhere.
        refined = np.unique(np.append(0, 2 * numbers + mask), return_inverse=True)[1]
        numbers = refined[1:].reshape(numbers.shape)
    return numbers


def _number_the_experts(batch: views.Factor, shape: Shape, outputs: Sequence[int]) -> np.ndarray:
    """For each output, its expert, where the experts are only a factor of an axis."""
    indices = np.indices([shape[axis] for axis in outputs])
    entries = np.tensordot([math.prod(shape[axis + 1 :]) for axis in outputs], indices, 1)
    return 1 + entries // batch.stride % batch.length


def _is_one_index(mask: np.ndarray) -> bool:
    """Whether `mask` picks all that lies at one index of an axis."""
    counts = [len(np.unique(indices)) for indices in np.nonzero(mask)]
    pairs = zip(counts, mask.shape, strict=True)
    return any(count == 1 < n < mask.size and mask.sum() * n == mask.size for count, n in pairs)


def _with_blocks(matrix: Matrix, ways: np.ndarray) -> Matrix:
    """`matrix` with a block for each way, if some order of its outputs makes those contiguous."""
    for first, axis in enumerate(matrix.outputs):
        numbers = np.moveaxis(ways, first, 0).ravel()
        used = np.flatnonzero(numbers)
        starts = used[1:][np.diff(numbers[used]) != 0]
        if 1 < len(starts) + 1 == len(np.unique(numbers[used])) < len(numbers):
            sizes = np.diff([0, *starts, len(numbers)]).tolist()
            outputs = (axis, *(other for other in matrix.outputs if other != axis))
            blocks = len(sizes) if len(set(sizes)) == 1 else tuple(sizes)
            return dataclasses.replace(matrix, outputs=outputs, blocks=blocks)
    return matrix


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
