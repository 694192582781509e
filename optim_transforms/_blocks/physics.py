"""Blocks that integrate an equation of motion."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import checks
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import LeapfrogState
from optim_transforms._core.types import Scalar, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Store
from optim_transforms._numerics import elementwise


def leapfrog_step(step_size: Setting, friction: Setting) -> Transformation:
    """γ ← ((1 - fh/2) γ - hg) / (1 + fh/2), and the output is hγ."""

    def kick(g: jax.Array, velocity: jax.Array, h: Scalar, f: Scalar, store: Store) -> jax.Array:
        drag = f * h / 2
        return h * store("velocity", (1 - drag) / (1 + drag) * velocity - h / (1 + drag) * g)

    settings = {"h": step_size, "f": friction}
    return build(Declaration(kick, LeapfrogState, {"velocity": Buffer()}, settings))


def add_thermal_noise(rate: Setting, temperature: Setting, seed: Any) -> Transformation:
    """Outputs u + √(2ηT) ξ, where ξ depends only on the seed, the step and the leaf's path."""
    checks.integer("seed", seed, least=0, traceable=True)

    def heat(update: jax.Array, key: jax.Array, rate: Scalar, temperature: Scalar) -> jax.Array:
        # JAX splits a complex normal's unit variance between the two parts; each needs all of it.
        parts = 2 if jnp.iscomplexobj(update) else 1
        variance = jnp.asarray(2 * parts * rate * temperature, jnp.finfo(update.dtype).dtype)
        noise = jax.random.normal(key, update.shape, update.dtype)
        return update + elementwise.root(variance) * noise

    return build(Declaration(heat, settings={"rate": rate, "temperature": temperature}, seed=seed))
