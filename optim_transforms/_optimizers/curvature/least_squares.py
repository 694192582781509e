"""A whole fit in one call: damped Gauss-Newton steps within bounds, until none of them helps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.types import PyTree
from optim_transforms._engine import leaves, protocol
from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import operators, vectors
from optim_transforms._optimizers.curvature.bounds import like_params
from optim_transforms._optimizers.curvature.damping_rule import Trial, accept_and_adapt, bounded
from optim_transforms._optimizers.curvature.scaled_problem import ScaledProblem
from optim_transforms._optimizers.curvature.system import Model, Subspace

_FIRST_DAMPING = 1e-3
# Steps that the loss cannot judge go on while each promises at most this share of the last.
_CONTRACTION = 0.8
# A point is stationary if no parameter alone can gain more than this many times the rounding.
_SLACK = 16
Box = tuple[jax.Array, jax.Array] | None


class Fit(NamedTuple):
    """The result of `least_squares`.

    Attributes:
        params: The best parameters that were found.
        loss: Half the sum of their squared residuals.
        steps: The number of steps that were tried, the rejected ones included.
        converged: Whether `params` is stationary within the bounds, to the precision of its dtype.
    """

    params: PyTree
    loss: jax.Array
    steps: jax.Array
    converged: jax.Array


def least_squares(
    residuals: Model,
    params: PyTree,
    batch: Any = None,
    *,
    bounds: tuple[Any, Any] | None = None,
    max_steps: int = 1000,
) -> Fit:
    """Minimizes half the sum of squared residuals, by Levenberg and Marquardt's method.

    It takes the derivatives itself, and stops when no step can lower the loss by more than its
    rounding. The units of the parameters and of the residuals do not matter. It works under `jit`
    and `vmap`. Jit it if you call it more than once, since each plain call compiles.

    Args:
        residuals: `residuals(params, batch)` returns an array, or a tree of arrays.
        params: The start: a tree of floating-point values. They are fitted, and returned, in the
            widest of their dtypes, and in at least float32.
        batch: The data, which is passed on to `residuals`.
        bounds: `(lower, upper)`, each a number or a tree like `params`, with infinities for no
            bound. `residuals` is never called outside them, and a start that is outside moves to
            the nearest bound.
        max_steps: The most steps to try.

    Examples:
        A line through y = 3x + 1, whose slope may be at most 2:

        >>> def residuals(w, x):
        ...     return w["slope"] * x + w["level"] - (3 * x + 1)
        >>> start, upper = {"slope": 0.0, "level": 0.0}, {"slope": 2.0, "level": jnp.inf}
        >>> fit = ot.least_squares(residuals, start, jnp.linspace(0, 1, 9), bounds=(0, upper))
        >>> print(f"{fit.params['slope']:.4f} {fit.params['level']:.4f} {fit.converged}")
        2.0000 1.5000 True
    """
    checks.function("residuals", residuals, "of (params, batch)")
    checks.step("max_steps", max_steps, least=0, traceable=True)
    params, batch = _widened(protocol.read_refs(params)), dtypes.widen_half(batch)
    space = Subspace(leaves.map_floating(lambda leaf: leaf, params))
    most = jnp.asarray(max_steps, jnp.int32)
    start, precisions = space.take(params), [space.dtype]

    def tree(x: jax.Array) -> PyTree:
        return space.put(vectors.unravel(x, start), params)

    def function(x: jax.Array) -> jax.Array:
        values = residuals(tree(x), batch)
        flat = vectors.ravel(operators.as_residuals(values, space.dtype))
        if not flat.size:
            raise ValueError("residuals must return at least one number, but its arrays are empty.")
        precisions.extend(map(dtypes.dtype_of, jax.tree.leaves(values)))
        return flat

    x, box = vectors.ravel(start), None
    if bounds is not None:
        lower, upper = (vectors.ravel(space.take(side)) for side in like_params(bounds, params))
        x, box = jnp.clip(x, lower, upper), (lower, upper)

    def advance(search: _Search) -> _Search:
        problem = ScaledProblem(function, search.x, search.sizes)
        eps = max(float(jnp.finfo(dtype).eps) for dtype in precisions)
        return _advance(search, problem, function, box, eps)

    # A GPU or TPU would multiply in TF32 or bfloat16, whose errors the solve amplifies.
    with jax.default_matmul_precision("highest"):
        last = jax.lax.while_loop(lambda s: ~s.is_done & (s.steps < most), advance, _first(x))
        loss = jnp.sum(function(last.x) ** 2) / 2
    is_inside = True if box is None else jnp.all(box[0] <= box[1])
    return Fit(tree(last.x), loss, last.steps, last.is_done & last.is_stationary & is_inside)


class _Search(NamedTuple):
    """A fit in progress.

    Attributes:
        previous: The last point that had a finite Jacobian.
        sizes: The largest magnitude of each entry so far.
        slope: The fall that the last step promised which was too small for the loss to judge.
        is_undamped: Whether a step with no damping has been tried since the loss last fell.
    """

    x: jax.Array
    previous: jax.Array
    sizes: jax.Array
    damping: jax.Array
    slope: jax.Array
    steps: jax.Array
    is_undamped: jax.Array
    is_stationary: jax.Array
    is_done: jax.Array


def _first(x: jax.Array) -> _Search:
    damping, slope = (jnp.full_like(x, value, shape=()) for value in (_FIRST_DAMPING, jnp.inf))
    no = jnp.array(False)
    return _Search(x, x, jnp.abs(x), damping, slope, jnp.int32(0), no, no, no)


def _advance(
    old: _Search, problem: ScaledProblem, function: Callable[..., Any], box: Box, eps: float
) -> _Search:
    x, g, r = old.x, problem.gradient, problem.residuals
    goal = _proposal(problem, x, old.damping, box)
    step = problem.from_params(goal - x)
    pushed, slope = problem.push(step), -jnp.vdot(g, step)
    rounding = eps * (problem.sensitivity + jnp.abs(r))
    trial = Trial(
        before=jnp.vdot(r, r) / 2,
        after=jnp.sum((function(goal) / problem.unit) ** 2) / 2,
        slope=jnp.abs(slope),  # a step that a bound has cut may point uphill
        predicted=slope - jnp.vdot(pushed, pushed) / 2,
        exposure=jnp.vdot(jnp.abs(r) + rounding, rounding) / jnp.finfo(x.dtype).eps,
        bend=divide(jnp.abs(slope), jnp.vdot(step, step)),
    )
    is_taken, damping = accept_and_adapt(trial, old.damping)

    # A small step may only mean a large damping. So the end comes after one with none was tried.
    goes_on = old.is_undamped & ~(trial.after < trial.before - trial.noise)
    damping = jnp.where(trial.is_moot & ~old.is_undamped, 0, damping)
    is_polishing = (trial.slope < _CONTRACTION * old.slope) & (trial.slope > jnp.sum(rounding**2))
    is_done = trial.is_moot & old.is_undamped & ~(is_polishing & is_taken)
    is_stationary = _best_gain(problem, x, box) <= _SLACK * trial.noise
    new = _Search(
        x=jnp.where(is_taken, goal, x),
        previous=x,
        sizes=jnp.maximum(old.sizes, jnp.abs(x)),
        damping=bounded(damping, old.damping, jnp.array(True)),
        slope=jnp.where(goes_on, jnp.where(trial.is_moot, trial.slope, old.slope), jnp.inf),
        steps=old.steps + 1,
        is_undamped=goes_on | trial.is_moot,
        is_stationary=is_stationary,
        is_done=is_done,
    )
    # Where the derivatives are not finite, as for a root at its bound of 0, step back.
    back = old._replace(
        x=old.previous,
        damping=bounded(jnp.maximum(8 * old.damping, 1), old.damping, jnp.array(True)),
        steps=new.steps,
        is_stationary=jnp.array(False),
        is_done=jnp.all(x == old.previous) | (old.steps == 0),
    )
    is_finite = vectors.is_finite([g, problem.norms, r])
    return jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, back)


def _proposal(problem: ScaledProblem, x: jax.Array, damping: jax.Array, box: Box) -> jax.Array:
    """The point at which a damped step ends."""
    g, is_free = problem.gradient, problem.norms > 0
    if box is None:
        return x - problem.to_params(problem.solve(g, is_free, damping))
    lower, upper = box

    def hold_at_bounds(_: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        held, is_free = jnp.where(carry[1], x, carry[0]), carry[1]
        target = g + problem.pull(problem.push(problem.from_params(held - x)))
        goal = held - problem.to_params(problem.solve(target, is_free, damping))
        return jnp.clip(goal, lower, upper), is_free & (lower <= goal) & (goal <= upper)

    # An entry that crosses a bound stays there, and the others are solved for again.
    is_free &= jnp.where(g > 0, x > lower, (x < upper) | (g == 0))
    return jax.lax.fori_loop(0, min(len(x), 3), hold_at_bounds, (x, is_free))[0]


def _best_gain(problem: ScaledProblem, x: jax.Array, box: Box) -> jax.Array:
    """About the most that moving one parameter alone could lower the scaled loss."""
    norms = divide(problem.norms, problem.scales)
    reach = descent = jnp.abs(divide(problem.gradient, norms))
    if box is not None:
        room = jnp.where(problem.gradient > 0, x - box[0], box[1] - x)
        reach = jnp.fmin(descent, room * problem.norms / problem.unit)
    return jnp.max(descent * reach) / 2


def _widened(params: PyTree) -> PyTree:
    named = paths.named_leaves(params)
    for name, leaf in named.items():
        if not dtypes.is_floating(leaf) and (isinstance(leaf, int) or hasattr(leaf, "shape")):
            raise ValueError(
                f"{paths.label(name)} is not floating point, so it cannot be fitted. Write its "
                "start as a float, or pass it in batch if it is a constant."
            )
    arrays = {name: leaf for name, leaf in named.items() if dtypes.is_floating(leaf)}
    if not sum(map(jnp.size, arrays.values())):
        raise ValueError(f"params holds no value to fit, got {params!r}")
    dtype = dtypes.scalar_dtype(arrays)
    wide = {
        n: jnp.asarray(x, dtypes.wider(dtype, dtypes.working_dtype(x))) for n, x in arrays.items()
    }
    return paths.replace_leaves(params, wide)
