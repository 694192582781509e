"""The blocks that solve with the curvature: with a fixed damping, or with one that tunes itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes
from optim_transforms._core.settings import Setting, Time, cast
from optim_transforms._core.states import AdaptiveCurvatureState, CurvatureState
from optim_transforms._core.types import Extra, PyTree, Transformation
from optim_transforms._engine import leaves, protocol
from optim_transforms._numerics import elementwise
from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import operators, ridge, solvers, system, vectors
from optim_transforms._optimizers.curvature.system import Method, Model, System
from optim_transforms._optimizers.curvature.vectors import Vector


def scale_by_inverse_curvature(method: Method, **settings: Setting) -> Transformation:
    """Solves with a fixed `damping`. It may have a `momentum`, and a `max_kl` with its `rate`."""
    if method.solver == "sample_space" and settings["damping"].is_zero:
        raise ValueError(
            "solver='sample_space' divides by the damping, got damping=0. Raise it, or use "
            "solver='dense' or 'cg'."
        )

    def init(params: PyTree) -> CurvatureState:
        return CurvatureState(
            step=protocol.new_counter(),
            direction=leaves.zero_buffers(params) if "momentum" in settings else None,
            relative_residual=jnp.zeros((), dtypes.scalar_dtype(params)),
            iterations=jnp.zeros((), jnp.int32),
        )

    def update(
        updates: PyTree, state: CurvatureState, params: PyTree, extra: Extra
    ) -> tuple[PyTree, CurvatureState]:
        checks.state(state, CurvatureState)
        saved = {} if state.direction is None else {"direction": state.direction}
        here = System(method, updates, params, extra, saved)
        next_step = optax.safe_increment(state.step)
        space = here.space
        if not space.size:
            return here.updates, state._replace(step=next_step)

        time = Time.of(state.step, extra)
        g = here.gradient
        values = {name: cast(value(time), space.dtype) for name, value in settings.items()}
        if "momentum" in values:
            g = optax.tree.add_scale(
                g, values["damping"] * values["momentum"], space.take(state.direction)
            )
        solution = here.inverse(values["damping"])(g)
        v = solution.direction
        if "max_kl" in values:
            v = operators.within_trust_region(here.matrix, v, values["rate"], values["max_kl"])
        return space.put(v, here.updates), CurvatureState(
            step=next_step,
            direction=space.put(solution.direction, state.direction) if saved else None,
            relative_residual=protocol.typed_like(
                solution.relative_residual, state.relative_residual
            ),
            iterations=solution.iterations,
        )

    return system.transformation(method, init, update, settings.values())


class Trial(NamedTuple):
    """What is known of one step.

    Attributes:
        before: The loss f at the parameters θ.
        after: The loss at θ + d.
        slope: -gᵀd, the fall that the gradient alone predicts.
        predicted: -gᵀd - ½ dᵀCd.
        noise: How far rounding can move the loss.
        bend: gᵀv/vᵀv, the damped curvature along the step.
    """

    before: jax.Array
    after: jax.Array
    slope: jax.Array
    predicted: jax.Array
    noise: jax.Array
    bend: jax.Array

    @property
    def gain(self) -> jax.Array:
        """ρ, the share of the predicted fall that came true, in [0, 1]."""
        is_valid = (self.predicted > 0) & jnp.isfinite(self.after)
        return jnp.where(
            is_valid, jnp.clip(divide(self.before - self.after, self.predicted), 0, 1), 0
        )

    @property
    def is_moot(self) -> jax.Array:
        """Whether the step is too small for the loss to judge."""
        return jnp.isfinite(self.after) & (self.slope <= self.noise)


def accept_and_adapt(trial: Trial, damping: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether to take the step, and the next δ, which is not yet bounded and may be NaN."""
    fell = jnp.isfinite(trial.after) & (trial.after < trial.before)
    eased = damping * jnp.maximum(1 / 3, 1 - (2 * trial.gain - 1) ** 3)
    # With the bend, one rejection lifts δ from 0 to where it matters.
    raised = 2 * jnp.maximum(damping, trial.bend)
    # A step that is too small to judge lowers δ. Otherwise δ would climb to its ceiling after
    # convergence, and new data would move nothing.
    return (
        jnp.where(trial.is_moot, trial.after <= trial.before + trial.noise, fell),
        jnp.where(trial.is_moot, damping / 3, jnp.where(fell, eased, raised)),
    )


def bounded(new: jax.Array, old: jax.Array, is_valid: jax.Array) -> jax.Array:
    """`new`, well within the range of its dtype; or `old`, unless it is valid and finite."""
    info = jnp.finfo(old.dtype)
    clipped = jnp.clip(new, float(info.tiny / info.eps), float(info.max * info.eps))
    return jax.lax.stop_gradient(jnp.where(is_valid & jnp.isfinite(new), clipped, old))


# A damping this many times the curvature, on a step too small to judge, is in the wrong units.
_SWAMPED = 1e3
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
        updates: PyTree, state: AdaptiveCurvatureState, params: PyTree, extra: Extra
    ) -> tuple[PyTree, AdaptiveCurvatureState]:
        checks.state(state, AdaptiveCurvatureState)
        here = System(method, updates, params, extra, {})
        next_step = optax.safe_increment(state.step)
        if not here.space.size:
            return here.updates, state._replace(step=next_step)
        g = here.gradient
        dtype = here.space.dtype
        eta = cast(rate(Time.of(state.step, extra)), dtype)
        last_loss = jnp.asarray(state.last_loss, dtype)
        stored = jnp.asarray(state.damping, dtype)

        def loss_at(point: Vector) -> jax.Array:
            return operators.checked_loss(here.at(loss)(point)).astype(dtype)

        before = loss_at(here.point)
        damping = stored
        if for_minibatches:
            damping = _minibatch_damping(stored, vectors.dot(g, g), before, last_loss)
        penalty = _penalty_in(here)
        inverse = here.inverse(damping + penalty.curvature)
        solution = inverse(g)
        step = optax.tree.scale(-eta, solution.direction)
        after = loss_at(optax.tree.add(here.point, step)) + penalty.rise(step)
        trial = _trial(here, penalty, solution.direction, step, before, after)
        if corrections:
            step, trial = _corrected(here, method, penalty, inverse, step, trial, corrections)
        is_taken, new_damping = accept_and_adapt(trial, damping)
        curvature = _curvature_along(here, solution.direction)
        is_swamped = trial.is_moot & (curvature > 0) & (damping > _SWAMPED * curvature)
        new_damping = jnp.where(is_swamped, curvature / _SWAMPED, new_damping)

        # A selection, since 0 times a NaN trial is NaN. A gradient that is not finite still shows.
        taken = [
            elementwise.keep_non_finite(jnp.where(is_taken, d, 0), x)
            for d, x in zip(step, g, strict=True)
        ]
        is_valid = vectors.is_finite(g) & jnp.isfinite(before) & (eta != 0)
        final = jnp.where(is_taken, trial.after - penalty.rise(step), before)
        final = jnp.where(jnp.isfinite(final), final, last_loss)
        return here.space.put(taken, here.updates), AdaptiveCurvatureState(
            step=next_step,
            damping=protocol.typed_like(bounded(new_damping, stored, is_valid), state.damping),
            last_loss=protocol.typed_like(final, state.last_loss),
            relative_residual=protocol.typed_like(
                solution.relative_residual, state.relative_residual
            ),
            iterations=protocol.typed_like(solution.iterations, state.iterations),
        )

    return system.transformation(method, init, update, [rate, first_damping])


class _Penalty(NamedTuple):
    """A term of the user's loss that shows only in the gradient.

    Attributes:
        gradient: Its gradient.
        strengths: If it is a ridge, each entry's λ. Otherwise zeros.
        curvature: One λ for all entries, which the solver can add to its damping.
    """

    gradient: Vector
    strengths: Vector
    curvature: jax.Array

    def bend(self, step: Vector) -> jax.Array:
        """The part of `rise` that is of second order."""
        return vectors.dot(step, optax.tree.mul(self.strengths, step)) / 2

    def rise(self, step: Vector) -> jax.Array:
        """How much it grows over `step`."""
        return vectors.dot(step, self.gradient) + self.bend(step)


def _penalty_in(here: System) -> _Penalty:
    """What the gradient holds beyond Jᵀr, where there are residuals."""
    linear = here.matrix.linear
    if linear is None:
        zeros = optax.tree.zeros_like(here.gradient)
        return _Penalty(gradient=zeros, strengths=zeros, curvature=jnp.zeros((), here.space.dtype))
    extra = optax.tree.sub(here.gradient, linear.pull(linear.outputs))
    unit, peak = vectors.unit_peak(extra)
    pull = vectors.dot(unit, here.point)
    # A ridge draws every entry towards 0.
    is_ridge = pull > 0.99 * _absolute_dot(unit, here.point)

    def of_ridge(strength: jax.Array) -> jax.Array:
        is_known = is_ridge & jnp.isfinite(strength) & (strength > 0)
        return jax.lax.stop_gradient(jnp.where(is_known, strength, 0))

    return _Penalty(
        gradient=extra,
        strengths=[of_ridge(divide(g, x)) for g, x in zip(extra, here.point, strict=True)],
        curvature=of_ridge(peak * ridge.strength(unit, here.point)),
    )


def _absolute_dot(x: Vector, y: Vector) -> jax.Array:
    return optax.tree.sum([jnp.abs(a * b) for a, b in zip(x, y, strict=True)])


def _curvature_along(here: System, v: Vector) -> jax.Array:
    unit, _ = vectors.unit_peak(v)
    return divide(vectors.dot(unit, here.matrix.times(unit)), vectors.dot(unit, unit))


def _trial(
    here: System, penalty: _Penalty, v: Vector, step: Vector, before: jax.Array, after: jax.Array
) -> Trial:
    g = here.gradient
    unit, peak = vectors.unit_peak(v)
    slope = -vectors.dot(g, step)
    length = vectors.norm(step)
    # By this much the rounding of θ can move the loss.
    exposure = _absolute_dot(g, here.point) + _absolute_dot(penalty.gradient, here.point)
    return Trial(
        before=before,
        after=after,
        slope=slope,
        predicted=slope - _curvature_along(here, v) * length * length / 2 - penalty.bend(step),
        noise=4 * float(jnp.finfo(before.dtype).eps) * (jnp.abs(before) + exposure),
        bend=divide(vectors.dot(g, unit), vectors.dot(unit, unit)) / peak,
    )


def _corrected(
    here: System,
    method: Method,
    penalty: _Penalty,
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

    def advance(_: jax.Array, carry: Any) -> Any:
        def correct() -> Any:
            _, step, residuals, loss = carry
            step = optax.tree.sub(
                step, inverse(linear.pull(optax.tree.sub(residuals, promised))).direction
            )
            residuals = residuals_after(step)
            new_loss = vectors.dot(residuals, residuals) / 2 + penalty.rise(step)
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
