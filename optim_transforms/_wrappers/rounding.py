"""The two ways to round half-precision parameters: with a carry, or stochastically.

Both run the optimizer in float32, and turn its step into the difference to a value that the
parameter can hold.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import dtypes, freezing, paths
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import CompensatedState, StochasticRoundingState
from optim_transforms._core.types import Arrays, Init, PyTree
from optim_transforms._engine import half_params, introspection, leaves, masks, protocol, sharding
from optim_transforms._numerics import rounding

Dtypes = dict[str, np.dtype]


@dataclasses.dataclass(frozen=True)
class Compensation:
    """Kahan summation, for `compensated`."""

    state_class = CompensatedState

    @property
    def settings(self) -> list[Setting]:
        return []

    def init(self, inner_init: Init, params: PyTree) -> CompensatedState:
        inner_state = _in_float32(inner_init, params)
        zeros = jax.tree.map(
            lambda p: sharding.full_like(p, 0, jnp.float32) if dtypes.is_half(p) else None,
            freezing.without_frozen(params, inner_state),
        )
        return _with_info(CompensatedState(compensation=zeros, inner_state=inner_state), params)

    def exact(self, states: list[CompensatedState], halves: Arrays) -> Arrays:
        """The float32 parameters that the half-precision ones stand for."""
        kept = _kept(states)
        unmatched = sorted(halves.keys() ^ kept.keys())
        if unmatched:
            raise ValueError(
                f"{paths.label(unmatched[0])} had another precision when compensated's init "
                "saw it. Call init with the parameters that update gets, and put compensated "
                "around the whole optimizer."
            )
        for name, param in halves.items():
            leaves.check_stored(name, "compensation", kept[name], param.shape)
        return {name: param.astype(jnp.float32) + kept[name] for name, param in halves.items()}

    def round(
        self, states: list[CompensatedState], halves: Arrays, steps: Arrays, types: Dtypes
    ) -> tuple[Arrays, list[CompensatedState]]:
        """The updates, which will be cast to `types`, and the new states."""
        kept = _kept(states)
        updates = {}
        for name, step in steps.items():
            dtype = halves[name].dtype
            start = halves[name].astype(jnp.float32)
            wanted = step.astype(jnp.float32) + kept[name]
            end = rounding.round_to_nearest(start + wanted, dtype)
            update = half_params.step_between(start, end)
            if types[name] == dtype:
                # The difference may not fit that dtype. The parameter then lands elsewhere.
                update = rounding.round_to_nearest(update, dtype)
                end = rounding.round_to_nearest(start + update, dtype)
            updates[name] = update
            lost = wanted - half_params.step_between(start, end)
            kept[name] = sharding.like(lost, kept[name])
        trees = (paths.replace_leaves(state.compensation, kept) for state in states)
        return updates, [CompensatedState(compensation=tree, inner_state=None) for tree in trees]


@dataclasses.dataclass(frozen=True)
class StochasticRounding:
    """The argument of `stochastically_rounded`."""

    seed: int | jax.Array

    state_class = StochasticRoundingState

    @property
    def settings(self) -> list[Setting]:
        return []

    def init(self, inner_init: Init, params: PyTree) -> StochasticRoundingState:
        inner_state = _in_float32(inner_init, params)
        state = StochasticRoundingState(step=protocol.new_counter(), inner_state=inner_state)
        return _with_info(state, params)

    def exact(self, states: list[StochasticRoundingState], halves: Arrays) -> Arrays:
        """The half-precision parameters in float32."""
        return dtypes.widen_half(halves)

    def round(
        self, states: list[StochasticRoundingState], halves: Arrays, steps: Arrays, types: Dtypes
    ) -> tuple[Arrays, list[StochasticRoundingState]]:
        """The updates, and the new states."""
        count = states[0].step
        updates = {
            name: half_params.stochastic_step(name, halves[name], step, count, self.seed)
            for name, step in steps.items()
        }
        return updates, [state._replace(step=optax.safe_increment(state.step)) for state in states]


def _in_float32(inner_init: Init, params: PyTree) -> PyTree:
    with masks.with_dtypes_of(params).in_force():
        return inner_init(dtypes.widen_half(params))


def _with_info(state: PyTree, params: PyTree) -> PyTree:
    return introspection.attach(state, trains=lambda: paths.named_leaves(params).keys())


def _kept(states: list[CompensatedState]) -> Arrays:
    return {n: x for state in states for n, x in paths.named_leaves(state.compensation).items()}
