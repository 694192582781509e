"""Tells the layers from the uses of the leaves: which operand is the weight, and by which axes."""

import collections
import math
from collections.abc import Iterable, Sequence

from optim_transforms._core import paths
from optim_transforms._routing.trace import primitives, products
from optim_transforms._routing.trace.arrays import Arrays, are_losses, is_blank
from optim_transforms._routing.trace.dataflow import Operation, upstream
from optim_transforms._routing.trace.follow import Kind, Use
from optim_transforms._routing.trace.prepared import PreparedWeights
from optim_transforms._routing.trace.records import Layer, Record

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
        is_depthwise = products.is_depthwise(use.operation) and use.position == 1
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
        summed, free, _ = products.positions(use.operation, use.position)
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
