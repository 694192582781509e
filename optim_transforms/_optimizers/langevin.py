"""Langevin dynamics."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._blocks.scaling import scale_by_rate
from optim_transforms._core import checks
from optim_transforms._core.settings import Setting, setting
from optim_transforms._core.types import Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Declaration
from optim_transforms._engine.optimizer import optimizer_with_rate_inside
from optim_transforms._numerics import elementwise


def langevin(
    learning_rate: ScalarOrSchedule, temperature: ScalarOrSchedule, *, seed: int | jax.Array = 0
) -> Transformation:
    """Langevin dynamics: θ ← θ - ηg + √(2ηT) ξ, with ξ standard normal.

    For small η it samples from the density proportional to exp(-J/T). The noise depends only on
    the seed, the step and the leaf's path, so a restored state continues exactly.

    Args:
        learning_rate: η.
        temperature: T.
        seed: An integer or a random key, which picks the noise.

    Examples:
        >>> tx, zeros = ot.langevin(0.5, temperature=4.0), jnp.zeros(100_000)
        >>> print(f"{tx.update(zeros, tx.init(zeros))[0].std():.1f}")
        2.0
    """
    rate = setting("learning_rate", learning_rate)
    noise = _add_noise(rate, setting("temperature", temperature), seed)
    return optimizer_with_rate_inside(rate, scale_by_rate(rate), noise)


def _add_noise(rate: Setting, temperature: Setting, seed: Any) -> Transformation:
    """Outputs u + √(2ηT) ξ, where ξ depends only on the seed, the step and the leaf's path."""
    seed = checks.seed(seed)

    def heat(update: jax.Array, key: jax.Array, rate: Scalar, temperature: Scalar) -> jax.Array:
        # JAX splits a complex normal's unit variance between the two parts; each needs all of it.
        parts = 2 if jnp.iscomplexobj(update) else 1
        variance = jnp.asarray(2 * parts * rate * temperature, jnp.finfo(update.dtype).dtype)
        noise = jax.random.normal(key, update.shape, update.dtype)
        return update + elementwise.root(variance) * noise

    return build(Declaration(heat, settings={"rate": rate, "temperature": temperature}, seed=seed))
