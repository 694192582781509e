"""Reads a user's gradient as a multiple of that of ½‖r‖², with or without a ridge penalty."""

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core.types import Scalar
from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import vectors
from optim_transforms._optimizers.curvature.jacobian import Linear
from optim_transforms._optimizers.curvature.vectors import Vector

# Vectors whose cosine is above this differ only by a factor and by their rounding.
_PARALLEL = 0.999
# One reading of a gradient replaces another that fits this many times worse.
_PLAINLY = 10


def strength(gradient: Vector, point: Vector) -> jax.Array:
    """The λ of a ridge whose `gradient` is λ times `point`, or 0 in the entries that it spares."""
    return divide(vectors.dot(gradient, gradient), vectors.dot(gradient, point))


def for_half_squares(g: Vector, linear: Linear, point: Vector) -> Vector:
    """The gradient of ½‖r‖² and any ridge, from that of a multiple, such as the mean."""
    own = linear.pull(linear.outputs)
    factor = vectors.norm(g) / vectors.norm(own)
    count = optax.tree.size(linear.outputs)
    usual = jnp.array([2, 1 / count, 2 / count], factor.dtype)
    is_sum_or_mean = jnp.any(jnp.abs(factor - usual) < 0.01 * usual)
    # A ridge penalty can leave g parallel too. It shows in a difference along the parameters.
    has_ridge = _is_parallel(optax.tree.sub(g, own), point)
    is_multiple = _is_parallel(g, own) & (is_sum_or_mean | ~has_ridge)
    with_ridge = optax.tree.scale(1 / _factor_beside_ridge(g, own, point, usual), g)
    return optax.tree.where(is_multiple, own, with_ridge)


def _factor_beside_ridge(g: Vector, own: Vector, point: Vector, usual: jax.Array) -> jax.Array:
    """The c among `usual` for which g/c is `own` plus the gradient of a ridge, or else 1."""

    def misfit(factor: Scalar) -> jax.Array:
        extra = optax.tree.sub(optax.tree.scale(1 / factor, g), own)
        unit, peak = vectors.unit_peak(extra)
        slope = jnp.maximum(strength(unit, point), 0)
        # The penalty may spare some entries, such as biases.
        errors = [
            jnp.minimum(jnp.abs(e), jnp.abs(e - slope * x))
            for e, x in zip(unit, point, strict=True)
        ]
        return peak * vectors.norm(errors)

    misfits = jnp.stack([misfit(factor) for factor in usual])
    return jnp.where(_PLAINLY * jnp.min(misfits) < misfit(1), usual[jnp.argmin(misfits)], 1)


def _is_parallel(x: Vector, y: Vector) -> jax.Array:
    x, _ = vectors.unit_peak(x)
    y, _ = vectors.unit_peak(y)
    return vectors.dot(x, y) > _PARALLEL * vectors.norm(x) * vectors.norm(y)
