"""A moving average of the parameters.

The wrapper cannot know the parameters after its step, since a later stage or rounding may change
the update. But it is given them at its next call. So `average` stays one step behind, and `share`
is the weight that the newest parameters have in the whole.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.settings import DECAY, Time, cast, setting
from optim_transforms._core.states import AveragedState
from optim_transforms._core.types import (
    AnyTransformation,
    DType,
    PyTree,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._engine import leaves, protocol, sharding, storage
from optim_transforms._engine.declaration import Buffer
from optim_transforms._numerics import elementwise


def averaged(
    tx: AnyTransformation, decay: ScalarOrSchedule, *, dtype: DType | None = None
) -> Transformation:
    """Keeps a moving average of the parameters, for `averaged_params`. It changes no update.

    With θₛ the parameters after step s, the average after step t is Σ kₛθₛ / Σ kₛ, where
    kₛ = (1-βₛ) βₛ₊₁..βₜ. So it has no bias towards the start. Put it inside `accumulate`, so that
    it moves on real steps only. Frozen leaves have no buffer.

    Args:
        tx: Any transformation.
        decay: β, in [0, 1). The average spans about 1/(1-β) steps.
        dtype: The dtype of the buffer `average`. bfloat16 is rounded stochastically. int8 is
            refused, since its error is larger than the changes that are averaged.

    Examples:
        >>> tx, w = ot.averaged(ot.sgd(3.0), 0.5), jnp.zeros(1)
        >>> state = tx.init(w)
        >>> for _ in range(2):
        ...     updates, state = tx.update(jnp.ones(1), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w, ot.averaged_params(state, w))
        [-6.] [-5.]
    """
    checks.transformation("tx", tx)
    inner, beta = optax.with_extra_args_support(tx), setting("decay", decay, DECAY)
    buffer = Buffer(dtype=checks.buffer_dtype("dtype", dtype, takes_int8=False))

    def copy(param: Any) -> jax.Array:
        # Not zeros: a leaf that joins in mid-run has stood at this value all along.
        value = jnp.zeros_like(param) if isinstance(param, jax.ShapeDtypeStruct) else param
        return sharding.like(jnp.array(value, storage.dtype_for(buffer, param)), param)

    def init(params: PyTree) -> AveragedState:
        inner_state, scalar = inner.init(params), dtypes.scalar_dtype(params)
        average = leaves.map_floating(
            copy, freezing.without(params, freezing.frozen_leaves(inner_state, params))
        )
        weights = jnp.zeros((), scalar), jnp.ones((), scalar)
        return AveragedState(protocol.new_counter(), average, *weights, inner_state)

    def update(
        updates: PyTree, state: AveragedState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, AveragedState]:
        checks.state(state, AveragedState)
        leaves.require_params(params, "averaged")
        outputs, inner_state = inner.update(updates, state.inner_state, params, **extra)
        old = paths.named_leaves(state.average)
        new = {
            name: storage.write(value, old[name], paths.fingerprint(f"average/{name}"), state.step)
            for name, value in _caught_up(state, params).items()
        }
        total = jnp.asarray(state.total_weight)
        fresh = 1 - cast(beta(Time.of(state.step, extra)), total.dtype)
        total = total + fresh * (1 - total)
        share = jnp.where(total == 0, 1, elementwise.divide(jnp.asarray(fresh, total.dtype), total))
        average, step = paths.replace_leaves(state.average, new), optax.safe_increment(state.step)
        return outputs, AveragedState(step, average, total, share, inner_state)

    return protocol.transformation(init, update, [beta])


def averaged_params(state: Any, params: PyTree) -> PyTree:
    """The moving average that `averaged` keeps, in the parameters' dtypes.

    Evaluate or save these, and go on training with `params`. Before the second step they are the
    parameters themselves, and so is every leaf that is frozen or outside the wrapper.

    Args:
        state: The optimizer's state, with `averaged` anywhere inside it.
        params: The parameters after the step that gave this state.

    Raises:
        ValueError: The state holds no average, or two of one leaf.

    Examples:
        >>> tx, w = ot.averaged(ot.adamw(1e-3), 0.99), jnp.array([1.0, 2.0])
        >>> print(ot.averaged_params(tx.init(w), w))
        [1. 2.]
    """
    found = paths.find(lambda node: isinstance(node, AveragedState), state, nested=True)
    if not found:
        raise ValueError("state holds no average. Wrap the optimizer in averaged(tx, decay).")
    params = protocol.read_refs(params)
    named, means = paths.named_leaves(params), {}
    for each in found:
        for name, mean in _caught_up(each, params).items():
            if name in means:
                raise ValueError(
                    f"state holds two averages of {paths.label(name)}. Pass the state of one "
                    "averaged, or keep each in a stage of its own in an optax.chain."
                )
            means[name] = mean.astype(dtypes.dtype_of(named[name]))
    return paths.replace_leaves(params, means)


def _caught_up(state: AveragedState, params: PyTree) -> dict[str, jax.Array]:
    """The average with `params` in it, by name."""
    named, (share,) = paths.named_leaves(params), jax.tree.leaves(state.share)

    def blend(param: jax.Array, average: jax.Array, share: jax.Array) -> jax.Array:
        share = elementwise.for_each_member(share, jnp.ndim(share), param.ndim)
        is_settled = (share == 1) | (jnp.isinf(param) & (param == average))
        return jnp.where(is_settled, param, average + share * (param - average))

    means = {}
    for name, average in paths.named_leaves(state.average).items():
        leaves.check_trains(name, average, named)
        working = dtypes.working_dtype(named[name], average)
        param = dtypes.as_array(named[name], working)
        mean = sharding.like(dtypes.as_array(sharding.fetched(average), working), param)
        means[name] = leaves.apply(blend, param, mean, share=jnp.asarray(share))
    return means
