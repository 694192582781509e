"""Whole calls of `least_squares`, stopping included, beside Optimistix and SciPy.

Each runs in float64 with exact Jacobians, for at most 1,000 steps. Ours has no tolerance to set.
SciPy has its default, 1e-8, and Optimistix gets that and 1e-14. The times leave out compiling. A
fit is solved if it has four digits of what SciPy finds from the true parameters.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optimistix as optx
import scipy.optimize

import optim_transforms as ot
from benchmarks import curvature, report
from benchmarks.curvature import Problem

# Takes a start and a batch. Gives the parameters, the steps, and whether it claims success.
Solver = Callable[[Any, Any], tuple[Any, Any, Any]]


def ours(residuals: Any, start: Any, batch: Any) -> Any:
    fit = ot.least_squares(residuals, start, batch)
    return fit.params, fit.steps, fit.converged


def optimistix(tolerance: float, residuals: Any, start: Any, batch: Any) -> Any:
    solver = optx.LevenbergMarquardt(rtol=tolerance, atol=tolerance)
    found = optx.least_squares(residuals, solver, start, batch, max_steps=1000, throw=False)
    return found.value, found.stats["num_steps"], found.result == optx.RESULTS.successful


IN_JAX = {"least_squares": ours}
IN_JAX |= {f"Optimistix, {each}": partial(optimistix, each) for each in (1e-8, 1e-14)}


def by_scipy(residuals: Any) -> Solver:
    values, jacobian = (
        lambda w, b, f=f: np.asarray(f(w, b))
        for f in map(jax.jit, (residuals, jax.jacfwd(residuals)))
    )

    def solve(start: Any, batch: Any) -> Any:
        try:
            found = scipy.optimize.least_squares(
                values, start, jacobian, args=(batch,), max_nfev=1000
            )
        except ValueError:  # it has stepped to where the Jacobian overflows
            return start, 1000, False
        return found.x, found.nfev, found.success

    return solve


def timed(solve: Solver, *arguments: Any) -> tuple[Any, float]:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        result = jax.block_until_ready(solve(*arguments))
        times.append(time.perf_counter() - start)
    return result, min(times)


def measure(name: str, problem: Problem) -> list[tuple[bool, bool, int, float]]:
    """For each fit: whether it is solved and whether the solver says so, its steps and seconds."""
    runs = list(zip(problem.starts, jax.device_put(problem.batches), strict=True))
    function = IN_JAX.get(name)
    if function and problem.together:
        solve = jax.jit(jax.vmap(partial(function, problem.residuals)))
        stacked, seconds = timed(
            solve, *jax.tree.map(lambda *x: jax.device_put(np.stack(x)), *runs)
        )
        results = [
            (each, seconds / len(runs)) for each in zip(*jax.device_get(stacked), strict=True)
        ]
    else:
        solve = (
            jax.jit(partial(function, problem.residuals))
            if function
            else by_scipy(problem.residuals)
        )
        results = [timed(solve, *run) for run in runs]
    return [
        (bool(problem.error(w, at) <= problem.target), bool(claims), int(steps), seconds)
        for at, ((w, steps, claims), seconds) in enumerate(results)
    ]


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("least_squares.json"))
    parser.add_argument("--problems", nargs="+", choices=["fits", "vmap"], default=["fits", "vmap"])
    args = parser.parse_args()
    results: dict[str, list[report.Record]] = {}
    for title in args.problems:
        group = curvature.problems()[title]()
        results[title] = []
        for name in (*IN_JAX, "SciPy"):
            solved, claims, steps, seconds = np.transpose(
                [x for p in group for x in measure(name, p)]
            )
            results[title].append(
                {"solver": name, f"solved, of {len(solved)}": int(solved.sum())}
                | {"says so": int(solved @ claims), "median steps": float(np.median(steps))}
                | {"most steps": int(steps.max()), "median ms": 1e3 * float(np.median(seconds))}
                | {"total ms": 1e3 * float(seconds.sum())}
            )
        report.show(title, results[title])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
