"""Finds what a transformation keeps for each parameter, from shapes alone."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import checks, dtypes, init_context, leaves, paths
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._tools import anatomy
from optim_transforms._tools.explanation import Explanation, Row


def explain(tx: AnyTransformation, params: PyTree) -> Explanation:
    """Lists each parameter's buffers and their size, and Muon's routing where it applies.

    It allocates nothing, so it works on the shapes of a model that does not fit in memory. It
    warns of half-precision parameters that no rounding wrapper covers.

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
    arrays = leaves.named_arrays(params)
    with init_context.listening() as facts:
        state = jax.eval_shape(lambda some: tx.init(paths.replace_leaves(params, some)), arrays)

    buffers, shared = collections.defaultdict(list), []
    for node in anatomy.dissect(state, params).walk():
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
            buffers=tuple((field, str(buffer.dtype)) for field, buffer in buffers[name]),
            bytes=_bytes([buffer for _, buffer in buffers[name]]),
            routing=(facts["routing"][name] or "fallback") if name in facts["routing"] else None,
        )
        for name, param in arrays.items()
    )
    if other := _bytes(state) - sum(row.bytes for row in rows) - sum(size for _, size in shared):
        shared.append(("other arrays", other))
    exposed = [n for n, p in arrays.items() if dtypes.is_half(p) and n not in facts["rounding"]]
    return Explanation(rows, tuple(shared), _bytes(state), _rounding_warning(exposed))


def _owner(name: str, params: dict[str, Any]) -> str | None:
    """The parameter that a buffer belongs to. One buffer may be a tree of arrays."""
    return next((prefix for prefix in paths.prefixes(name) if prefix in params), None)


def _rounding_warning(exposed: list[str]) -> tuple[str, ...]:
    if not exposed:
        return ()
    others = f" and {len(exposed) - 1} more" if len(exposed) > 1 else ""
    return (
        f"Warning: half precision will round away small updates of {paths.label(exposed[0])}"
        f"{others}. Wrap the optimizer in compensated or stochastically_rounded.",
    )


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
