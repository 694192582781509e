"""`trace_matrices`: each leaf's routing, from what the model does with it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks, paths
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import PyTree
from optim_transforms._routing import tables
from optim_transforms._routing.tables import Reading, Routing
from optim_transforms._routing.trace import dataflow
from optim_transforms._routing.trace.follow import Follower
from optim_transforms._routing.trace.layers import Layers, Product, Record
from optim_transforms._routing.trace.views import Shape, View


def trace_matrices(
    function: Callable[..., Any], params: PyTree, *args: Any, overrides: Routing | None = None
) -> dict[str, Matrix | None]:
    """Reads from a model's forward pass which leaves Muon takes, and along which axes.

    The weight of a hidden matrix product or convolution is a matrix. Embedding tables, input and
    output layers, gains and biases go to the fallback. Names play no part, and nothing is computed.
    Pass the result as `matrices=`, and save it with each checkpoint: it decides the state's layout.

    Args:
        function: The model or its loss, called as `function(params, *args)`.
        params: The tree that the optimizer will get, or its shapes.
        *args: The other arguments, or their shapes. Leaves that are neither pass untraced.
        overrides: Maps glob patterns over the paths to a `Matrix` or `None`. The first match wins.

    Returns:
        One entry for each leaf, as from `find_matrices`. `explain` shows the reason for each.

    Raises:
        ValueError: Some leaves cannot be read, and need `overrides`. The error lists them all.

    Examples:
        >>> def model(params, x):
        ...     for weight in params:
        ...         x = jnp.tanh(weight @ x)
        ...     return x
        >>> params = [jnp.ones((8, 3)), jnp.ones((6, 8)), jnp.ones((2, 6))]
        >>> ot.trace_matrices(model, params, jnp.ones(3))
        {'0': None, '1': Matrix(inputs=(1,), outputs=(0,), blocks=1), '2': None}
    """
    checks.function("function", function, "(params, *args)")
    tables.check("overrides", overrides)
    leaves, given = paths.named_leaves(params), tables.given("overrides", overrides or {}, params)
    arrays = {name: leaf for name, leaf in leaves.items() if _is_array(leaf)}
    layers = _layers(function, params, args, arrays)
    reached = dataflow.downstream(node for layer in layers.operations for node in layer.outputs)
    reaching = dataflow.upstream(node for layer in layers.operations for node in layer.inputs)

    def read(record: Record, shape: Shape) -> Reading | str:
        """The reading of a leaf, or why there is none."""
        if len(shape) < 2:
            return Reading(None, "a vector" if shape else "a scalar")
        if record.is_table:
            return Reading(None, "a table")
        if record.unreadable:
            return " and ".join(dict.fromkeys(record.unreadable))
        if not record.products:
            return Reading(None, record.lesser) if record.lesser else tables.UNUSED
        first = record.products[0]
        for other in record.products:
            if _sides(other, shape) != _sides(first, shape):
                return (
                    f"is read as {_matrix(first)} by one product, and {_matrix(other)} by another"
                )
        operations = [product.operation for product in record.products]
        if all(reaching.isdisjoint(operation.outputs) for operation in operations):
            return Reading(None, "an output layer")
        if all(reached.isdisjoint(operation.inputs) for operation in operations):
            return Reading(None, "an input layer")
        kind = "convolution" if first.operation.name.startswith("conv") else "matrix product"
        return Reading(_matrix(first), f"a hidden {kind}")

    results = {n: given.get(n) or read(layers.records[n], jnp.shape(x)) for n, x in leaves.items()}
    if unread := {name: fault for name, fault in results.items() if isinstance(fault, str)}:
        listing = "".join(
            f"\n  {paths.label(name)}, of shape {leaves[name].shape}, {fault}"
            for name, fault in unread.items()
        )
        raise ValueError(
            f"The forward pass does not show the axes of these parameters:{listing}\nGive each an "
            f"entry in overrides=: {tables.HOW_TO_OVERRIDE}"
        )
    return tables.Traced(
        {n: reading for n, reading in results.items() if isinstance(reading, Reading)}
    )


def _layers(
    function: Callable[..., Any], params: PyTree, args: tuple[Any, ...], arrays: dict[str, Any]
) -> Layers:
    others, structure = jax.tree.flatten(args)
    traced = {at: leaf for at, leaf in enumerate(others) if _is_array(leaf)}

    def flat(own: list[Any], rest: dict[int, Any]) -> list[Any]:
        result = function(
            paths.replace_leaves(params, dict(zip(arrays, own, strict=True))),
            *jax.tree.unflatten(structure, [rest.get(at, x) for at, x in enumerate(others)]),
        )
        return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]

    values = [
        jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Ref) else x
        for x in arrays.values()
    ]
    flow = dataflow.Dataflow(jax.make_jaxpr(flat)(values, traced))
    nodes = dict(zip(arrays, flow.arguments, strict=False))
    follower = Follower(flow, list(nodes.values()))
    return Layers([use for n, x in nodes.items() for use in follower.uses(x, View.of(n, x.shape))])


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Ref)


def _matrix(product: Product) -> Matrix:
    return Matrix(tuple(sorted(product.inputs)), tuple(sorted(product.outputs)))


def _sides(product: Product, shape: Shape) -> set[frozenset[int]]:
    """The two sets of long axes, whichever of them is the input."""
    sides = product.inputs, product.outputs
    return {frozenset(axis for axis in side if shape[axis] > 1) for side in sides}
