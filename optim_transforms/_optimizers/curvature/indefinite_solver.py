"""Solves with the absolute eigenvalues of a symmetric matrix that may be indefinite or singular.

Directions with no curvature above rounding are left out, which gives the solution of least norm.
"""

import math

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from optim_transforms._numerics import elementwise
from optim_transforms._numerics.products import full

# Above this side, a TPU's `eigh` is a divide-and-conquer that takes minutes to compile.
_LARGEST_QUICK_EIGH = 256


def solve(matrix: jax.Array, target: jax.Array, noise: float) -> jax.Array:
    """|M|⁻¹ target, without the eigenvalues under `noise` times the largest."""
    if len(matrix) <= _LARGEST_QUICK_EIGH:
        return by_eigenvalues(matrix, target, noise)
    return jax.lax.platform_dependent(
        tpu=lambda: by_sign(matrix, target, noise),
        default=lambda: by_eigenvalues(matrix, target, noise),
    )


def by_eigenvalues(matrix: jax.Array, target: jax.Array, noise: float) -> jax.Array:
    """`solve`, from the eigenvectors."""
    values, basis = jnp.linalg.eigh(matrix)
    sizes = jnp.abs(values)
    sizes = jnp.where(sizes > noise * jnp.max(sizes, initial=0), sizes, 0)
    return full(basis, elementwise.divide(full(target, basis), sizes))


def by_sign(matrix: jax.Array, target: jax.Array, noise: float) -> jax.Array:
    """`solve`, from two short loops of products. Here the cut is relative to the Frobenius norm.

    With S the sign of M, |M| is SM, and the sign of |M| less the cut tells which directions stay.
    """
    size = elementwise.rms(matrix) * len(matrix)
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    unit = elementwise.divide((matrix + matrix.T) / 2, size)
    # Each round multiplies a small eigenvalue by 1.5. These lift a hundredth of the cut to 1.
    rounds = math.ceil(math.log(100 / noise, 1.5)) + 6

    def sign(x: jax.Array) -> jax.Array:
        def advance(_: int, x: jax.Array) -> jax.Array:
            x = 1.5 * x - 0.5 * full(x, full(x, x))
            return (x + x.T) / 2

        return jax.lax.fori_loop(0, rounds, advance, x)

    absolute = full(sign(unit), unit)
    kept = (eye + sign(absolute - noise * eye)) / 2
    factor = jax.scipy.linalg.cho_factor((absolute + absolute.T) / 2 + (eye - kept))
    return elementwise.divide(
        full(kept, jax.scipy.linalg.cho_solve(factor, full(kept, target))), size
    )
