"""Stochastic rounding of half-precision parameters."""

from typing import Any

import jax
import optax

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.states import StochasticRoundingState
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation
from optim_transforms._engine import protocol
from optim_transforms._numerics import rounding
from optim_transforms._wrappers.half_params import (
    half_params,
    init_in_float32,
    step_between,
    update_in_float32,
    with_info,
)


def stochastically_rounded(tx: AnyTransformation, *, seed: int | jax.Array = 0) -> Transformation:
    """Rounds each new half-precision parameter up with probability equal to the fraction dropped.

    That is right on average, with no extra buffer. The bits depend only on the seed, the step and
    the entry, so replicas stay equal and a restored state continues exactly. Other leaves pass
    through.

    Args:
        tx: A complete optimizer. The wrapper must be the last thing to change the update.
        seed: An integer or a random key, which picks the bits.

    Examples:
        >>> tx, w = ot.stochastically_rounded(ot.sgd(0.001)), jnp.ones(100_000, jnp.bfloat16)
        >>> updates, _ = tx.update(jnp.ones_like(w), tx.init(w), w)
        >>> print(f"{optax.apply_updates(w, updates).mean(dtype=jnp.float32):.3f}")
        0.999
    """
    checks.transformation("tx", tx)
    if checks.is_key(seed := checks.seed(seed)):
        seed = jax.random.bits(seed, dtype="uint32")

    def init(params: PyTree) -> StochasticRoundingState:
        inner_state = init_in_float32(tx, params)
        return with_info(StochasticRoundingState(protocol.new_counter(), inner_state), params)

    def update(
        updates: PyTree, state: StochasticRoundingState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, StochasticRoundingState]:
        checks.state(state, StochasticRoundingState)
        starts = half_params(params, state)
        wide = dtypes.widen_half(starts)
        outputs, steps, inner_state = update_in_float32(
            tx, updates, state.inner_state, params, wide, extra
        )
        for name, step in steps.items():
            bits = rounding.random_bits(step.shape, seed, paths.fingerprint(name), state.step)
            end = rounding.round_stochastically(wide[name] + step, bits, starts[name].dtype)
            steps[name] = step_between(wide[name], end)
        new_state = StochasticRoundingState(optax.safe_increment(state.step), inner_state)
        return paths.replace_leaves(outputs, steps), new_state

    return protocol.transformation(init, update)
