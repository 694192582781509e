"""`trace_matrices`: each leaf's routing, from what the model does with it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.types import PyTree
from optim_transforms._routing import tables
from optim_transforms._routing.tables import Reading, Role, Routing
from optim_transforms._routing.trace.arrays import Arrays
from optim_transforms._routing.trace.dataflow import Dataflow
from optim_transforms._routing.trace.follow import Follower
from optim_transforms._routing.trace.layers import Layers
from optim_transforms._routing.trace.roles import Judge
from optim_transforms._routing.trace.views import View


def trace_matrices(
    function: Callable[..., Any], params: PyTree, *args: Any, overrides: Routing | None = None
) -> tables.Traced:
    """Reads from a model's forward pass which leaves Muon takes, and along which axes.

    The weight of a hidden matrix product or convolution is a matrix. Embedding tables, input and
    output layers, gains and biases go to the fallback. Names play no part, and nothing is computed.
    Pass the result as `matrices=`, and save it with each checkpoint: it decides the state's layout.

    Args:
        function: The model or its loss, called as `function(params, *args)`.
        params: The model's parameters, or their shapes. The optimizer may get any part of them.
        *args: The other arguments, or their shapes. Leaves that are neither pass untraced.
        overrides: Maps glob patterns over the paths to a `Matrix` or `None`. The first match wins.

    Returns:
        A dict with one entry for each leaf, as from `find_matrices`. `explain` shows the reason for
        each. Its attribute `roles` maps each path to `"hidden"`, `"input"`, `"output"`, `"table"`,
        `"vector"` or `"unused"`.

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
        >>> ot.trace_matrices(model, params, jnp.ones(3)).roles
        {'0': 'input', '1': 'hidden', '2': 'output'}
    """
    return trace(function, params, args, overrides)[0]


def trace(
    function: Callable[..., Any], params: PyTree, args: tuple[Any, ...], overrides: Routing | None
) -> tuple[tables.Traced, Judge]:
    """The result of `trace_matrices`, and the judge that knows the layers behind it."""
    checks.function("function", function, "(params, *args)")
    tables.check("overrides", overrides)
    leaves = paths.named_leaves(params)
    given = tables.overridden("overrides", overrides or {}, params)
    _refuse_untraceable({name: leaf for name, leaf in leaves.items() if name not in given})
    judge = _judge(function, params, args)
    verdicts = {name: judge.verdict(name, tables.rank(leaf)) for name, leaf in leaves.items()}
    results = {name: given.get(name, verdict.reading) for name, verdict in verdicts.items()}
    listing = "".join(
        f"\n  {paths.label(name)}, of shape {leaves[name].shape}, {fault}"
        for name, fault in results.items()
        if isinstance(fault, str)
    )
    if listing:
        raise ValueError(
            f"The forward pass does not show the axes of these parameters:{listing}\nGive each an "
            f"entry in overrides=: {tables.HOW_TO_OVERRIDE}"
        )
    roles: dict[str, Role] = {
        name: verdict.role if dtypes.is_floating(leaves[name]) else "unused"
        for name, verdict in verdicts.items()
    }
    left = {name for name, leaf in leaves.items() if name not in given and tables.rank(leaf) > 1}
    table = tables.Traced(
        {name: reading for name, reading in results.items() if isinstance(reading, Reading)},
        roles=roles,
        outer_layers={name: verdict.axes for name, verdict in verdicts.items() if verdict.axes},
        is_by_hand=bool(overrides) and not left,
        names_a_vector=any(map(tables.is_vector, leaves.values())),
    )
    return table, judge


def _refuse_untraceable(leaves: Mapping[str, object]) -> None:
    names = [name for name, leaf in leaves.items() if tables.rank(leaf) > 1 and not _is_array(leaf)]
    if names:
        raise ValueError(
            f"trace_matrices cannot follow {paths.some(names, 3)}, since a "
            f"{type(leaves[names[0]]).__name__} is no array. Pass a tree of plain arrays with the "
            "same paths. With NNX, trace a model that is built outside var_defaults(hijax=True)."
        )


def _judge(function: Callable[..., Any], params: PyTree, args: tuple[Any, ...]) -> Judge:
    leaves = {name: leaf for name, leaf in paths.named_leaves(params).items() if _is_array(leaf)}
    others, structure = jax.tree.flatten(args)
    traced = {at: leaf for at, leaf in enumerate(others) if _is_array(leaf)}

    def flat(own: list[jax.Array], rest: dict[int, jax.Array]) -> list[jax.Array]:
        result = function(
            paths.replace_leaves(params, dict(zip(leaves, own, strict=True))),
            *jax.tree.unflatten(structure, [rest.get(at, x) for at, x in enumerate(others)]),
        )
        return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]

    values = [
        jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Ref) else x
        for x in leaves.values()
    ]
    flow = Dataflow(jax.make_jaxpr(flat)(values, traced))
    nodes = dict(zip(leaves, flow.arguments, strict=False))
    arrays = Arrays(flow, list(nodes.values()))
    follower = Follower(arrays)
    uses = [use for name, x in nodes.items() for use in follower.uses(x, View.of(name, x.shape))]
    return Judge(arrays, Layers(arrays, uses))


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Ref)
