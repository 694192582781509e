"""Tells the layers from the uses of the leaves: which operand is the weight, and by which axes."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from optim_transforms._core import paths
from optim_transforms._routing.trace import primitives, views
from optim_transforms._routing.trace.arrays import (
    Arrays,
    are_losses,
    gated_positions,
    is_blank,
    softmax_axes,
)
from optim_transforms._routing.trace.dataflow import Operation, downstream, upstream
from optim_transforms._routing.trace.follow import Kind, Use
from optim_transforms._routing.trace.views import Product


class Layer(NamedTuple):
    """A product whose weight is a leaf. It has the leaf's axes, or why not, or neither.

    One with neither has a single input or output, or is a depthwise convolution.
    """

    use: Use
    product: Product | None = None
    fault: str | None = None

    @classmethod
    def of(cls, use: Use) -> "Layer":
        """The layer in which `use` is a matrix."""
        if use.is_convolved:
            return cls(use, fault="is the input of a convolution")
        product = use.product
        if product.shared:
            return cls(use, fault=f"is reshaped so that axis {min(product.shared)} has two roles")
        experts = use.view.long_at(gated_positions(use.operation, use.position))
        if use.view.long(product.inputs - experts):
            product = product.with_stack(experts)
        return cls(use, product)

    @property
    def operation(self) -> Operation:
        """The product itself."""
        return self.use.operation


@dataclasses.dataclass
class Record:
    """What a function does with one leaf.

    Attributes:
        layers: Those whose weight it is.
        lookups: The operations that read its rows.
        unreadable: What else uses it, where that may be as a matrix.
        opaque: The unknown operations that may be its layers.
        lesser: The reason for the fallback, if it is used in no such way.
        is_input: Whether it goes into another leaf's layer, as a table of positions does.
        is_differentiated: Whether a backward pass reads it.
    """

    layers: list[Layer] = dataclasses.field(default_factory=list)
    lookups: list[Operation] = dataclasses.field(default_factory=list)
    unreadable: list[str] = dataclasses.field(default_factory=list)
    opaque: list[Use] = dataclasses.field(default_factory=list)
    lesser: str | None = None
    is_input: bool = False
    is_differentiated: bool = False


VECTOR = "a vector in a product"


class Layers:
    """The layers of one function.

    Attributes:
        operations: The products and lookups that are layers.
        records: One for each leaf.
        picks: For each product, the orders of the scans and lookups that pick its weight.
    """

    def __init__(self, arrays: Arrays, uses: Sequence[Use]) -> None:
        self._arrays = arrays
        self.records: dict[str, Record] = collections.defaultdict(Record)
        uses = sorted(_without_statistics(uses), key=lambda use: use.operation.order)
        by_product: dict[Operation, list[Use]] = collections.defaultdict(list)
        for use in uses:
            record = self.records[use.view.leaf]
            record.lesser = "used only elementwise"
            record.is_differentiated |= use.kind is Kind.BACKWARD and use.is_direct
            if use.kind is Kind.PRODUCT:
                by_product[use.operation].append(use)
        for each in by_product.values():
            self._read_product([use for use in each if use.is_direct])
        for record in self.records.values():
            _drop_power_iteration(record)
        PreparedWeights(arrays, self.records, by_product).read()
        self._read_unknown(uses)
        weights = [layer.use for record in self.records.values() for layer in record.layers]
        weights += [use for record in self.records.values() for use in record.opaque]
        self.picks: dict[Operation, set[int]] = collections.defaultdict(set)
        for use in weights:
            self.picks[use.operation].update(order for order, _ in use.view.picks)
        self._read_lookups(uses)
        lookups = [operation for record in self.records.values() for operation in record.lookups]
        self.operations = {*lookups, *(use.operation for use in weights)}

    def _read_product(self, uses: Sequence[Use]) -> None:
        """Finds the weight of a product among the views that have met no activation."""
        matrices = []
        for use in uses:
            if use.is_matrix:
                matrices.append(use)
            else:
                self._read_vector(use)
        for use in matrices:
            record = self.records[use.view.leaf]
            rivals = [other for other in matrices if other.position != use.position]
            same_side = [other for other in matrices if other.position == use.position]
            if rivals and _is_plainer(rivals, [use]):
                continue
            if rivals and not _is_plainer(same_side, rivals):
                fault = f"is multiplied by {paths.label(rivals[0].view.leaf)}"
                record.layers.append(Layer(use, fault=fault))
            else:
                record.layers.append(Layer.of(use))

    def _read_vector(self, use: Use) -> None:
        record = self.records[use.view.leaf]
        is_depthwise = views.is_depthwise(use.operation) and use.position == 1
        if not use.is_masked:
            record.lesser = "a depthwise convolution" if is_depthwise else VECTOR
        if not use.view.is_derived and self._is_narrow_layer(use):
            record.layers.append(Layer(use))

    def _is_narrow_layer(self, use: Use) -> bool:
        """Whether a vector is a layer, and no diagonal matrix, gain or weighting of losses."""
        arrays = self._arrays
        if use.is_masked and use.other not in arrays.activations:
            return False
        if use.operation.name == primitives.CONVOLUTION:
            return use.position == 1
        shape = use.operation.inputs[use.position].shape
        summed, free, _ = views.positions(use.operation, use.position)
        if min(math.prod(shape[at] for at in side) for side in (summed, free)) > 1:
            return False
        if not summed and not free:
            return False
        if use.other in arrays.learned and use.other not in arrays.data:
            return False
        if len(use.view.shape) > 1:
            return not are_losses(use.other)
        (result,) = use.operation.outputs
        return use.other not in arrays.one_hot and not arrays.may_be_losses(use.other, result)

    def _read_unknown(self, uses: Sequence[Use]) -> None:
        """Notes the uses that cannot be read."""
        for use in uses:
            record = self.records[use.view.leaf]
            if use.kind is Kind.UNKNOWN and self._is_still_a_weight(use):
                record.unreadable.append(f"is used by {use.operation.name}")
                if use.view.holds_matrix:
                    record.opaque.append(use)
            elif use.kind is Kind.BACKWARD and self._runs_only_backward(record):
                record.unreadable.append(
                    "meets its input only in a backward pass, so trace the model and not the loss"
                )

    def _is_still_a_weight(self, use: Use) -> bool:
        if not use.view.through:
            return True
        arrays = self._arrays
        operation, position = use.view.through[0]
        factor = operation.inputs[1 - position]
        if not use.view.is_turned:
            return arrays.are_gates(factor)
        return factor not in arrays.data or bool(arrays.given and factor not in arrays.given)

    def _runs_only_backward(self, record: Record) -> bool:
        inputs = [layer.use.other for layer in record.layers if layer.product]
        return bool(inputs) and all(x not in self._arrays.data and is_blank(x) for x in inputs)

    def _read_lookups(self, uses: Sequence[Use]) -> None:
        """Notes the lookups of rows. The others pick whole matrices for a layer."""
        picking = set().union(*self.picks.values())
        for use in uses:
            is_lookup = use.kind is Kind.LOOKUP and use.is_direct and len(use.view.shape) > 1
            if is_lookup and use.operation.order not in picking:
                self.records[use.view.leaf].lookups.append(use.operation)
        for record in self.records.values():
            for layer in record.layers:
                is_dot = layer.operation.name != primitives.CONVOLUTION
                if is_dot and layer.use.other in self._arrays.one_hot and layer.use.is_direct:
                    record.lookups.append(layer.operation)


def _without_statistics(uses: Sequence[Use]) -> list[Use]:
    """A leaf that enters a product as it is has been summed elsewhere only for a norm or so."""

    def distance(use: Use) -> int:
        return 2 if use.operation.name == "reduce_sum" else int(use.view.is_reduced)

    nearest: dict[str, int] = collections.defaultdict(lambda: 2)
    for use in uses:
        if use.kind is Kind.PRODUCT and use.is_direct and use.is_matrix:
            nearest[use.view.leaf] = min(nearest[use.view.leaf], distance(use))
    return [use for use in uses if distance(use) <= nearest[use.view.leaf]]


def _drop_power_iteration(record: Record) -> None:
    """Spectral normalization multiplies by a weight from both sides, only to rescale it."""
    if len({layer.product.inputs for layer in record.layers if layer.product}) > 1:
        feeding = upstream(layer.operation.inputs[layer.use.position] for layer in record.layers)
        layers = [layer for layer in record.layers if layer.operation.outputs[0] not in feeding]
        record.layers = layers or record.layers


def _is_plainer(ours: Iterable[Use], theirs: Iterable[Use]) -> bool:
    """Whether one operand is the weight and the other its input, as W is in (x * gain) @ W."""

    def changes(use: Use) -> set[str]:
        flags = {"masked": use.is_masked, "derived": use.view.is_derived}
        return {name for name, flag in flags.items() if flag}

    return set.intersection(*map(changes, ours)) < set.intersection(*map(changes, theirs))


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
            elif record.is_input or softmax_axes(use.other):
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
        if softmax_axes(first.inputs[1 - position]):
            return True  # a mixture for each example, whatever they are applied to
    free = views.positions(use.operation, use.position).free
    return all(use.view.long_at([at]) for at in free)


def _gives_scores(operation: Operation, layers: Collection[Operation]) -> bool:
    """Whether a product is that of queries and keys: its softmax weighs other activations."""
    scores = downstream(operation.outputs, views.is_no_product)
    powers = [
        node
        for node in scores
        if any(writer.name == "exp" for writer in node.writers)
        and any(reader.name == "reduce_sum" for reader in node.readers)
    ]
    readers = {reader for x in downstream(powers, views.is_no_product) for reader in x.readers}
    return any(reader.name in primitives.PRODUCTS and reader not in layers for reader in readers)


def _is_square(use: Use) -> bool:
    """Whether the other operand of a product has as many outputs as inputs."""
    summed, free, _ = views.positions(use.operation, 1 - use.position)
    shape = use.other.shape
    return math.prod(shape[at] for at in summed) == math.prod(shape[at] for at in free)
