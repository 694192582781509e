"""All that other code knows of `grouped`: the leaves that it hides, and those that it freezes."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, nesting, paths, states
from optim_transforms._core.paths import is_masked, name_of, with_paths
from optim_transforms._core.types import PyTree


class Hidden(optax.MaskedNode):
    """Stands for a leaf that `grouped` keeps from an optimizer.

    Like its base class it has no children, so every transformation skips it. But it still tells
    the leaf's shape, by which Muon reads the leaves around it.
    """

    shape: tuple[int, ...] = ()
    is_floating = False

    @property
    def ndim(self) -> int:
        """For a mask function that walks the tree by itself, as Flax's do."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """Likewise."""
        return math.prod(self.shape)


@functools.cache
def _hidden(shape: tuple[int, ...], is_floating: bool) -> Hidden:
    # The facts lie in the class, so JAX walks these nodes with no call into Python.
    return type("Hidden", (Hidden,), {"shape": shape, "is_floating": is_floating})()


def hidden_leaves(tree: PyTree) -> dict[str, tuple[int, ...] | None]:
    """The shape of each `Hidden` leaf by name, or `None` if it is not floating point."""
    absent = [(name_of(path), leaf) for path, leaf in with_paths(tree) if isinstance(leaf, Hidden)]
    return {name: leaf.shape if leaf.is_floating else None for name, leaf in absent}


def whole_model(tree: PyTree) -> PyTree:
    """`tree` as the whole model: each `Hidden` leaf becomes a `jax.ShapeDtypeStruct`."""

    def shown(node: Any) -> Any:
        if not isinstance(node, Hidden):
            return node
        return jax.ShapeDtypeStruct(node.shape, "float32" if node.is_floating else "int32")

    return jax.tree.map(shown, tree, is_leaf=is_masked)


def placeholders(params: dict[str, Any], present: Collection[str]) -> dict[str, Hidden | None]:
    """What an optimizer is shown in place of each of `params` that is not `present`."""

    def stand_in(leaf: Any) -> Hidden | None:
        # Equinox filters its Python values out for `init`, and may leave them in for `update`.
        if not hasattr(leaf, "shape"):
            return None
        return _hidden(jnp.shape(leaf), dtypes.is_floating(leaf))

    return {name: stand_in(leaf) for name, leaf in params.items() if name not in present}


def to_stored(state: Any) -> Any:
    """`state` with a plain `MaskedNode` for each `Hidden`, since loaders know only that."""
    return jax.tree.map(
        lambda x: optax.MaskedNode() if _is_hidden(x) else x, state, is_leaf=_is_hidden
    )


def from_stored(state: Any, init: Callable[[], Any]) -> Any:
    """Undoes `to_stored`, for Optax maps over a state and the gradients together.

    An inner `optax.masked` leaves plain nodes of its own, so only `init` knows which to replace.
    """
    template = dict(jax.tree.leaves_with_path(jax.eval_shape(init), is_leaf=_is_hidden))
    return jax.tree.map_with_path(
        lambda path, x: (
            template[path] if paths.is_masked(x) and _is_hidden(template.get(path)) else x
        ),
        state,
        is_leaf=paths.is_masked,
    )


def frozen_leaves(state: Any, params: PyTree) -> set[str]:
    """The leaves that a `grouped` freezes, if it is at the top of `state` or under wrappers."""
    if (trained := _trained(state)) is None:
        return set()
    return {n for n, p in paths.named_leaves(params).items() if dtypes.is_floating(p)} - trained


def without(tree: PyTree, names: Collection[str]) -> PyTree:
    """`tree` with `None` for the leaves in `names`."""
    return paths.replace_leaves(tree, dict.fromkeys(names)) if names else tree


def members(group: states.GroupState) -> set[str]:
    """The floating leaves of one of `grouped`'s groups."""
    return set(paths.named_leaves(group.factors))


def outermost_grouped(state: Any) -> states.GroupedState | None:
    """The state of a `grouped` that is at the top of `state` or under wrappers."""
    while not isinstance(state, states.GroupedState):
        # A wrapper hands the output of its inner transformation on, and its zeros stay zeros.
        if not (nesting.wrapper(state) or isinstance(state, optax.ApplyIfFiniteState)):
            return None
        state = state.inner_state
    return state


def _trained(state: Any) -> set[str] | None:
    if (grouped := outermost_grouped(state)) is None:
        return None
    nested = ((group, _trained(group.inner_state)) for group in grouped.groups)
    return set().union(*(members(group) if inner is None else inner for group, inner in nested))


def _is_hidden(node: Any) -> bool:
    return isinstance(node, Hidden)
