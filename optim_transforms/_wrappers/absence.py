"""Shows an optimizer some of the leaves, and finds the leaves that `grouped` has frozen."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, paths, states
from optim_transforms._core.paths import Absent
from optim_transforms._core.types import PyTree

# These hand the output of their inner transformation on, and its zeros stay zeros.
_TRANSPARENT = (
    states.AccumulateState,
    states.WeightedAccumulateState,
    states.AveragedState,
    states.CompensatedState,
    states.MonitoredState,
    states.StochasticRoundingState,
    optax.ApplyIfFiniteState,
)


def stand_ins(params: dict[str, Any], present: Collection[str]) -> dict[str, Absent | None]:
    """What an optimizer is shown in place of each of `params` that is not `present`."""

    def stand_in(leaf: Any) -> Absent | None:
        # Equinox filters its Python values out for `init`, and may leave them in for `update`.
        if not hasattr(leaf, "shape"):
            return None
        return Absent.tree_unflatten((jnp.shape(leaf), dtypes.is_floating(leaf)))

    return {name: stand_in(leaf) for name, leaf in params.items() if name not in present}


def to_stored(state: Any) -> Any:
    """`state` with a plain `MaskedNode` for each `Absent`, since loaders know only that."""
    return jax.tree.map(
        lambda x: optax.MaskedNode() if _is_absent(x) else x, state, is_leaf=_is_absent
    )


def from_stored(state: Any, init: Callable[[], Any]) -> Any:
    """Undoes `to_stored`, for Optax maps over a state and the gradients together.

    An inner `optax.masked` leaves plain nodes of its own, so only `init` knows which to replace.
    """
    template = dict(jax.tree.leaves_with_path(jax.eval_shape(init), is_leaf=_is_absent))
    return jax.tree.map_with_path(
        lambda path, x: template[path] if _is_masked(x) and _is_absent(template.get(path)) else x,
        state,
        is_leaf=_is_masked,
    )


def frozen(state: Any, params: PyTree) -> set[str]:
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


def _trained(state: Any) -> set[str] | None:
    while isinstance(state, _TRANSPARENT):
        state = state.inner_state
    if not isinstance(state, states.GroupedState):
        return None
    nested = ((group, _trained(group.inner_state)) for group in state.groups)
    return set().union(*(members(group) if inner is None else inner for group, inner in nested))


def _is_absent(node: Any) -> bool:
    return isinstance(node, Absent)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
