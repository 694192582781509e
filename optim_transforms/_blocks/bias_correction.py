"""Corrections for a moving average that starts at zero."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core.settings import DECAY, Setting, Time, cast, setting
from optim_transforms._core.states import BiasCorrectionState
from optim_transforms._core.types import PyTree, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine import leaves, protocol
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Declaration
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
    checked = setting("decay", decay, DECAY)

    def advance(time: Time, weight: jax.Array) -> dict[str, Scalar]:
        weight = next_weight(weight, checked(time))
        return {"weight": weight, "scale": elementwise.reciprocal(weight)}

    return build(
        Declaration(
            lambda update, scale: scale * update,
            BiasCorrectionState,
            settings={"decay": checked},
            scalars=("weight",),
            advance=advance,
        )
    )


def look_ahead_correction(
    moment: Transformation, decay: Setting, next_decay: Callable[[Time], Scalar]
) -> Transformation:
    """NAdam's numerator, βₜ₊₁ m / wₜ₊₁ + (1-βₜ) g / wₜ, where w is `bias_correction`'s weight.

    It needs both m and g, so it wraps the moment. Its state is that of a chain of the two.
    """
    correction = bias_correction(decay)

    def update(
        updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        moments, moment_state = moment.update(updates, state[0], params, **extra)
        time, dtype = Time.of(state[1].step, extra), state[1].weight.dtype
        now, ahead = cast(decay(time), dtype), cast(next_decay(time), dtype)
        _, advanced = correction.update(None, state[1], **extra)
        scales = {
            "of_moment": ahead * elementwise.reciprocal(next_weight(advanced.weight, ahead)),
            "of_update": (1 - now) * elementwise.reciprocal(advanced.weight),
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
        return blended, (moment_state, advanced)

    return protocol.transformation(lambda p: (moment.init(p), correction.init(p)), update)


def next_weight(weight: jax.Array, decay: Scalar) -> jax.Array:
    """1 - β₁β₂..βₜ, from the same at the step before."""
    # Keeping the product of the decays instead would lose 3% in float32 at β = 0.999999.
    return elementwise.moving_average(weight, jnp.ones_like(weight), cast(decay, weight.dtype))
