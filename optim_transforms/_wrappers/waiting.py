"""Both branches of a `cond` around a transformation must give the same types."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import dtypes, paths
from optim_transforms._core.types import PyTree
from optim_transforms._engine import sharding


def zeros(outputs: PyTree, params: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Zeros by name, with the dtypes of `outputs`, which may be shapes, and sharded as `params`."""
    named = paths.named_leaves(outputs)
    return {name: sharding.full_like(params[name], 0, like.dtype) for name, like in named.items()}


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` with the floating dtypes of `like`. Optax's buffers take that of the gradients."""
    return jax.tree.map(
        lambda x, y: jnp.asarray(x, dtypes.dtype_of(y)) if dtypes.is_floating(x) else x, tree, like
    )
