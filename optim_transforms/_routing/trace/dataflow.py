"""A traced function as one flat graph, with its calls, branches and loops opened.

A loop is a cycle in the graph. So each question about it is one search, however deep loops nest.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend import core

# The operations that stand for the edges of control flow.
PASS, CONTROL, SCAN_IN, SCAN_OUT, RETURN = "<pass>", "<control>", "<in>", "<out>", "<return>"

# These run their one inner program on their operands as they are.
_CALLS = {
    *("jit", "pjit", "call", "closed_call", "core_call", "eval_jaxpr", "composite"),
    *("remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
    "custom_partitioning",
}
# These write to the mutable array that is their first operand.
_WRITES = {"swap", "addupdate"}


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An array, with the operations that write it and those that read it."""

    shape: tuple[int, ...]
    writers: list["Operation"] = dataclasses.field(default_factory=list)
    readers: list["Operation"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    """One primitive. `order` counts the operations before it."""

    order: int
    name: str
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    params: Mapping[str, Any]


class Dataflow:
    """The graph of a jaxpr.

    Attributes:
        arguments: The function's own.
        constants: The arrays that it closes over.
        operations: In the order in which they first run.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.arguments = [_node(var) for var in _opened(jaxpr).invars]
        self.constants: list[Node] = []
        self.operations: list[Operation] = []
        self._add(RETURN, self._inline(jaxpr, self.arguments), [])

    def _add(
        self, name: str, inputs: Sequence[Node], outputs: Sequence[Node], params: Any = None
    ) -> None:
        operation = Operation(len(self.operations), name, inputs, outputs, params or {})
        self.operations.append(operation)
        for node in inputs:
            node.readers.append(operation)
        for node in outputs:
            node.writers.append(operation)

    def _link(
        self, sources: Sequence[Node], targets: Sequence[Node], name: str = PASS, **params: Any
    ) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._add(name, [source], [target], params)

    def _inline(self, jaxpr: Any, arguments: Sequence[Node]) -> list[Node]:
        """Adds the operations of one call, and returns its results."""
        jaxpr = _opened(jaxpr)
        constants = [_node(var) for var in jaxpr.constvars]
        self.constants += constants
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Node:
            if not isinstance(atom, core.Literal):
                return nodes[atom]
            if (node := _node(atom)).shape:
                self.constants.append(node)
            return node

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, inputs: list[Node]) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            (program,) = filter(_is_program, params.values())
            return self._inline(program, inputs)
        outputs = [_node(var) for var in equation.outvars]
        if name == "scan":
            self._scan(params, inputs, outputs)
        elif name == "while":
            self._while(params, inputs, outputs)
        elif name == "cond":
            self._add(CONTROL, inputs[:1], outputs)
            for branch in params["branches"]:
                self._link(self._inline(branch, inputs[1:]), outputs)
        elif name == "shard_map":
            self._link(inputs, shards := [_node(var) for var in _opened(params["jaxpr"]).invars])
            self._link(self._inline(params["jaxpr"], shards), outputs)
        elif name in ("optimization_barrier", "device_put"):
            self._link(inputs, outputs)
        elif name == "random_bits":
            pass  # Noise is no input of the model, though its key may be.
        else:
            self._add(name, inputs, outputs + inputs[:1] if name in _WRITES else outputs, params)
        return outputs

    def _scan(self, params: Mapping[str, Any], inputs: list[Node], outputs: list[Node]) -> None:
        body, loop = _opened(params["jaxpr"]), len(self.operations)
        inner = [_node(var) for var in body.invars]
        # The operands are constants, carries and stacks, and only a stack loses an axis.
        whole = sum(len(a.shape) == len(b.shape) for a, b in zip(inputs, inner, strict=True))
        pairs = zip(outputs, map(_node, body.outvars), strict=True)
        carried = sum(len(a.shape) == len(b.shape) for a, b in pairs)
        carry = inner[whole - carried : whole]
        self._link(inputs[whole - carried : whole], carry)
        self._link(inputs[whole:], inner[whole:], SCAN_IN, loop=loop)
        results = self._inline(body, inputs[: whole - carried] + inner[whole - carried :])
        if params["length"] != 1:
            self._link(results[:carried], carry)
        self._link(results[:carried], outputs[:carried])
        self._link(results[carried:], outputs[carried:], SCAN_OUT, loop=loop)

    def _while(self, params: Mapping[str, Any], inputs: list[Node], outputs: list[Node]) -> None:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        self._link(inputs[second:], carry := [Node(node.shape) for node in outputs])
        self._add(CONTROL, self._inline(params["cond_jaxpr"], inputs[:first] + carry), outputs)
        self._link(self._inline(params["body_jaxpr"], inputs[first:second] + carry), carry)
        self._link(carry, outputs)


def downstream(
    nodes: Iterable[Node], through: Callable[[Operation], bool] = lambda _: True
) -> set[Node]:
    """`nodes`, and all that depend on them."""
    return _closure(nodes, lambda n: (x for op in n.readers if through(op) for x in op.outputs))


def upstream(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that they depend on."""
    return _closure(nodes, lambda node: (x for op in node.writers for x in op.inputs))


def _closure(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    pending = list(found := set(nodes))
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def _node(atom: Any) -> Node:
    return Node(getattr(atom.aval, "shape", ()))  # a token has none


def _is_program(value: Any) -> bool:
    return hasattr(value, "eqns")


def _opened(program: Any) -> Any:
    return getattr(program, "jaxpr", program)
