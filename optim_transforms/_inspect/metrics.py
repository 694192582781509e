"""Reads from a state the figures that a training loop logs."""

from typing import Any

import jax
import optax

from optim_transforms._core import freezing, nesting, paths
from optim_transforms._core.states import GroupState, MonitoredLeavesState, OptimizerState

FIGURES = ("gradient_norm", "update_norm", "param_norm", "lost_fraction")
LEAF_FIGURES = ("gradient_rms", "update_rms", "param_rms")
_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)


def metrics(state: Any) -> dict[str, jax.Array]:
    """What `monitored` and `guarded` recorded. Frozen leaves are left out of each figure.

    | Key | From | Value |
    |---|---|---|
    | `step` | either | The number of real steps taken |
    | `learning_rate` | either | That of the first optimizer inside, before any factor of `grouped`. It is left out if the state holds none. |
    | `gradient_norm` | either | The joint norm of the gradients, before clipping. A guard's is unscaled, and is that of a skipped step too. |
    | `update_norm` | `monitored` | The joint norm of the updates |
    | `param_norm` | `monitored` | The joint norm of the parameters that the step started from |
    | `lost_fraction` | `monitored` | The share of the nonzero updates that rounding to their parameter's dtype erases |
    | `gradient_rms/<path>`, `update_rms/<path>`, `param_rms/<path>` | `per_leaf=True` | The root mean square of one leaf, or of each layer of a stack |
    | `skipped_steps`, `consecutive_skips` | `guarded` | The number of skipped steps, in all and since the last one that was taken |
    | `loss_scale` | `loss_scale=` | The factor for the next loss |

    Args:
        state: The optimizer's state, with a `monitored` or a `guarded` anywhere inside it.

    Raises:
        ValueError: The state holds neither, or several of one kind side by side.

    Examples:
        >>> tx, w = ot.monitored(ot.sgd(1e-3)), jnp.array([1.0, 0.0], jnp.bfloat16)
        >>> _, state = tx.update(jnp.ones_like(w), tx.init(w), w)
        >>> print(ot.metrics(state)["lost_fraction"])
        0.5
    """  # noqa: E501
    record, guard = _only("monitored", state), _only("guarded", state)
    if not (first := record or guard):
        raise ValueError(
            "state must hold the record of one monitored or guarded, but has 0. Wrap the whole "
            "optimizer in monitored(tx)."
        )
    values = {"step": first.step, "learning_rate": _rate(first.inner_state)}
    if record:
        values |= {name: getattr(record, name) for name in FIGURES}
    for name in LEAF_FIGURES if isinstance(record, MonitoredLeavesState) else ():
        values |= {f"{name}/{n}": x for n, x in paths.named_leaves(getattr(record, name)).items()}
    if guard:
        names = ("gradient_norm", "skipped_steps", "consecutive_skips")
        values |= {name: getattr(guard, name) for name in names}
        values["loss_scale"] = guard.scaling and guard.scaling.loss_scale
    return {name: paths.unboxed(value) for name, value in values.items() if value is not None}


def _only(wrapper: str, state: Any) -> Any:
    found = paths.find(lambda node: nesting.wrapper(node) == wrapper, state)
    if len(found) > 1:
        raise ValueError(
            f"state must hold the record of one {wrapper}, but has {len(found)}. Wrap the whole "
            f"optimizer in {wrapper}(tx), outside grouped or optax.partition."
        )
    return next(iter(found), None)


def _rate(state: Any) -> Any:
    for node in paths.find(
        lambda x: isinstance(x, (OptimizerState, GroupState, *_INJECTED)), state
    ):
        if isinstance(node, OptimizerState):
            return node.last_rate
        rate = node.hyperparams.get("learning_rate") if isinstance(node, _INJECTED) else None
        if rate is None and (isinstance(node, _INJECTED) or freezing.members(node)):
            rate = _rate(node.inner_state)
        if rate is not None:
            return rate
    return None
