"""Tables of coefficients for the Newton-Schulz iteration."""

from typing import Any, TypeAlias

import numpy as np

from optim_transforms._core import checks

Row: TypeAlias = tuple[float, float, float]
Table: TypeAlias = tuple[Row, ...]

_JORDAN: Table = ((3.4445, -4.7750, 2.0315),) * 5

_SMALLEST = 1e-3  # the least singular value that Polar Express is designed for
_CUSHION = 0.02  # keeps a polynomial from sending the middle of its interval close to zero
_MARGIN = 1.02  # without it, an input of 1.0001 runs away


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
