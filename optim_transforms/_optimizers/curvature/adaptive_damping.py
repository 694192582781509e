"""The block that tries each step d = -η (C + δI)⁻¹g on the batch, and tunes δ by the result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes
from optim_transforms._core.settings import Setting, Time, cast
from optim_transforms._core.states import AdaptiveCurvatureState
from optim_transforms._core.types import PyTree, Transformation
from optim_transforms._engine import protocol
from optim_transforms._numerics import elementwise
from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import operators, solvers, system, vectors
from optim_transforms._optimizers.curvature.damping_rule import Trial, accept_and_adapt, bounded
from optim_transforms._optimizers.curvature.system import Method, Model, System
from optim_transforms._optimizers.curvature.vectors import Vector

# A step that keeps this much of its promise needs no correction.
_GOOD_GAIN = 0.75


def levenberg_marquardt(
    method: Method,
    loss: Model,
    rate: Setting,
    first_damping: Setting,
    *,
    for_minibatches: bool = False,
    corrections: int = 0,
) -> Transformation:
    """Outputs d = -η (C + δI)⁻¹g, rate included, or 0 if that would raise `loss` on the batch."""

    def init(params: PyTree) -> AdaptiveCurvatureState:
        dtype = dtypes.scalar_dtype(params)
        return AdaptiveCurvatureState(
            step=protocol.new_counter(),
            damping=jnp.array(first_damping.at_start(), dtype),
            last_loss=jnp.zeros((), dtype),
            relative_residual=jnp.zeros((), dtype),
            iterations=jnp.zeros((), jnp.int32),
        )

    def update(
        updates: PyTree, state: AdaptiveCurvatureState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, AdaptiveCurvatureState]:
        checks.state(state, AdaptiveCurvatureState)
        here, next_step = (
            System(method, updates, params, extra, {}),
            optax.safe_increment(state.step),
        )
        if not here.space.size:
            return here.updates, state._replace(step=next_step)
        g, dtype = here.gradient, here.space.dtype
        eta = cast(rate(Time.of(state.step, extra)), dtype)

        def loss_after(step: Vector | None) -> jax.Array:
            point = here.point if step is None else optax.tree.add(here.point, step)
            return operators.checked_loss(here.at(loss)(point)).astype(dtype)

        before, delta = loss_after(None), jnp.asarray(state.damping, dtype)
        is_valid = vectors.is_finite(g) & jnp.isfinite(before) & (eta != 0)
        used = delta
        if for_minibatches:
            used = _minibatch_damping(
                delta, vectors.dot(g, g), before, jnp.asarray(state.last_loss, dtype)
            )
        inverse = here.inverse(used)
        solution = inverse(g)
        step = optax.tree.scale(-eta, solution.direction)
        trial = _trial(here, solution.direction, step, before, loss_after(step))
        if corrections:
            step, trial = _corrected(here, method, inverse, step, trial, corrections)
        is_taken, new_delta = accept_and_adapt(trial, used)

        # A selection, since 0 times a NaN trial is NaN. A gradient that is not finite still shows.
        taken = [
            elementwise.keep_non_finite(jnp.where(is_taken, d, 0), x)
            for d, x in zip(step, g, strict=True)
        ]
        final = jnp.where(is_taken, trial.after, before)
        values = {
            "damping": bounded(new_delta, delta, is_valid),
            "last_loss": jnp.where(jnp.isfinite(final), final, jnp.asarray(state.last_loss, dtype)),
            "relative_residual": solution.relative_residual,
            "iterations": solution.iterations,
        }
        typed = {name: protocol.typed_like(x, getattr(state, name)) for name, x in values.items()}
        return here.space.put(taken, here.updates), AdaptiveCurvatureState(next_step, **typed)

    return system.transformation(method, init, update, [rate, first_damping])


def _trial(here: System, v: Vector, step: Vector, before: jax.Array, after: jax.Array) -> Trial:
    g, (unit, peak) = here.gradient, vectors.unit_peak(v)
    slope = -vectors.dot(g, step)
    # Σ|gᵢθᵢ|, by which the rounding of θ can move the loss.
    exposure = optax.tree.sum([jnp.abs(a * b) for a, b in zip(g, here.point, strict=True)])
    return Trial(
        before,
        after,
        slope,
        predicted=slope - vectors.dot(step, here.matrix.times(step)) / 2,
        noise=4 * float(jnp.finfo(before.dtype).eps) * (jnp.abs(before) + exposure),
        bend=elementwise.divide(vectors.dot(g, unit), vectors.dot(unit, unit)) / peak,
    )


def _corrected(
    here: System,
    method: Method,
    inverse: Callable[[Vector], solvers.Solution],
    first: Vector,
    trial: Trial,
    rounds: int,
) -> tuple[Vector, Trial]:
    """Bends a step, so that the residuals come out where their linear model put them.

    Each round is d ← d - (C + δI)⁻¹Jᵀ(r(θ + d) - r - Jd₀), and is kept while it lowers the loss.
    """
    linear = here.matrix.linear
    assert linear is not None
    promised = optax.tree.add(linear.outputs, linear.push(first))

    def residuals_after(step: Vector) -> Vector:
        return operators.as_residuals(
            here.at(method.function)(optax.tree.add(here.point, step)), here.space.dtype
        )

    def advance(_: Any, carry: Any) -> Any:
        def correct() -> Any:
            _, step, residuals, loss = carry
            step = optax.tree.sub(
                step, inverse(linear.pull(optax.tree.sub(residuals, promised))).direction
            )
            residuals = residuals_after(step)
            new_loss = vectors.dot(residuals, residuals) / 2
            helps = new_loss < loss
            return helps, *optax.tree.where(helps, (step, residuals, new_loss), carry[1:])

        return jax.lax.cond(carry[0], correct, lambda: carry)

    start = trial.gain < _GOOD_GAIN, first, residuals_after(first), trial.after
    _, step, _, after = jax.lax.fori_loop(0, rounds, advance, start)
    return step, trial._replace(after=after)


def _minibatch_damping(
    damping: jax.Array, squared_norm: jax.Array, loss: jax.Array, last: jax.Array
) -> jax.Array:
    """δ, raised by how far this batch's loss is from the `last` one's. That is 0 before any.

    A trial on one batch rewards fitting that batch alone, so ρ would take δ too low.
    """
    total = jnp.abs(loss) + jnp.abs(last)
    floor = 0.1 * divide(squared_norm, total) * divide(jnp.abs(loss - last), total)
    return bounded(floor, damping, (last != 0) & (floor > damping))
