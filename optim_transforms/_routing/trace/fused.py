"""Finds the separate matrices in one weight, from where the pieces of its result go."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing.trace import views
from optim_transforms._routing.trace.arrays import Arrays
from optim_transforms._routing.trace.destinations import Destinations, Part, Piece, destinations
from optim_transforms._routing.trace.layers import Layer, Layers
from optim_transforms._routing.trace.views import Axis, Product, Shape


def separated(arrays: Arrays, layers: Layers, layer: Layer, product: Product) -> Matrix:
    """The axes of a hidden layer's weight, with its stack of experts and its blocks."""
    whole = Part.of(layer, product.outputs)
    found = destinations(arrays, layers, layer.operation.outputs[0], whole)
    own = tuple(x for axis in whole.view.axes for x in axis if x.sources and x.length > 1)
    return _separated(product, layer.use.view.shape, own, found)


# A model repeats its layers, and a wide one has millions of outputs to number.
@functools.lru_cache(maxsize=64)
def _separated(product: Product, shape: Shape, own: Axis, found: Destinations) -> Matrix:
    outputs = sorted(product.outputs)
    ways = _number_the_ways(found, shape, outputs) if found.pieces else None
    stack = views.sources(found.batch)
    in_stack = [factor for factor in own if factor.sources & stack]
    takes_whole_axes = views.length_of(in_stack) == views.length_of(found.batch)
    if stack and takes_whole_axes and len(in_stack) < len(own):
        product = product.with_stack(stack)
        if ways is not None:
            ways = ways[tuple(0 if axis in stack else slice(None) for axis in outputs)]
    elif len(found.batch) == 1 and found.batch[0].stride:
        experts = _number_the_experts(found.batch[0], shape, outputs)
        ways = experts if ways is None else (experts * (1 + ways.max()) + ways)
    return product.matrix if ways is None else _with_blocks(product.matrix, ways)


def _number_the_ways(found: Destinations, shape: Shape, outputs: Sequence[int]) -> np.ndarray:
    """For each output, a number that it shares with those that go the same way, or 0."""
    masks = {piece: piece.mask(shape, outputs) for piece in found.pieces}

    def joined(groups: Iterable[frozenset[Piece]]) -> list[np.ndarray]:
        return [np.any([masks[piece] for piece in group], axis=0) for group in groups if group]

    sides = joined(found.sides)
    others = joined(found.ways) + [mask for mask in masks.values() if _is_one_index(mask)]
    numbers = np.zeros([shape[axis] for axis in outputs], int)
    attends = np.any([numbers, *sides], axis=0)
    for mask in (*sides, *(mask & ~attends for mask in others)):
        # The leading 0 keeps that number for the outputs that go nowhere.
        refined = np.unique(np.append(0, 2 * numbers + mask), return_inverse=True)[1]
        numbers = refined[1:].reshape(numbers.shape)
    return numbers


def _number_the_experts(batch: views.Factor, shape: Shape, outputs: Sequence[int]) -> np.ndarray:
    """For each output, its expert, where the experts are only a factor of an axis."""
    indices = np.indices([shape[axis] for axis in outputs])
    entries = np.tensordot([math.prod(shape[axis + 1 :]) for axis in outputs], indices, 1)
    return 1 + entries // batch.stride % batch.length


def _is_one_index(mask: np.ndarray) -> bool:
    """Whether `mask` picks all that lies at one index of an axis."""
    counts = [len(np.unique(indices)) for indices in np.nonzero(mask)]
    pairs = zip(counts, mask.shape, strict=True)
    return any(count == 1 < n < mask.size and mask.sum() * n == mask.size for count, n in pairs)


def _with_blocks(matrix: Matrix, ways: np.ndarray) -> Matrix:
    """`matrix` with a block for each way, if some order of its outputs makes those contiguous."""
    for first, axis in enumerate(matrix.outputs):
        numbers = np.moveaxis(ways, first, 0).ravel()
        used = np.flatnonzero(numbers)
        starts = used[1:][np.diff(numbers[used]) != 0]
        if 1 < len(starts) + 1 == len(np.unique(numbers[used])) < len(numbers):
            sizes = np.diff([0, *starts, len(numbers)]).tolist()
            outputs = (axis, *(other for other in matrix.outputs if other != axis))
            blocks = len(sizes) if len(set(sizes)) == 1 else tuple(sizes)
            return dataclasses.replace(matrix, outputs=outputs, blocks=blocks)
    return matrix
