"""Writes shardings into the Flax boxes of a state, from which NNX and trainers shard it again."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from optim_transforms._core import paths
from optim_transforms._core.types import PyTree

# What would overrule or translate the mesh axes that we write into an NNX variable.
_OVERRULING = ("optimizer_sharding", "sharding_rules")


def annotated(state: PyTree, shardings: Sequence[Sharding | None]) -> PyTree:
    """`state`, where the box of each array says which of `shardings` it has, if it has one."""

    def annotate(box: Any, sharding: Sharding | None) -> Any:
        if not isinstance(sharding, NamedSharding):
            return box
        if hasattr(box, "from_metadata"):
            return _nnx_variable(box, sharding)
        # Linen's box of logical names has `rules`, and would take a mesh axis for "replicated".
        if hasattr(box, "names") and not hasattr(box, "rules"):
            return box.replace(names=tuple(sharding.spec))
        return box

    return _map_boxes(annotate, state, shardings)


def boxed_like(state: PyTree, owners: Sequence[str | None], gradients: PyTree) -> PyTree:
    """Undoes `annotated`, since Optax maps over buffers and gradients only if their boxes agree."""
    nodes = jax.tree.leaves(gradients, is_leaf=paths.is_box)
    nodes = [node for node in nodes if jax.tree.leaves(node)]
    by_name = dict(zip(paths.named_leaves(gradients), nodes, strict=True))

    def rebox(box: Any, owner: str | None) -> Any:
        if owner not in by_name or not paths.is_box(by_name[owner]):
            return box
        return jax.tree.unflatten(jax.tree.structure(by_name[owner]), jax.tree.leaves(box))

    return _map_boxes(rebox, state, owners)


def _map_boxes(function: Callable[[Any, Any], Any], state: PyTree, values: Sequence[Any]) -> PyTree:
    """Calls `function` on each box that holds an array. `values` has an entry for each array."""
    remaining = iter(values)

    def visit(node: Any) -> Any:
        own = [next(remaining) for _ in jax.tree.leaves(node)]
        return function(node, *own) if own and paths.is_box(node) else node

    return jax.tree.map(visit, state, is_leaf=paths.is_box)


def _nnx_variable(variable: Any, sharding: NamedSharding) -> Any:
    metadata = {key: x for key, x in variable.get_metadata().items() if key not in _OVERRULING}
    version = tuple(map(int, re.findall(r"\d+", sys.modules["flax"].__version__)))
    metadata["out_sharding" if version >= (0, 12, 4) else "sharding_names"] = sharding.spec
    # The array is in place. Flax's own placing needs `set_mesh`, and would undo an offload.
    metadata["eager_sharding"] = False
    return variable.from_metadata(paths.unboxed(variable), metadata)
