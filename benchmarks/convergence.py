"""Whether a solver that says that it has converged has, beside SciPy and Optimistix.

Each solver gets the residuals and their exact Jacobian in one dtype, and at most 1,000 steps. SciPy
has its default tolerances. Optimistix has no default, and gets 1e-8 in float64 and 1e-5 in float32.

A run is solved if its loss is the least that is known, to five digits or to what the dtype can
show, or within 1e-10 of a least loss of 0. It is at a minimum if SciPy, going on from it in float64
with tolerances of 1e-15, gains no more than the dtype can show.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optim_transforms as ot
from benchmarks import mgh, report
from benchmarks.mgh import Formula, Problem

# Takes a start. Gives the parameters, the steps, and whether it claims success.
Solver = Callable[[np.ndarray], tuple[np.ndarray, int, bool]]
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def ours(formula: Formula) -> Solver:
    def solve(start: jax.Array) -> tuple[jax.Array, ...]:
        fit = ot.least_squares(lambda x, _: formula(x, jnp), start)
        return fit.params, fit.steps, fit.converged

    return jax.jit(solve)


def optimistix(formula: Formula) -> Solver:
    import optimistix as optx

    def solve(start: jax.Array) -> tuple[jax.Array, ...]:
        tolerance = 1e-8 if start.dtype == jnp.float64 else 1e-5
        solver = optx.LevenbergMarquardt(rtol=tolerance, atol=tolerance)
        found = optx.least_squares(
            lambda x, _: formula(x, jnp), solver, start, max_steps=1000, throw=False
        )
        return found.value, found.stats["num_steps"], found.result == optx.RESULTS.successful

    return jax.jit(solve)


def by_scipy(formula: Formula, **tolerances: float) -> Solver:
    values = jax.jit(lambda x: formula(x, jnp))
    jacobian = jax.jit(jax.jacfwd(values))

    def solve(start: np.ndarray) -> tuple[np.ndarray, int, bool]:
        try:
            found = scipy.optimize.least_squares(
                lambda x: np.array(values(x), float),
                np.array(start, float),
                lambda x: np.array(jacobian(x), float),
                max_nfev=1000,
                **tolerances,
            )
        except ValueError:  # the residuals or the Jacobian have overflowed
            return start, 0, False
        return found.x, found.nfev, found.success

    return solve


SOLVERS = {"least_squares": ours, "SciPy": by_scipy, "Optimistix": optimistix}


class Verdict(NamedTuple):
    """The loss at a point, how far SciPy lowers it, and the least change that the dtype shows."""

    loss: float
    gain: float
    visible: float

    @property
    def is_minimum(self) -> bool:
        return bool(np.isfinite(self.visible) and self.gain <= self.visible)

    def solves(self, problem: Problem) -> bool:
        least = problem.least / 2
        margin = max(1e-5 * least if least else 1e-10, self.visible)
        return bool(np.isfinite(self.visible) and self.loss <= least + margin)


class Judge:
    """Judges points of one problem. It needs JAX's float64 to be on."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._go_on = by_scipy(formula, **TIGHT)
        self._jacobian = jax.jit(jax.jacfwd(lambda x: formula(x, jnp)))

    def __call__(self, x: np.ndarray) -> Verdict:
        """A residual is uncertain by a unit in the last place of itself and of each parameter.

        To that comes the error of the formula in the dtype of x, against long doubles.
        """
        info = np.finfo(x.dtype)
        exact = self._exact(x)
        error = np.abs(self._formula(x, np) - exact)
        sensitivity = np.abs(np.asarray(self._jacobian(np.float64(x)))) @ np.abs(x)
        rounding = info.eps * (np.abs(exact) + sensitivity) + error
        visible = np.sum((np.abs(exact) + rounding) * rounding) + info.tiny
        loss = exact @ exact / 2
        further = self._exact(self._go_on(np.float64(x))[0])
        return Verdict(float(loss), float(loss - further @ further / 2), float(visible))

    def _exact(self, x: np.ndarray) -> np.ndarray:
        return self._formula(np.longdouble(x), np)


def runs(
    name: str, problem: Problem, starts: np.ndarray, solvers: list[str], dtypes: list[str]
) -> list[report.Record]:
    """A record for each solver, dtype and start."""
    judge = Judge(problem.formula)
    records = []
    for dtype in dtypes:
        for solver in solvers:
            jax.config.update("jax_enable_x64", dtype == "float64")
            solve = SOLVERS[solver](problem.formula)
            ends = [jax.device_get(solve(start)) for start in starts.astype(dtype)]
            jax.config.update("jax_enable_x64", True)
            for index, (x, steps, claims) in enumerate(ends):
                verdict = judge(np.asarray(x, dtype))
                records.append(
                    {"problem": name, "start": index, "dtype": dtype, "solver": solver}
                    | {"steps": int(steps), "claims": bool(claims), **verdict._asdict()}
                    | {"minimum": verdict.is_minimum, "solved": verdict.solves(problem)}
                )
    jax.clear_caches()
    return records


def summary(records: list[report.Record], dtype: str, solver: str) -> report.Record:
    own = [each for each in records if (each["dtype"], each["solver"]) == (dtype, solver)]
    return {
        "dtype": dtype,
        "solver": solver,
        f"solved, of {len(own)}": sum(each["solved"] for each in own),
        "false success": sum(each["claims"] and not each["minimum"] for each in own),
        "false failure": sum(each["minimum"] and not each["claims"] for each in own),
        "median steps": float(np.median([each["steps"] for each in own])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=mgh.PROBLEMS, default=list(mgh.PROBLEMS))
    parser.add_argument("--times", nargs="+", type=float, default=[1, 10, 100], help="each start")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--json", type=Path, default=Path("convergence.json"))
    args = parser.parse_args()
    records = []
    with np.errstate(all="ignore"):
        for name in args.problems:
            problem = mgh.PROBLEMS[name]
            starts = mgh.starts(problem, args.times)
            records += runs(name, problem, starts, args.solvers, args.dtypes)
    totals = [summary(records, dtype, solver) for dtype in args.dtypes for solver in args.solvers]
    wrong = [
        each
        for each in records
        if each["solver"] == "least_squares" and each["claims"] != each["minimum"]
    ]
    report.show("Moré, Garbow and Hillstrom's problems", totals)
    if wrong:
        report.show("Where least_squares and the judge disagree", wrong)
    report.save(args.json, {"totals": totals, "runs": records})


if __name__ == "__main__":
    main()
