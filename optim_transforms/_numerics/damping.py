"""How the damping δ follows the outcome of each trial step d = -ηv, where v = (C + δI)⁻¹g."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_transforms._numerics.elementwise import divide


class Trial(NamedTuple):
    """What is known of one step.

    Attributes:
        before: The loss f at the parameters θ.
        after: The loss at θ + d.
        slope: -gᵀd, the fall that the gradient alone predicts.
        predicted: -gᵀd - ½ dᵀCd.
        exposure: Σ|gᵢθᵢ|, by which the rounding of θ can move the loss.
        bend: gᵀv/vᵀv, the damped curvature along the step.
    """

    before: jax.Array
    after: jax.Array
    slope: jax.Array
    predicted: jax.Array
    exposure: jax.Array
    bend: jax.Array

    @property
    def gain(self) -> jax.Array:
        """ρ, the share of the predicted fall that came true, in [0, 1]."""
        is_valid = (self.predicted > 0) & jnp.isfinite(self.after)
        return jnp.where(
            is_valid, jnp.clip(divide(self.before - self.after, self.predicted), 0, 1), 0
        )


def judge(trial: Trial, damping: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether to take the step, and the next δ, which is not yet bounded and may be NaN."""
    noise = 4 * float(jnp.finfo(damping.dtype).eps) * (jnp.abs(trial.before) + trial.exposure)
    is_finite = jnp.isfinite(trial.after)
    # A step that is too small to judge lowers δ. Otherwise δ would climb to its ceiling after
    # convergence, and new data would move nothing.
    is_moot = is_finite & (trial.slope <= noise)
    fell = is_finite & (trial.after < trial.before)
    eased = damping * jnp.maximum(1 / 3, 1 - (2 * trial.gain - 1) ** 3)
    # With the bend, one rejection lifts δ from 0 to where it matters.
    raised = 2 * jnp.maximum(damping, trial.bend)
    return (
        jnp.where(is_moot, trial.after <= trial.before + noise, fell),
        jnp.where(is_moot, damping / 3, jnp.where(fell, eased, raised)),
    )


def bounded(new: jax.Array, old: jax.Array, is_valid: jax.Array) -> jax.Array:
    """`new`, in the range in which it can be squared; or `old`, unless it is valid and finite."""
    info = jnp.finfo(old.dtype)
    clipped = jnp.clip(new, float(info.tiny) ** 0.5, float(info.max) ** 0.5)
    return jax.lax.stop_gradient(jnp.where(is_valid & jnp.isfinite(new), clipped, old))


def for_minibatches(
    damping: jax.Array, squared_norm: jax.Array, loss: jax.Array, last: jax.Array
) -> jax.Array:
    """δ, raised by how far this batch's loss is from the `last` one's. That is 0 before any.

    A trial on one batch rewards fitting that batch alone, so ρ would take δ too low.
    """
    total = jnp.abs(loss) + jnp.abs(last)
    floor = 0.1 * divide(squared_norm, total) * divide(jnp.abs(loss - last), total)
    return bounded(floor, damping, (last != 0) & (floor > damping))
