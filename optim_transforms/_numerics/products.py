"""Products of stacks of matrices in full precision, which is not an accelerator's default."""

import jax
import jax.numpy as jnp


def adjoint(x: jax.Array) -> jax.Array:
    """The conjugate transpose."""
    return jnp.conj(x.mT)


def identity_like(x: jax.Array) -> jax.Array:
    """The identity, with the shape and the dtype of the square matrices `x`."""
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def full(left: jax.Array, right: jax.Array) -> jax.Array:
    """left @ right, in the operands' own precision."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
