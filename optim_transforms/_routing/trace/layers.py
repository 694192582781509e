"""Tells the layers from the uses of the leaves: which operand is the weight, and by which axes."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optim_transforms._core import paths
from optim_transforms._routing.trace import views
from optim_transforms._routing.trace.dataflow import Node, Operation, upstream
from optim_transforms._routing.trace.follow import Kind, Use


class Product(NamedTuple):
    """A layer that multiplies by a leaf, with that leaf's axes."""

    operation: Operation
    weight: Node
    inputs: frozenset[int]
    outputs: frozenset[int]
    separate: frozenset[int]


@dataclasses.dataclass
class Record:
    """What a function does with one leaf.

    Attributes:
        products: Those in which it is a matrix, in the order in which they run.
        is_table: Whether rows are looked up in it.
        unreadable: What else uses it, where that may be as a matrix.
        lesser: The reason for the fallback, if it is used in no such way.
    """

    products: list[Product] = dataclasses.field(default_factory=list)
    is_table: bool = False
    unreadable: list[str] = dataclasses.field(default_factory=list)
    lesser: str | None = None


class Layers:
    """The operations that are layers, and a record for each leaf."""

    def __init__(self, uses: Sequence[Use]) -> None:
        self.operations: set[Operation] = set()
        self.records: dict[str, Record] = collections.defaultdict(Record)
        # The lookups that pick whole matrices, by their order.
        self._picking: set[int] = set()
        by_product = collections.defaultdict(list)
        for use in uses:
            record = self.records[use.view.leaf]
            record.lesser = record.lesser or "used only elementwise"
            if use.kind is Kind.PRODUCT:
                by_product[use.operation].append(use)
            elif use.kind is Kind.UNKNOWN:
                record.unreadable.append(f"is used by {use.operation.name}")
                if use.view.holds_matrix:
                    self._add_layer(use)
        for operation in sorted(by_product, key=lambda operation: operation.order):
            self._read_product(by_product[operation])
        for record in self.records.values():
            self._drop_power_iteration(record)
        for use in uses:
            if use.kind is Kind.LOOKUP and use.operation.order not in self._picking:
                self.records[use.view.leaf].is_table = True
                self.operations.add(use.operation)

    def _add_layer(self, use: Use) -> None:
        self.operations.add(use.operation)
        self._picking.update(order for order, _ in use.view.picks)

    def _drop_power_iteration(self, record: Record) -> None:
        """Spectral normalization multiplies by a weight from both sides, only to rescale it."""
        if len({product.inputs for product in record.products}) > 1:
            feeding = upstream(product.weight for product in record.products)
            helpers = {p.operation for p in record.products if p.operation.outputs[0] in feeding}
            if layers := [p for p in record.products if p.operation not in helpers]:
                record.products = layers
                self.operations -= helpers

    def _read_product(self, uses: Sequence[Use]) -> None:
        matrices: dict[Use, Product | None] = {}
        for use in uses:
            product = _product(use)
            if isinstance(product, str):
                if not use.view.is_derived:
                    self.operations.add(use.operation)
                if not use.is_masked:
                    self.records[use.view.leaf].lesser = product
            else:
                matrices[use] = product
        for use, product in matrices.items():
            record = self.records[use.view.leaf]
            rivals = [other for other in matrices if other.position != use.position]
            if rivals and _is_plainer(rivals, [use]):
                continue
            same_side = [other for other in matrices if other.position == use.position]
            if rivals and not _is_plainer(same_side, rivals):
                record.unreadable.append(f"is multiplied by {paths.label(rivals[0].view.leaf)}")
                continue
            if use.view.is_mixed:
                # Its rival may be a weight with one output. If there is none, nothing can tell.
                if all(other.position == use.position or other.view.is_derived for other in uses):
                    record.unreadable.append("is joined with an activation before a product")
                continue
            self._add_layer(use)
            if product is None:
                record.unreadable.append("is the input of a convolution")
            elif shared := _shared_axes(product):
                record.unreadable.append(f"is reshaped so that axis {min(shared)} has two roles")
            else:
                record.products.append(product)


def _is_plainer(ours: Iterable[Use], theirs: Iterable[Use]) -> bool:
    """Whether one operand is the weight and the other its input, as W is in (x * gain) @ W."""

    def changes(use: Use) -> set[str]:
        flags = {"masked": use.is_masked, "derived": use.view.is_derived}
        return {name for name, flag in flags.items() if flag}

    return set.intersection(*map(changes, ours)) < set.intersection(*map(changes, theirs))


def _shared_axes(product: Product) -> frozenset[int]:
    *_, inputs, outputs, separate = product
    return (inputs & outputs) | (separate & (inputs | outputs))


def _product(use: Use) -> Product | str | None:
    """A view's axes in a product, or why it is no matrix there, or `None` if it is convolved."""
    operation, view, params = use.operation, use.view, use.operation.params
    picked = views.sources(factor for _, axis in view.picks for factor in axis)
    if operation.name == "conv_general_dilated":
        if use.position == 0:
            return None if view.holds_matrix else "a vector in a product"
        groups, shape = params["feature_group_count"], operation.inputs[1].shape
        out, channels, *window = params["dimension_numbers"].rhs_spec
        if groups > 1 and shape[channels] == 1:
            return "a depthwise convolution"
        # Under vmap, the separate kernels are the groups of one convolution.
        each_group = views.regroup(view.axes[out], (groups, shape[out] // groups))[1]
        inputs, outputs, batch = view.sources([channels, *window]), views.sources(each_group), ()
    else:
        ragged = params.get("ragged_dot_dimension_numbers")
        numbers = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        summed, batch = (pair[use.position] for pair in numbers)
        batch = (*batch, *(ragged.rhs_group_dimensions if ragged and use.position else ()))
        free = [at for at in range(len(view.axes)) if at not in (*summed, *batch)]
        inputs, outputs = view.sources(summed), view.sources(free)
    if not (view.long(inputs) and view.long(outputs)):
        return "a vector in a product"
    weight = operation.inputs[use.position]
    return Product(operation, weight, inputs, outputs, picked | view.sources(batch))
