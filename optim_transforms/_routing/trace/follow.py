"""Follows a leaf through the operations that keep it a view, to each one that uses it."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from optim_transforms._routing.trace import primitives, views
from optim_transforms._routing.trace.arrays import Arrays
from optim_transforms._routing.trace.dataflow import Node, Operation
from optim_transforms._routing.trace.views import Factor, View


class Kind(enum.Enum):
    """What an operation does with a view."""

    PRODUCT = enum.auto()
    LOOKUP = enum.auto()
    ELEMENTWISE = enum.auto()
    BACKWARD = enum.auto()
    UNKNOWN = enum.auto()


class Use(NamedTuple):
    """A view as the operand at `position`. It `is_masked` if data has gone into it."""

    kind: Kind
    operation: Operation
    position: int
    view: View
    is_masked: bool

    @property
    def other(self) -> Node:
        """The other operand of a product. A sum has only one, which holds both factors."""
        return self.operation.inputs[:2][self.position - 1]

    @property
    def is_direct(self) -> bool:
        """Whether the view has been through no product, and has met no activation."""
        return not self.view.through and not self.view.is_mixed

    @property
    def is_convolved(self) -> bool:
        """Whether the view is the input of a convolution."""
        return self.operation.name == primitives.CONVOLUTION and self.position == 0

    @property
    def is_matrix(self) -> bool:
        """Whether a product has more than one of the leaf's inputs, and of its outputs."""
        if self.is_convolved:
            return self.view.holds_matrix
        if views.is_depthwise(self.operation):
            return False
        product = self.product
        return bool(self.view.long(product.inputs) and self.view.long(product.outputs))

    @property
    def product(self) -> views.Product:
        """The axes of the leaf in a product."""
        return views.read(self.operation, self.position, self.view)


# An operation hands a view on to an array, or uses it, or both.
_Outcomes = Iterator[tuple[Node, View] | Kind]


class Follower:
    """Follows the leaves of one function."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def uses(self, leaf: Node, whole: View) -> list[Use]:
        """Every use of `leaf`."""
        uses = []
        pending = [(leaf, whole)]
        seen = set()
        while pending:
            node, view = pending.pop()
            if (node, view) in seen or not self._may_be_a_weight(node, view):
                continue
            seen.add((node, view))
            is_masked = node in self._arrays.data
            for operation in node.readers:
                for position in operation.positions(node):
                    for outcome in self._apply(operation, position, view):
                        if isinstance(outcome, Kind):
                            uses.append(Use(outcome, operation, position, view, is_masked))
                        else:
                            pending.append(outcome)
        return uses

    def _may_be_a_weight(self, node: Node, view: View) -> bool:
        if 0 in node.shape:
            return False
        if view.through or view.is_mixed or (view.is_reduced and node in self._arrays.data):
            return view.holds_matrix
        return not view.is_reduced or bool(view.held)

    def _apply(self, operation: Operation, position: int, view: View) -> _Outcomes:
        name = operation.name
        if name in primitives.PRODUCTS and position < 2:
            yield Kind.PRODUCT
            if name == "dot_general" and not view.is_mixed:
                yield from self._through_product(operation, position, view)
        elif name in primitives.ELEMENTWISE:
            yield from self._elementwise(operation, position, view)
        elif name in primitives.COMPARISONS or (name, position) == ("select_n", 0):
            yield Kind.ELEMENTWISE
            if operation.inputs[position].has_gradient and operation.outputs[0].has_gradient:
                yield from self._elementwise(operation, position, view._replace(is_reduced=True))
        elif name in primitives.JOINS:
            yield from self._join(operation, position, view)
        elif name in primitives.REDUCTIONS or name in primitives.ALONG_AN_AXIS:
            yield from _reduce(operation, position, view)
        elif name in (primitives.CONTROL, primitives.RETURN) or name == "scaled_dot":
            yield Kind.ELEMENTWISE
        elif name == primitives.BACKWARD:
            yield Kind.BACKWARD
        elif position == 0 and name in primitives.INDEXING:
            yield from self._index(operation, view)
        elif position == 0 and (moved := views.rearranged(operation, view)):
            yield from zip(operation.outputs, moved, strict=True)
        elif view.is_mixed:
            # It is likely a part of an activation, but what it goes into will tell.
            yield Kind.ELEMENTWISE
            shape = operation.inputs[position].shape
            yield from ((result, view) for result in operation.outputs if result.shape == shape)
        elif not view.holds_matrix and operation.inputs[position] in self._arrays.activations:
            yield Kind.ELEMENTWISE
        else:
            yield Kind.UNKNOWN

    def _through_product(self, operation: Operation, position: int, view: View) -> _Outcomes:
        """A product's result may be a weight again: a scaled, mixed or turned one."""
        arrays = self._arrays
        (result,) = operation.outputs
        other = operation.inputs[1 - position]
        summed, free, batch = views.positions(operation, position)
        is_again = bool(view.through)
        if is_again and operation.inputs[position] in arrays.data and other in arrays.learned:
            return
        if (operation, position) in view.through or not view.holds_matrix:
            return
        kept = views.unsummed(operation, position, view)
        if not view.long_at(summed):
            # With nothing summed, it is a scaling. A gain would meet data along all of its axes.
            if not summed and (other not in arrays.data or view.long_at(free)):
                yield result, kept._replace(weighted=view.weighted | view.long_at(batch))
            return
        kept = kept._replace(through=(*view.through, (operation, position)))
        if len(view.long_at(free)) > 1 and not is_again:
            yield result, kept._replace(picks=view.picked(operation.order, summed).picks)
        count = len(views.positions(operation, 1 - position).free)
        is_input = other in arrays.given and (count > 1 or is_again)
        if count and other not in arrays.activations and not is_input:
            first = len(batch) if position else len(batch) + len(free)
            axes = list(kept.axes)
            for at in range(first, first + count):
                axes[at] = (Factor(view.sources(summed), result.shape[at]),)
            yield result, kept._replace(axes=tuple(axes), is_turned=view.is_turned or not is_again)

    def _elementwise(self, operation: Operation, position: int, view: View) -> _Outcomes:
        yield Kind.ELEMENTWISE
        arrays = self._arrays
        (result,) = operation.outputs
        if view.is_turned and result in arrays.data and operation.name not in primitives.AFFINE:
            return  # an input layer and its nonlinearity
        if operation.name == "exp" and result in arrays.activations and view.weighted:
            return  # a rate of decay, as in exp(dt * A)
        view = view.broadcast(result.shape, range(len(view.axes)))
        others = operation.others(position)
        met = arrays.activations.intersection(others)
        if operation.name != "mul" and (operation.name, position) != ("div", 0):
            yield result, view._replace(is_derived=True, is_mixed=view.is_mixed or bool(met))
            return
        (factor,) = others
        along = view.long_at(at for at, length in enumerate(factor.shape) if length > 1)
        if not met or along != view.held:
            weighted = view.weighted | along if factor in arrays.data else view.weighted
            yield result, view._replace(weighted=weighted)
        elif not view.is_derived:
            # A gain meets an activation along all of its axes. A derived one is a rate of decay.
            yield result, view._replace(is_derived=True, is_mixed=True)

    def _join(self, operation: Operation, position: int, view: View) -> _Outcomes:
        name = operation.name
        (result,) = operation.outputs
        parts = joined_operands(operation)
        others = [operation.inputs[at] for at in parts if at != position]
        if position not in parts:
            yield Kind.ELEMENTWISE
        elif not self._arrays.activations.isdisjoint(others):
            yield Kind.ELEMENTWISE
            # What is set beside an activation is more tokens, such as a prefix of keys.
            if result.shape == operation.inputs[position].shape:
                yield result, view._replace(is_derived=True, is_mixed=True)
        elif name == "stack":
            yield result, view.with_new_axis(result.shape, operation.params["axis"])
        elif name in primitives.SCATTERS and position:
            yield Kind.ELEMENTWISE if view.is_mixed else Kind.UNKNOWN
        else:
            yield result, view.resized(result.shape)

    def _index(self, operation: Operation, view: View) -> _Outcomes:
        arrays = self._arrays
        operand, *indices = operation.inputs
        (result,) = operation.outputs
        starts = dict(enumerate(indices))
        if operation.name == "gather":
            numbers = operation.params["dimension_numbers"]
            gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            starts = dict.fromkeys(numbers.start_index_map, result)
            in_place = {*range(len(result.shape))} - {*numbers.offset_dims} == {*gone}
            is_fixed = arrays.given.isdisjoint(indices) and arrays.learned.isdisjoint(indices)
            if in_place and len(gone) == 1 and is_fixed:
                # Fixed rows: a weight that is permuted or strided, or else a table of positions.
                yield Kind.LOOKUP
                picks = view.picks | {(operation.order, ())}
                yield result, view.sliced(result.shape).shuffled(gone)._replace(picks=picks)
                return
        # A fixed index, or a loop's counter, only slices.
        sizes = operation.params["slice_sizes"]
        looked_up = [at for at, start in starts.items() if sizes[at] == 1 and start in arrays.data]
        part = views.gathered(operation, view)
        if looked_up and (operand not in arrays.data or view.holds_matrix):
            yield Kind.LOOKUP
            if part.holds_matrix:
                yield result, part._replace(picks=view.picked(operation.order, looked_up).picks)
        else:
            yield result, part


def joined_operands(operation: Operation) -> range:
    """The positions of the operands whose entries end in the result of a join."""
    if operation.name == "dynamic_update_slice":
        return range(2)
    if operation.name in primitives.SCATTERS:
        return range(0, 3, 2)
    return range(operation.name == "select_n", len(operation.inputs))


def _reduce(operation: Operation, position: int, view: View) -> _Outcomes:
    yield Kind.ELEMENTWISE
    result = operation.outputs[min(position, len(operation.outputs) - 1)]
    if not result.has_gradient or not view.axes:
        return
    if operation.name in primitives.ALONG_AN_AXIS:
        unordered = view.resized(result.shape).shuffled(range(len(view.axes)))
        yield result, unordered._replace(is_derived=True, is_reduced=True)
        return
    axes = operation.params["dimensions" if operation.name == "reduce" else "axes"]
    summed = view.long_at(axes)
    if operation.name == "reduce_sum" and not summed:
        yield result, view.without(axes)  # a sum of whole matrices
        return
    is_weighted = summed <= view.weighted < view.held and not view.is_derived
    if operation.name == "reduce_sum" and is_weighted:
        yield Kind.PRODUCT  # (x[:, None] * w).sum(0)
    yield result, view.picked(operation.order, axes)._replace(is_reduced=True)
