"""Recognizes adapters whose base is not among the parameters, so that it counts as no layer."""

import math
from collections.abc import Iterable

from optim_transforms._routing.trace import primitives
from optim_transforms._routing.trace.arrays import Arrays
from optim_transforms._routing.trace.dataflow import Operation, downstream, upstream
from optim_transforms._routing.trace.layers import Layers
from optim_transforms._routing.trace.products import is_no_product
from optim_transforms._routing.trace.records import Layer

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
