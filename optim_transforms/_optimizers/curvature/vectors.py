"""Lists of real arrays as single vectors, which keep each array's shape and sharding."""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_transforms._engine import sharding
from optim_transforms._numerics import elementwise

Vector: TypeAlias = list[jax.Array]


def dot(x: Vector, y: Vector) -> jax.Array:
    """xᵀy. `optax.tree.vdot` flattens its arrays, which Explicit mesh axes refuse."""
    return optax.tree.sum(optax.tree.mul(x, y))


def is_finite(x: Vector) -> jax.Array:
    """Whether every entry is finite."""
    return functools.reduce(jnp.logical_and, [jnp.all(jnp.isfinite(a)) for a in x])


def unit_peak(x: Vector) -> tuple[Vector, jax.Array]:
    """`elementwise.unit_peak` over the whole vector, with a peak of 1 for zeros."""
    peak = optax.tree.max([jnp.abs(jax.lax.stop_gradient(a)) for a in x])
    peak = jnp.where(peak == 0, 1, peak)
    return [elementwise.divide(a, peak) for a in x], peak


def norm(x: Vector) -> jax.Array:
    """‖x‖, at any scale."""
    unit, peak = unit_peak(x)
    return peak * elementwise.root(dot(unit, unit))


def ravel(x: Vector) -> jax.Array:
    """One flat array."""
    return jnp.concatenate([sharding.replicated(a, x).ravel() for a in x])


def unravel(flat: jax.Array, like: Vector) -> Vector:
    """Undoes `ravel(like)`."""
    pieces = jax.lax.split(flat, [a.size for a in like])
    pairs = zip(pieces, like, strict=True)
    return [sharding.like(sharding.replicated(p.reshape(a.shape), like), a) for p, a in pairs]
