"""Each leaf's role and routing, from the places of its layers in the model."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing import tables
from optim_transforms._routing.tables import Reading, Role
from optim_transforms._routing.trace import dataflow, fused, primitives
from optim_transforms._routing.trace.arrays import Arrays
from optim_transforms._routing.trace.dataflow import Operation, downstream, upstream
from optim_transforms._routing.trace.layers import VECTOR, Layer, Layers, Record
from optim_transforms._routing.trace.views import Product, is_no_product


class Verdict(NamedTuple):
    """What the trace says of a leaf.

    Attributes:
        role: Its place in the model.
        reading: Its routing, or why there is none.
        axes: Those of an input or output layer, for a user who wants it as a matrix.
    """

    role: Role
    reading: Reading | str
    axes: Matrix | None = None


class Judge:
    """Gives the verdicts on the leaves of one function."""

    def __init__(self, arrays: Arrays, layers: Layers) -> None:
        self.arrays = arrays
        self.layers = layers
        self._adapters = Adapters(arrays, layers)
        results = [node for layer in layers.operations for node in layer.outputs]
        operands = (node for layer in layers.operations for node in layer.inputs)
        self._after_a_layer = dataflow.downstream_by_gradient(results)
        self._before_a_layer = dataflow.upstream_by_gradient(operands)
        # A gradient may be the input of another network, which then follows the first one.
        apart = [record for record in layers.records.values() if not record.is_differentiated]
        inputs = {layer.use.other for record in apart for layer in record.layers}
        self._after_a_layer |= inputs & dataflow.downstream_by_gradient(results, lambda _: True)
        self._before_a_layer |= dataflow.upstream_by_gradient(inputs, lambda _: True)

    def verdict(self, name: str, rank: int) -> Verdict:
        """The verdict on a leaf with `rank` axes."""
        record = self.layers.records[name]
        if rank < 2:
            return Verdict("vector", Reading(None, "a vector" if rank else "a scalar"))
        if record.lookups:
            return Verdict("table", Reading(None, "a table"))
        if record.unreadable:
            results = [node for use in record.opaque for node in use.operation.outputs]
            is_last = bool(results) and self._before_a_layer.isdisjoint(results)
            fault = " and ".join(dict.fromkeys(record.unreadable))
            return Verdict("output" if is_last else "hidden", fault)
        layers = [layer for layer in record.layers if layer.product or layer.fault]
        if not layers:
            return self._lesser(record)
        layers.sort(key=lambda layer: layer.operation.order)
        return self._of_weight(layers)

    def role_of(self, layer: Layer) -> Role:
        """The place of one layer in the model."""
        if not self._precedes(layer):
            return "output"
        return "hidden" if self._follows(layer) else "input"

    def _follows(self, layer: Layer) -> bool:
        return layer.use.other in self._after_a_layer

    def _precedes(self, layer: Layer) -> bool:
        return layer.operation.outputs[0] in self._before_a_layer

    def _lesser(self, record: Record) -> Verdict:
        """The verdict on a leaf that is a matrix in no product."""
        if record.lesser is None:
            return Verdict("unused", tables.UNUSED)
        role: Role = "vector"
        if record.layers and record.lesser == VECTOR:
            if not any(map(self._precedes, record.layers)):
                role = "output"
            elif not any(map(self._follows, record.layers)):
                role = "input"
        return Verdict(role, Reading(None, record.lesser))

    def _of_weight(self, layers: Sequence[Layer]) -> Verdict:
        # The axes of a product that precedes no layer do not matter.
        faults = [layer.fault for layer in layers if layer.fault and self._precedes(layer)]
        read = {layer: layer.product for layer in layers if layer.product}
        axes = next((product.matrix for product in read.values()), None)
        inner = [layer for layer in layers if self._follows(layer) and self._precedes(layer)]
        if not inner and not faults and any(layer in self._adapters for layer in read):
            return self._hidden(read, "an adapter")
        if not any(map(self._precedes, layers)):
            return Verdict("output", Reading(None, "an output layer"), axes)
        first = [product for layer, product in read.items() if not self._follows(layer)]
        later = [layer.use.product for layer in layers if self._follows(layer)]
        if any(ours.inputs <= theirs.outputs for ours in first for theirs in later):
            return Verdict(
                "table", Reading(None, "an input layer that is tied to a later one"), axes
            )
        if faults:
            return Verdict("hidden", " and ".join(dict.fromkeys(faults)))
        if not inner:
            return Verdict("input", Reading(None, "an input layer"), axes)
        is_convolution = layers[0].operation.name == primitives.CONVOLUTION
        return self._hidden(
            read, f"a hidden {'convolution' if is_convolution else 'matrix product'}"
        )

    def _hidden(self, read: dict[Layer, Product], reason: str) -> Verdict:
        shape = next(iter(read)).use.view.shape

        def sides(matrix: Matrix) -> set[frozenset[int]]:
            """The two sets of long axes, whichever of them is the input."""
            both = (matrix.inputs, matrix.outputs)
            return {frozenset(axis for axis in side if shape[axis] > 1) for side in both}

        matrices = [
            fused.separated(self.arrays, self.layers, layer, product)
            for layer, product in read.items()
        ]
        if any(sides(matrix) != sides(matrices[0]) for matrix in matrices):
            # What follows one product need not follow the others.
            matrices = [product.matrix for product in read.values()]
        first = matrices[0]
        for other in matrices:
            if sides(other) != sides(first):
                fault = f"is read as {first} by one product, and {other} by another"
                return Verdict("hidden", fault)
        cut = {x for x in matrices if x.blocks != 1 and x.inputs == first.inputs}
        if len(cut) == 1:
            return Verdict("hidden", Reading(cut.pop(), reason))
        whole = Matrix(first.inputs, tuple(sorted(first.outputs)))
        return Verdict("hidden", Reading(whole, reason))


_ADDING = {*primitives.MOVES, *primitives.SUMS, *primitives.SCALINGS} - {"neg"}


class Adapters:
    """An adapter is two layers in a row, whose result is added to that of a fixed layer.

    It reads the fixed layer's input, as LoRA does, or it reads that layer's result and narrows it.
    """

    def __init__(self, arrays: Arrays, layers: Layers) -> None:
        self._arrays = arrays
        self._layers = [
            layer for record in layers.records.values() for layer in record.layers if layer.product
        ]
        self._fixed = [
            product
            for product in arrays.products
            if product not in layers.operations and not arrays.learned.issuperset(product.inputs)
        ]

    def __contains__(self, layer: Layer) -> bool:
        if not self._fixed:
            return False
        before = upstream([layer.use.other], is_no_product)
        after = downstream(layer.operation.outputs, is_no_product)
        pairs = [(x, layer) for x in self._layers if x.operation.outputs[0] in before]
        pairs += [(layer, x) for x in self._layers if x.use.other in after]
        return any(self._is_adapter(down, up) for down, up in pairs)

    def _is_adapter(self, down: Layer, up: Layer) -> bool:
        sources = upstream([down.use.other], is_no_product) & self._arrays.data
        addends = upstream(downstream(up.operation.outputs, _only_adds), _only_adds)
        for base in self._fixed:
            (result,) = base.outputs
            if result in addends and not sources.isdisjoint(upstream(base.inputs, _only_moves)):
                return True
            if result in sources and _narrows(down) and not sources.isdisjoint(addends):
                return True
        return False


def _narrows(layer: Layer) -> bool:
    def size(axes: Iterable[int]) -> int:
        return math.prod(layer.use.view.shape[axis] for axis in axes)

    product = layer.use.product
    return size(product.outputs) < size(product.inputs)


def _only_adds(operation: Operation) -> bool:
    return operation.name in _ADDING


def _only_moves(operation: Operation) -> bool:
    return operation.name in primitives.MOVES
