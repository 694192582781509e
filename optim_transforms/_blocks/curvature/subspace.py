"""Turns a tree of parameters into the solvers' vector, and back."""

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks.curvature.vectors import Vector
from optim_transforms._core import dtypes, paths
from optim_transforms._core.types import PyTree
from optim_transforms._engine import complex_pairs, sharding


class Subspace:
    """The leaves that have a gradient, as one real vector. The others are held constant."""

    def __init__(self, gradients: PyTree) -> None:
        self._names = list(paths.named_leaves(gradients))
        self.dtype = dtypes.scalar_dtype(gradients)
        self.size = optax.tree.size(gradients)

    def take(self, tree: PyTree) -> Vector:
        named = paths.named_leaves(tree)
        return [jnp.asarray(complex_pairs.split(named[name]), self.dtype) for name in self._names]

    def put(self, vector: Vector, tree: PyTree) -> PyTree:
        named = paths.named_leaves(tree)

        def restore(name: str, array: jax.Array) -> jax.Array:
            joined = complex_pairs.join(array, named[name]).astype(dtypes.dtype_of(named[name]))
            return sharding.like(joined, named[name])

        pairs = zip(self._names, vector, strict=True)
        return paths.replace_leaves(tree, {name: restore(name, array) for name, array in pairs})
