"""Products of stacks of matrices in full precision, which is not an accelerator's default."""

import itertools

import jax
import jax.numpy as jnp

Bands = list[jax.Array]

# A symmetric product is cut into at most this many tiles a side, each at least this large.
_MOST_BANDS, _LEAST_BAND = 4, 128


def adjoint(x: jax.Array) -> jax.Array:
    """The conjugate transpose."""
    return jnp.conj(x.mT)


def identity_like(x: jax.Array) -> jax.Array:
    """The identity, with the shape and the dtype of the square matrices `x`."""
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def full(left: jax.Array, right: jax.Array) -> jax.Array:
    """left @ right, in the operands' own precision."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def to_bands(x: jax.Array) -> Bands:
    """Cuts matrices into bands of rows. Small ones stay in one."""
    size = x.shape[-2]
    count = max(min(_MOST_BANDS, size // _LEAST_BAND), 1)
    edges = [size * index // count for index in range(count + 1)]
    return [x[..., start:end, :] for start, end in itertools.pairwise(edges)]


def from_bands(bands: Bands) -> jax.Array:
    """Undoes `to_bands`."""
    return jnp.concatenate(bands, -2)


def symmetric(left: Bands, right: Bands) -> Bands:
    """left @ rightᵀ where that is symmetric, from the tiles on and below the diagonal.

    XLA copies a slice before it multiplies it, so a chain of these products stays in bands.
    """
    lower = [
        [full(band, adjoint(other)) for other in right[: i + 1]] for i, band in enumerate(left)
    ]
    return [
        jnp.concatenate([*tiles, *(adjoint(below[i]) for below in lower[i + 1 :])], -1)
        for i, tiles in enumerate(lower)
    ]


def gram(x: jax.Array) -> Bands:
    """XXᵀ."""
    return symmetric(bands := to_bands(x), bands)
