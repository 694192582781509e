"""Kahan summation for half-precision parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.states import CompensatedState
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation
from optim_transforms._engine import leaves, protocol, sharding
from optim_transforms._numerics import rounding
from optim_transforms._wrappers.half_params import (
    half_params,
    init_in_float32,
    step_between,
    update_in_float32,
    with_info,
)


def compensated(tx: AnyTransformation) -> Transformation:
    """Keeps what rounding drops from each half-precision parameter, and adds it to the next step.

    The run follows the one with float32 master weights, and costs as much: a float32 buffer,
    `compensation`, for each half-precision leaf that is not frozen. Other leaves pass through.

    Args:
        tx: A complete optimizer. The wrapper must be the last thing to change the update.

    Examples:
        >>> tx, w = ot.compensated(ot.sgd(2.0**-10)), jnp.ones(1, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(256):
        ...     updates, state = tx.update(jnp.ones_like(w), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w)
        [0.75]
    """
    checks.transformation("tx", tx)

    def init(params: PyTree) -> CompensatedState:
        inner_state = init_in_float32(tx, params)
        trained = freezing.without(params, freezing.frozen_leaves(inner_state, params))
        zeros = jax.tree.map(
            lambda p: sharding.full_like(p, 0, jnp.float32) if dtypes.is_half(p) else None, trained
        )
        return with_info(CompensatedState(zeros, inner_state), params)

    def update(
        updates: PyTree, state: CompensatedState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, CompensatedState]:
        checks.state(state, CompensatedState)
        starts, kept = half_params(params, state), paths.named_leaves(state.compensation)
        if unmatched := sorted(starts.keys() ^ kept.keys()):
            raise ValueError(
                f"{paths.label(unmatched[0])} had another precision when compensated's init "
                "saw it. Call init with the parameters that update gets, and put compensated "
                "around the whole optimizer."
            )
        for name, start in starts.items():
            leaf = leaves.Leaf(name, None, None, start, {"compensation": kept[name]})
            leaves.check_buffer(leaf, "compensation", start.shape)
        exact = {name: start.astype(jnp.float32) + kept[name] for name, start in starts.items()}
        outputs, steps, inner_state = update_in_float32(
            tx, updates, state.inner_state, params, exact, extra
        )
        for name, step in steps.items():
            start, wanted = starts[name].astype(jnp.float32), step + kept[name]
            end = rounding.round_to_nearest(start + wanted, starts[name].dtype)
            steps[name] = step_between(start, end)
            kept[name] = sharding.like(wanted - steps[name], kept[name])
        compensation = paths.replace_leaves(state.compensation, kept)
        return paths.replace_leaves(outputs, steps), CompensatedState(compensation, inner_state)

    return protocol.transformation(init, update)
