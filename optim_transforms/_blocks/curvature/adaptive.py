"""The block that tries each step on the batch, and tunes its damping by the result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks.curvature import products, solvers, system, vectors
from optim_transforms._blocks.curvature.system import Method, Model, System
from optim_transforms._blocks.curvature.vectors import Vector
from optim_transforms._core import checks, dtypes
from optim_transforms._core.settings import Setting, Time, cast
from optim_transforms._core.states import AdaptiveCurvatureState
from optim_transforms._core.types import PyTree, Transformation
from optim_transforms._engine import protocol
from optim_transforms._numerics import damping as rule
from optim_transforms._numerics import elementwise

# A step that keeps this much of its promise needs no correction.
_GOOD_GAIN = 0.75


def tried_step(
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
            return products.checked_loss(here.at(loss)(point)).astype(dtype)

        before, delta = loss_after(None), jnp.asarray(state.damping, dtype)
        is_valid = vectors.is_finite(g) & jnp.isfinite(before) & (eta != 0)
        used = delta
        if for_minibatches:
            used = rule.for_minibatches(
                delta, vectors.dot(g, g), before, jnp.asarray(state.last_loss, dtype)
            )
        inverse = here.inverse(used)
        solution = inverse(g)
        step = optax.tree.scale(-eta, solution.direction)
        trial = _trial(here, solution.direction, step, before, loss_after(step))
        if corrections:
            step, trial = _corrected(here, method, inverse, step, trial, corrections)
        is_taken, new_delta = rule.judge(trial, used)

        # A selection, since 0 times a NaN trial is NaN. A gradient that is not finite still shows.
        taken = [
            elementwise.keep_non_finite(jnp.where(is_taken, d, 0), x)
            for d, x in zip(step, g, strict=True)
        ]
        final = jnp.where(is_taken, trial.after, before)
        values = {
            "damping": rule.bounded(new_delta, delta, is_valid),
            "last_loss": jnp.where(jnp.isfinite(final), final, jnp.asarray(state.last_loss, dtype)),
            "relative_residual": solution.relative_residual,
            "iterations": solution.iterations,
        }
        typed = {name: protocol.typed_like(x, getattr(state, name)) for name, x in values.items()}
        return here.space.put(taken, here.updates), AdaptiveCurvatureState(next_step, **typed)

    return system.transformation(method, init, update, [rate, first_damping])


def _trial(
    here: System, v: Vector, step: Vector, before: jax.Array, after: jax.Array
) -> rule.Trial:
    g, (unit, peak) = here.gradient, vectors.unit_peak(v)
    slope = -vectors.dot(g, step)
    return rule.Trial(
        before,
        after,
        slope,
        predicted=slope - vectors.dot(step, here.matrix.times(step)) / 2,
        exposure=vectors.dot(*([jnp.abs(x) for x in each] for each in (g, here.point))),
        bend=elementwise.divide(vectors.dot(g, unit), vectors.dot(unit, unit)) / peak,
    )


def _corrected(
    here: System,
    method: Method,
    inverse: Callable[[Vector], solvers.Solution],
    first: Vector,
    trial: rule.Trial,
    rounds: int,
) -> tuple[Vector, rule.Trial]:
    """Bends a step, so that the residuals come out where their linear model put them.

    Each round is d ← d - (C + δI)⁻¹Jᵀ(r(θ + d) - r - Jd₀), and is kept while it lowers the loss.
    """
    linear = here.matrix.linear
    assert linear is not None
    promised = optax.tree.add(linear.outputs, linear.push(first))

    def residuals_after(step: Vector) -> Vector:
        return products.as_residuals(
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
