import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optim_transforms as ot
from benchmarks import fits
from tests.helpers import FULL, first_update, normal

X = np.linspace(0, 1, 30, dtype=np.float32)
NOISE = np.random.default_rng(0).normal(0, 0.01, 30).astype(np.float32)


def decay(w, noise, xp=jnp):
    x = X.astype(w.dtype)
    return w[0] * xp.exp(-w[1] * x) + w[2] - (2 * xp.exp(-3 * x) + 0.5 + noise)


def by_scipy(residuals, start, bounds=(-np.inf, np.inf)):
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    first = np.clip(np.float64(start), *bounds)
    return scipy.optimize.least_squares(residuals, first, "cs", bounds, **tight)


@functools.partial(jax.jit, static_argnums=0)
def fit_of(residuals, start, batch=None, **options):
    return ot.least_squares(residuals, start, batch, **options)


INF = np.inf
BOXES = {
    "inactive": ([1, 1, 1], [0, 0, 0], [9, 9, 9]),
    "active": ([1, 1, 0], [-INF, -INF, -INF], [INF, 2, INF]),
    "two active": ([1, 1, 1], [-INF, -INF, 0.7], [1.5, INF, INF]),
    "met at the start, and left": ([1, 1, 0], [1, 1, 0], [INF, INF, INF]),
    "met at the start, and kept": ([1, 4, 1], [0, 4, 0], [INF, INF, INF]),
    "start outside": ([-5, 50, 9], [0.1, 0, 0], [3, 2.5, 1]),
    "a corner": ([0.5, 5.5, 0], [0, 5, -1], [1, 6, 0.1]),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-8)])
def test_it_gives_scipys_answer_within_bounds(x64, dtype, tolerance):
    for name, box in BOXES.items():
        start, *bounds = np.array(box, dtype)
        fit = fit_of(decay, start, NOISE.astype(dtype), bounds=tuple(bounds))
        expected = by_scipy(lambda w: decay(w, np.float64(NOISE), np), start, np.float64(bounds))
        np.testing.assert_allclose(fit.params, expected.x, rtol=tolerance, err_msg=name)
        assert float(fit.loss) == pytest.approx(expected.cost, rel=tolerance)
        assert (fit.params.dtype, fit.converged) == (dtype, True), name
        assert fit.steps < 25, name


@FULL
def test_bounded_linear_problems_under_vmap_agree_with_an_exact_solver(x64):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(50, 20, 8)) + 3 * rng.normal(size=(50, 20, 1))
    b = 5 * rng.normal(size=(50, 20))

    def solve(a, b):
        return ot.least_squares(lambda w, _: a @ w - b, jnp.zeros(8), bounds=(0, 1))

    found = jax.jit(jax.vmap(solve))(a, b)
    exact = [scipy.optimize.lsq_linear(*pair, (0, 1), "bvls").x for pair in zip(a, b, strict=True)]
    np.testing.assert_allclose(found.params, exact, atol=1e-9)
    assert found.converged.all()
    assert found.steps.max() < 20


@FULL
def test_a_bounded_slope_moves_the_level_and_nothing_outside_is_evaluated():
    seen = []

    def residuals(w, _):
        jax.debug.callback(seen.append, w["slope"])
        return {"fit": w["slope"] * X + w["level"] - (3 * X + 1), "none": None}

    bounds = None, {"slope": 2, "level": None}
    fit = ot.least_squares(residuals, {"slope": 7.0, "level": 0.0}, bounds=bounds)
    chex.assert_trees_all_close(fit.params, {"slope": 2.0, "level": 1.5}, rtol=1e-6)
    assert max(seen) == 2


@FULL
@pytest.mark.parametrize("scaled", ["residuals", 0, 1, "opposite"])
def test_units_change_nothing_in_float32(scaled):
    def solve(factor):
        units = (
            jnp.ones(3).at[{"opposite": 2}.get(scaled, scaled)].set(factor)
            if scaled != "residuals"
            else 1
        )
        size = {"residuals": factor, "opposite": 1 / factor}.get(scaled, 1)
        fit = ot.least_squares(lambda w, _: size * decay(w / units, NOISE), units * jnp.ones(3))
        return fit._replace(params=fit.params / units)

    found = jax.jit(jax.vmap(solve))(jnp.float32([1, 1e-15, 3e-9, 7e5, 1e12]))
    best = by_scipy(lambda w: decay(w, np.float64(NOISE), np), np.ones(3)).x
    np.testing.assert_allclose(found.params, np.tile(best, (5, 1)), rtol=2e-5)
    assert found.converged.all()
    assert np.ptp(found.steps) <= 3


@FULL
@pytest.mark.parametrize(
    ("start", "unit"), [([1, 1e-30, 0], 1), ([0, 0, 0], 1), ([1, 1, 1], 3e-16)]
)
def test_a_start_of_zero_or_of_the_wrong_size(start, unit):
    fit = fit_of(in_a_unit, jnp.float32(start), unit)
    np.testing.assert_allclose(fit.params, [2 * unit, 3, 0.5], rtol=1e-4)
    assert fit.converged


def in_a_unit(w, unit):
    return decay(w.at[0].divide(unit), 0)


@FULL
@pytest.mark.parametrize("fit", fits.FITS.values(), ids=fits.FITS)
def test_it_ends_soon_after_it_arrives_and_only_where_scipy_gains_nothing(x64, fit):
    starts, batch = fit.starts(), fit.data()
    solve = jax.jit(jax.vmap(lambda w, n: ot.least_squares(fit.residuals, w, batch, max_steps=n)))
    found = solve(starts, np.full(len(starts), 1000))
    earlier = solve(starts, np.maximum(np.int64(found.steps) - 8, 0))
    best = min(found.loss)
    for at in np.flatnonzero(found.loss < best * (1 + 1e-9)):
        assert found.converged[at]
        assert not earlier.converged[at]
        assert earlier.loss[at] > best * (1 + 1e-14)
    jacobian = jax.jit(jax.jacfwd(fit.residuals))
    for w in found.params[found.converged]:
        j, r = np.asarray(jacobian(w, batch)), np.asarray(fit.residuals(w, batch))
        assert np.all(np.abs(r @ j) <= 1e-5 * np.linalg.norm(r) * np.linalg.norm(j, axis=0))


def freudenstein_roth(w, _):
    return w[0] + jnp.stack(
        [-13 + ((5 - w[1]) * w[1] - 2) * w[1], -29 + ((w[1] + 1) * w[1] - 14) * w[1]]
    )


@FULL
@pytest.mark.parametrize(
    ("residuals", "start", "loss"),
    [
        (lambda w, _: jnp.stack([10 * (w[1] - w[0] ** 2), 1 - w[0]]), [-1.2, 1], 0),
        (freudenstein_roth, [0.5, -2], 24.49213),  # a minimum at which J is singular
        (lambda w, _: (w[0] + w[1]) * X - X, [0, 5, 7], 0),  # redundant and unused
        (lambda w, _: w, [1, 2], 0),
        (lambda w, _: 0 * w + 1, [1, 2], 1),
        (lambda w, _: jnp.log(w), [30], 0),  # the first step gives NaN
    ],
)
def test_hard_minima(residuals, start, loss):
    fit = fit_of(residuals, jnp.float32(start))
    assert fit.converged
    assert float(fit.loss) == pytest.approx(loss, rel=1e-5, abs=1e-11)
    assert fit.steps < 100


@FULL
def test_the_floor_of_a_long_valley_is_found():
    years = np.float32(2000 + np.arange(5))
    fit = fit_of(
        lambda w, _: w[0] + w[1] * years - (years - 1960) / 2,
        [0.0, 0.0],
        bounds=(np.full(2, -1e4), 9),
    )
    assert fit.converged
    np.testing.assert_allclose(fit.params, [-980, 0.5], rtol=1e-3)


def poisson(u, _):
    return jnp.diff(jnp.pad(u, 1), 2) * (len(u) + 1) ** 2 + 8


@FULL
@pytest.mark.parametrize("size", [200, 1100])
def test_an_ill_conditioned_system_is_solved_or_says_that_it_is_not(size):
    fit = fit_of(poisson, jnp.zeros(size))
    assert fit.converged == (abs(fit.params.max() - 1) < 0.01) == (size == 200)


@FULL
def test_a_large_residual_or_parameter_does_not_hide_the_others():
    def solve(weight, level, constant):
        def residuals(w, _):
            valley = [10 * (w[1] - w[0] ** 2), 1 - w[0]]
            return jnp.stack([*valley, weight * (w[2] - level), constant])

        return ot.least_squares(residuals, jnp.array([-1.2, 1, level]))

    found = jax.jit(jax.vmap(solve))(*jnp.float32([[1e7, 1, 1], [1, 1e6, 1], [0, 0, 1e4]]))
    np.testing.assert_allclose(found.params[:, :2], 1, rtol=1e-5)
    assert found.converged.all()


@FULL
def test_a_root_whose_derivative_is_infinite_at_the_bound():
    fit = fit_of(lambda w, _: jnp.sqrt(w) - 0.1, 9.0, bounds=(0, np.inf))
    assert (fit.converged, float(fit.params)) == (True, pytest.approx(0.01))


@FULL
@pytest.mark.parametrize(
    ("residuals", "options"),
    [
        (lambda w, _: w * jnp.nan, {}),
        (lambda w, _: jnp.where(w < 1, jnp.nan, w), {}),  # every step is rejected
        (lambda w, _: 2 * jax.lax.stop_gradient(w) - w, {}),  # a wrong derivative
        (lambda w, _: jnp.exp(w) - 9, {"max_steps": 2}),
        (lambda w, _: w, {"bounds": (2.0, 1.0)}),  # traced, so that they cannot be refused
    ],
)
def test_what_is_no_convergence(residuals, options):
    fit = fit_of(residuals, 1.0, **options)
    assert not fit.converged
    assert jnp.isfinite(fit.params)
    assert fit.steps <= options.get("max_steps", 100)


@FULL
@pytest.mark.parametrize("rows", [40, 2400])
def test_more_parameters_than_the_dense_solver_takes(rows):
    a, units = normal(0, rows, 1100), 10 ** normal(1, 1100)
    target = jnp.tanh(a @ normal(2, 1100) / 100)
    fit = fit_of(lambda w, a: jnp.tanh(a @ (w / units) / 100) - target, jnp.zeros(1100), a)
    assert fit.converged
    assert fit.loss < 1e-10 * jnp.sum(target**2)


@FULL
def test_complex_and_half_precision_leaves_and_a_function():
    def residuals(w, _):
        return [w["z"] - (1 + 2j), w["f"](w["h"]) - 3]

    fit = ot.least_squares(residuals, {"z": 0j, "h": jnp.ones(2, jnp.bfloat16), "f": jnp.square})
    np.testing.assert_allclose(
        [fit.params["z"], *fit.params["h"]], [1 + 2j, 3**0.5, 3**0.5], rtol=1e-6
    )


@jax.custom_vjp
def opaque_exp(x):
    return jnp.exp(x)


opaque_exp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda y, g: (g * y,))


def through_custom_vjp(w, _):
    return jax.jit(opaque_exp)(w[0] * X) * w[1] - 2 * jnp.exp(-X)


@FULL
@pytest.mark.parametrize(
    "build", [ot.gauss_newton, functools.partial(ot.natural_gradient, likelihood="gaussian")]
)
def test_a_custom_vjp_is_differentiated_in_reverse_or_the_error_names_the_remedy(build):
    w = jnp.ones(2)
    plain = build(1.0, lambda w, _: jnp.exp(w[0] * X) * w[1] - 2 * jnp.exp(-X))
    actual = first_update(build(1.0, through_custom_vjp), w, w)
    np.testing.assert_allclose(actual, first_update(plain, w, w), rtol=1e-4)
    np.testing.assert_allclose(fit_of(through_custom_vjp, w).params, [-1, 2], rtol=1e-6)
    for solver in ("cg", "sample_space"):
        with pytest.raises(ValueError, match=r"custom_vjp.*solver='dense'"):
            first_update(build(1.0, through_custom_vjp, solver=solver), w, w)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"bounds": (1, {"a": 2, "b": [3, 0]})}, r"bounds of params\['b'\] cross"),
        ({"bounds": (np.nan, 1)}, "or are NaN"),
        ({"bounds": ({"a": 0}, 1)}, "lower of the bounds must be a number, or a tree like params"),
        (
            {"bounds": (0, {"a": 1, "b": np.ones(3)})},
            r"upper of the bounds does not fit params\['b'\]",
        ),
        ({"bounds": 1}, "bounds must be a pair"),
        ({"params": {"a": 1j}, "bounds": (0, 1)}, "is complex"),
        ({"params": {"a": 1}}, r"params\['a'\] is not floating point"),
        ({"params": {}}, "no value to fit"),
        ({"residuals": lambda w, _: jnp.arange(2)}, "residuals must return"),
        ({"residuals": lambda w, _: jnp.zeros(0)}, "at least one number"),
        ({"max_steps": -1}, "max_steps must be"),
    ],
)
def test_bad_input(wrong, message):
    arguments = {"residuals": lambda w, _: w, "params": {"a": 1.0, "b": jnp.ones(2)}}
    with pytest.raises(ValueError, match=message):
        ot.least_squares(**arguments | wrong)
