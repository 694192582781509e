"""Complex leaves as pairs of real numbers, for methods that are defined on real ones."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core.dtypes import is_complex
from optim_transforms._core.types import PyTree


def split(tree: PyTree) -> PyTree:
    """Gives each complex leaf a last axis that holds its real and its imaginary part."""
    return jax.tree.map(lambda x: jnp.stack([x.real, x.imag], -1) if is_complex(x) else x, tree)


def join(pairs: PyTree, original: PyTree) -> PyTree:
    """Undoes `split(original)`, keeping each `None` of `pairs`."""

    def join_leaf(pair: Any, like: Any) -> Any:
        if pair is None or not is_complex(like):
            return pair
        return jax.lax.complex(pair[..., 0], pair[..., 1])

    return jax.tree.map(join_leaf, pairs, original, is_leaf=lambda node: node is None)
