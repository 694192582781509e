"""Corrections for a moving average that starts at zero."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks import rules
from optim_transforms._core import dtypes, init_context, leaves, protocol
from optim_transforms._core.settings import DECAY, FINITE, Setting, cast, setting
from optim_transforms._core.states import BiasCorrectionState
from optim_transforms._core.types import PyTree, Scalar, ScalarOrSchedule, Schedule, Transformation
from optim_transforms._numerics import elementwise


def bias_correction(decay: ScalarOrSchedule) -> Transformation:
    """Divides by 1 - β₁β₂..βₜ, the total weight of a moving average that started at zero.

    That is 1 - βᵗ for a constant decay, and it stays exact under a schedule. Place it after
    `first_moment` or `second_moment` (Kingma and Ba, arXiv 1412.6980).

    Args:
        decay: The moving average's β, in [0, 1).

    Examples:
        >>> tx = optax.chain(ot.first_moment(0.75), ot.bias_correction(0.75))
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [4.]
    """
    decay = setting("decay", decay, DECAY)

    def update(
        updates: PyTree, state: BiasCorrectionState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, BiasCorrectionState]:
        state = _advance(state, decay)
        scale = _reciprocal(state.weight)
        corrected = leaves.map_leaves(
            lambda leaf: leaves.apply(_scale, leaf.update, scale=scale), updates, params
        )
        return corrected, state

    return protocol.transformation(lambda params: _init(params, decay), update, [decay])


def look_ahead_correction(
    moment: Transformation, decay: Setting, next_decay: Schedule
) -> Transformation:
    """NAdam's numerator, βₜ₊₁ m / wₜ₊₁ + (1-βₜ) g / wₜ, where w is `bias_correction`'s weight.

    It needs both m and g, so it wraps the moment. Its state is that of a chain of the two.
    """

    def update(
        updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        moments, moment_state = moment.update(updates, state[0], params, **extra)
        step, dtype = state[1].step, state[1].weight.dtype
        now, ahead = cast(decay(step), dtype), cast(next_decay(step), dtype)
        correction = _advance(state[1], decay)
        scales = {
            "of_moment": ahead * _reciprocal(_next_weight(correction.weight, ahead)),
            "of_update": (1 - now) * _reciprocal(correction.weight),
        }

        def blend(
            mu: jax.Array, update: jax.Array, of_moment: Scalar, of_update: Scalar
        ) -> jax.Array:
            return of_moment * mu + of_update * update.astype(mu.dtype)

        blended = jax.tree.map(
            lambda mu, update: None if mu is None else leaves.apply(blend, mu, update, **scales),
            moments,
            updates,
            is_leaf=lambda node: node is None,
        )
        return blended, (moment_state, correction)

    return protocol.transformation(
        lambda params: (moment.init(params), _init(params, decay)), update, [decay]
    )


def power_correction(decay: Setting) -> Transformation:
    """Divides by 1 - βₜᵗ, as PyTorch does: `bias_correction` only while β is constant."""

    def scale(step: jax.Array) -> jax.Array:
        complement = jnp.asarray(1 - cast(decay(step), float), float)
        # At β = 0 the logarithm would have no derivative.
        logarithm = jnp.log1p(-jnp.where(complement == 1, 0, complement))
        weight = -jnp.expm1((jnp.asarray(step, float) + 1) * logarithm)
        return _reciprocal(jnp.where(complement == 1, 1, weight))

    return rules.elementwise(_scale, scale=setting(f"1 / (1 - {decay.name}^t)", scale, FINITE))


def _init(params: PyTree, decay: Setting) -> BiasCorrectionState:
    state = BiasCorrectionState(
        jnp.zeros((), jnp.int32), jnp.zeros((), dtypes.scalar_dtype(params))
    )
    if not init_context.start():
        return state
    return jax.lax.fori_loop(0, init_context.start(), lambda _, s: _advance(s, decay), state)


def _advance(state: BiasCorrectionState, decay: Setting) -> BiasCorrectionState:
    weight = _next_weight(jnp.asarray(state.weight), decay(state.step))
    return BiasCorrectionState(optax.safe_increment(state.step), weight)


def _next_weight(weight: jax.Array, decay: Scalar) -> jax.Array:
    # Keeping the product of the decays instead would lose 3% in float32 at β = 0.999999.
    return elementwise.moving_average(weight, jnp.ones_like(weight), cast(decay, weight.dtype))


def _reciprocal(weight: jax.Array) -> jax.Array:
    return elementwise.divide(jnp.ones_like(weight), weight)


def _scale(update: jax.Array, scale: Scalar) -> jax.Array:
    return scale * update
