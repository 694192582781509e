"""Symmetric products in full precision, from their lower tiles."""

import itertools

import jax
import jax.numpy as jnp

from optim_transforms._numerics.products import adjoint, full

Bands = list[jax.Array]

# A symmetric product is cut into at most this many tiles a side, each at least this large.
_MOST_BANDS, _LEAST_BAND = 4, 128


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
