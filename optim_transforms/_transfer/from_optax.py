"""Rewrites the states of Optax that keep our quantities in another form."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib

from optim_transforms._core import dtypes, paths, states
from optim_transforms._core.types import PyTree
from optim_transforms._optimizers.adafactor import factored_axes


def convert_stages(state: Any, params: PyTree, kinds: Collection[str]) -> Any:
    """`state`, with our form of each stage for which the new state's classes, `kinds`, have it."""
    named = paths.named_leaves(params)
    wanted = {
        theirs: function
        for theirs, (ours, function) in _FORMS.items()
        if ours.__name__ in kinds and theirs.__name__ not in kinds
    }

    def is_adafactor(node: Any) -> bool:
        is_chain = optax.FactoredState in wanted and type(node) is tuple
        return is_chain and any(isinstance(stage, optax.FactoredState) for stage in node)

    def rewrite(node: Any) -> Any:
        if is_adafactor(node):
            return tuple(_momentum(x) if isinstance(x, optax.EmaState) else visit(x) for x in node)
        return wanted[type(node)](node, named) if type(node) in wanted else node

    def visit(tree: Any) -> Any:
        return jax.tree.map(rewrite, tree, is_leaf=lambda x: type(x) in wanted or is_adafactor(x))

    return visit(state) if wanted else state


def _lion(old: Any, params: dict[str, Any]) -> Any:
    return states.LionState(old.count, old.mu)


def _factored(old: Any, params: dict[str, Any]) -> Any:
    """Optax drops the axis of each mean, and keeps one zero for a buffer that a leaf has not."""
    theirs = {field: paths.named_leaves(getattr(old, field)) for field in ("v_row", "v_col", "v")}
    ours = {field: dict(named) for field, named in theirs.items()}
    for name in theirs["v"]:
        shape = jnp.shape(params.get(name, theirs["v"][name]))
        is_whole = jnp.shape(theirs["v"][name]) == shape
        for field in ("v_row", "v_col") if is_whole else ("v",):
            ours[field][name] = None
        if is_whole or len(shape) < 2:
            continue
        # Its sort is not stable, so it may name two equal axes in the other order.
        fields = {axis: field for field, axis in factored_axes(shape, 0).items()}
        for field, axis in zip(("v_col", "v_row"), np.argsort(shape)[-2:], strict=True):
            if axis not in fields:
                raise ValueError(
                    f"Optax has factored {paths.label(name)}, of shape {shape}, along axis {axis}, "
                    "and adafactor takes the later of equal axes. Start afresh with tx.init."
                )
            ours[fields[axis]][name] = jnp.expand_dims(theirs[field][name], axis)
    trees = {field: paths.replace_leaves(getattr(old, field), ours[field]) for field in ours}
    return states.FactoredMomentState(old.count, **trees)


def _momentum(old: Any) -> Any:
    """Optax averages Adafactor's steps before it gives them their minus sign."""
    steps = jax.tree.map(jnp.negative, old.ema)
    return states.AfterRateState((states.FirstMomentState(old.count, steps),))


def _schedule_free(old: Any, params: dict[str, Any]) -> Any:
    """Optax keeps z, and counts from 1. With y = β₁x + (1-β₁) z, the gap z - x is (z - y)/β₁."""
    b1, count = (np.asarray(paths.unboxed(x)) for x in (old.b1, old.step_count))

    def gap(name: str, z: Any) -> Any:
        if name not in params or jnp.shape(params[name]) != jnp.shape(z):
            return z  # The transfer refuses it by name, unless it is discarded.
        working = dtypes.working_dtype(z, params[name])
        return (jnp.asarray(z, working) - jnp.asarray(params[name], working)) / float(b1)

    gaps = paths.replace_leaves(old.z, {n: gap(n, z) for n, z in paths.named_leaves(old.z).items()})
    ours = states.GapState(count - 1, gaps, old.max_lr, old.weight_sum, jnp.asarray(float(b1) - 1))
    return old.base_optimizer_state, states.AfterRateState((ours,))


_FORMS: dict[type, tuple[type, Callable[[Any, dict[str, Any]], Any]]] = {
    optax.ScaleByLionState: (states.LionState, _lion),
    optax.FactoredState: (states.FactoredMomentState, _factored),
    optax.contrib.ScheduleFreeState: (states.GapState, _schedule_free),
}
