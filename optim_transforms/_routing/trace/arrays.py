"""What each array of a function is to the model: an input, an activation, gates or losses."""

import functools
from collections.abc import Collection, Iterable, Sequence

from optim_transforms._routing.trace import gates, primitives
from optim_transforms._routing.trace.dataflow import Dataflow, Node, Operation, downstream, upstream
from optim_transforms._routing.trace.products import is_no_product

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
        return node in self.one_hot or node not in self.data or bool(gates.softmax_axes(node))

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
