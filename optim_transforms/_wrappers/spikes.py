"""Tells a spike from the recent values of a gradient norm or a loss."""

import jax
import jax.numpy as jnp

from optim_transforms._core.settings import cast
from optim_transforms._core.types import DType, Scalar
from optim_transforms._numerics import elementwise

# A series that hardly varies would make a spike of every small rise.
_LEAST_DEVIATION = 0.01
# A spike enters the window at most this many times as far out as the threshold.
_FURTHEST_ENTRY = 4


def empty_window(length: int, dtype: DType) -> jax.Array:
    """A window of `SpikeState`."""
    return jnp.zeros((2, length), dtype)


def observe(
    window: jax.Array, value: jax.Array, is_finite: jax.Array, deviations: Scalar
) -> tuple[jax.Array, jax.Array]:
    """Whether `value` is a spike, and the window after it."""
    values, filled = window
    count, largest = jnp.sum(filled), jnp.finfo(window.dtype).max
    # In these units no sum and no square can leave the range of the dtype.
    unit = jnp.clip(jnp.max(jnp.abs(values)), largest**-0.9, largest**0.9)
    mean = elementwise.divide(jnp.sum(values / unit), count)
    variance = elementwise.divide(jnp.sum(filled * (values / unit - mean) ** 2), count)
    deviation = jnp.maximum(elementwise.root(variance), _LEAST_DEVIATION * jnp.abs(mean))
    # After nothing but zeros there is no scale to judge by, and the window could never rise.
    is_ready = (2 * count >= values.size) & (deviation > 0)
    margin = jnp.where(is_ready, cast(deviations, window.dtype) * deviation, jnp.inf)
    entry = jnp.minimum(value, jnp.minimum(unit * (mean + _FURTHEST_ENTRY * margin), largest))
    shifted = jnp.concatenate([window[:, 1:], jnp.stack([entry, jnp.ones_like(entry)])[:, None]], 1)
    return value > unit * (mean + margin), jnp.where(is_finite, shifted, window)
