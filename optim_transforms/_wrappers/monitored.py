"""The figures of a step that a training loop logs."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms import _xla
from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.states import GroupState, MonitoredState, OptimizerState
from optim_transforms._core.types import AnyTransformation, DType, PyTree, Transformation
from optim_transforms._engine import leaves, protocol
from optim_transforms._numerics import elementwise, rounding
from optim_transforms._wrappers import global_norm

_FIGURES = ("gradient_norm", "update_norm", "param_norm", "lost_fraction")
_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)


def monitored(tx: AnyTransformation) -> Transformation:
    """Records each step's norms in the state, for `metrics`. It changes no update.

    Put it inside `accumulate`, and around the other wrappers. It keeps only scalars.

    Args:
        tx: Any transformation.

    Examples:
        >>> tx, w = ot.monitored(ot.sgd(0.5)), jnp.ones(2)
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(w), w)
        >>> print(ot.metrics(state)["update_norm"])
        2.5
    """
    checks.transformation("tx", tx)
    inner = optax.with_extra_args_support(tx)

    def init(params: PyTree) -> MonitoredState:
        figures = {name: jnp.zeros((), dtypes.scalar_dtype(params)) for name in _FIGURES}
        return MonitoredState(protocol.new_counter(), **figures, inner_state=inner.init(params))

    def update(
        updates: PyTree, state: MonitoredState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, MonitoredState]:
        checks.state(state, MonitoredState)
        leaves.require_params(params, "monitored")
        outputs, inner_state = inner.update(updates, state.inner_state, params, **extra)
        frozen, dtype = freezing.frozen_leaves(inner_state, params), state.gradient_norm.dtype
        named = paths.named_leaves(params)
        trained = {n: p for n, p in named.items() if dtypes.is_floating(p) and n not in frozen}
        given = leaves.align(updates, params).leaves
        gradients = [x.update for x in given if x.name in trained and x.update is not None]
        steps = {n: u for n, u in paths.named_leaves(outputs).items() if n in trained}
        arrays = gradients, [*steps.values()], [*trained.values()]
        return outputs, MonitoredState(
            optax.safe_increment(state.step),
            *(global_norm.global_norm(each, dtype).value for each in arrays),  # type: ignore[call-arg]
            _lost_fraction(steps, trained, dtype),
            inner_state,
        )

    return protocol.transformation(init, update)


def metrics(state: Any) -> dict[str, jax.Array]:
    """What `monitored` recorded of the last real step. Frozen leaves are left out of each figure.

    | Key | Value |
    |---|---|
    | `step` | The number of real steps taken |
    | `learning_rate` | The rate of the first optimizer inside, before any factor of `grouped`. It is left out if the state holds none. |
    | `gradient_norm` | The joint norm of the gradients, before `max_norm` |
    | `update_norm` | The joint norm of the updates |
    | `param_norm` | The joint norm of the parameters that the step started from |
    | `lost_fraction` | The share of the nonzero updates that rounding to their parameter's dtype erases |

    Args:
        state: The optimizer's state, with one `monitored` anywhere inside it.

    Raises:
        ValueError: The state holds no such record, or several.

    Examples:
        >>> tx, w = ot.monitored(ot.sgd(1e-3)), jnp.array([1.0, 0.0], jnp.bfloat16)
        >>> _, state = tx.update(jnp.ones_like(w), tx.init(w), w)
        >>> print(ot.metrics(state)["lost_fraction"])
        0.5
    """  # noqa: E501
    found = paths.find(lambda node: isinstance(node, MonitoredState), state)
    if len(found) != 1:
        raise ValueError(
            f"state must hold the record of one monitored, but has {len(found)}. Wrap the whole "
            "optimizer in monitored(tx), outside grouped or optax.partition."
        )
    (record,) = found
    values = {"step": record.step, "learning_rate": _rate(record.inner_state)}
    values |= {name: getattr(record, name) for name in _FIGURES}
    return {name: paths.unboxed(value) for name, value in values.items() if value is not None}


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


def _lost_fraction(steps: dict[str, jax.Array], params: dict[str, Any], dtype: DType) -> jax.Array:
    totals = jnp.zeros(2, dtype)
    for name, step in steps.items():
        moves = step != 0
        erased = moves & rounding.is_absorbed(jnp.asarray(params[name]), step)
        flags = erased.astype(jnp.uint32), moves.astype(jnp.uint32)
        counts = _xla.fused_reduce(flags, jnp.add, range(step.ndim))
        totals += jnp.stack(counts).astype(dtype)
    return elementwise.divide(*totals)
