"""`gauss_newton`, and the damping that tunes itself."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import optim_transforms as ot
from benchmarks import fits
from optim_transforms._optimizers.curvature import solvers
from tests import references
from tests.helpers import FULL, all_finite, first_update, normal, relative_error, take

SOLVERS = ["dense", "cg", "sample_space"]
X = np.linspace(0, 2, 7)


def valley(w, batch, xp=jnp):
    """Rosenbrock's residuals, and a third that keeps the loss above 0."""
    return xp.stack([10 * (w[1] - w[0] ** 2), 1 - w[0], 0.1 * w[1] - batch])


def jacobian(w):
    return np.array([[-20 * w[0], 10], [-1, 0], [0, 0.1]])


valley_loss = fits.half_squares(valley)
BUILDS = {
    "gauss_newton": lambda rate=1.0, **o: ot.gauss_newton(rate, valley, **o),
    "newton": lambda rate=1.0, **o: ot.newton(rate, valley_loss, adaptive=True, **o),
    "natural_gradient": lambda rate=1.0, **o: ot.natural_gradient(
        rate, lambda w, b: valley(w, b)[None], "gaussian", adaptive=True, loss=valley_loss, **o
    ),
}
EACH = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


@pytest.mark.parametrize(
    ("name", "solver", "options"),
    [
        *(
            (name, solver, {})
            for name in ("gauss_newton", "natural_gradient")
            for solver in SOLVERS
        ),
        ("gauss_newton", "dense", {"corrections": 3}),
        ("gauss_newton", "cg", {"corrections": 1, "rate": 0.7}),
        ("newton", "dense", {"damping": 1e-3}),
        ("newton", "cg", {"damping": 1e-3, "rate": 2.5}),
    ],
)
def test_step_by_step_in_float64(x64, name, solver, options):
    start, steps = np.array([-1.2, 1.0]), 14
    batch_at = (lambda t: 0.5 + 0.25 * (t % 3)) if name == "natural_gradient" else lambda t: 0.5

    def curvature(w, batch):
        exact = np.diag([-200 * (w[1] - w[0] ** 2), 0]) if name == "newton" else 0
        return jacobian(w).T @ jacobian(w) + exact

    loop = references.levenberg_marquardt(
        start,
        lambda w, t: valley(w, batch_at(t), np),
        jacobian,
        curvature,
        options.get("rate", 1.0),
        corrections=options.get("corrections", 0),
        for_minibatches=name == "natural_gradient",
    )
    expected = take(loop, steps)
    tx = BUILDS[name](solver=solver, **options)
    with jax.numpy_dtype_promotion("standard"):
        w, state, losses = fits.train(tx, valley_loss, jnp.array(start), batch_at, steps)
    assert (np.diff(expected[:, 0]) == 0).any() or "corrections" in options, "none is rejected"
    np.testing.assert_allclose(
        losses[1:],
        [valley_loss(x[:2], batch_at(t + 1)) for t, x in enumerate(expected[:-1])],
        rtol=1e-6,
    )
    np.testing.assert_allclose([*w, optax.tree.get(state, "damping")], expected[-1], rtol=1e-6)


@pytest.mark.parametrize(
    ("gain", "step", "damping"),
    [(1, 0.5, 1 / 3), (0.75, 0.5, 0.875), (0.5, 0.5, 1), (0.25, 0.5, 1.125), (-1, 0, 4)],
)
def test_the_damping_follows_the_share_of_the_predicted_fall_that_came_true(gain, step, damping):
    # At 0 the slope is -1 and the curvature 1. So with δ = 1 the step is 1/2, the fall that it
    # predicts is 3/8, and the quartic takes back all but `gain` of that.
    def loss(w, _):
        return (w - 1) ** 2 / 2 + 6 * (1 - gain) * w**4

    tx, w = ot.newton(1.0, loss, damping=1.0, adaptive=True), jnp.zeros(())
    updates, state = jax.jit(tx.update)(jax.grad(loss)(w, None), tx.init(w), w, batch=None)
    assert (updates, optax.tree.get(state, "damping")) == pytest.approx((step, damping), rel=1e-5)


@FULL
@EACH
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_never_climbs_and_fits_new_data_long_after_it_has_converged(request, build, dtype):
    if dtype is np.float64:
        request.getfixturevalue("x64")

    def solve(w):
        return fits.train(
            build(), valley_loss, w, lambda t: jnp.where(t < 1100, 0.5, 0.1).astype(dtype), 1130
        )

    w, state, losses = jax.jit(jax.vmap(solve))(jnp.array([[-1.2, 1.0], [3.0, -2.0]], dtype))
    assert np.all(np.diff(losses[:, :1100]) <= 1e-6)
    assert all_finite(state)
    np.testing.assert_allclose(w, 1, atol=1e-4)


@EACH
@pytest.mark.parametrize("trouble", ["gradient", "batch", "rate"])
def test_a_step_that_says_nothing_keeps_the_damping(build, trouble):
    tx, w = build(0.0 if trouble == "rate" else 1.0, damping=0.5), jnp.array([-1.2, 1.0])
    grads = jax.grad(valley_loss)(w, 0.5) * (np.nan if trouble == "gradient" else 1)
    updates, state = jax.jit(tx.update)(
        grads, tx.init(w), w, batch=np.nan if trouble == "batch" else 0.5
    )
    np.testing.assert_array_equal(updates, np.nan if trouble == "gradient" else 0)
    assert all_finite(state)
    assert optax.tree.get(state, "damping") == 0.5


@pytest.mark.parametrize("corrections", [0, 2])
def test_a_nan_trial_is_a_rejection(corrections):
    def residuals(w, _):
        return jnp.log(w) + 5

    tx = ot.gauss_newton(1.0, residuals, corrections=corrections)
    w, state, losses = fits.train(tx, fits.half_squares(residuals), jnp.ones(1), lambda t: None, 40)
    assert losses[1] == losses[0]
    assert all_finite((state, losses))
    np.testing.assert_allclose(w, np.exp(-5), rtol=1e-5)


@pytest.mark.parametrize("adaptive", [False, True])
def test_the_gradient_of_the_mean_gives_the_same_step(adaptive):
    tx, w = ot.gauss_newton(0.1, valley, adaptive=adaptive), jnp.array([-1.2, 1.0])
    step, g = (
        jax.jit(lambda g: tx.update(g, tx.init(w), w, batch=0.5)[0]),
        jax.grad(valley_loss)(w, 0.5),
    )
    assert step(g).all()
    np.testing.assert_array_equal(step(2 * g / 3), step(g))
    if not adaptive:
        j, other = jacobian(np.float64(w)), np.array([1.0, -1.0], np.float32)
        expected = -0.1 * np.linalg.solve(j.T @ j + 1e-3 * np.eye(2), other)
        np.testing.assert_allclose(step(other), expected, rtol=1e-3)


DESIGNS = {
    "random": np.float64(normal(0, 20, 4)),
    "nearly singular": np.vander(np.linspace(1, 2, 20), 4),
    "identity": np.eye(4),  # the penalty's gradient is parallel to that of the squares
    "one column": np.ones((20, 1)),
}


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
@pytest.mark.parametrize("options", [{}, {"corrections": 2}], ids=["plain", "corrected"])
def test_a_ridge_penalty_in_the_gradient_is_minimized_too(x64, design, options):
    y = 3 + np.float64(normal(1, len(design)))

    def residuals(w, _):
        return design @ w - y

    def end(ridge):
        def loss(w, batch):
            return fits.half_squares(residuals)(w, batch) + ridge * w @ w / 2

        tx = ot.gauss_newton(1.0, residuals, **options)
        return fits.train(tx, loss, jnp.zeros(design.shape[1]), lambda t: None, 30)[0]

    ridges = np.array([1e-3, 0.1, 1, 30])
    eye = np.eye(design.shape[1])
    expected = [np.linalg.solve(design.T @ design + ridge * eye, y @ design) for ridge in ridges]
    np.testing.assert_allclose(jax.jit(jax.vmap(end))(ridges), expected, rtol=1e-7)


@pytest.mark.parametrize("penalized", [[1, 1, 1], [1, 1, 0]], ids=["all", "offset spared"])
def test_a_ridge_beside_the_sum_or_the_mean_of_the_squares(penalized):
    t = np.linspace(0, 3, 200, dtype=np.float32)
    y = 2 * np.exp(-1.3 * t) + 0.5 + 0.05 * np.float32(normal(0, len(t)))
    weights = np.sqrt(2 * np.float32(penalized))

    def errors(w, xp):
        return w[0] * xp.exp(-w[1] * t) + w[2] - y

    def with_penalty(w, xp):
        return xp.concatenate([errors(w, xp), weights * w])

    def end(factor):
        def loss(w, _):
            return factor * jnp.sum(with_penalty(w, jnp) ** 2) / 2

        tx = ot.gauss_newton(1.0, lambda w, _: errors(w, jnp))
        return fits.train(tx, loss, jnp.ones(3), lambda t: None, 30)[0]

    ends = jax.jit(jax.vmap(end))(np.float32([1, 2, 1 / len(t), 2 / len(t)]))
    expected = scipy.optimize.least_squares(with_penalty, np.ones(3), args=[np], ftol=1e-15).x
    np.testing.assert_allclose(ends, np.broadcast_to(expected, ends.shape), rtol=1e-4)


@pytest.mark.parametrize("ridge", [[100, 5, 5, 5], [1000, 0, 1, 30]])
def test_a_ridge_of_unequal_strengths(x64, ridge):
    design = DESIGNS["random"]
    y = 3 + np.float64(normal(1, len(design)))
    ridge = np.float64(ridge)

    def residuals(w, _):
        return design @ w - y

    def loss(w, batch):
        return fits.half_squares(residuals)(w, batch) + ridge @ w**2 / 2

    w, _, _ = fits.train(ot.gauss_newton(1.0, residuals), loss, jnp.ones(4), lambda t: None, 1000)
    expected = np.linalg.solve(design.T @ design + np.diag(ridge), y @ design)
    np.testing.assert_allclose(w, expected, rtol=1e-6)


@pytest.mark.parametrize("penalized", [[1, 1], [0, 1]], ids=["both", "one"])
def test_a_ridge_penalty_on_a_curve(penalized):
    ridge = 0.3 * np.float32(penalized)

    def residuals(w, _, xp=jnp):
        return w[0] * xp.exp(-w[1] * X) - 2 * np.exp(-3 * X)

    def loss(w, batch):
        return fits.half_squares(residuals)(w, batch) + ridge @ w**2 / 2

    w, _, _ = fits.train(ot.gauss_newton(1.0, residuals), loss, jnp.ones(2), lambda t: None, 60)
    expected = scipy.optimize.least_squares(
        lambda w: np.append(residuals(w, None, np), ridge**0.5 * w), [1, 1], ftol=1e-15
    )
    np.testing.assert_allclose(w, expected.x, rtol=1e-4)


@FULL
@pytest.mark.parametrize("solver", SOLVERS)
def test_the_units_of_the_residuals_hardly_matter_in_float32(solver):
    def residuals(w, unit):
        return unit * (w[0] * jnp.exp(-w[1] * X) - 2 * np.exp(-3 * X))

    def end(unit):
        tx = ot.gauss_newton(1.0, residuals, solver=solver)
        return fits.train(tx, fits.half_squares(residuals), jnp.ones(2), lambda t: unit, 12)[0]

    ends = jax.jit(jax.vmap(end))(jnp.float32([1, 1e-12, 1e11]))
    np.testing.assert_allclose(ends, [[2, 3]] * 3, rtol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_residuals_may_be_a_tree_and_complex(x64, solver):
    def residuals(p, _):
        z = jax.lax.complex(p["w"][0], 2 * p["w"][1])
        return {"z": z - (1 + 4j), "rest": [None, p["w"][2:] * p["fixed"] - 6]}

    params = {"w": jnp.zeros(3), "fixed": jnp.array(2.0)}
    tx, grads = (
        ot.gauss_newton(1.0, residuals, damping=1e-9, solver=solver),
        {"w": -jnp.array([1.0, 8, 12])},
    )
    updates = first_update(tx, params, grads | {"fixed": None})
    chex.assert_trees_all_close(updates, {"w": jnp.array([1.0, 2, 3]), "fixed": 0.0}, rtol=1e-6)


def gaussian_kl(p, q):
    """The log of the deviation is shared by all examples."""
    ratio, gap = jnp.exp(2 * (p["log"] - q["log"])), (p["mean"] - q["mean"]) / jnp.exp(q["log"])
    return jnp.mean(ratio + gap**2 - 1) / 2 - (p["log"] - q["log"])


@pytest.mark.parametrize("solver", [*SOLVERS, "auto"])
@pytest.mark.parametrize("named", [False, True])
def test_a_model_may_return_a_tree(x64, solver, named):
    def model(w, _):
        return {"mean": w[0] + w[1] * X, "log": w[2]}

    w, design = jnp.array([1.0, 2.0, 0.5]), np.stack([1 + 0 * X, X], 1)
    fisher = np.diag([0, 0, 1.0 if named else 2.0])
    fisher[:2, :2] = design.T @ design / len(X) / (1 if named else np.e)
    tx = ot.scale_by_inverse_fisher(model, "gaussian" if named else gaussian_kl, solver=solver)
    assert (
        relative_error(first_update(tx, w, w), np.linalg.solve(fisher + 1e-3 * np.eye(3), w)) < 1e-9
    )


@FULL
def test_a_derivative_passes_through_a_step_that_is_taken(x64):
    @jax.jit
    def end(batch):
        tx = ot.gauss_newton(0.1, valley, corrections=1)
        return fits.train(tx, valley_loss, jnp.array([-1.2, 1.0]), lambda t: batch, 1)[0].sum()

    assert float(jax.grad(end)(0.5)) == pytest.approx(
        float(end(0.501) - end(0.499)) / 0.002, rel=1e-6
    )


def test_the_damping_moves_with_the_state():
    tx, w = BUILDS["natural_gradient"](), jnp.array([-1.2, 1.0])
    w, state, _ = fits.train(tx, valley_loss, w, lambda t: 0.5, 5)
    moved = ot.transfer_state(state, optax.chain(optax.identity(), tx), w)
    chex.assert_trees_all_equal(moved[1], state)
    fixed = ot.newton(1.0, valley_loss).init(w)
    assert optax.tree.get(ot.transfer_state(fixed, tx, w), "damping") == np.float32(1e-3)


@FULL
@pytest.mark.parametrize("name", ["saturation", "rational", "Michaelis-Menten"])
def test_badly_scaled_fits_reach_scipys_answer_from_every_start(x64, name):
    fit = fits.FITS[name]
    batch, tx = fit.data(), ot.gauss_newton(1.0, fit.residuals)
    residuals = jax.jit(fit.residuals)
    best = scipy.optimize.least_squares(
        lambda w: np.asarray(residuals(w, batch)),
        fit.truth,
        x_scale=fit.truth,
        ftol=1e-15,
        xtol=1e-15,
        gtol=1e-15,
    ).x
    found = jax.vmap(
        lambda w: fits.train(tx, fits.half_squares(fit.residuals), w, lambda t: batch, 300)[0]
    )(fit.starts())
    np.testing.assert_allclose(found, np.broadcast_to(best, found.shape), rtol=1e-4)


@FULL
def test_a_poisson_problem(x64):
    tx, points = ot.gauss_newton(1.0, fits.poisson_residuals), jnp.linspace(-1, 1, 66)[1:-1]
    loss = fits.half_squares(fits.poisson_residuals)
    solve = jax.jit(lambda p: fits.poisson_error(fits.train(tx, loss, p, lambda t: points, 300)[0]))
    assert solve(fits.network(jax.random.key(0), 1, 32, 1)) < 1e-6


@FULL
@pytest.mark.parametrize("size", [16, 32])
def test_the_docstrings_classifier_does_not_diverge_on_small_batches(size):
    assert '(1.0, logits, "categorical", adaptive=True, loss=loss)' in ot.natural_gradient.__doc__
    data, params = (
        jax.tree.map(jnp.asarray, fits.digits()),
        fits.network(jax.random.key(0), 64, 32, 10),
    )
    tx = ot.natural_gradient(
        1.0, fits.logits, "categorical", adaptive=True, loss=fits.cross_entropy
    )
    params, _, losses = fits.train(tx, fits.cross_entropy, params, fits.sampler(data, size), 60)
    assert losses.max() < 3
    assert fits.cross_entropy(params, data) < 0.4


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_product_is_exact_and_a_tpu_gets_no_large_eigh(platform, solver):
    def model(w, x):
        return jnp.tanh(x @ w) @ w.T

    tx = ot.natural_gradient(
        1.0, model, "categorical", solver=solver, adaptive=True, loss=lambda w, x: model(w, x).sum()
    )
    w = jnp.ones((20, 20))
    with jax.default_matmul_precision(None):
        traced = jax.jit(tx.update).trace(w, tx.init(w), w, batch=w)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 8
    assert all("HIGHEST" in line for line in products)
    assert platform == "cuda" or "eigh" not in text.lower()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float64, 1e-10)])
def test_a_tpus_indefinite_solve(x64, dtype, tolerance):
    basis, target = np.linalg.qr(normal(0, 8, 8, dtype=float))[0], np.float64(normal(1, 8))
    values = np.array([5, -3, 1, -0.1, 0.01, 0, 0, -0.02])
    matrix, noise = (
        jnp.asarray(1e6 * basis * values @ basis.T, dtype),
        12 * float(np.finfo(dtype).eps),
    )
    expected = np.linalg.pinv(1e6 * basis * np.abs(values) @ basis.T, 1e-9) @ target
    solve = jax.jit(solvers.by_sign, static_argnums=2)
    assert relative_error(solve(matrix, target.astype(dtype), noise), expected) < tolerance
    assert not solve(0 * matrix, target.astype(dtype), noise).any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BUILDS["natural_gradient"](momentum=0.9), "cannot take momentum"),
        (lambda: BUILDS["natural_gradient"](max_kl=0.1), "cannot take max_kl"),
        (lambda: ot.natural_gradient(1.0, valley, "gaussian", adaptive=True), "needs loss="),
        (lambda: ot.gauss_newton(1.0, valley, adaptive=False, corrections=1), "adaptive=True"),
        (lambda: ot.gauss_newton(1.0, None), "residuals must be a function"),
        (lambda: ot.gauss_newton(1.0, lambda w, _: {}), "residuals must return"),
        (lambda: ot.gauss_newton(1.0, lambda w, _: w > 0), "residuals must return"),
        (lambda: ot.newton(1.0, lambda w, _: w, adaptive=True), "one real scalar"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        first_update(build(), jnp.ones(2), jnp.ones(2))
