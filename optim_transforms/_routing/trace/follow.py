"""Follows a leaf through the operations that keep it a view, to each one that uses it."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optim_transforms._routing.trace import dataflow
from optim_transforms._routing.trace.dataflow import Dataflow, Node, Operation
from optim_transforms._routing.trace.views import View

_PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
# These keep each axis in its place, though its length may change.
_IN_PLACE = {
    *(dataflow.PASS, "convert_element_type", "reduce_precision", "copy", "stop_gradient", "name"),
    *("neg", "conj", "real", "imag", "rev", "tile", "pad", "stage"),
    *("sharding_constraint", "layout_constraint", "reshard", "mesh_cast", "pvary", "ppermute"),
}
_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "transpose"}
_GATHERS = {"all_gather", "all_gather_invariant", "all_gather_reduced"}
_SCATTERS = {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
_JOINS = {"concatenate", "stack", "select_n", "dynamic_update_slice", *_SCATTERS}
_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "max", "min", "clamp", "complex", "nextafter"),
    *("abs", "sign", "floor", "ceil", "round", "sqrt", "rsqrt", "cbrt", "square", "pow"),
    *("integer_pow", "exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "asinh"),
    *("acosh", "atanh", "lgamma", "digamma", "polygamma", "igamma", "igammac", "zeta"),
    *("bessel_i0e", "bessel_i1e", "regularized_incomplete_beta", "and", "or", "xor", "not"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
}
# After these the entries of the leaf are no longer there to be multiplied.
_REDUCTIONS = {
    *(dataflow.CONTROL, dataflow.RETURN, "eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to"),
    *("le_to", "is_finite", "reduce", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min"),
    *("reduce_and", "reduce_or", "argmax", "argmin", "sort", "top_k", "cumsum", "cumprod"),
    *("cummax", "cummin", "cumlogsumexp", "reduce_window", "reduce_window_sum"),
    *("reduce_window_max", "reduce_window_min", "psum", "psum_invariant", "pmax", "pmin"),
}


class Kind(enum.Enum):
    """What an operation does with a view."""

    PRODUCT = enum.auto()
    LOOKUP = enum.auto()
    ELEMENTWISE = enum.auto()
    UNKNOWN = enum.auto()


class Use(NamedTuple):
    """A view as the operand at `position`. It `is_masked` if data has gone into it."""

    kind: Kind
    operation: Operation
    position: int
    view: View
    is_masked: bool


# An operation hands a view on to an array, or uses it, or both.
_Outcomes = Iterator[tuple[Node, View] | Kind]


class Follower:
    """Follows the leaves of one function.

    *Data* is whatever depends on its other arguments, on an array that it closes over, or on a
    layer. An *activation* is data that has been through a product or a lookup.
    """

    def __init__(self, flow: Dataflow, leaves: Sequence[Node]) -> None:
        learned, given = dataflow.downstream(leaves), set(flow.arguments) - set(leaves)
        products = [operation for operation in flow.operations if operation.name in _PRODUCTS]
        # A model may also make up its own input.
        results = [op.outputs[0] for op in products if not learned.issuperset(op.inputs[:2])]
        results += [
            operation.outputs[0]
            for operation in flow.operations
            if operation.name == "gather" and len(operation.inputs[1].shape) > 1
        ]
        self._varying = dataflow.downstream(flow.arguments)
        self._data = dataflow.downstream([*given, *flow.constants, *results])
        results += [op.outputs[0] for op in products if op.outputs[0] in self._data]
        self._activations = learned & dataflow.downstream(results)
        self._one_hot = self._data & dataflow.downstream(
            [operation.outputs[0] for operation in flow.operations if operation.name == "eq"],
            lambda operation: operation.name in _IN_PLACE or operation.name in _RESHAPES,
        )

    def uses(self, leaf: Node, view: View) -> list[Use]:
        """Every use of `leaf`, of which `view` is the whole."""
        uses, pending, seen = [], [(leaf, view)], set()
        while pending:
            node, view = current = pending.pop()
            if current in seen or 0 in node.shape:
                continue
            seen.add(current)
            for operation in dict.fromkeys(node.readers):
                for position in _positions(node, operation):
                    for outcome in self._apply(operation, position, view):
                        if isinstance(outcome, Kind):
                            uses.append(Use(outcome, operation, position, view, node in self._data))
                        else:
                            pending.append(outcome)
        return uses

    def _apply(self, operation: Operation, position: int, view: View) -> _Outcomes:
        name, inputs = operation.name, operation.inputs
        if name in _PRODUCTS and position < 2:
            if name == "dot_general" and inputs[1 - position] in self._one_hot:
                yield from _picked_by_one_hot(operation, position, view)
            else:
                yield Kind.PRODUCT
        elif name in _ELEMENTWISE:
            yield from self._elementwise(operation, position, view)
        elif name in _JOINS:
            yield from self._join(operation, position, view)
        elif name in _REDUCTIONS:
            yield Kind.ELEMENTWISE
            if name == "reduce_sum" and not view.sources(axes := operation.params["axes"]):
                yield operation.outputs[0], _without(view, axes)  # a sum of whole matrices
        elif position == 0 and name in ("gather", "dynamic_slice"):
            yield from self._index(operation, view)
        elif position == 0 and (moved := _rearranged(operation, view)):
            yield from zip(operation.outputs, moved, strict=True)
        else:
            is_activation = view.is_derived and inputs[position] in self._activations
            yield Kind.ELEMENTWISE if is_activation else Kind.UNKNOWN

    def _elementwise(self, operation: Operation, position: int, view: View) -> _Outcomes:
        yield Kind.ELEMENTWISE
        (result,) = operation.outputs
        view = view.broadcast(result.shape, range(len(view.axes)))
        others = [node for at, node in enumerate(operation.inputs) if at != position]
        met = self._activations.intersection(others)
        along = [at for at in range(len(view.axes)) if view.long(view.sources([at]))]
        is_scaled = operation.name == "mul" or (operation.name, position) == ("div", 0)
        if not met:
            yield result, view if is_scaled else view._replace(is_derived=True)
        elif view.is_mixed:
            return
        elif is_scaled and not all(x.shape and x.shape[at] > 1 for x in met for at in along):
            yield result, view  # a gain would meet an activation along all of its axes
        elif len(along) == sum(length > 1 for length in result.shape):
            yield result, view._replace(is_derived=True, is_mixed=True)

    def _join(self, operation: Operation, position: int, view: View) -> _Outcomes:
        name, (result,), count = operation.name, operation.outputs, len(operation.inputs)
        parts = {"select_n": range(1, count), "dynamic_update_slice": (0, 1)}.get(
            name, (0, 2) if name in _SCATTERS else range(count)
        )
        others = [operation.inputs[at] for at in parts if at != position]
        if position not in parts or not self._activations.isdisjoint(others):
            yield Kind.ELEMENTWISE
        elif name == "stack":
            yield result, _with_new_axis(view, result, operation.params["axis"])
        elif name in _SCATTERS and position:
            yield Kind.UNKNOWN
        else:
            yield result, view.resized(result.shape)

    def _index(self, operation: Operation, view: View) -> _Outcomes:
        (operand, *indices), (result,) = operation.inputs, operation.outputs
        sizes = operation.params["slice_sizes"]
        part, starts = view.sliced(sizes), dict(enumerate(indices))
        if operation.name == "gather":
            numbers = operation.params["dimension_numbers"]
            gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            part = _without(part, gone).broadcast(result.shape, numbers.offset_dims)
            starts = dict.fromkeys(numbers.start_index_map, result)
            in_place = {*range(len(result.shape))} - {*numbers.offset_dims} == {*gone}
            if in_place and len(gone) == 1 and self._varying.isdisjoint(indices):
                # Fixed rows: a weight that is permuted or strided, or else a table of positions.
                yield Kind.LOOKUP
                picks = view.picks | {(operation.order, ())}
                yield result, view.sliced(result.shape)._replace(picks=picks)
                return
        # A fixed index, or a loop's counter, only slices.
        looked_up = [at for at, start in starts.items() if sizes[at] == 1 and start in self._data]
        if looked_up and (operand not in self._data or view.holds_matrix):
            yield Kind.LOOKUP
            picks = view.picks | {(operation.order, view.axes[at]) for at in looked_up}
            if part.holds_matrix:
                yield result, part._replace(picks=picks)
        else:
            yield result, part


def _picked_by_one_hot(operation: Operation, position: int, view: View) -> _Outcomes:
    yield Kind.LOOKUP
    summed, batch = (pair[position] for pair in operation.params["dimension_numbers"])
    part, (result,) = _without(view, (*summed, *batch)), operation.outputs
    if part.holds_matrix:
        first = len(result.shape) - len(part.axes) if position else len(batch)
        picks = view.picks | {(operation.order, view.axes[at]) for at in summed}
        placed = part.broadcast(result.shape, range(first, first + len(part.axes)))
        yield result, placed._replace(picks=picks)


def _rearranged(operation: Operation, view: View) -> list[View] | None:
    """The view in each result of an operation that only moves, cuts or casts its operand."""
    name, params = operation.name, operation.params
    shapes = [node.shape for node in operation.outputs]
    if name in _IN_PLACE or (name in _GATHERS and params["tiled"]):
        return [view.resized(*shapes)]
    if name in _GATHERS:
        return [_with_new_axis(view, operation.outputs[0], params["all_gather_dimension"])]
    if name in ("slice", "split"):
        return [view.sliced(shape) for shape in shapes]
    if name in ("squeeze", "unstack"):
        gone = params["dimensions"] if name == "squeeze" else [params["axis"]]
        return [_without(view, gone)] * len(shapes)
    if name == "broadcast_in_dim":
        return [view.broadcast(shapes[0], params["broadcast_dimensions"])]
    if name == "transpose":
        return [view.with_axes(view.axes[at] for at in params["permutation"])]
    if name == "reshape":
        order = params["dimensions"] or range(len(view.axes))
        return [view.with_axes(view.axes[at] for at in order).reshaped(*shapes)]
    if name == dataflow.SCAN_IN:
        return [_without(view, [0])._replace(picks=view.picks | {(params["loop"], view.axes[0])})]
    if name == dataflow.SCAN_OUT:
        for pick in view.picks:
            if pick[0] == params["loop"]:
                return [view._replace(axes=(pick[1], *view.axes), picks=view.picks - {pick})]
        return [_with_new_axis(view, operation.outputs[0], 0)]
    return None


def _positions(node: Node, operation: Operation) -> list[int]:
    return [at for at, operand in enumerate(operation.inputs) if operand is node]


def _without(view: View, positions: Sequence[int]) -> View:
    return view.with_axes(axis for at, axis in enumerate(view.axes) if at not in positions)


def _with_new_axis(view: View, result: Node, position: int) -> View:
    return view.broadcast(result.shape, [at for at in range(len(result.shape)) if at != position])
