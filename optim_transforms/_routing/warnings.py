"""What to tell the user of leaves that cannot be read, or that may have been misread."""

import collections
from collections.abc import Iterator, Mapping

from optim_transforms._core import paths
from optim_transforms._routing import maxtext_layout, names
from optim_transforms._routing.default_layout import UNNAMED, Reader, Reading
from optim_transforms._routing.kernel_axes import Shape
from optim_transforms._routing.names import Parts

_AXES = "Matrix(inputs=(..), outputs=(..))"


def ambiguity(reader: Reader, ambiguous: list[str]) -> str:
    """The error for leaves that `reader` cannot read."""
    shapes = {name: reader.shapes[names.split(name)] for name in ambiguous}
    listing = "".join(f"\n  {paths.label(name)} has shape {shapes[name]}" for name in shapes)
    remedy = (
        f"Give each an entry in matrices=: None for the fallback, or {_AXES} with all of one "
        "layer's input axes and all of its output axes. The other axes are a stack of layers."
    )
    every = list(map(names.split, ambiguous))
    experts = [n for n in shapes if names.is_expert(names.split(n)) and len(shapes[n]) == 3]
    if type(reader) is Reader and any(parts[-1] == "weight" for parts in every):
        remedy = (
            f"If the tree follows PyTorch's conventions, pass layout='pytorch'. If not:\n{remedy}"
        )
    elif type(reader) is Reader and any(_looks_like_maxtext(reader, parts) for parts in every):
        remedy = f"If the tree is MaxText's, pass layout='maxtext'. If not:\n{remedy}"
    elif type(reader) is Reader and experts:
        entries = ", ".join(f"{name!r}: Matrix(inputs=(1,), outputs=(2,))" for name in experts)
        remedy += f" For (experts, inputs, outputs), that is matrices={{{entries}}}."
    return f"The axes of these parameters are ambiguous:{listing}\n{remedy}"


def warnings(reader: Reader, readings: Mapping[str, Reading]) -> Iterator[str]:
    """A line for each kind of doubt about the leaves that `reader` has read."""
    doubtful = collections.defaultdict(list)
    is_transposed = _may_be_pytorch(reader)
    for name, reading in readings.items():
        parts = names.split(name)
        if doubt := _doubt(reader, parts, reading, is_transposed=is_transposed):
            doubtful[doubt].append(name)
    for doubt, found in doubtful.items():
        yield f"Warning: check the routing of {paths.some(found, 3)}. {doubt}"


def _doubt(reader: Reader, parts: Parts, reading: Reading, *, is_transposed: bool) -> str | None:
    shape, matrix = reader.shapes[parts], reading.matrix
    sibling = reader.shapes.get((*parts[:-1], "a" + parts[-1][1:]), ())
    if not matrix:
        is_factor = parts[-1][:1] == "b" and len(shape) > 1 and sibling[-1:] == shape[-2:-1]
        return (
            "It is taken for a bias by its name, but it looks like the second factor of a LoRA "
            f"pair. Give both factors the same side in matrices=: None, or {_AXES}."
        ) if is_factor else None  # fmt: skip
    if all(part.isdigit() for part in parts):
        return (
            "Leaves with no names cannot be told from a table or a head. Name them, as "
            "{v.path: v.value for v in model.trainable_variables} does in Keras, or give the "
            "table and the head None in matrices=."
        )
    if type(reader) is Reader and reading is UNNAMED and parts[-1] == "weight" and is_transposed:
        return (
            "A weight is read as (in, out), but PyTorch stores (out, in), and has other names for "
            "its heads. If the tree comes from there, pass layout='pytorch'."
        )
    if type(reader) is Reader and len(shape) > 2 and _is_scanned_on_axis_1(reader, parts):
        return (
            "Axis 0 is read as a stack of layers, but the kernels of this module differ in it. If "
            "the tree is MaxText's, pass layout='maxtext'."
        )
    is_guessed = parts[-1] in ("kernel", "w") and not reader.kernels.bias(parts)
    window = tuple(shape[axis] for axis in matrix.inputs[:-1])
    is_guessed = is_guessed and not reader.kernels.in_attention(parts) and len(window) > 1
    if is_guessed and not _is_usual(window, parts):
        return (
            "It has no bias, and is read as one convolution, but it may be a stack of layers or "
            f"an einsum. Say which in matrices=, with {_AXES}."
        )
    return None


def _is_usual(window: Shape, parts: Parts) -> bool:
    if len(window) != 2 or names.is_einsum(parts):
        return False
    return window[0] == window[1] or (1 in window and names.is_convolution(parts))


def _may_be_pytorch(reader: Reader) -> bool:
    """False if the biases show that every `weight` has its outputs last."""
    last = [
        bias[-1] == shape[-1]
        for parts, shape in reader.shapes.items()
        if parts[-1] == "weight" and len(shape) == 2 and shape[0] != shape[1]
        if (bias := reader.shapes.get((*parts[:-1], "bias")))
    ]
    return not (last and all(last))


def _looks_like_maxtext(reader: Reader, parts: Parts) -> bool:
    is_expert = parts[-1] in maxtext_layout.FEED_FORWARD and (*parts[:-1], "wi_0") in reader.shapes
    return is_expert or _is_scanned_on_axis_1(reader, parts)


def _is_scanned_on_axis_1(reader: Reader, parts: Parts) -> bool:
    """Whether the first and the last kernel of the leaf's block share axis 1, and not axis 0."""
    for first, last, rank in (("query", "out", 4), ("wi_0", "wo", 3), ("wi", "wo", 3)):
        a, b = (reader.shapes.get((*parts[:-2], name, "kernel"), ()) for name in (first, last))
        if len(a) == len(b) == rank and a[1] == b[1] and a[0] != b[0]:
            return True
    return False
