"""Finds the additions to a residual stream, and the layers whose products they add."""

import functools
import math
from collections.abc import Iterable

from optim_transforms._routing.trace import primitives
from optim_transforms._routing.trace.arrays import Arrays
from optim_transforms._routing.trace.dataflow import (
    Filter,
    Node,
    Operation,
    is_forward,
    upstream,
    upstream_by_gradient,
)
from optim_transforms._routing.trace.layers import Layers

# A softmax or a sigmoid makes gates, which weigh what is added and are no part of it.
_GATING = {"exp", "logistic"}
# Besides scalings, these may lie on a skip connection. The last three narrow an image.
_SKIPPING = {*primitives.MOVES, *primitives.SUMS, "sub", "slice", "reduce_window_sum", "gather"}


class ResidualStream:
    """The residual additions of one function.

    In x + f(x), the skip connection x leads around the layers of the branch f. It may pass through
    one layer, as a ResNet's does where the width changes, if the branch is not linear.

    Attributes:
        additions: Those additions.
        added: The last layers of their branches.
    """

    def __init__(self, arrays: Arrays, layers: Layers) -> None:
        self._arrays = arrays
        self._layers = layers.operations
        self._inputs = {
            layer.operation: layer.use.other
            for record in layers.records.values()
            for layer in record.layers
            if layer.product or layer.fault
        }
        before_a_layer = upstream(self._inputs.values())
        self.additions: list[Operation] = []
        self.added: set[Operation] = set()
        for operation in arrays.operations:
            # A last subtraction compares the model's output with its input.
            is_inner_difference = operation.name == "sub" and operation.outputs[0] in before_a_layer
            is_sum = operation.name in primitives.SUMS or is_inner_difference
            if is_sum and arrays.data.issuperset(operation.inputs):
                # An addition of the embeddings to a later stream adds no layer that is new.
                new = self._added_by(operation) - self.added
                if new:
                    self.additions.append(operation)
                    self.added |= new

    def _added_by(self, addition: Operation) -> set[Operation]:
        def is_earlier(operation: Operation) -> bool:
            """The way back through a loop leads to another pass of it."""
            return operation.order < addition.order and is_forward(operation)

        for find in (self._around_identity, self._around_projection):
            for skip, branch in (addition.inputs, addition.inputs[::-1]):
                added = find(skip, branch, is_earlier)
                if added:
                    return added
        return set()

    def _around_identity(self, skip: Node, branch: Node, is_earlier: Filter) -> set[Operation]:
        stream = self._stream([skip], is_earlier)
        last = self._last_layers(branch, stream, is_earlier)
        return self._reading(stream, last, is_earlier)

    def _around_projection(self, skip: Node, branch: Node, is_earlier: Filter) -> set[Operation]:
        projections = self._last_layers(skip, set(), is_earlier)
        if len(projections) != 1:
            return set()
        stream = self._stream([self._inputs[projections.pop()]], is_earlier)

        def is_deep(layer: Operation) -> bool:
            """Whether a layer and a nonlinearity lie between the stream and this layer."""
            linear = self._stream([self._inputs[layer]], is_earlier)
            if any(writer in self._layers for node in linear for writer in node.writers):
                return False
            earlier = self._last_layers(self._inputs[layer], stream, is_earlier)
            return bool(self._reading(stream, earlier, is_earlier))

        return set(filter(is_deep, self._last_layers(branch, stream, is_earlier)))

    def _reading(
        self, stream: set[Node], layers: set[Operation], is_earlier: Filter
    ) -> set[Operation]:
        """Those of `layers` whose input depends on the stream."""
        starts = [min((writer.order for writer in node.writers), default=-1) for node in stream]
        start = min(starts, default=math.inf)

        def is_between(operation: Operation) -> bool:
            return operation.order > start and is_earlier(operation)

        return {layer for layer in layers if _reaches(self._inputs[layer], stream, is_between)}

    def _stream(self, nodes: Iterable[Node], is_earlier: Filter) -> set[Node]:
        """The data that comes to `nodes` by skip connections."""

        def skips(operation: Operation) -> bool:
            if not is_earlier(operation) or operation in self._layers:
                return False
            if operation.name in primitives.SCALINGS:
                return not self._arrays.activations.issuperset(operation.inputs)
            return operation.name in _SKIPPING

        return {x for x in upstream_by_gradient(nodes, skips) if x in self._arrays.data and x.shape}

    def _last_layers(self, branch: Node, stream: set[Node], is_earlier: Filter) -> set[Operation]:
        """The layers that lead to `branch` through no other. Those of gates count only if alone."""

        def leads_on(operation: Operation, ends: set[str]) -> bool:
            is_end = operation in self._layers or operation.name in ends
            return not is_end and is_earlier(operation) and stream.isdisjoint(operation.outputs)

        for ends in (_GATING, set()):
            nodes = upstream_by_gradient([branch], functools.partial(leads_on, ends=ends)) - stream
            last = {writer for node in nodes for writer in node.writers if writer in self._inputs}
            if last:
                return last
        return set()


def _reaches(node: Node, targets: set[Node], through: Filter) -> bool:
    """Whether `node` depends on one of `targets`. The nearest nodes are searched first."""
    seen = {node}
    front = {node}
    while front and targets.isdisjoint(front):
        writers = {writer for each in front for writer in each.writers if through(writer)}
        front = {operand for writer in writers for operand in writer.inputs} - seen
        seen |= front
    return bool(front)
