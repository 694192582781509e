"""A moving average of the parameters.

The wrapper cannot know the parameters after its step, since a later stage or rounding may change
the update. But it is given them at its next call. So `average` stays one step behind, and `share`
is the weight that the newest parameters have in the whole.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, freezing, paths
from optim_transforms._core.settings import Setting, Time, cast
from optim_transforms._core.states import AveragedState
from optim_transforms._core.types import Arrays, Init, PyTree
from optim_transforms._engine import leaves, protocol, sharding, storage
from optim_transforms._engine.declaration import Buffer
from optim_transforms._numerics import elementwise


@dataclasses.dataclass(frozen=True)
class Average:
    """The arguments of `averaged`."""

    decay: Setting
    buffer: Buffer

    state_class = AveragedState

    @property
    def settings(self) -> list[Setting]:
        return [self.decay]

    def init(self, inner_init: Init, params: PyTree) -> AveragedState:
        inner_state = inner_init(params)
        dtype = dtypes.scalar_dtype(params)
        return AveragedState(
            step=protocol.new_counter(),
            average=leaves.map_floating(self._copy, freezing.without_frozen(params, inner_state)),
            total_weight=jnp.zeros((), dtype),
            share=jnp.ones((), dtype),
            inner_state=inner_state,
        )

    def advance(self, state: AveragedState, params: Arrays, time: Time) -> AveragedState:
        """The state after a step that starts from `params`."""
        old = paths.named_leaves(state.average)
        new = {}
        for name, value in _caught_up(state, params).items():
            storage.check_dtype(self.buffer, old[name], "average", name)
            seed = paths.fingerprint(f"average/{name}")
            new[name] = storage.write(value, old[name], seed, state.step)
        total = jnp.asarray(state.total_weight)
        fresh = jnp.asarray(1 - cast(self.decay(time), total.dtype), total.dtype)
        total = total + fresh * (1 - total)
        return state._replace(
            step=optax.safe_increment(state.step),
            average=paths.replace_leaves(state.average, new),
            total_weight=total,
            share=jnp.where(total == 0, 1, elementwise.divide(fresh, total)),
        )

    def _copy(self, param: Any) -> jax.Array:
        # Not zeros: a leaf that joins in mid-run has stood at this value all along.
        value = jnp.zeros_like(param) if isinstance(param, jax.ShapeDtypeStruct) else param
        return sharding.like(jnp.array(value, storage.dtype_for(self.buffer, param)), param)


def averaged_params(state: PyTree, params: PyTree) -> PyTree:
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
    named = paths.named_leaves(params)
    means = {}
    for each in found:
        for name, mean in _caught_up(each, named).items():
            if name in means:
                raise ValueError(
                    f"state holds two averages of {paths.label(name)}. Pass the state of one "
                    "averaged, or keep each in a stage of its own in an optax.chain."
                )
            means[name] = mean.astype(dtypes.dtype_of(named[name]))
    return paths.replace_leaves(params, means)


def _caught_up(state: AveragedState, named: Arrays) -> Arrays:
    """The average with the `named` parameters in it."""
    (share,) = jax.tree.leaves(state.share)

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
