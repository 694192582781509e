"""The axes of a leaf in a product: its inputs, its outputs, and those that count matrices."""

from typing import NamedTuple

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing.trace import primitives, views
from optim_transforms._routing.trace.dataflow import Operation, is_forward
from optim_transforms._routing.trace.views import View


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
    separate = view.sources(batch) | views.sources(x for _, axis in view.picks for x in axis)
    if operation.name == "reduce_sum":
        separate |= outputs & view.weighted
        outputs -= view.weighted
    elif operation.name == primitives.CONVOLUTION and position:
        # Under vmap, the separate kernels are the groups of one convolution.
        groups = operation.params["feature_group_count"]
        channels = view.axes[free[0]]
        each_group = views.regroup(channels, (groups, views.length_of(channels) // groups))[1]
        outputs = views.sources(each_group)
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
