"""Finds the axes along which a softmax shares a token among experts."""

from optim_transforms._routing.trace import primitives, products
from optim_transforms._routing.trace.dataflow import Node, Operation, upstream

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
    ours = products.positions(operation, position).summed
    theirs = products.positions(operation, 1 - position).summed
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
            _, free, batch = products.positions(operation, position)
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
        return not products.positions(operation, 0).summed
    return operation.name == "mul"


def _moved_from(node: Node) -> list[Operation]:
    moved = upstream([node], lambda operation: operation.name in primitives.MOVES)
    return [operation for each in moved for operation in each.writers]
