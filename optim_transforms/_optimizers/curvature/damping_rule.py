"""Levenberg and Marquardt's rule: whether to take a step that was tried, and the next damping."""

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
        noise: How far rounding can move the loss.
        bend: gᵀv/vᵀv, the damped curvature along the step.
    """

    before: jax.Array
    after: jax.Array
    slope: jax.Array
    predicted: jax.Array
    noise: jax.Array
    bend: jax.Array

    @property
    def gain(self) -> jax.Array:
        """ρ, the share of the predicted fall that came true, in [0, 1]."""
        is_valid = (self.predicted > 0) & jnp.isfinite(self.after)
        return jnp.where(
            is_valid, jnp.clip(divide(self.before - self.after, self.predicted), 0, 1), 0
        )

    @property
    def is_moot(self) -> jax.Array:
        """Whether the step is too small for the loss to judge."""
        return jnp.isfinite(self.after) & (self.slope <= self.noise)


def accept_and_adapt(trial: Trial, damping: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether to take the step, and the next δ, which is not yet bounded and may be NaN."""
    fell = jnp.isfinite(trial.after) & (trial.after < trial.before)
    eased = damping * jnp.maximum(1 / 3, 1 - (2 * trial.gain - 1) ** 3)
    # With the bend, one rejection lifts δ from 0 to where it matters.
    raised = 2 * jnp.maximum(damping, trial.bend)
    # A step that is too small to judge lowers δ. Otherwise δ would climb to its ceiling after
    # convergence, and new data would move nothing.
    return (
        jnp.where(trial.is_moot, trial.after <= trial.before + trial.noise, fell),
        jnp.where(trial.is_moot, damping / 3, jnp.where(fell, eased, raised)),
    )


def bounded(new: jax.Array, old: jax.Array, is_valid: jax.Array) -> jax.Array:
    """`new`, well within the range of its dtype; or `old`, unless it is valid and finite."""
    info = jnp.finfo(old.dtype)
    clipped = jnp.clip(new, float(info.tiny / info.eps), float(info.max * info.eps))
    return jax.lax.stop_gradient(jnp.where(is_valid & jnp.isfinite(new), clipped, old))
