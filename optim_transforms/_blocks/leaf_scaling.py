"""Blocks that scale a whole leaf by its own size, or by its parameter's."""

import jax
import jax.numpy as jnp

from optim_transforms._core.settings import Setting
from optim_transforms._core.types import Scalar, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Declaration
from optim_transforms._numerics import elementwise

# So that a parameter that starts at zero can leave it.
_LEAST_SCALE = 1e-3


def scale_by_trust_ratio() -> Transformation:
    """Outputs u ‖θ‖/‖u‖, or u where either norm is 0."""

    def rescale(u: jax.Array, param: jax.Array) -> jax.Array:
        own, wanted = elementwise.rms(u), elementwise.rms(param)
        is_zero = (own == 0) | (wanted == 0)
        # The ratio itself could overflow.
        return u / jnp.where(is_zero, 1, own) * jnp.where(is_zero, 1, wanted)

    return build(Declaration(rescale, title="LAMB's trust ratio"))


def clip_rms(threshold: Setting) -> Transformation:
    """Outputs u / max(1, rms(u)/threshold)."""

    def clip(u: jax.Array, threshold: Scalar) -> jax.Array:
        return u * (threshold / jnp.maximum(threshold, elementwise.rms(u)))

    return build(Declaration(clip, settings={"threshold": threshold}))


def scale_by_param_rms() -> Transformation:
    """Outputs u max(rms(θ), 0.001)."""

    def rescale(u: jax.Array, param: jax.Array) -> jax.Array:
        return u * jnp.maximum(elementwise.rms(param), _LEAST_SCALE)

    return build(Declaration(rescale, title="multiply_by_parameter_scale"))
