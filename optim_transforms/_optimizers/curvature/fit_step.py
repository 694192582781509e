"""One step of `least_squares`: propose it within the bounds, judge it, and decide to go on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import vectors
from optim_transforms._optimizers.curvature.damping_rule import Trial, accept_and_adapt, bounded
from optim_transforms._optimizers.curvature.scaled_problem import ScaledProblem

_FIRST_DAMPING = 1e-3
# Steps that the loss cannot judge go on while each promises at most this share of the last.
_CONTRACTION = 0.8
# A point is stationary if no parameter alone can gain more than this many times the rounding.
_SLACK = 64
Box = tuple[jax.Array, jax.Array] | None


class Search(NamedTuple):
    """A fit in progress.

    Attributes:
        previous: The last point that had a finite Jacobian.
        sizes: The largest magnitude of each entry so far.
        slope: The fall that the last step promised which was too small for the loss to judge.
        is_undamped: Whether a step with no damping has been tried since the loss last fell.
        is_solved: Whether the linear system of each step since then was solved.
    """

    x: jax.Array
    previous: jax.Array
    sizes: jax.Array
    damping: jax.Array
    slope: jax.Array
    steps: jax.Array
    is_undamped: jax.Array
    is_solved: jax.Array
    is_stationary: jax.Array
    is_done: jax.Array


def start_at(x: jax.Array) -> Search:
    """A fit that has taken no step."""
    damping, slope = (jnp.full_like(x, value, shape=()) for value in (_FIRST_DAMPING, jnp.inf))
    no = jnp.array(False)
    return Search(x, x, jnp.abs(x), damping, slope, jnp.int32(0), no, no, no, no)


def advance(
    old: Search, problem: ScaledProblem, function: Callable[..., Any], box: Box, eps: float
) -> Search:
    """Tries one step. `eps` is the precision of the residuals."""
    x, g = old.x, problem.gradient
    goal, is_solved = _proposal(problem, x, old.damping, box)
    step = problem.from_params(goal - x)
    pushed, slope = problem.push(step), -jnp.vdot(g, step)
    # A residual that the step leaves alone must not drown the others in its rounding.
    pair = jnp.stack([problem.residuals, function(goal) / problem.unit])
    is_touched = (pushed != 0) | ~(jnp.abs(pair[1] - pair[0]) <= eps * jnp.abs(pair[0]))
    before, after = jnp.sum(jnp.where(is_touched[None], pair**2, 0), 1) / 2
    rounding = eps * (problem.sensitivity + jnp.abs(problem.residuals))
    noise = (jnp.abs(problem.residuals) + rounding) * rounding
    trial = Trial(
        before,
        after,
        slope=jnp.abs(slope),  # a step that a bound has cut may point uphill
        predicted=slope - jnp.vdot(pushed, pushed) / 2,
        exposure=jnp.sum(noise, where=is_touched) / jnp.finfo(x.dtype).eps,
        bend=divide(jnp.abs(slope), jnp.vdot(step, step)),
    )
    is_taken, damping = accept_and_adapt(trial, old.damping)

    # A small step may only mean a large damping. So the end comes after one with none was tried.
    goes_on = old.is_undamped & ~(trial.after < trial.before - trial.noise)
    damping = jnp.where(trial.is_moot & ~old.is_undamped, 0, damping)
    floor = jnp.sum(rounding**2, where=is_touched)
    is_polishing = is_taken & (floor < trial.slope) & (trial.slope < _CONTRACTION * old.slope)
    is_stationary = jnp.all(
        _gains(problem, x, box) <= _SLACK * problem.sum_for_each_parameter(noise)
    )
    # Where conjugate gradients gave up, a valley may lie unseen, unless nothing is left to fit.
    is_solved |= jnp.sum(problem.residuals**2) <= _SLACK * jnp.sum(rounding**2)
    new = Search(
        x=jnp.where(is_taken, goal, x),
        previous=x,
        sizes=jnp.maximum(old.sizes, jnp.abs(x)),
        damping=bounded(damping, old.damping, jnp.array(True)),
        slope=jnp.where(goes_on, jnp.where(trial.is_moot, trial.slope, old.slope), jnp.inf),
        steps=old.steps + 1,
        is_undamped=goes_on | trial.is_moot,
        is_solved=is_solved & (old.is_solved | ~goes_on),
        is_stationary=is_stationary,
        is_done=trial.is_moot & old.is_undamped & ~is_polishing,
    )
    # Where the derivatives are not finite, as for a root at its bound of 0, step back.
    back = old._replace(
        x=old.previous,
        damping=bounded(jnp.maximum(8 * old.damping, 1), old.damping, jnp.array(True)),
        steps=new.steps,
        is_stationary=jnp.array(False),
        is_done=jnp.all(x == old.previous) | (old.steps == 0),
    )
    is_finite = vectors.is_finite([g, problem.norms, problem.residuals])
    return jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, back)


def _proposal(
    problem: ScaledProblem, x: jax.Array, damping: jax.Array, box: Box
) -> tuple[jax.Array, jax.Array]:
    """The point at which a damped step ends, and whether its linear system was solved."""
    g, is_free = problem.gradient, problem.norms > 0
    if box is None:
        direction, is_solved = problem.solve(g, is_free, damping)
        return x - problem.to_params(direction), is_solved
    lower, upper = box

    def hold_at_bounds(_: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        goal, _, is_free = carry
        held = jnp.where(is_free, x, goal)
        target = g + problem.pull(problem.push(problem.from_params(held - x)))
        direction, is_solved = problem.solve(target, is_free, damping)
        goal = held - problem.to_params(direction)
        return jnp.clip(goal, lower, upper), is_solved, is_free & (lower <= goal) & (goal <= upper)

    # An entry that crosses a bound stays there, and the others are solved for again.
    is_free &= jnp.where(g > 0, x > lower, (x < upper) | (g == 0))
    return jax.lax.fori_loop(0, min(len(x), 3), hold_at_bounds, (x, jnp.array(True), is_free))[:2]


def _gains(problem: ScaledProblem, x: jax.Array, box: Box) -> jax.Array:
    """About how far moving each parameter alone could lower the scaled loss."""
    norms = divide(problem.norms, problem.scales)
    reach = descent = jnp.abs(divide(problem.gradient, norms))
    if box is not None:
        room = jnp.where(problem.gradient > 0, x - box[0], box[1] - x)
        reach = jnp.fmin(descent, room * problem.norms / problem.unit)
    return descent * reach / 2
