"""A traced function as one flat graph, with its calls, branches and loops opened.

A loop is a cycle in the graph. So each question about it is one search, however deep loops nest.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from optim_transforms._routing.trace import primitives
from optim_transforms._routing.trace.primitives import (
    BACKWARD,
    CONTROL,
    PASS,
    RETURN,
    SCAN_IN,
    SCAN_OUT,
)

Program: TypeAlias = "core.Jaxpr | core.ClosedJaxpr"
Atom: TypeAlias = "core.Var | core.Literal"


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An array, with the operations that write it and those that read it.

    `value` is that of an integer that the program spells out.
    """

    shape: tuple[int, ...]
    has_gradient: bool
    value: int | None = None
    writers: list["Operation"] = dataclasses.field(default_factory=list)
    readers: list["Operation"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    """One primitive.

    `order` counts the operations before it. `repeats` is the product of the lengths of the loops
    around it, and NaN if one of those is unknown.
    """

    order: int
    name: str
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    params: Mapping[str, Any]
    repeats: float

    def positions(self, node: Node) -> list[int]:
        """Where `node` is among the operands."""
        return [at for at, operand in enumerate(self.inputs) if operand is node]

    def others(self, position: int) -> list[Node]:
        """The operands but one."""
        return [operand for at, operand in enumerate(self.inputs) if at != position]


class Dataflow:
    """The graph of a jaxpr. The steps of a backward pass are not opened, and all have one name.

    Attributes:
        arguments: The function's own.
        constants: The arrays that it closes over.
        operations: In the order in which they first run.
    """

    def __init__(self, program: Program) -> None:
        # Under a custom derivative, a gradient may pass where the program shows none.
        self._custom_depth = 0
        self._loop_lengths: list[float] = []
        self.arguments = self._nodes(_opened(program).invars)
        self.constants: list[Node] = []
        self.operations: list[Operation] = []
        self._add(RETURN, self._inline(program, self.arguments), [])

    def _nodes(self, atoms: Iterable[Atom], *, stops_gradient: bool = False) -> list[Node]:
        nodes = []
        for atom in atoms:
            # A token has neither a shape nor a dtype.
            shape = getattr(atom.aval, "shape", ())
            is_floating = _is_floating(getattr(atom.aval, "dtype", float))
            has_gradient = self._custom_depth > 0 or (is_floating and not stops_gradient)
            node = Node(shape, has_gradient)
            if isinstance(atom, core.Literal) and not shape and not is_floating:
                node.value = int(atom.val)
            nodes.append(node)
        return nodes

    def _add(
        self,
        name: str,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        params: Mapping[str, Any] | None = None,
    ) -> None:
        operation = Operation(
            order=len(self.operations),
            name=name,
            inputs=inputs,
            outputs=outputs,
            params=params or {},
            repeats=math.prod(self._loop_lengths),
        )
        self.operations.append(operation)
        for node in dict.fromkeys(inputs):
            node.readers.append(operation)
        for node in outputs:
            node.writers.append(operation)

    def _link(
        self, sources: Sequence[Node], targets: Sequence[Node], name: str = PASS, **params: int
    ) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._add(name, [source], [target], params)

    def _inline(self, program: Program, arguments: Sequence[Node]) -> list[Node]:
        """Adds the operations of one call, and returns its results."""
        jaxpr = _opened(program)
        constants = self._nodes(jaxpr.constvars)
        self.constants += constants
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Atom) -> Node:
            if not isinstance(atom, core.Literal):
                return nodes[atom]
            (node,) = self._nodes([atom])
            if node.shape:
                self.constants.append(node)
            return node

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: core.JaxprEqn, inputs: list[Node]) -> list[Node]:
        name = equation.primitive.name
        params = equation.params
        is_backward = "transpose(jvp(" in str(equation.source_info.name_stack)
        if name in primitives.CALLS and not is_backward:
            return self._inline(_only_program(params), inputs)
        outputs = self._nodes(equation.outvars, stops_gradient=name in primitives.WITHOUT_GRADIENT)
        if is_backward:
            self._add(BACKWARD, inputs, outputs)
        elif name in primitives.CUSTOM_DERIVATIVES:
            self._custom(_only_program(params), inputs, outputs)
        elif name == "call_hi_primitive":
            self._high_level(equation, inputs, outputs)
        elif name == "scan":
            self._scan(params["jaxpr"], params["length"], inputs, outputs)
        elif name == "while":
            self._while(params, inputs, outputs)
        elif name == "cond":
            self._add(CONTROL, inputs[:1], outputs)
            for branch in params["branches"]:
                self._link(self._inline(branch, inputs[1:]), outputs)
        elif name == "shard_map":
            shards = self._nodes(_opened(params["jaxpr"]).invars)
            self._link(inputs, shards)
            self._link(self._inline(params["jaxpr"], shards), outputs)
        elif name in primitives.IDENTITIES or (
            name in primitives.READS and _takes_all(inputs, outputs, operands=1)
        ):
            self._link(inputs, outputs)
        elif name == "swap" and _takes_all(inputs, outputs, operands=2):
            self._link(inputs, [*outputs, inputs[0]])
        elif name in primitives.WRITES:
            self._add(name, inputs, [*outputs, inputs[0]], params)
        elif name not in primitives.IGNORED:
            self._add(name, inputs, outputs, params)
        return outputs

    def _custom(self, program: Program, inputs: list[Node], outputs: list[Node]) -> None:
        self._custom_depth += 1
        self._link(self._inline(program, inputs), outputs)
        self._custom_depth -= 1

    def _high_level(self, equation: core.JaxprEqn, inputs: list[Node], outputs: list[Node]) -> None:
        """Opens a primitive of `jax.experimental.hijax` by one level, which keeps its loops."""
        (primitive,) = equation.params.values()
        name = type(primitive).__name__
        if name == "Scan3":
            self._scan(primitive.jaxpr, primitive.length, inputs, outputs)
        elif name == "RematTraced":
            self._link(self._inline(primitive.jaxpr, inputs), outputs)
        elif not all(isinstance(atom.aval, jax.core.ShapedArray) for atom in equation.invars):
            self._add(name, inputs, outputs)
        else:
            arguments = jax.tree.unflatten(primitive.in_tree, range(len(inputs)))

            def expanded(*arrays: jax.Array) -> list[jax.Array]:
                operands = jax.tree.map(arrays.__getitem__, arguments)
                return jax.tree.leaves(primitive.expand(*operands))

            with equation.ctx.manager:
                program = jax.make_jaxpr(expanded)(*(atom.aval for atom in equation.invars))
            self._custom(program, inputs, outputs)

    def _scan(self, program: Program, length: int, inputs: list[Node], outputs: list[Node]) -> None:
        body = _opened(program)
        loop = len(self.operations)
        inner = self._nodes(body.invars)
        # The operands are constants, carries and stacks, and only a stack loses an axis.
        whole = _same_ranks(inputs, inner)
        carried = _same_ranks(outputs, self._nodes(body.outvars))
        carry = inner[whole - carried : whole]
        self._link(inputs[whole - carried : whole], carry)
        self._link(inputs[whole:], inner[whole:], SCAN_IN, loop=loop)
        results = self._loop(body, inputs[: whole - carried] + inner[whole - carried :], length)
        if length != 1:
            self._link(results[:carried], carry)
        self._link(results[:carried], outputs[:carried])
        self._link(results[carried:], outputs[carried:], SCAN_OUT, loop=loop)

    def _while(self, params: Mapping[str, Any], inputs: list[Node], outputs: list[Node]) -> None:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        carry = [Node(node.shape, node.has_gradient) for node in outputs]
        self._link(inputs[second:], carry)
        self._add(CONTROL, self._inline(params["cond_jaxpr"], inputs[:first] + carry), outputs)
        self._link(self._loop(params["body_jaxpr"], inputs[first:second] + carry, math.nan), carry)
        self._link(carry, outputs)

    def _loop(self, body: Program, arguments: Sequence[Node], length: float) -> list[Node]:
        self._loop_lengths.append(length)
        results = self._inline(body, arguments)
        self._loop_lengths.pop()
        return results


Filter: TypeAlias = Callable[[Operation], bool]


def is_forward(operation: Operation) -> bool:
    """Whether an operation is no step of a backward pass."""
    return operation.name != BACKWARD


def downstream(nodes: Iterable[Node], through: Filter = is_forward) -> set[Node]:
    """`nodes`, and all that depend on them."""
    return _closure(nodes, lambda n: (x for op in n.readers if through(op) for x in op.outputs))


def upstream(nodes: Iterable[Node], through: Filter = is_forward) -> set[Node]:
    """`nodes`, and all that they depend on."""
    return _closure(nodes, lambda n: (x for op in n.writers if through(op) for x in op.inputs))


def downstream_by_gradient(nodes: Iterable[Node], through: Filter = is_forward) -> set[Node]:
    """Like `downstream`, along the paths that carry a gradient."""

    def results(node: Node) -> list[Node]:
        return [x for op in filter(through, node.readers) for x in op.outputs if x.has_gradient]

    return _closure(nodes, results)


def upstream_by_gradient(nodes: Iterable[Node], through: Filter = is_forward) -> set[Node]:
    """Like `upstream`, along the paths that carry a gradient."""

    def operands(node: Node) -> list[Node]:
        return [x for op in filter(through, node.writers) for x in op.inputs if node.has_gradient]

    return _closure(nodes, operands)


def fixed_index(node: Node) -> int | None:
    """The value of an index that the program spells out, also after JAX has wrapped it around."""
    if len(node.writers) != 1:
        return node.value
    (operation,) = node.writers
    is_move = operation.name in ("convert_element_type", "broadcast_in_dim", "reshape")
    if not is_move and operation.name not in ("add", "lt", "select_n"):
        return None
    values = [value for value in map(fixed_index, operation.inputs) if value is not None]
    if len(values) < len(operation.inputs):
        return None
    if operation.name == "select_n":
        return values[1 + values[0]]
    return int(values[0] < values[1]) if operation.name == "lt" else sum(values)


def _closure(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(nodes)
    pending = list(found)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


@functools.cache
def _is_floating(dtype: jax.typing.DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, jnp.inexact)


def _takes_all(inputs: Sequence[Node], outputs: Sequence[Node], *, operands: int) -> bool:
    """Whether an operation on a mutable array has no index."""
    return len(inputs) == operands and len({node.shape for node in (*inputs, *outputs)}) == 1


def _same_ranks(outer: Sequence[Node], inner: Sequence[Node]) -> int:
    return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))


def _only_program(params: Mapping[str, Any]) -> Program:
    (program,) = (value for value in params.values() if hasattr(value, "eqns"))
    return program


def _opened(program: Program) -> core.Jaxpr:
    return program if isinstance(program, core.Jaxpr) else program.jaxpr
