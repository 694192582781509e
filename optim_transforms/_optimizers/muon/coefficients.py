"""The functions of the singular values that stand in for the constant 1."""

import dataclasses
from typing import Any, TypeAlias

import numpy as np

from optim_transforms._core import checks, settings

Row: TypeAlias = tuple[float, float, float]
Table: TypeAlias = tuple[Row, ...]

_JORDAN: Table = ((3.4445, -4.7750, 2.0315),) * 5

_SMALLEST = 1e-3  # the least singular value that Polar Express is designed for
_CUSHION = 0.02  # keeps a polynomial from sending the middle of its interval close to zero
_MARGIN = 1.02  # without it, an input of 1.0001 runs away
# Rounding moves the eigenvalues of a float32 Gram matrix of norm 1. With a smaller pole it could
# make XXᵀ + pI indefinite.
_LEAST_POLE = 2e-6
_MOST_POLES = 32  # far more than float64 can tell apart
_OPEN_FRACTION = settings.Domain("in (0, 1)", lambda value: 0 < value < 1)


@dataclasses.dataclass(frozen=True)
class Rational:
    """The function x (constant + Σ weightⱼ / (x² + poleⱼ))."""

    constant: float
    weights: tuple[float, ...]
    poles: tuple[float, ...]


Coefficients: TypeAlias = Table | Rational


def polar_express(steps: int = 5) -> Table:
    """Derives the Polar Express table, for the `coefficients` of Muon and `orthogonalize`.

    Each row is the odd quintic nearest to 1 on the interval that the earlier rows leave (Amsel et
    al., arXiv 2505.16932). Five rows send [0.001, 1] to [0.859, 1.141], where the default table
    sends [0.01, 1] to [0.68, 1.14]. More rows converge to 1.

    Args:
        steps: The number of rows.

    Examples:
        >>> [round(coefficient, 4) for coefficient in ot.polar_express()[0]]
        [8.1566, -22.4833, 15.8788]
    """
    checks.integer("steps", steps, least=1)
    low, high, rows = _SMALLEST, 1.0, []
    for step in range(steps):
        row = _nearest_to_one(max(low, _CUSHION * high), high)
        if _CUSHION * high > low:
            row *= 2 / (_powers(low) @ row + _powers(high) @ row)
        if step < steps - 1:
            row /= _powers(_MARGIN)
        rows.append(row)
        low = _powers(low) @ row
        high = 2 - low
    return as_table("rows", rows)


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
    return Rational(float(scale), tuple(float(scale * r) for r in residues), tuple(shifts.tolist()))


def checked(name: str, value: Any) -> Coefficients:
    """Checks a user's `coefficients`. `None` gives the default."""
    return value if isinstance(value, Rational) else as_table(name, value)


def as_table(name: str, rows: Any) -> Table:
    """Checks a user's table. `None` gives the default."""
    if rows is None:
        return _JORDAN
    expected = "rows of three finite numbers (a, b, c), one row for each iteration"
    try:
        table = np.asarray(rows, np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be {expected}, got {rows!r}. {checks.static_args_hint(name)}"
        ) from None
    if table.ndim != 2 or table.shape[1] != 3 or not table.size or not np.isfinite(table).all():
        raise ValueError(f"{name} must be {expected}, got {rows!r}")
    return tuple((a, b, c) for a, b, c in table.tolist())


def _powers(x: float) -> np.ndarray:
    return x ** np.array([1.0, 3.0, 5.0])


def _nearest_to_one(low: float, high: float) -> np.ndarray:
    """Remez's exchange: the error alternates at the ends and at the two stationary points."""
    if low >= (1 - 5e-6) * high:
        return np.array([15, -10, 3]) / (8 * _powers(high))
    inner, error = np.array([3 * low + high, low + 3 * high]) / 4, np.inf
    for _ in range(100):
        system = [[*_powers(x), (-1) ** i] for i, x in enumerate([low, *inner, high])]
        *row, new_error = np.linalg.solve(system, np.ones(4))
        if abs(new_error - error) < 1e-15:
            break
        squares = np.roots([5 * row[2], 3 * row[1], row[0]])
        inner, error = np.sqrt(np.sort(squares.real)), new_error
    return np.array(row)
