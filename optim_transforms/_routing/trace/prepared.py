"""Reads the weights that go through a product, or meet an activation, before their own layer."""

import collections
import math
from collections.abc import Collection, Mapping, Sequence

from optim_transforms._routing.trace import gates, primitives, products
from optim_transforms._routing.trace.arrays import Arrays
from optim_transforms._routing.trace.dataflow import Operation, downstream
from optim_transforms._routing.trace.follow import Use
from optim_transforms._routing.trace.records import Layer, Record


class PreparedWeights:
    """Tells such weights from the activations that look like them, as a layer's result does.

    `records` holds the layers of the views that have done neither.
    """

    def __init__(
        self,
        arrays: Arrays,
        records: Mapping[str, Record],
        by_product: Mapping[Operation, Sequence[Use]],
    ) -> None:
        self._arrays = arrays
        self._records = records
        self._by_product = by_product
        # For each leaf, the products that only prepare it for a later one.
        self._replaced: dict[str, list[Layer]] = collections.defaultdict(list)

    def read(self) -> None:
        """Amends the records."""
        weights = {
            (layer.operation, layer.use.position)
            for record in self._records.values()
            for layer in record.layers
        }
        candidates = []
        for uses in self._by_product.values():
            for use in uses:
                if use.is_direct:
                    continue
                opposite = {other.view.leaf for other in uses if other.position != use.position}
                if (use.operation, 1 - use.position) in weights or use.view.leaf in opposite:
                    self._records[use.view.leaf].is_input |= not use.view.through
                elif _is_in_place_of_a_weight(use):
                    candidates.append(use)
        operations = {operation for operation, _ in weights}
        for use in candidates:
            record = self._records[use.view.leaf]
            if _gives_scores(use.operation, operations):
                continue
            if use.view.is_turned:
                self._read_turned(use, operations)
            elif use.view.through:
                self._read_mixture(use)
            elif record.is_input or gates.softmax_axes(use.other):
                continue  # a table of positions, or the values of attention
            elif use.other in self._arrays.activations:
                record.layers.append(
                    Layer(use, fault="is joined with an activation before a product")
                )

    def _read_turned(self, use: Use, layers: Collection[Operation]) -> None:
        """Reads h @ (R @ W), unless R is an input and R @ W a layer."""
        arrays = self._arrays
        first = self._first_layer(use)
        product = use.product
        if use.other not in arrays.activations:
            return
        if first is None:
            self._refuse_factor(use)
            return
        if any(self._records[x.view.leaf].is_input for x in self._by_product[first.operation]):
            return  # a layer that reads learned tokens
        before = first.use.product
        is_reversed = before.inputs.isdisjoint(product.inputs)
        if before.inputs & product.separate:
            return
        if is_reversed and before.outputs & product.separate and not _is_square(first.use):
            return  # the keys of a fixed table of positions, head by head
        factors = [operation.inputs[1 - position] for operation, position in use.view.through]
        is_given = not arrays.given.isdisjoint(factors)
        if not is_given and (use.other in arrays.given or arrays.data.isdisjoint(factors)):
            self._replace(first, Layer.of(use))
            return
        opposite = [x for x in self._by_product[use.operation] if x.position != use.position]
        has_a_weight = any(x.view.through and not x.view.is_turned for x in opposite)
        if is_given and (has_a_weight or use.other not in arrays.given):
            return  # an input layer, whose result meets a prepared weight
        later = downstream(use.operation.outputs)
        if is_given and is_reversed and later.isdisjoint(layer.outputs[0] for layer in layers):
            return  # two towers, whose results the loss compares
        preparing = {layer.operation for each in self._replaced.values() for layer in each}
        if not arrays.share_an_input(factors, use.other, {*preparing, first.operation}):
            fault = "is multiplied by an array that may be an input or a part of the weight"
            self._replace(first, Layer(use, fault=fault))

    def _refuse_factor(self, use: Use) -> None:
        """Refuses A in h @ (tanh(A) @ B), which B has taken for its input."""
        record = self._records[use.view.leaf]
        if not (record.is_input or record.layers or use.is_masked or use.product.separate):
            record.layers.append(Layer(use, fault="is multiplied by another parameter"))

    def _read_mixture(self, use: Use) -> None:
        """Reads a leaf that two products sum over in turn, one with gates and one with inputs."""
        arrays = self._arrays
        first = self._first_layer(use)
        product = use.product
        layers = self._records[use.view.leaf].layers
        if first is None or first.product is None:
            return
        if not product.inputs | product.outputs <= first.product.outputs:
            return
        if arrays.are_gates(first.use.other):
            self._replace(first, Layer.of(use))
        elif use.other not in arrays.activations and use.other not in arrays.given:
            return  # a fixed map of the layer's result
        elif arrays.are_gates(use.other) and first in layers and not product.shared:
            stack = first.product.with_stack(product.inputs)
            layers[layers.index(first)] = first._replace(product=stack)
        else:
            fault = "is summed over by two products, either of which may mix a stack"
            self._replace(first, Layer(use, fault=fault))

    def _first_layer(self, use: Use) -> Layer | None:
        """What was made of the first product that a view has been through."""
        layers = [*self._records[use.view.leaf].layers, *self._replaced[use.view.leaf]]
        first = use.view.through[0]
        return next((x for x in layers if (x.operation, x.use.position) == first), None)

    def _replace(self, first: Layer, layer: Layer) -> None:
        """Takes `layer` for the true one, whose weight `first` has only prepared."""
        name = layer.use.view.leaf
        layers = self._records[name].layers
        if first in layers:
            layers.remove(first)
            self._replaced[name].append(first)
        layers.append(Layer(layer.use, fault=first.fault) if first.fault else layer)


def _is_in_place_of_a_weight(use: Use) -> bool:
    """Whether a view is a matrix with no free axis but its own. An activation has its tokens."""
    if use.is_convolved or use.operation.name == "reduce_sum" or not use.is_matrix:
        return False
    if use.view.through and not use.view.is_turned:
        first, position = use.view.through[0]
        if gates.softmax_axes(first.inputs[1 - position]):
            return True  # a mixture for each example, whatever they are applied to
    free = products.positions(use.operation, use.position).free
    return all(use.view.long_at([at]) for at in free)


def _gives_scores(operation: Operation, layers: Collection[Operation]) -> bool:
    """Whether a product is that of queries and keys: its softmax weighs other activations."""
    scores = downstream(operation.outputs, products.is_no_product)
    powers = [
        node
        for node in scores
        if any(writer.name == "exp" for writer in node.writers)
        and any(reader.name == "reduce_sum" for reader in node.readers)
    ]
    readers = {reader for x in downstream(powers, products.is_no_product) for reader in x.readers}
    return any(reader.name in primitives.PRODUCTS and reader not in layers for reader in readers)


def _is_square(use: Use) -> bool:
    """Whether the other operand of a product has as many outputs as inputs."""
    summed, free, _ = products.positions(use.operation, 1 - use.position)
    shape = use.other.shape
    return math.prod(shape[at] for at in summed) == math.prod(shape[at] for at in free)
