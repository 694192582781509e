"""Blocks that integrate an equation of motion."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._blocks import rules
from optim_transforms._core import checks, leaves, paths, sharding, states
from optim_transforms._core.settings import Setting
from optim_transforms._core.types import PyTree, Scalar, Transformation
from optim_transforms._numerics import elementwise


def leapfrog_step(step_size: Setting, friction: Setting) -> Transformation:
    """γ ← ((1 - fh/2) γ - hg) / (1 + fh/2), and the output is hγ."""

    def kick(update: jax.Array, velocity: jax.Array, h: Scalar, f: Scalar) -> jax.Array:
        drag = f * h / 2
        return (1 - drag) / (1 + drag) * velocity - h / (1 + drag) * update

    return rules.buffered(
        states.LeapfrogState,
        kick,
        lambda update, velocity, h, f: h * velocity,
        h=step_size,
        f=friction,
    )


def add_thermal_noise(rate: Setting, temperature: Setting, seed: Any) -> Transformation:
    """Outputs u + √(2ηT) ξ, where ξ depends only on the seed, the step and the leaf's path."""
    checks.integer("seed", seed, least=0, traceable=True)

    def add(update: jax.Array, noise: jax.Array, rate: Scalar, temperature: Scalar) -> jax.Array:
        # JAX splits a complex normal's unit variance between the two parts; each needs all of it.
        parts = 2 if jnp.iscomplexobj(update) else 1
        variance = jnp.asarray(2 * parts * rate * temperature, jnp.finfo(update.dtype).dtype)
        return update + elementwise.root(variance) * noise

    def on_trees(updates: PyTree, params: PyTree, step: jax.Array) -> PyTree:
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
        values = {"rate": rate(step), "temperature": temperature(step)}

        def heat(leaf: leaves.Leaf) -> jax.Array:
            leaf_key = jax.random.fold_in(key, jnp.uint32(paths.fingerprint(leaf.name)))
            noise = _normal_like(leaf_key, leaf.update)
            return leaves.apply(add, leaf.update, noise, **values)

        return leaves.map_leaves(heat, updates, params)

    return rules.stepped(on_trees, rate, temperature)


def _normal_like(key: jax.Array, like: jax.Array) -> jax.Array:
    """Noise that is drawn where it is needed: resharding it afterwards can cost collectives."""

    def draw(key: jax.Array) -> list[jax.Array]:
        return [jax.random.normal(key, like.shape, like.dtype)]

    return sharding.with_free_layout(draw, [like])(key)[0]
