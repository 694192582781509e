"""Lists of real arrays as single vectors, which keep each array's shape and sharding."""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp

from optim_transforms._core import sharding
from optim_transforms._core.types import Scalar
from optim_transforms._numerics import elementwise

Vector: TypeAlias = list[jax.Array]


def dot(x: Vector, y: Vector) -> jax.Array:
    """xᵀy."""
    return functools.reduce(jnp.add, [jnp.sum(a * b) for a, b in zip(x, y, strict=True)])


def add_scaled(x: Vector, scale: Scalar, y: Vector) -> Vector:
    """x + scale · y."""
    return [a + scale * b for a, b in zip(x, y, strict=True)]


def scaled(scale: Scalar, x: Vector) -> Vector:
    """scale · x."""
    return [scale * a for a in x]


def where(condition: jax.Array, x: Vector, y: Vector) -> Vector:
    """x if `condition`, and otherwise y."""
    return [jnp.where(condition, a, b) for a, b in zip(x, y, strict=True)]


def is_finite(x: Vector) -> jax.Array:
    """Whether every entry is finite."""
    return functools.reduce(jnp.logical_and, [jnp.all(jnp.isfinite(a)) for a in x])


def unit_peak(x: Vector) -> tuple[Vector, jax.Array]:
    """`elementwise.unit_peak` over the whole vector, with a peak of 1 for zeros."""
    peaks = [jnp.max(jnp.abs(jax.lax.stop_gradient(a)), initial=0) for a in x]
    peak = functools.reduce(jnp.maximum, peaks)
    peak = jnp.where(peak == 0, 1, peak)
    return [elementwise.divide(a, peak) for a in x], peak


def size(x: Vector) -> int:
    """The number of entries."""
    return sum(a.size for a in x)


def ravel(x: Vector) -> jax.Array:
    """One flat array."""
    return jnp.concatenate([sharding.replicated(a, x).ravel() for a in x])


def unravel(flat: jax.Array, like: Vector) -> Vector:
    """Undoes `ravel(like)`."""
    pieces = jax.lax.split(flat, [a.size for a in like])
    pairs = zip(pieces, like, strict=True)
    return [sharding.like(sharding.replicated(p.reshape(a.shape), like), a) for p, a in pairs]
