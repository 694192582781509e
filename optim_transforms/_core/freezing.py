"""All that other code knows of `grouped`: the leaves that it hides, and those that it freezes."""

import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, nesting, paths, states
from optim_transforms._core.lookalike import lookalike
from optim_transforms._core.paths import is_masked, name_of, with_paths
from optim_transforms._core.types import PyTree

# These hand the output of their inner transformation on, and its zeros stay zeros.
_HANDING_ON: tuple[Any, ...] = (*nesting.WRAPPERS, optax.ApplyIfFiniteState)


def placeholders(params: dict[str, Any], present: Collection[str]) -> dict[str, Any]:
    """What an optimizer is shown in place of each of `params` that is not `present`.

    It is an `optax.MaskedNode`, so every transformation skips it. But it still tells the leaf's
    shape, by which Muon reads the leaves around it, and a mask function may judge it.
    """

    def stand_in(leaf: Any) -> optax.MaskedNode | None:
        # Equinox filters its Python values out for `init`, and may leave them in for `update`.
        if not hasattr(leaf, "shape"):
            return None
        return _hidden(jnp.shape(leaf), dtypes.is_floating(leaf))

    return {name: stand_in(leaf) for name, leaf in params.items() if name not in present}


def hidden_leaves(tree: PyTree) -> dict[str, tuple[int, ...] | None]:
    """The shape of each hidden leaf by name, or `None` if it is not floating point."""
    absent = [(name_of(path), leaf) for path, leaf in with_paths(tree) if _is_hidden(leaf)]
    return {name: leaf.shape if leaf.is_floating else None for name, leaf in absent}


def whole_model(tree: PyTree) -> PyTree:
    """`tree` as the whole model: each hidden leaf becomes a `jax.ShapeDtypeStruct`."""

    def shown(node: PyTree) -> PyTree:
        if not _is_hidden(node):
            return node
        return jax.ShapeDtypeStruct(node.shape, "float32" if node.is_floating else "int32")

    return jax.tree.map(shown, tree, is_leaf=is_masked)


def to_stored(state: PyTree) -> PyTree:
    """`state` with a plain `MaskedNode` for each hidden leaf, since loaders know only that."""
    return jax.tree.map(
        lambda x: optax.MaskedNode() if _is_hidden(x) else x, state, is_leaf=_is_hidden
    )


def frozen_leaves(state: PyTree, params: PyTree) -> set[str]:
    """The leaves that a `grouped` freezes, if it is at the top of `state` or under wrappers."""
    trained = _trained(state)
    if trained is None:
        return set()
    return paths.floating_leaves(params).keys() - trained


def without_frozen(params: PyTree, state: PyTree) -> PyTree:
    """`params` with `None` for the `frozen_leaves`, for which a wrapper keeps no buffer."""
    frozen = frozen_leaves(state, params)
    return paths.replace_leaves(params, dict.fromkeys(frozen)) if frozen else params


def members(group: states.GroupState) -> set[str]:
    """The floating leaves of one of `grouped`'s groups."""
    return set(paths.named_leaves(group.factors))


def _trained(state: PyTree) -> set[str] | None:
    while not isinstance(state, states.GroupedState):
        if not isinstance(state, _HANDING_ON):
            return None
        state = state.inner_state
    trained: set[str] = set()
    for group in state.groups:
        inner = _trained(group.inner_state)
        trained |= members(group) if inner is None else inner
    return trained


@functools.cache
def _hidden(shape: tuple[int, ...], is_floating: bool) -> optax.MaskedNode:
    facts = {"shape": shape, "ndim": len(shape), "size": math.prod(shape)}
    return lookalike(optax.MaskedNode, is_floating=is_floating, **facts)()


def _is_hidden(node: PyTree) -> bool:
    return is_masked(node) and hasattr(node, "is_floating")
