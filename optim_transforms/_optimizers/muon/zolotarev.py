"""A rational function of the singular values, by inverses that are nearly all matrix products.

The result is (aI + Σ wⱼ (XXᵀ + pⱼI)⁻¹) X. Each inverse is RᵀR, where R is the inverse of a
Cholesky factor. Inverting by Schur complements alone would be cheaper, but squares the condition
number in its error.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms import _xla
from optim_transforms._core import checks, settings
from optim_transforms._numerics import products
from optim_transforms._numerics.products import adjoint, full
from optim_transforms._optimizers.muon import matmuls
from optim_transforms._optimizers.muon.matmuls import Half, diagonal_and_rest, scale_short_side

# Rounding moves the eigenvalues of a float32 Gram matrix of norm 1. With a smaller pole it could
# make XXᵀ + pI indefinite.
_LEAST_POLE = 2e-6
_MOST_POLES = 32  # far more than float64 can tell apart
_OPEN_FRACTION = settings.Domain("in (0, 1)", lambda value: 0 < value < 1)
# The slope at 0 up to which one pass of float16 serves. One pole has 404. Two have 933, and in one
# pass they would be off by 10% at rank 1.
_MOST_GAIN_IN_ONE_PASS = 500
_FEW_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Rational:
    """The function x (constant + Σ weightⱼ / (x² + poleⱼ))."""

    constant: float
    weights: tuple[float, ...]
    poles: tuple[float, ...]


def zolotarev(poles: int = 2, lower: float = 1e-3) -> Rational:
    """Zolotarev's rational function, for the `coefficients` of Muon and `orthogonalize`.

    It is the odd rational function with that many poles that is nearest to 1 on [lower, 1]. It
    takes one matrix inverse for each pole in place of the iteration, which on a CPU is about twice
    as fast. The inverses need full precision, and many small kernels on a GPU or TPU.

    | `poles` | Sends [0.001, 1] to |
    |---|---|
    | 1 | [0.40, 1.60] |
    | 2 | [0.80, 1.20] |
    | 3 | [0.94, 1.06] |

    Args:
        poles: The number of inverses.
        lower: The least singular value to lift, as a fraction of the matrix's Frobenius norm.

    Raises:
        ValueError: float32 cannot carry so many poles with so small a `lower`.

    Examples:
        >>> tx = ot.orthogonalize(coefficients=ot.zolotarev())
        >>> grads = jnp.diag(jnp.array([1000.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [1.2 0.8]
    """
    import scipy.special  # It is slow to import, and nothing else needs it.

    checks.integer("poles", poles, least=1)
    checks.static("lower", lower, "a number")
    lower = float(settings.number("lower", lower, _OPEN_FRACTION))
    if poles > _MOST_POLES:
        raise ValueError(f"poles must be at most {_MOST_POLES}, got {poles}")
    angles = np.arange(1, 2 * poles + 1) * scipy.special.ellipkm1(lower**2) / (2 * poles + 1)
    sn, cn, *_ = scipy.special.ellipj(angles, 1 - lower**2)
    shifts, zeros = ((lower * sn / cn) ** 2).reshape(poles, 2).T
    if not shifts[0] >= _LEAST_POLE:
        raise ValueError(
            f"zolotarev(poles={poles}, lower={lower}) has a pole under {_LEAST_POLE}, which "
            "rounding in float32 would swamp. Raise lower, or use fewer poles."
        )
    # The function is least at one end of the interval and greatest at the other.
    scale = 2 / sum(x * np.prod((x**2 + zeros) / (x**2 + shifts)) for x in (lower, 1.0))
    residues = [np.prod(zeros - p) / np.prod(shifts[shifts != p] - p) for p in shifts]
    weights = tuple(float(scale * residue) for residue in residues)
    return Rational(constant=float(scale), weights=weights, poles=tuple(shifts.tolist()))


class Base(NamedTuple):
    """Where the halving ends: `inverse_factor` takes blocks of up to `size` rows."""

    size: int
    inverse_factor: Callable[[jax.Array], jax.Array]


def _by_elimination(a: jax.Array) -> jax.Array:
    """The row operations that make `a` triangular, applied to I. The batch is the fast axis."""
    size = a.shape[-1]
    augmented = jnp.concatenate([a, products.identity_like(a)], -1).reshape(-1, size, 2 * size)
    row_numbers = jnp.arange(size, dtype=jnp.int32)[:, None, None]

    def eliminate(k: jax.Array, rows: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(rows[k, k].real).astype(a.dtype)
        pivot = rows[k] * scale[None]
        reduced = rows - jnp.conj(pivot[:size, None]) * pivot[None]
        return jnp.where(row_numbers > k, reduced, jnp.where(row_numbers == k, pivot[None], rows))

    rows = jax.lax.fori_loop(0, size, eliminate, jnp.moveaxis(augmented, 0, -1))
    return jnp.moveaxis(rows[:, size:], -1, 0).reshape(a.shape)


def _by_cholesky(a: jax.Array) -> jax.Array:
    factor = jax.lax.linalg.cholesky(a)
    identity = products.identity_like(a)
    return jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


# A CPU gets no LAPACK call. From size 32 up, one wakes OpenBLAS's threads, which then spin against
# XLA's, and two batched ones at once can wait forever for each other's thread in XLA's pool.
ON_CPU = Base(8, _by_elimination)
ON_ACCELERATOR = Base(128, _by_cholesky)


def apply(x: jax.Array, function: Rational, base: Base, half: Half | None = None) -> jax.Array:
    """`function` of the singular values of matrices of norm at most 1.

    `half` is for the two products with X. The inverses always have full precision.
    """
    if base is ON_CPU and x.dtype == jnp.float32 and _xla.HAS_XNNPACK_RACE:
        return apply(x.astype(jnp.complex64), function, base).real
    if half is None:
        if x.shape[-2] > x.shape[-1]:
            return apply(x.mT, function, base).mT
        return full(_multiplier(_gram(x), function, base), x)

    gain = function.constant + sum(map(operator.truediv, function.weights, function.poles))
    if half.dtype == jnp.bfloat16 or gain > _MOST_GAIN_IN_ONE_PASS:
        half = half.split()
    # At a low rank the diagonal is near `gain`. It must meet the exact X, or it would lift the
    # rounding of X to full size.
    diagonal, rest = diagonal_and_rest(_multiplier(half.gram(x), function, base))
    return scale_short_side(diagonal, x) + gain * half.on_short_side(rest / gain, x)


def _gram(x: jax.Array) -> jax.Array:
    """XXᵀ. The inverses magnify the rounding of its sums, and most where X has few rows.

    There it is summed over quarters of the columns, which round less.
    """
    if x.shape[-2] > _FEW_ROWS:
        return matmuls.from_bands(matmuls.gram(x))
    quarters = jnp.array_split(x, 4, axis=-1)
    return functools.reduce(operator.add, (full(part, adjoint(part)) for part in quarters))


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)  # A GPU and a TPU share a trace.
def _multiplier(gram: jax.Array, function: Rational, base: Base) -> jax.Array:
    """aI + Σ wⱼ (gram + pⱼI)⁻¹."""
    size = gram.shape[-1]
    identity = products.identity_like(gram)
    terms = zip(function.poles, function.weights, strict=True)
    shifted = jnp.stack([(gram + pole * identity) / weight for pole, weight in terms])
    if size <= base.size:
        factor = base.inverse_factor(shifted)
        total = _over_poles(factor, factor)
    else:
        # A quarter of R is zero, and RᵀR is symmetric: that leaves half the work.
        first, corner, second = _by_halves(shifted, base)
        top = _over_poles(first, first) + _over_poles(corner, corner)
        below = _over_poles(second, corner)
        total = jnp.block([[top, adjoint(below)], [below, _over_poles(second, second)]])
    return function.constant * identity + total[..., :size, :size]


def _over_poles(left: jax.Array, right: jax.Array) -> jax.Array:
    """The sum of leftᵀ @ right along the first axis."""
    precision = jax.lax.Precision.HIGHEST
    return jnp.einsum("p...ki,p...kj->...ij", jnp.conj(left), right, precision=precision)


def _inverse_factor(a: jax.Array, base: Base) -> jax.Array:
    """The lower triangular R for which RᵀR is the inverse of `a`."""
    size = a.shape[-1]
    if size <= base.size:
        return base.inverse_factor(a)
    first, corner, second = _by_halves(a, base)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])[..., :size, :size]


def _by_halves(a: jax.Array, base: Base) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The blocks R₁, R₂₁ and R₂ of R. An odd size is first made even by a 1 on the diagonal.

    R₁ is that of A₁₁. With L = A₂₁R₁ᵀ, R₂ is that of A₂₂ - LLᵀ, and R₂₁ = -R₂LR₁. The two halves
    are turns of one loop, so the code to compile grows with the logarithm of the size.
    """
    if a.shape[-1] % 2:
        a = jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, 1)] * 2).at[..., -1, -1].set(1)
    half = a.shape[-1] // 2

    def turn(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        block, *kept = carry
        factor = _inverse_factor(block, base)

        def eliminate() -> tuple[jax.Array, ...]:
            below = full(a[..., half:, :half], adjoint(factor))
            return a[..., half:, half:] - full(below, adjoint(below)), factor, full(below, factor)

        return jax.lax.cond(index == 0, eliminate, lambda: (factor, *kept))

    second, first, reach = jax.lax.fori_loop(0, 2, turn, (a[..., :half, :half],) * 3)
    return first, -full(second, reach), second
