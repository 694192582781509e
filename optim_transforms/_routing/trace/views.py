"""A view of a leaf: for each axis of an array, the axes of the leaf that it came from."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing.trace import primitives
from optim_transforms._routing.trace.dataflow import Operation, is_forward

Shape = tuple[int, ...]


class Factor(NamedTuple):
    """A part of an axis. Its `sources` are axes of the leaf, and a broadcast part has none.

    A step along it is `stride` entries of the flattened leaf, where 0 stands for unknown.
    """

    sources: frozenset[int]
    length: int
    stride: int = 0


# The factors that a reshape has joined, outermost first.
Axis = tuple[Factor, ...]


class View(NamedTuple):
    """A leaf, as some array holds it.

    Attributes:
        leaf: The leaf's name.
        shape: The leaf's shape.
        axes: Those of the array.
        picks: Each axis that a scan, a lookup or a sum has removed, with that operation's order.
        is_derived: Whether it has been through more than a mask or a scale, as in tanh(W).
        is_mixed: Whether it has met an activation of its own shape, as a table of positions does.
        is_reduced: Whether entries have been summed or compared, as for a norm.
        weighted: The axes of the leaf along which data has scaled it.
        through: The products that it has been through, each with its position there.
        is_turned: Whether the first of those put new axes in place of the summed ones, as R @ W
            does. If not, it mixed whole matrices.
    """

    leaf: str
    shape: Shape
    axes: tuple[Axis, ...]
    picks: frozenset[tuple[int, Axis]] = frozenset()
    is_derived: bool = False
    is_mixed: bool = False
    is_reduced: bool = False
    weighted: frozenset[int] = frozenset()
    through: tuple[tuple[Operation, int], ...] = ()
    is_turned: bool = False

    @classmethod
    def of(cls, leaf: str, shape: Shape) -> "View":
        """The leaf itself."""
        axes = tuple(
            (Factor(frozenset([at]), length, math.prod(shape[at + 1 :])),)
            for at, length in enumerate(shape)
        )
        return cls(leaf, shape, axes)

    def with_axes(self, axes: Iterable[Axis]) -> "View":
        """This view in another array."""
        return self._replace(axes=tuple(axes))

    def sources(self, positions: Iterable[int]) -> frozenset[int]:
        """The axes of the leaf that lie at some positions of the array."""
        return sources([factor for at in positions for factor in self.axes[at]])

    def long(self, axes: Iterable[int]) -> frozenset[int]:
        """Those of the leaf's `axes` that are longer than 1."""
        return frozenset(axis for axis in axes if self.shape[axis] > 1)

    def long_at(self, positions: Iterable[int]) -> frozenset[int]:
        """The long axes of the leaf that lie at some positions of the array."""
        return self.long(self.sources(positions))

    @property
    def held(self) -> frozenset[int]:
        """The long axes of the leaf that are left."""
        return self.long_at(range(len(self.axes)))

    @property
    def holds_matrix(self) -> bool:
        """Whether two long axes of the leaf are left."""
        return len(self.held) > 1

    def without(self, positions: Sequence[int]) -> "View":
        """This view, less some axes."""
        return self.with_axes(axis for at, axis in enumerate(self.axes) if at not in positions)

    def picked(self, order: int, positions: Sequence[int]) -> "View":
        """This view, less some axes that count separate matrices."""
        picks = self.picks | {(order, self.axes[at]) for at in positions}
        return self.without(positions)._replace(picks=picks)

    def with_new_axis(self, shape: Shape, position: int) -> "View":
        """This view in an array that has one more axis."""
        return self.broadcast(shape, [at for at in range(len(shape)) if at != position])

    def shuffled(self, positions: Sequence[int]) -> "View":
        """This view, with the entries along some axes in an unknown order."""
        return self.with_axes(
            _shuffled(axis) if at in positions else axis for at, axis in enumerate(self.axes)
        )

    def resized(self, shape: Shape) -> "View":
        """This view padded, joined to others, gathered from the devices or divided among them."""
        return self.with_axes(map(_resized, self.axes, shape))

    def sliced(self, shape: Shape) -> "View":
        """A part of this view. An axis of which one index is left counts separate matrices."""
        return self.with_axes(
            axis if length_of(axis) == n else _shuffled(_long_factors(_resized(axis, n)))
            for axis, n in zip(self.axes, shape, strict=True)
        )

    def broadcast(self, shape: Shape, positions: Sequence[int]) -> "View":
        """This view, with its axes at `positions` in an array of `shape`."""
        if len(shape) == len(self.axes) and shape == tuple(map(length_of, self.axes)):
            return self
        own = dict(zip(positions, self.axes, strict=True))
        return self.with_axes(
            own[at] if at in own and length_of(own[at]) == n else _resized((), n)
            for at, n in enumerate(shape)
        )

    def reshaped(self, shape: Shape) -> "View":
        """The same entries in another shape."""
        return self.with_axes(regroup([factor for axis in self.axes for factor in axis], shape))


def sources(factors: Iterable[Factor]) -> frozenset[int]:
    """The axes of the leaf that any of `factors` came from."""
    return frozenset().union(*(factor.sources for factor in factors))


def regroup(factors: Sequence[Factor], shape: Shape) -> list[Axis]:
    """`factors` as the axes of `shape`. Two that are cut across their grain become one."""
    pending = list(_long_factors(factors))
    axes = []
    for length in reversed(shape):
        axis: Axis = ()
        while length // length_of(axis) > 1:
            missing = length // length_of(axis)
            last = pending.pop()
            if missing % last.length == 0:
                axis = (last, *axis)
            elif last.length % missing == 0:
                axis = (last._replace(length=missing), *axis)
                pending.append(Factor(last.sources, last.length // missing, last.stride * missing))
            else:
                pending.append(merged(pending.pop(), last))
        axes.append(axis)
    return axes[::-1]


def merged(outer: Factor, inner: Factor) -> Factor:
    """Two neighbouring factors as one."""
    is_contiguous = outer.stride == inner.stride * inner.length
    stride = inner.stride if is_contiguous else 0
    return Factor(outer.sources | inner.sources, outer.length * inner.length, stride)


def rearranged(operation: Operation, view: View) -> list[View] | None:
    """The view in each result of an operation that only moves, cuts or casts its operand."""
    name = operation.name
    params = operation.params
    shapes = [node.shape for node in operation.outputs]
    if name == "rev":
        return [view.shuffled(params["dimensions"])]
    if name in primitives.IN_PLACE or (name in primitives.ALL_GATHERS and params["tiled"]):
        return [view.resized(*shapes)]
    if name in primitives.ALL_GATHERS:
        return [view.with_new_axis(shapes[0], params["all_gather_dimension"])]
    if name in ("slice", "split"):
        return [view.sliced(shape) for shape in shapes]
    if name in ("squeeze", "unstack"):
        gone = params["dimensions"] if name == "squeeze" else [params["axis"]]
        return [view.without(gone)] * len(shapes)
    if name == "broadcast_in_dim":
        return [view.broadcast(shapes[0], params["broadcast_dimensions"])]
    if name == "transpose":
        return [view.with_axes(view.axes[at] for at in params["permutation"])]
    if name == "reshape":
        positions = params["dimensions"] or range(len(view.axes))
        return [view.with_axes(view.axes[at] for at in positions).reshaped(*shapes)]
    if name == primitives.SCAN_IN:
        return [view.picked(params["loop"], [0])]
    if name == primitives.SCAN_OUT:
        for order, axis in view.picks:
            if order == params["loop"]:
                return [view._replace(axes=(axis, *view.axes), picks=view.picks - {(order, axis)})]
        return [view.with_new_axis(shapes[0], 0)]
    return None


def gathered(operation: Operation, view: View) -> View:
    """The view in the result of a `gather` or a `dynamic_slice`."""
    part = view.sliced(operation.params["slice_sizes"])
    if operation.name != "gather":
        return part
    numbers = operation.params["dimension_numbers"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return part.without(gone).broadcast(operation.outputs[0].shape, numbers.offset_dims)


def _shuffled(axis: Axis) -> Axis:
    return tuple(factor._replace(stride=0) for factor in axis)


def length_of(axis: Sequence[Factor]) -> int:
    """The number of entries along some factors."""
    return math.prod([factor.length for factor in axis])


def _long_factors(factors: Sequence[Factor]) -> Axis:
    return tuple(factor for factor in factors if factor.length > 1)


def _resized(axis: Axis, length: int) -> Axis:
    """`axis` with another length, which goes to its outermost factor if it can."""
    inner = length_of(axis[1:])
    if axis and length % inner == 0:
        return (axis[0]._replace(length=length // inner), *axis[1:])
    return (Factor(sources(axis), length),)


class Positions(NamedTuple):
    """The axes of one operand of a product."""

    summed: tuple[int, ...]
    free: tuple[int, ...]
    batch: tuple[int, ...]


class Product(NamedTuple):
    """The axes of a leaf, as one operation reads them."""

    inputs: frozenset[int]
    outputs: frozenset[int]
    separate: frozenset[int]

    @property
    def matrix(self) -> Matrix:
        """The same, as a table gives it."""
        return Matrix(tuple(sorted(self.inputs)), tuple(sorted(self.outputs)))

    @property
    def shared(self) -> frozenset[int]:
        """The axes that have two roles."""
        return (self.inputs & self.outputs) | (self.separate & (self.inputs | self.outputs))

    def with_stack(self, axes: frozenset[int]) -> "Product":
        """This product, with some of its axes counting separate matrices."""
        return Product(self.inputs - axes, self.outputs - axes, self.separate | axes)


def positions(operation: Operation, position: int) -> Positions:
    """What a product, or a sum after a multiplication, does with each axis of an operand."""
    params = operation.params
    batch: tuple[int, ...] = ()
    if operation.name == "reduce_sum":
        summed = params["axes"]
    elif operation.name == primitives.CONVOLUTION:
        numbers = params["dimension_numbers"]
        summed = numbers.rhs_spec[1:] if position else numbers.lhs_spec[1:]
    else:
        ragged = params.get("ragged_dot_dimension_numbers")
        numbers = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        summed, batch = (pair[position] for pair in numbers)
        if ragged and position:
            batch = (*batch, *ragged.rhs_group_dimensions)
    rank = len(operation.inputs[position].shape)
    free = tuple(at for at in range(rank) if at not in (*summed, *batch))
    return Positions(tuple(summed), free, tuple(batch))


def read(operation: Operation, position: int, view: View) -> Product:
    """The axes of the leaf that `view` shows, as the operand at `position`."""
    summed, free, batch = positions(operation, position)
    outputs = view.sources(free)
    separate = view.sources(batch) | sources(x for _, axis in view.picks for x in axis)
    if operation.name == "reduce_sum":
        separate |= outputs & view.weighted
        outputs -= view.weighted
    elif operation.name == primitives.CONVOLUTION and position:
        # Under vmap, the separate kernels are the groups of one convolution.
        groups = operation.params["feature_group_count"]
        channels = view.axes[free[0]]
        each_group = regroup(channels, (groups, length_of(channels) // groups))[1]
        outputs = sources(each_group)
    return Product(inputs=view.sources(summed), outputs=outputs, separate=separate)


def is_no_product(operation: Operation) -> bool:
    """A filter for the searches that end at the nearest products."""
    return operation.name not in primitives.PRODUCTS and is_forward(operation)


def is_depthwise(operation: Operation) -> bool:
    """Whether an operation is a convolution that keeps the channels apart."""
    if operation.name != primitives.CONVOLUTION:
        return False
    channels = operation.params["dimension_numbers"].rhs_spec[1]
    return operation.params["feature_group_count"] > 1 and operation.inputs[1].shape[channels] == 1


def result_of(operation: Operation, position: int, view: View) -> View:
    """The free axes of `view`, in the result of a product."""
    summed, free, batch = positions(operation, position)
    shape = operation.outputs[0].shape
    if operation.name == primitives.CONVOLUTION:
        first = operation.params["dimension_numbers"].out_spec[1]
    else:
        first = len(shape) - len(free) if position else len(batch)
    return view.without((*summed, *batch)).broadcast(shape, range(first, first + len(free)))


def unsummed(operation: Operation, position: int, view: View) -> View:
    """The batch axes and the free axes of `view`, in the result of a `dot_general`."""
    batch = [view.axes[at] for at in positions(operation, position).batch]
    return view.with_axes([*batch, *result_of(operation, position, view).axes[len(batch) :]])
