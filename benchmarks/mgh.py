"""The 35 problems of Moré, Garbow and Hillstrom, "Testing Unconstrained Optimization Software".

Each function gives the residuals at x. `xp` is `jax.numpy`, or NumPy for a wider dtype. Where the
paper leaves the size open, the start sets it.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any  # of NumPy or of JAX
Formula: TypeAlias = Callable[[Array, ModuleType], Array]


class Problem(NamedTuple):
    """A formula, its standard start, and the least sum of squares that is known."""

    formula: Formula
    start: np.ndarray
    least: float


PROBLEMS: dict[str, Problem] = {}


def problem(start: Any, least: float = 0.0) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        PROBLEMS[formula.__name__] = Problem(formula, np.array(start, float), least)
        return formula

    return register


def count(last: int) -> np.ndarray:
    return np.arange(1.0, last + 1)


def table(numbers: str) -> np.ndarray:
    return np.array(numbers.split(), float)


def grid(size: int) -> np.ndarray:
    return count(size) / (size + 1)


@problem([-1.2, 1])
def rosenbrock(x: Array, xp: ModuleType) -> Array:
    return xp.concatenate([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


@problem([0.5, -2])
def freudenstein_roth(x: Array, xp: ModuleType) -> Array:
    first = -13 + x[0] + ((5 - x[1]) * x[1] - 2) * x[1]
    second = -29 + x[0] + ((x[1] + 1) * x[1] - 14) * x[1]
    return xp.stack([first, second])


@problem([0, 1])
def powell_badly_scaled(x: Array, xp: ModuleType) -> Array:
    return xp.stack([1e4 * x[0] * x[1] - 1, xp.exp(-x[0]) + xp.exp(-x[1]) - 1.0001])


@problem([1, 1])
def brown_badly_scaled(x: Array, xp: ModuleType) -> Array:
    return xp.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@problem([1, 1])
def beale(x: Array, xp: ModuleType) -> Array:
    return xp.stack([y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)])


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x: Array, xp: ModuleType) -> Array:
    i = count(10)
    return 2 + 2 * i - (xp.exp(i * x[0]) + xp.exp(i * x[1]))


@problem([-1, 0, 0])
def helical_valley(x: Array, xp: ModuleType) -> Array:
    turn = xp.arctan(x[1] / x[0]) / (2 * np.pi) + xp.where(x[0] < 0, 0.5, 0.0)
    return xp.stack([10 * (x[2] - 10 * turn), 10 * (xp.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]])


@problem([1, 1, 1], 8.21487e-3)
def bard(x: Array, xp: ModuleType) -> Array:
    y = table(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39")
    u = count(15)
    v = 16 - u
    return y - (x[0] + u / (v * x[1] + np.minimum(u, v) * x[2]))


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x: Array, xp: ModuleType) -> Array:
    rising = table(".0009 .0044 .0175 .0540 .1295 .2420 .3521 .3989")
    y = np.concatenate([rising, rising[-2::-1]])
    t = (8 - count(15)) / 2
    return x[0] * xp.exp(-x[1] * (t - x[2]) ** 2 / 2) - y


@problem([0.02, 4000, 250], 87.9458)
def meyer(x: Array, xp: ModuleType) -> Array:
    y = table(
        "34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872"
    )
    return x[0] * xp.exp(x[1] / (45 + 5 * count(16) + x[2])) - y


@problem([5, 2.5, 0.15])
def gulf(x: Array, xp: ModuleType) -> Array:
    t = count(10) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return xp.exp(-(xp.abs(y - x[1]) ** x[2]) / x[0]) - t


@problem([0, 10, 20])
def box_3d(x: Array, xp: ModuleType) -> Array:
    t = count(10) / 10
    return xp.exp(-t * x[0]) - xp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


@problem([3, -1, 0, 1])
def powell_singular(x: Array, xp: ModuleType) -> Array:
    a, b, c, d = x.reshape(-1, 4).T
    return xp.concatenate([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@problem([-3, -1, -3, -1])
def wood(x: Array, xp: ModuleType) -> Array:
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return xp.stack([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4)
def kowalik_osborne(x: Array, xp: ModuleType) -> Array:
    y = table(".1957 .1947 .1735 .1600 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
    u = table("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x: Array, xp: ModuleType) -> Array:
    t = count(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


@problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x: Array, xp: ModuleType) -> Array:
    y = table(
        ".844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751 .718 .685 .658 .628 .603 .580 "
        ".558 .538 .522 .506 .490 .478 .467 .457 .448 .438 .431 .424 .420 .414 .411 .406"
    )
    t = 10 * (count(33) - 1)
    return y - (x[0] + x[1] * xp.exp(-t * x[3]) + x[2] * xp.exp(-t * x[4]))


@problem([1, 2, 1, 1, 1, 1])
def biggs_exp6(x: Array, xp: ModuleType) -> Array:
    t = count(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * xp.exp(-t * x[0]) - x[3] * xp.exp(-t * x[1]) + x[5] * xp.exp(-t * x[4]) - y


@problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x: Array, xp: ModuleType) -> Array:
    y = table(
        "1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608 .655 .616 .606 .602 "
        ".626 .651 .724 .649 .649 .694 .644 .624 .661 .612 .558 .533 .495 .500 .423 .395 .375 .372 "
        ".391 .396 .405 .428 .429 .523 .562 .607 .653 .672 .708 .633 .668 .645 .632 .591 .559 .597 "
        ".625 .739 .710 .729 .720 .636 .581 .428 .292 .162 .098 .054"
    )
    t = (count(65) - 1) / 10
    peaks = sum(x[k] * xp.exp(-((t - x[k + 7]) ** 2) * x[k + 4]) for k in (1, 2, 3))
    return y - (x[0] * xp.exp(-t * x[4]) + peaks)


@problem(np.zeros(9), 1.39976e-6)
def watson(x: Array, xp: ModuleType) -> Array:
    powers = np.vander(count(29) / 29, len(x), increasing=True)
    slope = (powers[:, :-1] * count(len(x) - 1)) @ x[1:]
    ends = xp.stack([x[0], x[1] - x[0] ** 2 - 1])
    return xp.concatenate([slope - (powers @ x) ** 2 - 1, ends])


@problem([-1.2, 1] * 5)
def extended_rosenbrock(x: Array, xp: ModuleType) -> Array:
    return rosenbrock(x, xp)


@problem([3, -1, 0, 1] * 3)
def extended_powell(x: Array, xp: ModuleType) -> Array:
    return powell_singular(x, xp)


@problem(count(10), 7.08765e-5)
def penalty_1(x: Array, xp: ModuleType) -> Array:
    return xp.append(1e-5**0.5 * (x - 1), xp.sum(x**2) - 0.25)


@problem([0.5] * 10, 2.93660e-4)
def penalty_2(x: Array, xp: ModuleType) -> Array:
    i = count(len(x))
    y = np.exp(i[1:] / 10) + np.exp(i[:-1] / 10)
    grown = xp.exp(x / 10)
    small = xp.concatenate([grown[1:] + grown[:-1] - y, grown[1:] - float(np.exp(-0.1))])
    return xp.append(1e-5**0.5 * small, xp.stack([x[0] - 0.2, xp.sum(i[::-1] * x**2) - 1]))


@problem(1 - count(10) / 10)
def variably_dimensioned(x: Array, xp: ModuleType) -> Array:
    total = xp.sum(count(len(x)) * (x - 1))
    return xp.append(x - 1, xp.stack([total, total**2]))


@problem([0.1] * 10)
def trigonometric(x: Array, xp: ModuleType) -> Array:
    return len(x) - xp.sum(xp.cos(x)) + count(len(x)) * (1 - xp.cos(x)) - xp.sin(x)


@problem([0.5] * 10)
def brown_almost_linear(x: Array, xp: ModuleType) -> Array:
    return xp.append(x[:-1] + xp.sum(x) - (len(x) + 1), xp.prod(x) - 1)


@problem(grid(10) * (grid(10) - 1))
def boundary_value(x: Array, xp: ModuleType) -> Array:
    padded = xp.pad(x, 1)
    source = (x + grid(len(x)) + 1) ** 3 / (2 * (len(x) + 1) ** 2)
    return 2 * x - padded[:-2] - padded[2:] + source


@problem(grid(10) * (grid(10) - 1))
def integral_equation(x: Array, xp: ModuleType) -> Array:
    t = grid(len(x))
    kernel = np.minimum.outer(t, t) * (1 - np.maximum.outer(t, t))
    return x + kernel @ (x + t + 1) ** 3 / (2 * (len(x) + 1))


@problem([-1] * 10)
def broyden_tridiagonal(x: Array, xp: ModuleType) -> Array:
    padded = xp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


@problem([-1] * 10)
def broyden_banded(x: Array, xp: ModuleType) -> Array:
    band = sum(np.eye(len(x), k=k) for k in (-5, -4, -3, -2, -1, 1))
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


@problem([1] * 10, 10)
def linear_full_rank(x: Array, xp: ModuleType) -> Array:
    return xp.pad(x, (0, 10)) - xp.sum(x) / 10 - 1


@problem([1] * 10, 20 * 19 / (2 * 41))
def linear_rank_1(x: Array, xp: ModuleType) -> Array:
    return count(20) * xp.sum(count(10) * x) - 1


@problem([1] * 10, (20**2 + 3 * 20 - 6) / (2 * 37))
def linear_rank_1_with_zeros(x: Array, xp: ModuleType) -> Array:
    return np.pad(count(18), 1) * xp.sum(count(10)[1:-1] * x[1:-1]) - 1


@problem(grid(8), 3.51687e-3)
def chebyquad(x: Array, xp: ModuleType) -> Array:
    polynomials = [xp.ones_like(x), 2 * x - 1]
    while len(polynomials) <= len(x):
        polynomials.append(2 * (2 * x - 1) * polynomials[-1] - polynomials[-2])
    integrals = [0.0 if i % 2 else -1 / (i**2 - 1) for i in range(1, len(x) + 1)]
    return xp.mean(xp.stack(polynomials[1:]), 1) - np.array(integrals)


def starts(problem: Problem, times: Sequence[float]) -> np.ndarray:
    """Multiples of the start. As in MINPACK, ten times a start of zeros is all tens."""
    base = problem.start if problem.start.any() else np.ones_like(problem.start)
    return np.stack([problem.start if each == 1 else each * base for each in times])
