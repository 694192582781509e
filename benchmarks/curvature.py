"""Steps, seconds and error of the curvature methods, beside SciPy, Optimistix, L-BFGS and Adam.

Every solver runs at its defaults, in float64, until its error is under the problem's target or it
has taken its most steps. That many steps are then timed, without the checks and without compiling.
Fits under `vmap` step together until 99% are solved, and each is charged its share of the time.
SciPy has exact Jacobians from JAX, and its steps are calls of the residuals.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

import optim_transforms as ot
from benchmarks import fits, report


class Problem(NamedTuple):
    """Runs from several starts, each with its batch. `error(params, index)` judges one of them."""

    residuals: Callable[[Any, Any], Any]
    starts: list[Any]
    batches: list[Any]
    error: Callable[[Any, Any], Any]
    target: float
    most_steps: int
    together: bool = False  # under vmap


Solver = tuple[Callable[[Any, Any], Any], Callable[[Any, Any, Any], Any]]


def of_optax(tx: Any, residuals: Any) -> Solver:
    loss = fits.half_squares(residuals)

    def step(params: Any, state: Any, batch: Any) -> Any:
        grads = jax.grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    return lambda params, batch: tx.init(params), step


def lbfgs(residuals: Any) -> Solver:
    tx = optax.lbfgs()

    def step(params: Any, state: Any, batch: Any) -> Any:
        loss = partial(fits.half_squares(residuals), batch=batch)
        value, grads = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = tx.update(
            grads, state, params, value=value, grad=grads, value_fn=lambda p: loss(p)
        )
        return optax.apply_updates(params, updates), state

    return lambda params, batch: tx.init(params), step


def optimistix(residuals: Any) -> Solver:
    import equinox as eqx
    import optimistix as optx

    solver = optx.LevenbergMarquardt(rtol=1e-15, atol=1e-15)

    def function(params: Any, batch: Any) -> Any:
        return residuals(params, batch), None

    def whole(params: Any, batch: Any) -> Any:
        shapes = jax.eval_shape(function, params, batch)
        return solver.init(function, params, batch, {}, *shapes, frozenset())

    def step(params: Any, arrays: Any, batch: Any) -> Any:
        # A loop can carry only the arrays of its state. XLA drops those of this new one.
        template, rest = eqx.partition(whole(params, batch), eqx.is_array)
        state = eqx.combine(jax.tree.unflatten(jax.tree.structure(template), arrays), rest)
        params, state, _ = solver.step(function, params, batch, {}, state, frozenset())
        return params, jax.tree.leaves(eqx.filter(state, eqx.is_array))

    return lambda *given: jax.tree.leaves(eqx.filter(whole(*given), eqx.is_array)), step


SOLVERS = {
    "gauss_newton": lambda r: of_optax(ot.gauss_newton(1.0, r), r),
    "gauss_newton, corrections=3": lambda r: of_optax(ot.gauss_newton(1.0, r, corrections=3), r),
    "Optimistix, Levenberg-Marquardt": optimistix,
    "optax.lbfgs": lbfgs,
    "adam(0.01)": lambda r: of_optax(ot.adam(0.01), r),
}


def _seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def with_jax(solver: Solver, problem: Problem) -> list[tuple[float, float, float]]:
    """The steps, the seconds and the error of each run."""
    init, step = solver
    count = len(problem.starts)
    runs = [
        (*run, index) for index, run in enumerate(zip(problem.starts, problem.batches, strict=True))
    ]
    error = problem.error
    if problem.together:
        init, step, error = map(jax.vmap, (init, step, error))
        runs = [jax.tree.map(lambda *x: np.stack(x), *runs)]

    @jax.jit
    def run(params: Any, batch: Any, index: Any, steps: Any, checks: Any) -> Any:
        def goes_on(carry: Any) -> Any:
            is_done = jax.lax.cond(
                checks,
                lambda: jnp.mean(error(carry[1], index) <= problem.target) >= 0.99,
                lambda: False,
            )
            return (carry[0] < steps) & ~is_done

        first = 0, params, init(params, batch)
        taken, params, _ = jax.lax.while_loop(
            goes_on, lambda c: (c[0] + 1, *step(*c[1:], batch)), first
        )
        return taken, error(params, index)

    results = []
    for arguments in jax.device_put(runs):
        taken, errors = run(*arguments, problem.most_steps, True)
        seconds = _seconds(partial(run, *arguments, int(taken), False))
        results += [(int(taken), seconds * len(runs) / count, e) for e in np.ravel(errors)]
    return results


def scipy_fitter(residuals: Any, like: Any, most_steps: int) -> Callable[..., Any]:
    """`fit(start, batch, stop)` gives the parameters and the number of steps."""
    unravel = jax.flatten_util.ravel_pytree(like)[1]

    def flat(w: Any, batch: Any) -> jax.Array:
        return jax.flatten_util.ravel_pytree(residuals(unravel(w), batch))[0]

    values, jacobian = (
        lambda w, b, f=f: np.asarray(f(w, b)) for f in map(jax.jit, (flat, jax.jacfwd(flat)))
    )

    def fit(start: Any, batch: Any, steps: int = most_steps, is_done: Any = None) -> Any:
        def stop(w: Any) -> None:
            if is_done and is_done(unravel(w)):
                raise StopIteration

        first = np.concatenate([np.ravel(x) for x in jax.tree.leaves(start)])
        tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
        try:
            found = scipy.optimize.least_squares(
                values, first, jacobian, args=(batch,), max_nfev=steps, callback=stop, **tight
            )
        except ValueError:  # it has stepped to where the Jacobian overflows
            return first, steps
        return found.x, found.nfev

    return fit


def with_scipy(problem: Problem) -> list[tuple[float, float, float]]:
    fit = scipy_fitter(problem.residuals, problem.starts[0], problem.most_steps)
    results = []
    unravel = jax.flatten_util.ravel_pytree(problem.starts[0])[1]
    error = jax.jit(problem.error)
    for index, (start, batch) in enumerate(zip(problem.starts, problem.batches, strict=True)):
        w, steps = fit(start, batch, is_done=lambda p, i=index: error(p, i) <= problem.target)
        results.append(
            (steps, _seconds(partial(fit, start, batch, steps)), float(error(unravel(w), index)))
        )
    return results


def curve_fits(fit: fits.Fit, starts: Any, seeds: Any, **options: Any) -> Problem:
    """The target is four digits of what SciPy finds from the true parameters."""
    truth = np.array(fit.truth)
    batches = {seed: fit.data(seed) for seed in set(seeds)}
    fitter = scipy_fitter(fit.residuals, truth, 1000)
    best = {seed: fitter(truth, batch)[0] for seed, batch in batches.items()}
    every = jnp.array([best[seed] for seed in seeds])
    return Problem(
        fit.residuals,
        list(starts),
        [batches[s] for s in seeds],
        lambda w, i: fits.distance(w, every[i]),
        1e-4,
        **options,
    )


def problems() -> dict[str, Callable[[], list[Problem]]]:
    rational = fits.FITS["rational"]
    points = jnp.linspace(-1, 1, 66)[1:-1]
    near = np.array(rational.truth) * 2 ** np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    networks = [fits.network(jax.random.key(seed), 1, 32, 1) for seed in range(3)]
    return {
        "fits": lambda: [
            curve_fits(fit, fit.starts(), [0] * len(fit.starts()), most_steps=1000)
            for fit in fits.FITS.values()
        ],
        "vmap": lambda: [curve_fits(rational, near, range(1000), most_steps=200, together=True)],
        "poisson": lambda: [
            Problem(
                fits.poisson_residuals,
                networks,
                [points] * 3,
                lambda p, _: fits.poisson_error(p),
                1e-6,
                1000,
            )
        ],
    }


def compare(group: list[Problem], without: list[str]) -> list[report.Record]:
    runners = {name: lambda p, s=s: with_jax(s(p.residuals), p) for name, s in SOLVERS.items()}
    results = {
        name: np.array([row for problem in group for row in runner(problem)])
        for name, runner in (runners | {"SciPy": with_scipy}).items()
        if not any(word in name for word in without)
    }
    solved = {name: rows[:, 2] <= group[0].target for name, rows in results.items()}
    records = []
    for name, rows in results.items():
        both = solved[name] & solved["gauss_newton"]
        records.append(
            {
                "solver": name,
                f"solved, of {len(rows)}": int(solved[name].sum()),
                "median steps": float(np.median(rows[:, 0])),
                "median ms": 1e3 * float(np.median(rows[:, 1])),
                "median error": float(np.median(np.nan_to_num(rows[:, 2], nan=np.inf))),
                "time over gauss_newton's, where both solve": (
                    float(rows[both, 1].sum() / results["gauss_newton"][both, 1].sum())
                    if both.any()
                    else None
                ),
            }
        )
    return records


def digits() -> list[report.Record]:
    """300 steps in float32. The least-squares solvers and L-BFGS cannot take these minibatches."""
    data = jax.tree.map(jnp.asarray, fits.digits())
    records = []
    params = optax.tree.cast(fits.network(jax.random.key(0), 64, 32, 10), jnp.float32)
    natural = ot.natural_gradient(
        1.0, fits.logits, "categorical", adaptive=True, loss=fits.cross_entropy
    )
    for name, tx in {"natural_gradient, adaptive": natural, "adam(0.01)": ot.adam(0.01)}.items():
        for size in (128, 16):
            run = jax.jit(
                partial(
                    fits.train, tx, fits.cross_entropy, batch_at=fits.sampler(data, size), steps=300
                )
            )
            compiled = run.lower(params).compile()
            start = time.perf_counter()
            trained = jax.block_until_ready(compiled(params))[0]
            seconds = time.perf_counter() - start
            right = fits.logits(trained, data).argmax(-1) == data[1]
            loss = fits.cross_entropy(trained, jax.tree.map(lambda x: x[: fits.TRAINED], data))
            records.append(
                {"optimizer": name, "batch": size, "seconds": seconds, "training loss": float(loss)}
                | {"held-out accuracy": float(right[fits.TRAINED :].mean())}
            )
    return records


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    groups = problems()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--problems", nargs="+", choices=[*groups, "digits"], default=[*groups, "digits"]
    )
    parser.add_argument("--without", nargs="+", default=[], help="solvers whose names hold these")
    parser.add_argument("--json", type=Path, default=Path("curvature.json"))
    args = parser.parse_args()
    results = {}
    for name in args.problems:
        results[name] = digits() if name == "digits" else compare(groups[name](), args.without)
        report.show(name, results[name])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
