"""Checks the bounds of a fit, and lays them out like its parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import dtypes, paths
from optim_transforms._core.types import PyTree


def like_params(bounds: Any, params: PyTree) -> tuple[PyTree, PyTree]:
    """The lower and the upper bound, each with an array in the shape of each floating leaf."""
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError(f"bounds must be a pair (lower, upper), got {bounds!r}")
    lower = _by_name("lower", bounds[0], params, -np.inf)
    upper = _by_name("upper", bounds[1], params, np.inf)
    for name in lower:
        pair = lower[name], upper[name]
        if all(isinstance(x, np.ndarray) for x in pair) and not np.all(pair[0] <= pair[1]):
            raise ValueError(
                f"The bounds of {paths.label(name)} cross, or are NaN: the lower is {pair[0]}, "
                f"and the upper is {pair[1]}."
            )
    return paths.replace_leaves(params, lower), paths.replace_leaves(params, upper)


def _by_name(side: str, bound: Any, params: PyTree, missing: float) -> dict[str, Any]:
    names, leaves, structure = paths.flatten_with_names(params)
    if bound is None or (jax.tree_util.all_leaves([bound]) and not np.ndim(bound)):
        entries = [bound] * len(names)
    else:
        # Beside a list of parameters, an array of bounds has an entry for each.
        is_listed = (
            type(params) in (list, tuple) and np.iterable(bound) and not isinstance(bound, dict)
        )
        try:
            entries = structure.flatten_up_to(type(params)(bound) if is_listed else bound)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The {side} of the bounds must be a number, or a tree like params: {error}"
            ) from None

    def broadcast(name: str, leaf: Any, entry: Any) -> Any:
        if dtypes.is_complex(leaf):
            raise ValueError(f"{paths.label(name)} is complex, so it cannot have bounds.")
        xp = jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(entry)) else np
        try:
            array = xp.asarray(missing if entry is None else entry, float)
            return xp.broadcast_to(array, jnp.shape(leaf))
        except (ValueError, TypeError):
            raise ValueError(
                f"The {side} of the bounds does not fit {paths.label(name)}, whose shape is "
                f"{jnp.shape(leaf)}: got {entry!r}"
            ) from None

    triples = zip(names, leaves, entries, strict=True)
    return {name: broadcast(name, x, entry) for name, x, entry in triples if dtypes.is_floating(x)}
