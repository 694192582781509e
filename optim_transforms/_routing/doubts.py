"""The errors for leaves whose names do not settle how to read them."""

import collections
from collections.abc import Mapping

from optim_transforms._core import paths
from optim_transforms._core.matrix import Matrix
from optim_transforms._routing import axes, layouts, names, tables
from optim_transforms._routing.layouts import UNNAMED, MaxTextReader, PyTorchReader, Reader
from optim_transforms._routing.names import Parts, Shape
from optim_transforms._routing.tables import Reading

_TRACE = "trace_matrices(model, params, *inputs) reads the axes from the model itself."


def ambiguity(reader: Reader, ambiguous: list[str]) -> str:
    """The error for leaves that `reader` cannot read."""
    shapes = {name: reader.shapes[names.split(name)] for name in ambiguous}
    listing = "".join(f"\n  {paths.label(name)} has shape {shapes[name]}" for name in shapes)
    remedy = f"Give each an entry in matrices=: {tables.HOW_TO_OVERRIDE}"
    every = list(map(names.split, ambiguous))
    experts = [n for n in shapes if names.is_expert(names.split(n)) and len(shapes[n]) == 3]
    if type(reader) is Reader and any(parts[-1] == "weight" for parts in every):
        remedy = (
            f"If the tree follows PyTorch's conventions, pass layout='pytorch'. If not:\n{remedy}"
        )
    elif type(reader) is Reader and any(_looks_like_maxtext(reader, parts) for parts in every):
        remedy = f"If the tree is MaxText's, pass layout='maxtext'. If not:\n{remedy}"
    elif experts:
        orders = [("inputs, outputs", 1, 2), ("outputs, inputs", 2, 1)]
        if isinstance(reader, PyTorchReader):
            orders.reverse()
        for order, inputs, outputs in orders:
            matrix = f"Matrix(inputs=({inputs},), outputs=({outputs},))"
            entries = ", ".join(f"{name!r}: {matrix}" for name in experts)
            remedy += f"\nIf they are (experts, {order}), that is matrices={{{entries}}}."
    return (
        f"The axes of these parameters are ambiguous:{listing}\n{_TRACE} Pass its result as "
        f"matrices=, or do it by hand. {remedy}"
    )


def refuse(reader: Reader, read: Mapping[str, Reading], given: Mapping[str, Reading]) -> None:
    """Refuses the leaves that `reader` has `read`, and may have misread."""
    doubtful = _doubts(reader, read, given)
    if not doubtful:
        return
    listing = "".join(f"\n  {paths.some(found, 3)} {doubt}." for doubt, found in doubtful.items())
    raise ValueError(
        f"Names do not settle which parameters are hidden matrices:{listing}\nPass one of these:\n"
        "    matrices=ot.trace_matrices(loss, params, batch)     # reads the model\n"
        "    matrices=ot.find_matrices(params)                   # accepts what the names suggest"
    )


def _doubts(
    reader: Reader, read: Mapping[str, Reading], given: Mapping[str, Reading]
) -> dict[str, list[str]]:
    """The leaves of which each doubt holds."""
    arrays = [parts for parts, shape in reader.shapes.items() if len(shape) > 1]
    if len(arrays) == 1 and _is_bare_matrix(reader, arrays[0]):
        return {}
    is_transposed = _may_be_pytorch(reader)
    stacks = _stacks(reader)
    has_layers = any(map(names.is_in_layer, arrays))
    doubtful = collections.defaultdict(list)
    for name, reading in read.items():
        parts = names.split(name)
        doubt = _doubt(reader, parts, reading, is_transposed=is_transposed)
        if not doubt and reading.matrix and reader.by_role:
            doubt = _doubt_of_role(reader, parts, reading, stacks, has_layers=has_layers)
        if doubt:
            doubtful[doubt].append(name)
    heads = _possible_heads(reader, read, given)
    if heads:
        doubtful["may be the output layer, since no leaf is named as a head"] = heads
    return doubtful


def _is_bare_matrix(reader: Reader, parts: Parts) -> bool:
    """Whether a leaf has two axes, and no name that a framework gave it."""
    is_named = names.is_in_layer(parts) or "weight" in parts[-2:]
    return len(reader.shapes[parts]) == 2 and not is_named


def _possible_heads(
    reader: Reader, read: Mapping[str, Reading], given: Mapping[str, Reading]
) -> list[str]:
    """The matrices among which an output layer may be hiding, last first."""
    shapes = {parts: shape for parts, shape in reader.shapes.items() if len(shape) > 1}
    set_aside = (names.split(name) in shapes for name, each in given.items() if not each.matrix)
    if not reader.by_role or any(set_aside) or any(map(reader.is_head, shapes)):
        return []
    outputs = {
        name: axes.sides(reading.matrix, shapes[names.split(name)])[1]
        for name, reading in reversed([*read.items()])
        if reading.matrix
    }
    # With a table, the head may be tied to it. One that is not has an output for each row.
    rows = {shape[0] for parts, shape in shapes.items() if reader.is_table(parts)}
    if not rows and (len(outputs) > 1 or any(names.is_dense(names.split(n)) for n in outputs)):
        return list(outputs)
    widths = {shape[-1] for parts, shape in shapes.items() if reader.is_table(parts)}
    return [name for name, count in outputs.items() if count == 1 or count in rows - widths]


def _stacks(reader: Reader) -> set[Parts]:
    """The modules whose leaves all have the same number of layers, and include a matrix's stack."""
    axis = 1 if isinstance(reader, MaxTextReader) else 0
    members = collections.defaultdict(list)
    for parts, shape in reader.shapes.items():
        for depth in range(len(parts)):
            members[parts[:depth]].append(shape)
    return {
        scope
        for scope, shapes in members.items()
        if len({shape[axis : axis + 1] for shape in shapes}) == 1 and max(map(len, shapes)) > 2
    }


def _doubt_of_role(
    reader: Reader, parts: Parts, reading: Reading, stacks: set[Parts], *, has_layers: bool
) -> str | None:
    """Why a leaf that is read as a matrix may be none."""
    if len(reader.shapes[parts]) != 2:
        return None
    if any(parts[:depth] in stacks for depth in range(len(parts))):
        return "lies in a stack of layers, so it may be a vector for each layer"
    if isinstance(reader, PyTorchReader) and names.may_be_no_layer(parts):
        return "has a name that suggests a table, a head or a gain"
    if has_layers and reading is UNNAMED and not names.is_weight(parts):
        return "is the weight of no layer, so it may be a table or a gain"
    return None


def _doubt(reader: Reader, parts: Parts, reading: Reading, *, is_transposed: bool) -> str | None:
    shape = reader.shapes[parts]
    matrix = reading.matrix
    sibling = reader.shapes.get((*parts[:-1], "a" + parts[-1][1:]), ())
    if not matrix:
        is_factor = parts[-1][:1] == "b" and len(shape) > 1 and sibling[-1:] == shape[-2:-1]
        return "is named as a bias, but may be the second factor of a LoRA" if is_factor else None
    if all(part.isdigit() for part in parts):
        return "has no name, so it may be a table or a head" if reader.by_role else None
    if type(reader) is Reader and reading is UNNAMED and "weight" in parts[-2:] and is_transposed:
        return "may be (out, in), as PyTorch stores it. If so, pass layout='pytorch'"
    if type(reader) is Reader and len(shape) > 2 and _is_scanned_on_axis_1(reader, parts):
        return "may have its layers on axis 1, as in MaxText. If so, pass layout='maxtext'"
    query = reader.shapes.get((*parts[:-2], "query", "kernel"), ())
    is_out = parts[-2:] == ("out", "kernel") and (len(shape), len(query)) == (3, 4)
    if isinstance(reader, MaxTextReader) and is_out:
        return "may have its layers on axis 1, since its query is scanned"
    is_guessed = parts[-1] in ("kernel", "w") and not reader.kernels.bias(parts)
    window = tuple(shape[axis] for axis in matrix.inputs[:-1])
    is_guessed = is_guessed and not reader.kernels.in_attention(parts) and len(window) > 1
    if is_guessed and not _is_usual(window, parts):
        return "has no bias, so it may be a stack of layers or an einsum, and no convolution"
    if _may_be_depthwise(matrix, shape):
        return "may be a depthwise convolution"
    return None


def _may_be_depthwise(matrix: Matrix, shape: Shape) -> bool:
    """Whether a kernel has a window, and one channel on a side. The channels lie side by side."""
    if len(matrix.inputs) < 2 or len(matrix.outputs) > 1:
        return False
    (outputs,) = matrix.outputs
    channels = [axis for axis in matrix.inputs if abs(axis - outputs) == 1]
    return any(shape[axis] == 1 for axis in (*channels, outputs))


def _is_usual(window: Shape, parts: Parts) -> bool:
    if len(window) != 2 or names.is_einsum(parts):
        return False
    return window[0] == window[1] or (1 in window and names.is_convolution(parts))


def _may_be_pytorch(reader: Reader) -> bool:
    """False if the biases show that every `weight` has its outputs last."""
    outputs_last = []
    for parts, shape in reader.shapes.items():
        bias = reader.shapes.get((*parts[:-1], "bias"))
        is_oblong = len(shape) == 2 and shape[0] != shape[1]
        if parts[-1] == "weight" and is_oblong and bias:
            outputs_last.append(bias[-1] == shape[-1])
    return not (outputs_last and all(outputs_last))


def _looks_like_maxtext(reader: Reader, parts: Parts) -> bool:
    is_expert = parts[-1] in layouts.FEED_FORWARD and (*parts[:-1], "wi_0") in reader.shapes
    return is_expert or _is_scanned_on_axis_1(reader, parts)


def _is_scanned_on_axis_1(reader: Reader, parts: Parts) -> bool:
    """Whether the first and the last kernel of the leaf's block share axis 1, and not axis 0."""
    for first, last, rank in (("query", "out", 4), ("wi_0", "wo", 3), ("wi", "wo", 3)):
        a = reader.shapes.get((*parts[:-2], first, "kernel"), ())
        b = reader.shapes.get((*parts[:-2], last, "kernel"), ())
        if len(a) == len(b) == rank and a[1] == b[1] and a[0] != b[0]:
            return True
    return False
