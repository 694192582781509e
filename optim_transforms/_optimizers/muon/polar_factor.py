"""Moves the singular values of a stack of matrices towards 1, with a path for each platform."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._numerics import elementwise
from optim_transforms._optimizers.muon import newton_schulz, zolotarev
from optim_transforms._optimizers.muon.matmuls import Half
from optim_transforms._optimizers.muon.zolotarev import Rational

Coefficients: TypeAlias = newton_schulz.Table | Rational
Method = Callable[[jax.Array], jax.Array]

_DEFAULT_DTYPES = {"cpu": jnp.float32, "gpu": jnp.float16, "tpu": jnp.bfloat16}
# How much of a stack is worked on at once. An accelerator wants large products, and needs a few
# times this much for their results. A CPU is fastest on one matrix at a time, which stays in its
# cache, except that the many tiny steps of a small inverse are best shared.
CPU_PIECE_BYTES = 4 * 2**20
ACCELERATOR_PIECE_BYTES = 32 * 2**20
_SMALL_MATRIX_BYTES = 2**19


def checked(name: str, value: Any) -> Coefficients:
    """Checks a user's `coefficients`. `None` gives the default."""
    return value if isinstance(value, Rational) else newton_schulz.as_table(name, value)


@dataclasses.dataclass(frozen=True)
class Polar:
    """Orthogonalizes on one platform: "cpu", "gpu" or "tpu". Equal ones share their compilation."""

    coefficients: Coefficients
    matmul_dtype: np.dtype | None
    platform: str

    def __call__(self, stack: jax.Array, least_norm: jax.Array | None = None) -> jax.Array:
        """Divides each matrix by its norm, or by `least_norm` if that is more, and lifts it."""
        return in_pieces(
            lambda x: self._lift(_normalized(x, least_norm)), stack, self._piece_bytes(stack)
        )

    def result_dtype(self, dtype: np.dtype) -> np.dtype:
        """The narrowest dtype that loses little of the results for matrices of `dtype`."""
        half = self._half(dtype)
        return dtype if half is None else np.dtype(half.dtype)

    def _half(self, dtype: np.dtype) -> Half | None:
        wanted = _DEFAULT_DTYPES[self.platform] if self.matmul_dtype is None else self.matmul_dtype
        if dtype != jnp.float32 or wanted == jnp.float32:
            return None
        if wanted == jnp.bfloat16:
            return Half(jnp.bfloat16)
        function = self.coefficients
        if not (isinstance(function, Rational) or newton_schulz.suits_float16(function)):
            return None
        return Half(jnp.float16, is_emulated=self.platform == "tpu")

    def _lift(self, x: jax.Array) -> jax.Array:
        half = self._half(x.dtype)
        if isinstance(self.coefficients, Rational):
            base = zolotarev.ON_CPU if self.platform == "cpu" else zolotarev.ON_ACCELERATOR
            return zolotarev.apply(x, self.coefficients, base, half)
        if half is None:
            return newton_schulz.with_least_work(x, self.coefficients)
        return newton_schulz.in_16_bits(x, self.coefficients, half)

    def _piece_bytes(self, stack: jax.Array) -> int:
        if self.platform != "cpu":
            return ACCELERATOR_PIECE_BYTES
        is_small = stack.size // len(stack) * stack.dtype.itemsize <= _SMALL_MATRIX_BYTES
        return CPU_PIECE_BYTES if is_small and isinstance(self.coefficients, Rational) else 0


def in_pieces(method: Method, stack: jax.Array, piece_bytes: int) -> jax.Array:
    """`method` on a few matrices at a time, or on one, each result written over its input."""
    most = max(piece_bytes * len(stack) // (stack.size * stack.dtype.itemsize), 1)
    pieces = math.ceil(len(stack) / most)
    length = math.ceil(len(stack) / pieces)

    def replace(index: jax.Array, stack: jax.Array) -> jax.Array:
        start = jnp.minimum(index * length, len(stack) - length)
        piece = jax.lax.dynamic_slice_in_dim(stack, start, length)
        result = method(piece[0])[None] if length == 1 else method(piece)
        if len(stack) % length:
            # The last piece overlaps the one before it.
            is_done = start + jnp.arange(length, dtype=start.dtype) < index * length
            result = jnp.where(is_done[:, None, None], piece, result)
        return jax.lax.dynamic_update_slice_in_dim(stack, result, start, 0)

    return jax.lax.fori_loop(0, pieces, replace, stack)


def _normalized(x: jax.Array, least_norm: jax.Array | None) -> jax.Array:
    x, peak = elementwise.unit_peak(x, (-2, -1))
    norm = elementwise.root(jnp.sum(elementwise.abs_square(x), (-2, -1), keepdims=True))
    if least_norm is not None:
        norm = jnp.maximum(norm, elementwise.divide(least_norm.astype(peak.dtype), peak))
    return elementwise.divide(x, norm)
