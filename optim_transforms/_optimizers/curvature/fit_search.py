"""The search of `least_squares`, and its rule for stopping.

Cheap Levenberg-Marquardt steps run until one is too small for the loss to judge. Then the point is
examined to second order:

1. If a trial step lowers the loss by more than its rounding, the search goes on from there.
2. If none does, the search is at rest. The point is a minimum if Newton's step promises no more
   than that rounding.
3. A straight step cannot follow a curved valley. So while the model promises anything, and each
   rest is lower than the last, the search takes the model's step on trust and goes on.

The answer is the lowest rest. Of two that the loss cannot tell apart, a minimum wins.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import solvers
from optim_transforms._optimizers.curvature.blocks import Trial, accept_and_adapt, bounded
from optim_transforms._optimizers.curvature.fit_problem import Problem
from optim_transforms._optimizers.curvature.local_model import LocalModel, Quadratic, model_at, norm

_FIRST_DAMPING = 1e-3
# Damped steps can crawl without ever stalling, so the point is also examined at these intervals.
_FIRST_INTERVAL = 30
_INTERVAL = 10
# Along a valley that flattens out, up to this many times Newton's promise is still to be gained.
_PLAINLY = 64
# A trial step moves an entry by at most this many times its size. A longer one may gain through the
# other entries, and leave this one on a plateau.
_FURTHEST = 100


class Answer(NamedTuple):
    """A point, the norm of residuals that another must get under, and whether it is a minimum."""

    x: jax.Array
    height: jax.Array
    is_minimum: jax.Array


class _Search(NamedTuple):
    """A fit in progress.

    Attributes:
        sizes: The largest magnitude of each entry so far.
        predicted: The residuals that the last damped step aimed at.
        is_stalled: Whether that step was too small for the loss to judge.
    """

    x: jax.Array
    sizes: jax.Array
    damping: jax.Array
    predicted: jax.Array
    lowest_rest: Answer
    steps: jax.Array
    is_stalled: jax.Array
    is_done: jax.Array


def minimize(problem: Problem, start: jax.Array, max_steps: jax.Array) -> tuple[Answer, jax.Array]:
    """The answer and the number of steps. An examination counts as a step."""

    def goes_on(search: _Search) -> jax.Array:
        return ~search.is_done & (search.steps < max_steps)

    def descend_and_examine(search: _Search) -> _Search:
        limit = jnp.clip(search.steps + _INTERVAL, _FIRST_INTERVAL, max_steps - 1)
        # Under `vmap`, a fit that is done must not keep the others' inner loop running.
        search = jax.lax.while_loop(
            lambda search: goes_on(search) & ~search.is_stalled & (search.steps < limit),
            lambda search: _damped_step(problem, search),
            search,
        )
        return _examined(problem, search)

    no = jnp.array(False)
    first = _Search(
        x=start,
        sizes=jnp.abs(start),
        damping=jnp.full_like(start, _FIRST_DAMPING, shape=()),
        predicted=jnp.zeros_like(problem.residuals(start)),
        lowest_rest=Answer(start, height=jnp.full_like(start, jnp.inf, shape=()), is_minimum=no),
        steps=jnp.int32(0),
        is_stalled=no,
        is_done=no,
    )
    last = jax.lax.while_loop(goes_on, descend_and_examine, first)
    on_the_way = Answer(last.x, height=norm(problem.residuals(last.x)), is_minimum=no)
    is_cut_short = ~last.is_done & (on_the_way.height < last.lowest_rest.height)
    return optax.tree.where(is_cut_short, on_the_way, last.lowest_rest), last.steps


def _examined(problem: Problem, search: _Search) -> _Search:
    """Applies the rule for stopping."""
    model = model_at(problem, search.x, search.sizes)
    # In a curved valley, rounding across the valley would pass for curvature along it. The last
    # damped step has taken that rounding out of the residuals that it predicted.
    weights = jnp.where(search.is_stalled, search.predicted / model.unit, model.residuals)
    quadratic, best = _explore(model, weights)
    noise = _noise_of_loss(model, quadratic)
    rest, leap = _rest_and_leap(model, quadratic, noise)

    is_at_rest = search.is_stalled & (best.fall == 0)
    to_beat = search.lowest_rest.height
    is_lowest = is_at_rest & (_height(model, model.loss) < to_beat)
    is_as_low = is_at_rest & (_height(model, model.loss - noise) < to_beat)
    wins_tie = is_as_low & rest.is_minimum & ~search.lowest_rest.is_minimum
    leaps = is_lowest & jnp.any(leap != search.x)
    x = jnp.where(leaps, leap, best.x)
    return search._replace(
        x=x,
        sizes=jnp.maximum(search.sizes, jnp.abs(x)),
        damping=bounded(search.damping / 1000, search.damping, search.is_stalled),
        lowest_rest=optax.tree.where(is_lowest | wins_tie, rest, search.lowest_rest),
        steps=search.steps + 1,
        is_stalled=jnp.array(False),
        is_done=is_at_rest & ~leaps,
    )


def _height(model: LocalModel, loss: jax.Array) -> jax.Array:
    """The norm of the residuals at this scaled loss. Unlike the loss, it cannot overflow."""
    return model.unit * jnp.sqrt(2 * jnp.maximum(loss, 0))


def _rest_and_leap(
    model: LocalModel, quadratic: Quadratic, noise: jax.Array
) -> tuple[Answer, jax.Array]:
    """The answer if the search rests here, and where it goes on trust, which may be nowhere."""
    x = model.x
    is_minimum = _is_finite(model) & (quadratic.promise <= noise)

    # The loss cannot judge Newton's last step, which still doubles the digits of the parameters.
    newton = model.problem.clip(x + quadratic.newton)
    trial = _try(model, newton)
    polished = jnp.where(trial.after <= trial.before + noise, newton, x)

    # Along negative curvature, go far enough for a plain fall, if that is less than the size of x.
    downhill = quadratic.downhill * jnp.sqrt(_PLAINLY * noise / model.loss)
    is_near = norm(model.from_params(downhill)) < norm(model.from_params(x))
    slopes = quadratic.promise > noise / _PLAINLY
    bends = ~slopes & is_near & jnp.any(downhill != 0)
    leap = jnp.select([model.loss <= noise, slopes, bends], [x, newton, x + downhill], x)
    # Rounding can also look like curvature, so that leap must gain more than rounding.
    to_beat = jnp.where(bends & (model.loss > noise), model.loss - noise, model.loss)
    rest = Answer(polished, height=_height(model, to_beat), is_minimum=is_minimum)
    return rest, model.problem.clip(leap)


def _noise_of_loss(model: LocalModel, quadratic: Quadratic) -> jax.Array:
    """The rounding of the loss. It is measured only if the estimate from J leaves a doubt."""
    rounding = model.rounding(model.x)
    estimate = model.noise(rounding)

    def measured(x: jax.Array) -> jax.Array:
        scatter = model.problem.scatter(x, quadratic.newton) / model.unit
        return model.noise(jnp.maximum(rounding, scatter))

    return solvers.unless(quadratic.promise <= estimate / _PLAINLY, estimate, measured, model.x)


class _Candidate(NamedTuple):
    """A point, and by how much more than rounding it lowers the loss."""

    x: jax.Array
    fall: jax.Array


def _explore(model: LocalModel, weights: jax.Array) -> tuple[Quadratic, _Candidate]:
    """The loss to second order within the bounds, and the best point along its steps."""
    problem = model.problem
    noise = model.noise(model.rounding(model.x))
    quadratic_among = model.hessian(weights).quadratic
    here = _Candidate(model.x, fall=jnp.zeros_like(noise))
    if not problem.is_bounded:
        quadratic = quadratic_among(jnp.ones_like(model.x, bool))
        return quadratic, _backtrack(model, quadratic, noise, here)

    # A bound holds an entry only if the slope is beyond doubt. Otherwise it could hide a saddle.
    gain_alone = divide(model.gradient * model.scales, model.norms) ** 2 / 2
    is_pressed = problem.is_blocked(model.x, -model.gradient) & (gain_alone > noise)
    is_free = ~is_pressed & (problem.lower < problem.upper)

    Round = tuple[jax.Array, jax.Array, Quadratic, _Candidate]

    def hold_more(carry: Round) -> Round:
        _, is_free, _, best = carry
        quadratic = quadratic_among(is_free)
        is_blocked = is_free & problem.is_blocked(model.x, quadratic.newton)
        best = _backtrack(model, quadratic, noise, best)
        return jnp.any(is_blocked), is_free & ~is_blocked, quadratic, best

    nothing = jnp.zeros_like(model.x)
    blank = Quadratic(nothing, promise=noise, gauss_newton=nothing, downhill=nothing, hope=noise)
    first = jnp.array(True), is_free, blank, here
    _, _, quadratic, best = jax.lax.while_loop(lambda carry: carry[0], hold_more, first)
    return quadratic, best


def _backtrack(
    model: LocalModel, quadratic: Quadratic, noise: jax.Array, best: _Candidate
) -> _Candidate:
    """Tries shorter and shorter steps, until none can hope for more than `noise`."""
    steps = jnp.stack(
        [quadratic.newton, quadratic.gauss_newton, quadratic.downhill, -quadratic.downhill]
    )
    steps = jnp.where(jnp.isfinite(steps), steps, 0)
    growth = jnp.max(divide(jnp.abs(steps), model.sizes[None]), 1, keepdims=True)
    steps /= jnp.maximum(growth / _FURTHEST, 1)
    hope = jnp.maximum(quadratic.promise, quadratic.hope)

    def candidate(step: jax.Array) -> _Candidate:
        goal = model.problem.clip(model.x + step)
        trial = _try(model, goal)
        fall = trial.before - trial.after - trial.noise
        return _Candidate(goal, jnp.where((fall > 0) & model.can_go_on_from(goal), fall, 0))

    def shorten(carry: tuple[jax.Array, _Candidate]) -> tuple[jax.Array, _Candidate]:
        length, best = carry
        tried = jax.vmap(candidate)(length * steps)
        winner = jax.tree.map(lambda field: field[jnp.argmax(tried.fall)], tried)
        return length / 2, optax.tree.where(winner.fall > best.fall, winner, best)

    def is_hopeful(carry: tuple[jax.Array, _Candidate]) -> jax.Array:
        length, best = carry
        return 2 * length * hope > noise + best.fall

    return jax.lax.while_loop(is_hopeful, shorten, (jnp.ones_like(noise), best))[1]


def _damped_step(problem: Problem, search: _Search) -> _Search:
    """Tries one Levenberg-Marquardt step."""
    model = model_at(problem, search.x, search.sizes)
    goal, step = _damped_goal(model, search.damping)
    trial = _try(model, goal)
    trial = trial._replace(after=jnp.where(model.can_go_on_from(goal), trial.after, jnp.nan))
    is_taken, damping = accept_and_adapt(trial, search.damping)
    # Where the linear model was all but exact, the damping only holds the fit back.
    damping = jnp.where(trial.gain > 0.999, damping / 3, damping)
    x = jnp.where(is_taken, goal, search.x)
    return search._replace(
        x=x,
        sizes=jnp.maximum(search.sizes, jnp.abs(x)),
        damping=bounded(damping, search.damping, jnp.array(True)),
        predicted=model.unit * (model.residuals + model.push(step)),
        steps=search.steps + 1,
        is_stalled=trial.is_moot | ~_is_finite(model),
    )


def _damped_goal(model: LocalModel, damping: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where a damped step ends within the bounds, and the scaled step before it is rounded."""
    problem = model.problem
    x = model.x
    is_free = model.norms > 0
    if not problem.is_bounded:
        step = -model.solve(model.gradient, is_free, damping)
        return x + model.to_params(step), step

    def hold_at_bounds(_round: int, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        goal, _, is_free = carry
        held = jnp.where(is_free, x, goal)
        to_bounds = model.from_params(held - x)
        step = -model.solve(model.gradient + model.pull(model.push(to_bounds)), is_free, damping)
        aim = held + model.to_params(step)
        goal = problem.clip(aim)
        step = jnp.where(goal == aim, to_bounds + step, model.from_params(goal - x))
        return goal, step, is_free & (goal == aim)

    # An entry that crosses a bound stays there, and the others are solved for again.
    is_free &= ~problem.is_blocked(x, -model.gradient)
    first = x, jnp.zeros_like(x), is_free
    goal, step, _ = jax.lax.fori_loop(0, min(len(x), 3), hold_at_bounds, first)
    return goal, step


def _try(model: LocalModel, goal: jax.Array) -> Trial:
    """Evaluates the residuals at `goal`."""
    step = model.from_params(goal - model.x)
    pushed = model.push(step)
    slope = -jnp.vdot(model.gradient, step)
    old = model.residuals
    new = model.problem.residuals(goal) / model.unit
    # A residual that the step leaves alone must not drown the others in its rounding.
    is_touched = (pushed != 0) | ~(jnp.abs(new - old) <= model.problem.eps * jnp.abs(old))
    rounding = model.rounding(jnp.maximum(jnp.abs(model.x), jnp.abs(goal)))
    return Trial(
        before=jnp.sum(old**2, where=is_touched) / 2,
        after=jnp.sum(new**2, where=is_touched) / 2,
        slope=jnp.abs(slope),  # a step that a bound has cut may point uphill
        predicted=slope - jnp.vdot(pushed, pushed) / 2,
        noise=model.noise(rounding, is_touched),
        bend=divide(jnp.abs(slope), jnp.vdot(step, step)),
    )


def _is_finite(model: LocalModel) -> jax.Array:
    return jnp.isfinite(model.loss) & jnp.all(jnp.isfinite(model.gradient + model.norms))
