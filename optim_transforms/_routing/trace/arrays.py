"""What each array of a function is to the model: an input, an activation, gates or losses."""

import functools
from collections.abc import Collection, Iterable, Sequence

from optim_transforms._routing.trace import primitives, views
from optim_transforms._routing.trace.dataflow import Dataflow, Node, Operation, downstream, upstream
from optim_transforms._routing.trace.views import is_no_product

_COLLECTING = {*primitives.MOVES, *primitives.SLICES, "reduce_sum", "concatenate", "stack"}
_ENDS_OF_A_LOSS = {"square", "integer_pow", "abs", "log", "log1p", "sqrt", "sub"}


class Arrays:
    """Sorts the arrays of one function by what they depend on.

    Attributes:
        operations: All of the function's.
        products: The function's matrix products and convolutions.
        learned: What depends on a leaf.
        given: What depends on another argument.
        data: What is given, or depends on an array that the function closes over or on a layer.
        computed: Data that has been through a product or a lookup.
        activations: What is both computed and learned.
        one_hot: Data that comes from a test for equality, with or without a mask.
    """

    def __init__(self, flow: Dataflow, leaves: Sequence[Node]) -> None:
        arguments = set(flow.arguments) - set(leaves)
        self._inputs = {*arguments, *(node for node in flow.constants if node.shape)}
        self.operations = flow.operations
        self.products = [op for op in flow.operations if op.name in primitives.PRODUCTS]
        self.learned = downstream(leaves)
        self.given = downstream(arguments)
        # A model may also make up its own input.
        results = [
            product.outputs[0]
            for product in self.products
            if not self.learned.issuperset(product.inputs[:2])
        ]
        results += [
            operation.outputs[0]
            for operation in flow.operations
            if operation.name == "gather" and len(operation.inputs[1].shape) > 1
        ]
        self.data = downstream([*arguments, *flow.constants, *results])
        results += [op.outputs[0] for op in self.products if op.outputs[0] in self.data]
        self.computed = downstream(results)
        self.activations = self.learned & self.computed
        tests = [operation.outputs[0] for operation in flow.operations if operation.name == "eq"]
        self.one_hot = self.data & downstream(tests, self._keeps_one_hot)

    def _keeps_one_hot(self, operation: Operation) -> bool:
        is_mask = operation.name == "mul" and operation.outputs[0] not in self.learned
        return is_mask or operation.name in primitives.MOVES

    def share_an_input(
        self, ours: Iterable[Node], theirs: Node, apart_from: Collection[Operation]
    ) -> bool:
        """Whether some arrays depend on the same input as another."""
        inputs = upstream(ours) & self._inputs
        return not inputs.isdisjoint(upstream([theirs], lambda op: op not in apart_from))

    def are_gates(self, node: Node) -> bool:
        """Whether an array holds shares: those of a softmax, a one-hot, or the same for all."""
        return node in self.one_hot or node not in self.data or bool(softmax_axes(node))

    def may_be_losses(self, node: Node, result: Node) -> bool:
        """Whether a vector that is multiplied by `node`, to give `result`, may weigh losses."""
        steps = _last_steps(node)
        if not steps.isdisjoint(_ENDS_OF_A_LOSS) or ("reduce_sum" in steps and not result.shape):
            return True
        since_a_product = upstream([node], is_no_product)
        return node in self.activations and not self._targets.isdisjoint(since_a_product)

    @functools.cached_property
    def _targets(self) -> set[Node]:
        """The inputs that reach no product but the last ones."""
        feeding = upstream(node for product in self.products for node in product.inputs)
        inner = [product for product in self.products if product.outputs[0] in feeding]
        return self._inputs - upstream(node for product in inner for node in product.inputs)


def are_losses(node: Node) -> bool:
    """Whether an array holds sums or means of something that ends as a loss does."""
    steps = _last_steps(node)
    return "reduce_sum" in steps and not steps.isdisjoint(_ENDS_OF_A_LOSS)


def is_blank(node: Node) -> bool:
    """Whether an array is filled with one number that the program spells out."""
    moved = upstream([node], lambda operation: operation.name in primitives.MOVES)
    is_moved = all(operation.name in primitives.MOVES for operation in _writers(moved))
    return is_moved and not any(each.shape for each in moved if not each.writers)


def _last_steps(node: Node) -> set[str]:
    """The operations that collect an array's entries, and those that make these entries."""
    return {
        "square" if operation.name == "mul" and len(set(operation.inputs)) == 1 else operation.name
        for operation in _writers(upstream([node], _only_collects))
    }


def _only_collects(operation: Operation) -> bool:
    """Whether an operation only moves, sums or averages entries."""
    if operation.name in primitives.SCALINGS:
        return not all(node.shape for node in operation.inputs)
    return operation.name in _COLLECTING


def _writers(nodes: Iterable[Node]) -> set[Operation]:
    return {operation for node in nodes for operation in node.writers}


# Gates are reshaped and scaled a few times at most. The limit ends the search in a loop.
_DEPTH = 8


def softmax_axes(node: Node) -> set[int]:
    """The axes along which an array, or a factor of it, is divided by its own sum."""
    return _axes(node, _DEPTH)


def gated_positions(operation: Operation, position: int) -> list[int]:
    """The summed axes of a weight that count experts, as e does in (gates * h)[t, e, h] @ w.

    The sum over them is no part of the layer. It only comes in the same product.
    """
    if operation.name != "dot_general":
        return []
    ours = views.positions(operation, position).summed
    theirs = views.positions(operation, 1 - position).summed
    other = operation.inputs[1 - position]
    if len(ours) < 2 or not any(is_outer(writer) for writer in _moved_from(other)):
        return []
    gated = softmax_axes(other)
    found = [at for at, paired in zip(ours, theirs, strict=True) if paired in gated]
    return found if len(found) < len(ours) else []


def _axes(node: Node, depth: int) -> set[int]:
    if len(node.writers) != 1 or not depth:
        return set()
    (operation,) = node.writers
    params = operation.params
    if operation.name == "div":
        share, total = operation.inputs
        sums = [x for x in _moved_from(total) if x.name == "reduce_sum" and share in x.inputs]
        return {axis for each in sums for axis in each.params["axes"]}
    found = set()
    for position, operand in enumerate(operation.inputs):
        if operation.name == "broadcast_in_dim":
            places = list(params["broadcast_dimensions"])
        elif operation.name == "transpose":
            places = [params["permutation"].index(at) for at in range(len(node.shape))]
        elif operation.name == "mul" or operation.name in primitives.IN_PLACE:
            places = list(range(len(operand.shape)))
        elif is_outer(operation):
            _, free, batch = views.positions(operation, position)
            first = len(node.shape) - len(free) if position else len(batch)
            ranks = range(len(operand.shape))
            places = [batch.index(at) if at in batch else first + free.index(at) for at in ranks]
        else:
            return set()
        found |= {places[at] for at in _axes(operand, depth - 1)}
    return found


def is_outer(operation: Operation) -> bool:
    """Whether an operation multiplies entries, and sums none."""
    if operation.name == "dot_general":
        return not views.positions(operation, 0).summed
    return operation.name == "mul"


def _moved_from(node: Node) -> list[Operation]:
    moved = upstream([node], lambda operation: operation.name in primitives.MOVES)
    return [operation for each in moved for operation in each.writers]
