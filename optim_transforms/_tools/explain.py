"""Finds what a transformation keeps for each parameter, from shapes alone."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._tools import anatomy, hazards
from optim_transforms._tools.explanation import Explanation, Row


def explain(tx: AnyTransformation, params: PyTree) -> Explanation:
    """Lists each parameter's buffers and their size, and Muon's routing where it applies.

    It allocates nothing, so it works on the shapes of a model that does not fit in memory. It
    warns of half-precision parameters that no rounding wrapper covers, of a stage that follows
    such a wrapper, and of an optimizer that is nested in `make_optimizer`.

    Args:
        tx: Any transformation.
        params: The parameters, or a tree of `jax.ShapeDtypeStruct`.

    Examples:
        >>> print(ot.explain(ot.adam(1e-3), {"w": jax.ShapeDtypeStruct((1000, 500), "float32")}))
        parameter  shape        dtype    buffers                  state
        w          (1000, 500)  float32  mu float32, nu float32  4.0 MB
        Shared: 36 B in count, last_rate, step (5), weight (2).
        Total: 4.0 MB of state for 500,000 parameters.
    """
    checks.transformation("tx", tx)
    return anatomy.trace_init(tx, params, lambda root: _explanation(root, params))


def _explanation(root: anatomy.Node, params: PyTree) -> Explanation:
    arrays = anatomy.named_arrays(params)
    buffers, shared = collections.defaultdict(list), []
    routing: dict[str, Any] = {}
    for node in root.walk():
        # A block inside `route` sees only the matrices, so the outermost routing is the true one.
        routing = {**(node.notes.routing or {}), **routing}
        shared += [(field, _bytes(value)) for field, value in node.shared.items()]
        for field, named in node.buffers.items():
            for name, buffer in named.items():
                if (owner := _owner(name, arrays)) is None:
                    shared.append((f"{field}/{name}", _bytes(buffer)))
                else:
                    buffers[owner].append((field, buffer))
    rows = tuple(
        Row(
            path=name,
            shape=jnp.shape(param),
            dtype=str(dtypes.dtype_of(param)),
            buffers=tuple(
                (field, str(jnp.asarray(buffer).dtype)) for field, buffer in buffers[name]
            ),
            bytes=_bytes([buffer for _, buffer in buffers[name]]),
            routing=(routing[name] or "fallback") if name in routing else None,
        )
        for name, param in arrays.items()
    )
    return Explanation(rows, tuple(shared), _bytes(root.value), tuple(hazards.find(root, arrays)))


def _owner(name: str, params: dict[str, Any]) -> str | None:
    """The parameter that a buffer belongs to. One buffer may be a tree of arrays."""
    return next((prefix for prefix in paths.prefixes(name) if prefix in params), None)


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in map(jnp.asarray, jax.tree.leaves(tree)))
