"""The dynamic factor on the loss that keeps float16 gradients in range."""

import jax
import jax.numpy as jnp

from optim_transforms._core import dtypes
from optim_transforms._core.settings import Domain
from optim_transforms._core.states import LossScaleState
from optim_transforms._core.types import PyTree
from optim_transforms._engine import leaves

_LARGEST, _GROWTH_INTERVAL = 2.0**64, 2000
SCALES = Domain("from 1 to 2**64", lambda value: 1 <= value <= _LARGEST)


def adjusted(state: LossScaleState, is_finite: jax.Array) -> LossScaleState:
    """The scale for the next step."""
    streak = jnp.where(is_finite, state.finite_steps + 1, 0)
    grows, scale = streak >= _GROWTH_INTERVAL, state.loss_scale
    scale = jnp.where(is_finite, jnp.where(grows, 2 * scale, scale), scale / 2)
    return LossScaleState(jnp.clip(scale, 1, _LARGEST), jnp.where(grows, 0, streak))


def unscaled(gradients: PyTree, scale: jax.Array) -> PyTree:
    """`gradients` over `scale`, in at least float32."""

    def divide(gradient: jax.Array) -> jax.Array:
        wide = dtypes.as_array(gradient, dtypes.working_dtype(gradient))
        return leaves.apply(lambda x, by: x / by, wide, by=scale)

    return jax.tree.map(lambda x: divide(x) if dtypes.is_floating(x) else x, gradients)
