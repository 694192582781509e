"""Reads from a state the figures that a training loop logs."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import freezing, nesting, paths
from optim_transforms._core.states import (
    GroupedState,
    GroupState,
    GuardedState,
    MonitoredLeavesState,
    OptimizerState,
)
from optim_transforms._core.types import PyTree

FIGURES = ("gradient_norm", "update_norm", "param_norm", "lost_fraction")
LEAF_FIGURES = ("gradient_rms", "update_rms", "param_rms")
_GUARD_FIGURES = ("gradient_norm", "skipped_steps", "consecutive_skips")
_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)


def metrics(state: PyTree) -> dict[str, jax.Array]:
    """The figures of the last step, from any state of ours. Frozen leaves are left out of each figure.

    | Key | From | Value |
    |---|---|---|
    | `step` | any | The number of real steps taken |
    | `learning_rate` | any | That of the first optimizer inside, before any factor of `grouped`. It is left out if the state holds none. |
    | `fallback_learning_rate` | `fallback=` | That of Muon's or SOAP's fallback, if it is an optimizer of ours |
    | `gradient_norm` | `guarded`, `monitored` | The joint norm of the gradients that move their leaves, before clipping. A guard's is unscaled, and is that of a skipped step too. |
    | `update_norm` | `monitored` | The joint norm of the updates, before they are rounded |
    | `param_norm` | `monitored` | The joint norm of the parameters that the step started from |
    | `lost_fraction` | `monitored` | The share of the nonzero updates that rounding to their parameter's dtype erases |
    | `gradient_rms/<path>`, `update_rms/<path>`, `param_rms/<path>` | `per_leaf=True` | The root mean square of one leaf, or of each layer of a stack |
    | `skipped_steps`, `consecutive_skips` | `guarded` | The number of skipped steps, in all and since the last one that was taken |
    | `loss_scale` | `loss_scale=` | The factor for the next loss |

    Args:
        state: The optimizer's state.

    Raises:
        ValueError: The state holds none of ours, or several guards or monitors side by side.

    Examples:
        >>> tx, w = ot.monitored(optax.sgd(1e-3)), jnp.array([1.0, 0.0], jnp.bfloat16)
        >>> _, state = tx.update(jnp.ones_like(w), tx.init(w), w)
        >>> print(ot.metrics(state)["lost_fraction"])
        0.5
    """  # noqa: E501
    values: dict[str, Any] = {"step": _real_steps(state)} | _rates(state)
    records = _copies("monitored", nesting.MONITORS, state)
    if records:
        values |= {name: getattr(records[0], name) for name in FIGURES}
    for record in records:
        if not isinstance(record, MonitoredLeavesState):
            continue
        for field in LEAF_FIGURES:
            by_leaf = paths.named_leaves(getattr(record, field))
            values |= {f"{field}/{name}": figure for name, figure in by_leaf.items()}
    guards = _copies("guarded", GuardedState, state)
    if guards:
        guard = guards[0]
        values |= {name: getattr(guard, name) for name in _GUARD_FIGURES}
        if guard.scaling is not None:
            values["loss_scale"] = guard.scaling.loss_scale
    return {name: paths.unboxed(value) for name, value in values.items() if value is not None}


def _nest(state: PyTree) -> Iterator[list[PyTree]]:
    """The wrappers that are nested directly in `state`, with a copy for each group around one."""
    level = [state]
    while isinstance(level[0], nesting.WRAPPERS):
        yield level
        if isinstance(level[0], GroupedState):
            level = [group for grouped in level for group in grouped.groups]
        level = [holder.inner_state for holder in level]


def _copies(wrapper: str, kind: type | tuple[type, ...], state: PyTree) -> list[PyTree]:
    """The copies of the state of the one such wrapper, if there is one."""
    found = paths.find(lambda node: isinstance(node, kind), state)
    if len(found) < 2:
        return found
    outermost = next(x for x in nesting.stages(state) if isinstance(x, nesting.WRAPPERS))
    if kind is nesting.MONITORS:
        for copies in _nest(outermost):
            if isinstance(copies[0], kind) and len(copies) == len(found):
                return copies
    raise ValueError(
        f"state must hold the record of one {wrapper}, but has {len(found)}. Wrap the whole "
        f"optimizer in {wrapper}(tx), outside any chain or partition."
    )


def _real_steps(state: PyTree) -> jax.Array | None:
    stages = list(nesting.stages(state))
    if not stages:
        raise ValueError(
            "state holds nothing of this library. Wrap the whole optimizer in monitored(tx)."
        )
    for stage in stages:
        if isinstance(stage, OptimizerState):
            return stage.count
        # Around a guard or an accumulator, a counter may include steps that were not taken.
        counters = [copies[0].step for copies in _nest(stage) if hasattr(copies[0], "step")]
        if counters:
            return functools.reduce(jnp.minimum, map(paths.unboxed, counters))
    return next((stage.step for stage in stages if hasattr(stage, "step")), None)


def _rates(state: PyTree) -> dict[str, jax.Array]:
    """The learning rate of the first optimizer that trains a leaf, and that of its fallback."""
    kinds = (OptimizerState, GroupState, *_INJECTED)
    for node in paths.find(lambda node: isinstance(node, kinds), state):
        if isinstance(node, OptimizerState):
            return {"learning_rate": node.last_rate} | _fallback_rate(node)
        if isinstance(node, GroupState) and not freezing.members(node):
            continue
        rates = _rates(node.inner_state)
        if isinstance(node, _INJECTED) and "learning_rate" in node.hyperparams:
            rates["learning_rate"] = node.hyperparams["learning_rate"]
        if rates:
            return rates
    return {}


def _fallback_rate(optimizer: OptimizerState) -> dict[str, jax.Array]:
    for stage in optimizer.inner_state:
        if isinstance(stage, optax.PartitionState) and "fallback" in stage.inner_states:
            rates = _rates(stage.inner_states["fallback"])
            if rates:
                return {"fallback_learning_rate": rates["learning_rate"]}
    return {}
