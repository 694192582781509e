"""`converged` is true at a minimum, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from flax import nnx

import optim_transforms as ot
from benchmarks import convergence, mgh
from tests.helpers import FULL

T = np.linspace(0, 2, 21)
DOSES = np.array([0, 0.1, 0.3, 1, 3, 10, 30, 100])
WIGGLE = 0.02 * np.random.default_rng(0).normal(size=21)


def fit_of(formula, start, **options):
    return jax.jit(lambda x: ot.least_squares(lambda x, _: formula(x, jnp), x, **options))(start)


def by_scipy(formula, start, bounds=(-np.inf, np.inf)):
    return scipy.optimize.least_squares(
        lambda x: formula(x, np), start, "3-point", bounds, **convergence.TIGHT
    )


def standard(name, *marks, times=1, dtype=np.float32):
    return pytest.param(name, times, dtype, marks=marks, id=f"{name}-{times}-{dtype.__name__}")


@pytest.mark.parametrize(
    ("name", "times", "dtype"),
    [
        standard("wood"),  # by way of a saddle
        standard("meyer"),  # a narrow, curved valley
        standard("helical_valley"),  # two parameters end at 0
        standard("helical_valley", FULL, dtype=np.float64),
        standard("brown_dennis", FULL),  # large residuals
        standard("brown_dennis", dtype=np.float64),
        standard("penalty_1", times=10),  # damped steps crawl
        standard("penalty_2", FULL, times=10),
        standard("osborne_1", FULL, times=10),  # only a step on trust gets around the bend
    ],
)
def test_it_reaches_the_known_minimum_and_says_so(request, name, times, dtype):
    if dtype is np.float64:
        request.getfixturevalue("x64")
    problem = mgh.PROBLEMS[name]
    fit = fit_of(problem.formula, dtype(times * problem.start))
    assert fit.converged
    # Meyer's residuals are 10,000 times smaller than its data, and float32 rounds them by 1%.
    digits = 1e-2 if name == "meyer" else 1e-4
    exact = problem.formula(np.float64(fit.params), np)
    assert exact @ exact == pytest.approx(problem.least, rel=digits, abs=1e-11)


@FULL
@pytest.mark.parametrize("name", mgh.PROBLEMS)
def test_the_flag_agrees_with_scipy_going_on_from_the_fit(x64, standard_promotion, name):
    problem = mgh.PROBLEMS[name]
    with np.errstate(all="ignore"):
        runs = convergence.runs(name, problem, problem.start[None], ["least_squares"], ["float32"])
    assert runs[0]["claims"]
    assert runs[0]["minimum"]


@FULL
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bard", "float64"),  # Newton's step would leave two entries on a plateau
        ("powell_badly_scaled", "float32"),  # of two rests that tie, only the later shows a minimum
    ],
)
def test_the_flag_is_right_from_far_off(x64, standard_promotion, name, dtype):
    problem = mgh.PROBLEMS[name]
    with np.errstate(all="ignore"):
        (run,) = convergence.runs(
            name, problem, mgh.starts(problem, [100]), ["least_squares"], [dtype]
        )
    assert run["claims"] == run["minimum"]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=FULL)])
def test_a_minimum_at_which_the_jacobian_vanishes(x64, dtype):
    solve = jax.vmap(lambda x: ot.least_squares(lambda x, _: x**2 + 5, x))
    fits = jax.jit(solve)(dtype([1, -30, 1e-3, 1e-12, 0]))
    assert fits.converged.all()
    np.testing.assert_allclose(fits.params, 0, atol=1e-6)


@FULL
def test_a_start_at_a_saddle_is_left():
    def residuals(w, xp):
        return w[0] * xp.sin(w[1] * T) - 2 * np.sin(T)

    fit = fit_of(residuals, jnp.zeros(2))
    assert fit.converged
    np.testing.assert_allclose(np.abs(fit.params), [2, 1], rtol=1e-5)


@FULL
def test_a_saddle_on_a_bound_is_left():
    def residuals(w, xp):
        return w[0] * T + xp.exp(-w[1] * T) - (0.5 * T + np.exp(-2 * T) + WIGGLE)

    bounds = np.array([-np.inf, 0]), np.inf
    fit = fit_of(residuals, jnp.zeros(2), bounds=bounds)
    assert fit.converged
    np.testing.assert_allclose(fit.params, by_scipy(residuals, [0.5, 2], bounds).x, rtol=1e-4)


@pytest.mark.parametrize("count", [pytest.param(10, marks=FULL), 50, pytest.param(400, marks=FULL)])
def test_a_line_over_unix_times_is_found_or_is_not_called_converged(count):
    k = np.arange(count, dtype=float)
    fit = fit_of(lambda w, _: w[0] + w[1] * (1.7e9 + 128 * k) - (20 + k / 10), jnp.zeros(2))
    # The intercept, -1.3e6, is rounded by more than the line rises from one point to the next.
    assert not fit.converged or abs(fit.params[1] - 0.1 / 128) < 3 / count * 0.1 / 128


def poisson(u, xp):
    return xp.diff(xp.pad(u, 1), 2) * (len(u) + 1) ** 2 + 8


@FULL
@pytest.mark.parametrize("max_steps", [4, 100])
@pytest.mark.parametrize("formula", [poisson, mgh.boundary_value])
def test_a_large_equation_is_solved_or_is_not_called_converged(formula, max_steps):
    t = mgh.grid(2000)
    if formula is poisson:
        start, solution = 0 * t, 4 * t * (1 - t)
    else:
        start, solution = t * (t - 1), 2 / (2 - t) - t - 1
    fit = fit_of(formula, np.float32(start), max_steps=max_steps)
    assert not fit.converged or np.abs(fit.params - solution).max() < 0.01


@FULL
@pytest.mark.parametrize(
    ("formula", "start", "size"),
    [(lambda x, _: x**2 + 5, 1, 0), (lambda x, _: x**2 - 1, 0, 1)],
    ids=["vanishing Jacobian", "maximum"],
)
def test_second_order_without_the_matrix(formula, start, size):
    fit = fit_of(formula, start * jnp.linspace(1, 2, 1100))
    assert fit.converged
    np.testing.assert_allclose(np.abs(fit.params), size, atol=1e-3)


@FULL
def test_rounding_that_the_jacobian_does_not_show():
    def residuals(w, xp):
        return (xp.tanh(w[0] * T + w[1]) + 300 * (1 + T)) - (np.tanh(T - 1) + 300 * (1 + T))

    solve = jax.vmap(lambda x: ot.least_squares(lambda w, _: residuals(w, jnp), x))
    fits = jax.jit(solve)(jnp.float32([[2, 0], [0.5, -0.5], [1, 0], [3, -2]]))
    assert fits.converged.all()
    np.testing.assert_allclose(fits.params, [[1, -1]] * 4, rtol=2e-4)


def dose_response(w, xp):
    return w[0] / (1 + (DOSES / w[1]) ** w[2]) - (2 / (1 + (DOSES / 3) ** 0.7) + WIGGLE[:8])


def test_a_dose_of_zero():
    fit = fit_of(dose_response, jnp.array([1.0, 1.0, 0.7]))
    assert fit.converged
    assert fit.steps < 15
    np.testing.assert_allclose(fit.params, by_scipy(dose_response, [1, 1, 0.7]).x, rtol=1e-4)


@FULL
def test_a_root_from_zero_and_held_at_zero():
    y = 0.5 * T + np.sqrt(2 * T) + WIGGLE

    def residuals(w, xp):
        return w[0] * T + xp.sqrt(w[1] * T) - y

    def solve(most):
        bounds = np.array([-np.inf, 0]), jnp.array([np.inf, most])
        return ot.least_squares(lambda w, _: residuals(w, jnp), jnp.array([1.0, 0]), bounds=bounds)

    fits = jax.jit(jax.vmap(solve))(jnp.array([np.inf, 0]))
    assert fits.converged.all()
    expected = [by_scipy(residuals, [1, 1]).x, [T @ y / (T @ T), 0]]
    np.testing.assert_allclose(fits.params, expected, rtol=1e-4)


@FULL
def test_a_tall_problem_is_solved_like_a_short_one():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 990_000)
    design = np.float32(np.vander(x, 17))
    y = np.float32(np.sin(9 * x) + 1e-3 * rng.normal(size=len(x)))
    fit = jax.jit(
        lambda *batch: ot.least_squares(lambda w, b: b[0] @ w - b[1], jnp.zeros(17), batch)
    )(design, y)
    least = np.linalg.lstsq(np.float64(design), np.float64(y))[1][0] / 2
    assert fit.converged
    assert float(fit.loss) == pytest.approx(least, rel=1e-3)


@FULL
def test_a_running_statistic_is_held():
    class Model(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.ones(()))
            self.mean = nnx.BatchStat(jnp.ones(()))
            self.calls = nnx.Variable(jnp.int32(3))

    fit = ot.least_squares(lambda m, _: m.scale[...] * (T - m.mean[...]) - 2 * T, Model())
    assert fit.converged
    assert (fit.params.mean[...], fit.params.calls[...]) == (1, 3)
    assert float(fit.params.scale[...]) == pytest.approx(2, rel=1e-5)
