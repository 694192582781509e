"""Natural gradient and Newton against explicitly built matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import optim_transforms as ot
from tests import references as ref
from tests.helpers import all_finite, normal, relative_error, scan, take

SOLVERS = ["dense", "cg", "sample_space"]


def poisson_kl(p, q):
    return jnp.mean(jnp.sum((jnp.exp(p) * (p - q - 1) + jnp.exp(q)).reshape(-1, p.shape[-1]), -1))


def categorical_kl(p, q):
    return jnp.mean(
        jnp.sum(jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q)), -1)
    )


LIKELIHOODS = {
    "categorical": ("categorical", "categorical"),
    "bernoulli": ("bernoulli", "bernoulli"),
    "gaussian": ("gaussian", "gaussian"),
    "poisson function": (poisson_kl, "poisson"),
    "categorical function": (categorical_kl, "categorical"),
}


def network(w, x):
    return jnp.tanh(x @ w[:8].reshape(2, 4)) @ w[8:].reshape(4, 3)


def linear(w, x):
    return x @ w


def f64(seed, *shape):
    return normal(seed, *shape, dtype=np.float64)


def explicit_fisher(model, w, x, likelihood):
    outputs = np.asarray(model(w, x))
    events = outputs.shape[-1] if outputs.ndim > 1 else 1
    jacobian = np.asarray(jax.jacfwd(model)(w, x)).reshape(-1, events, w.size)
    return ref.fisher(jacobian, outputs.reshape(-1, events), likelihood)


def solve(tx, g, w, batch):
    return jax.jit(tx.update)(g, tx.init(w), w, batch=batch)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("likelihood", "name"), LIKELIHOODS.values(), ids=LIKELIHOODS)
def test_solvers_match_the_explicit_fisher_matrix(x64, solver, likelihood, name):
    w, g, x = f64(0, 20) / 2, f64(1, 20), f64(2, 2, 3, 2)
    tx = ot.scale_by_inverse_fisher(network, likelihood, solver=solver, max_iterations=200)
    v, state = solve(tx, g, w, x)
    expected = np.linalg.solve(explicit_fisher(network, w, x, name) + 1e-3 * np.eye(20), g)
    assert relative_error(v, expected) < 1e-9
    assert state.relative_residual < 1e-9
    assert 1 <= state.iterations < 200


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("damping", [1e-1, 1e-3])
def test_float32_solves_with_scalar_events(solver, damping):
    w, x = normal(0, 30) / 5, 3 * normal(1, 12, 30)
    g = x.T @ normal(2, 12)
    v, _ = solve(
        ot.scale_by_inverse_fisher(linear, "bernoulli", damping=damping, solver=solver), g, w, x
    )
    fisher = explicit_fisher(linear, w, x, "bernoulli")
    assert relative_error(v, np.linalg.solve(fisher + damping * np.eye(30), np.float64(g))) < 2e-3


@pytest.mark.parametrize("solver", SOLVERS)
def test_spring_and_the_trust_region_follow_their_loop(x64, solver):
    w, x, targets = f64(0, 20) / 2, f64(1, 5, 2), f64(2, 5, 3)
    grad = jax.jit(jax.grad(lambda w: jnp.mean(jnp.sum((network(w, x) - targets) ** 2, -1)) / 2))
    jacobian = jax.jit(jax.jacfwd(lambda w: network(w, x)))
    settings = {"damping": lambda t: 0.5, "momentum": 0.8, "max_kl": 2e-4}
    tx = ot.natural_gradient(
        0.05, lambda w, _: network(w, x), "gaussian", solver=solver, **settings
    )
    _, _, updates = scan(tx, w, lambda w, t: grad(w), 200)
    loop = ref.second_order(
        np.asarray(w),
        lambda w: np.asarray(grad(w)),
        lambda w: ref.fisher(np.asarray(jacobian(w)), np.zeros((5, 3)), "gaussian"),
        0.05,
        **settings,
    )
    np.testing.assert_allclose(
        np.asarray(w) + np.cumsum(np.asarray(updates), 0), take(loop, 200), atol=1e-9, rtol=0
    )
    first = np.asarray(updates[0])
    assert first @ explicit_fisher(network, w, x, "gaussian") @ first / 2 == pytest.approx(2e-4)


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_newton_follows_its_loop(x64, solver):
    a, w = np.asarray(f64(0, 8, 4)), f64(1, 4)

    def loss(w, _):
        return jnp.sum(jnp.cosh(a @ w / 4))

    _, _, updates = scan(ot.newton(0.05, loss, damping=0.1, solver=solver), w, jax.grad(loss), 200)
    loop = ref.second_order(
        np.asarray(w),
        lambda w: a.T @ np.sinh(a @ w / 4) / 4,
        lambda w: (a.T * np.cosh(a @ w / 4)) @ a / 16,
        0.05,
        0.1,
    )
    np.testing.assert_allclose(
        np.asarray(w) + np.cumsum(np.asarray(updates), 0), take(loop, 200), atol=1e-9, rtol=0
    )


@pytest.mark.parametrize("solver", ["dense", "cg"])
def test_the_undamped_step_ignores_a_linear_reparametrization(x64, solver):
    x, w, g, a = f64(0, 30, 4), f64(1, 4), f64(2, 4), f64(3, 4, 4)

    def step(model, g, w):
        return solve(
            ot.natural_gradient(1.0, model, "bernoulli", damping=0, solver=solver), g, w, x
        )[0]

    other = step(lambda u, x: x @ (a @ u), a.T @ g, jnp.linalg.solve(a, w))
    np.testing.assert_allclose(a @ other, step(linear, g, w), rtol=1e-8)


@pytest.mark.parametrize("solver", ["auto", "cg"])
@pytest.mark.parametrize("repeated", [0, 2], ids=["regular", "singular"])
def test_linear_regression_takes_one_step(solver, repeated):
    x, y, w = normal(0, 50, 5), normal(1, 50), jnp.zeros(5 + repeated)
    x = jnp.hstack([x, x[:, :repeated]])
    tx = ot.natural_gradient(1.0, linear, "gaussian", damping=0.0, solver=solver)
    updates, _ = solve(tx, -x.T @ y / 50, w, x)
    np.testing.assert_allclose(updates, np.linalg.lstsq(np.float64(x), y, rcond=1e-6)[0], atol=1e-5)


@pytest.mark.parametrize("method", ["natural_gradient", "newton"])
@pytest.mark.parametrize("standardize", [True, False])
def test_logistic_regression_reaches_the_optimum_in_12_steps(x64, method, standardize):
    x, y = load_breast_cancer(return_X_y=True)
    x = np.c_[(x - x.mean(0)) / x.std(0) if standardize else x, np.ones(len(x))]
    peer = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12).fit(x, y)

    def loss(w, _):
        return jnp.mean(jnp.logaddexp(0, x @ w) - (x @ w) * np.float64(y)) + w @ w / (2 * len(x))

    if method == "newton":
        tx = ot.newton(1.0, loss)
    else:
        tx = ot.natural_gradient(1.0, lambda w, _: x @ w, "bernoulli", damping=1 / len(x))
    w, _, _ = scan(tx, jnp.zeros(31), jax.grad(loss), 12)
    np.testing.assert_allclose(w, peer.coef_[0], atol=1e-6)


@pytest.mark.parametrize("solver", ["dense", "cg"])
@pytest.mark.parametrize("eigenvalues", [(2, -1, 0.5), (-2, -1, -3), (1, 0, -1), (0, 0, 0)])
def test_newton_descends_where_the_hessian_is_indefinite(solver, eigenvalues):
    basis, g = np.linalg.qr(normal(0, 3, 3))[0], normal(1, 3)
    hessian = (basis * np.float32(eigenvalues)) @ basis.T
    updates, state = solve(ot.newton(1.0, lambda w, h: w @ h @ w / 2, solver=solver), g, g, hessian)
    assert all_finite((updates, state))
    assert updates @ g < 0
    if solver == "dense" and all(eigenvalues):
        np.testing.assert_allclose(
            updates, -(basis / np.abs(eigenvalues)) @ basis.T @ np.asarray(g), 1e-4
        )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("value", [0.0, 1e30, np.nan])
def test_a_failed_solve_falls_back_to_the_gradient(solver, value):
    g, x = normal(0, 4), jnp.full((3, 4), value)
    tx = ot.natural_gradient(
        1.0, linear, "gaussian", damping=lambda t: 0.0, solver=solver, max_kl=1.0
    )
    updates, state = solve(tx, g, g, x)
    assert all_finite((updates, state))
    # Where the curvature is 0 or NaN, the trust region has no reason to shorten the step.
    np.testing.assert_array_equal(updates, -g)
    assert optax.tree.get(state, "relative_residual") == 1


def test_the_state_reports_an_unfinished_solve():
    x, g = normal(0, 40, 20), normal(1, 20)
    v, state = solve(
        ot.scale_by_inverse_fisher(linear, "gaussian", solver="cg", max_iterations=2), g, g, x
    )
    assert state.iterations == 2
    assert state.relative_residual == pytest.approx(
        relative_error(x.T @ (x @ v) / 40 + 1e-3 * v, g), 1e-3
    )


@pytest.mark.parametrize(
    ("size", "examples", "damping", "side"),
    [(50, 2000, 1e-3, 50), (2000, 10, 1e-3, 10), (2000, 10, 0.0, None), (2000, 2000, 1e-3, None)],
)
def test_auto_chooses_by_size(size, examples, damping, side):
    tx, w = ot.scale_by_inverse_fisher(linear, "gaussian", damping=damping), jnp.zeros(size)
    program = str(jax.make_jaxpr(tx.update)(w, tx.init(w), w, batch=jnp.zeros((examples, size))))
    assert f"f32[{side},{side}] = cholesky" in program if side else "cholesky" not in program


def test_a_million_parameters_take_linear_memory():
    w, x = normal(0, 1000, 1000) / 30, normal(1, 8, 1000)
    tx = optax.chain(
        optax.clip(1.0), ot.natural_gradient(1.0, linear, "categorical", max_iterations=5)
    )
    compiled = jax.jit(tx.update).lower(w, tx.init(w), w, batch=x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * w.nbytes
    updates, _ = compiled(w, tx.init(w), w, batch=x)
    assert jnp.vdot(updates, w) < 0


def test_a_leaf_with_no_gradient_is_held_constant(x64):
    params, x = {"w": f64(0, 3), "frozen": f64(1, 3)}, f64(2, 9, 3)
    tx = ot.natural_gradient(1.0, lambda p, x: x @ (p["w"] * p["frozen"]), "gaussian", damping=0)
    updates, _ = solve(tx, {"w": params["w"], "frozen": None}, params, x)
    fisher = explicit_fisher(lambda w, x: x @ (w * params["frozen"]), params["w"], x, "gaussian")
    np.testing.assert_allclose(updates["w"], -np.linalg.solve(fisher, params["w"]))
    np.testing.assert_array_equal(updates["frozen"], 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda **k: ot.natural_gradient(1.0, lambda p, x: p["w"], "gaussian", **k),
        lambda **k: ot.newton(1.0, lambda p, x: jnp.sum(p["w"] ** 2), **k),
    ],
)
def test_errors_name_the_remedy(build):
    params, large = {"w": jnp.ones(2), "v": jnp.ones(2)}, {"w": jnp.ones(8193)}
    with pytest.raises(ValueError, match="batch=x"):
        build().update(params, build().init(params), params)
    with pytest.raises(ValueError, match="params"):
        build().update(params, build().init(params), batch=None)
    with pytest.raises(ValueError, match=r"optax.masked.*'v'.*None gradient"):
        optax.masked(build(), {"w": True, "v": False}).init(params)
    with pytest.raises(ValueError, match=r"at most 8192 parameters, got 8193.*solver='cg'"):
        solve(build(solver="dense"), large, large, None)


def test_what_has_no_fisher_matrix_is_refused():
    w, x = jnp.ones(2), jnp.ones((3, 2))
    with pytest.raises(ValueError, match="damping=0"):
        ot.natural_gradient(1.0, linear, "gaussian", damping=0, solver="sample_space")
    with pytest.raises(ValueError, match="use 'bernoulli'"):
        solve(ot.natural_gradient(1.0, linear, "categorical"), w, w, x)
    with pytest.raises(ValueError, match="mean KL"):
        solve(ot.natural_gradient(1.0, linear, lambda p, q: (p - q) ** 2), w, w, x)
    with pytest.raises(ValueError, match="one real scalar"):
        solve(ot.newton(1.0, linear), w, w, x)
