"""Schedules for the learning rate and for the momentum."""

import math

import jax
import jax.numpy as jnp

from optim_transforms._core.settings import (
    DECAY,
    FRACTION,
    POSITIVE,
    Domain,
    Time,
    cast,
    number,
    setting,
)
from optim_transforms._core.types import Scalar, ScalarOrSchedule, Schedule
from optim_transforms._numerics import elementwise

_WHOLE_RUN = Domain("finite and at least 1", lambda value: 1 <= value < math.inf, True)


def warmup_stable_decay(
    peak: Scalar,
    total_steps: Scalar,
    warmup_steps: Scalar = 0,
    decay_steps: Scalar | None = None,
    *,
    final_fraction: Scalar = 0.0,
) -> Schedule:
    """A learning rate that rises in a straight line, holds, and falls in a straight line.

    At step t = 0, 1, .. it is peak · min((t + 1)/w, f + (1 - f) · clip((T - t)/d, 0, 1)). So the
    first step is not wasted on a rate of 0. Each argument may be traced.

    Args:
        peak: The highest learning rate.
        total_steps: T, the step at which the decay ends.
        warmup_steps: w. With 0 there is no warm-up.
        decay_steps: d. By default the decay begins where the warm-up ends. With 0 the rate holds
            until T, and then drops.
        final_fraction: f, the share of `peak` that is left from step T on.

    Examples:
        >>> schedule = ot.warmup_stable_decay(1.0, 8, warmup_steps=2, decay_steps=4)
        >>> print(schedule(jnp.arange(9)))
        [0.5  1.   1.   1.   1.   0.75 0.5  0.25 0.  ]
    """
    peak = number("peak", peak)
    floor = number("final_fraction", final_fraction, FRACTION)
    total = number("total_steps", total_steps, _WHOLE_RUN)
    warmup = number("warmup_steps", warmup_steps)
    decay = None if decay_steps is None else number("decay_steps", decay_steps)
    _check_length("warmup_steps", warmup, total)
    _check_length("decay_steps", decay, total)

    end = total if isinstance(total, float) and total >= 2**31 else total_steps

    def share(done: jax.Array, length: Scalar) -> jax.Array:
        """clip(done/length, 0, 1), which is a jump at a length of 0."""
        ramp = jnp.clip(done / jnp.where(length > 0, length, 1), 0, 1)
        return jnp.where(length > 0, ramp, done > 0)

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            # Steps are subtracted as they are given, since float32 cannot count beyond 2**24.
            is_unsigned = jnp.issubdtype(jnp.result_type(step), jnp.unsignedinteger)
            left = jnp.asarray(end - (jnp.asarray(step, int) if is_unsigned else step), float)
            falling = floor + (1 - floor) * share(left, total - warmup if decay is None else decay)
            return peak * jnp.minimum(share(jnp.asarray(step, float) + 1, warmup), falling)

    return schedule


def _check_length(name: str, length: Scalar | None, total: Scalar) -> None:
    if length is None or isinstance(length, jax.core.Tracer):
        return
    if 0 < float(length) < 1:
        raise ValueError(
            f"{name} is a number of steps, got {length}. For that share of the run, pass "
            f"{length} * total_steps."
        )
    if not isinstance(total, jax.core.Tracer) and float(length) > float(total):
        raise ValueError(f"{name} is {float(length):g}, but total_steps is only {float(total):g}")


def momentum_at_constant_friction(
    learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule, reference_rate: ScalarOrSchedule
) -> Schedule:
    """The momentum that keeps the friction fixed as the rate changes: 1 - (1-β)√r.

    Here r is the learning rate over `reference_rate`. The result is clipped to [0, 1].

    Args:
        learning_rate: The optimizer's schedule.
        momentum: β, the momentum at the reference rate.
        reference_rate: The rate for which β was tuned.

    Examples:
        >>> rate = optax.piecewise_constant_schedule(1.0, {100: 0.25})
        >>> momentum = ot.momentum_at_constant_friction(rate, 0.5, reference_rate=1.0)
        >>> print(momentum(0), momentum(100))
        0.5 0.75
    """
    settings = (
        setting("learning_rate", learning_rate),
        setting("momentum", momentum, DECAY),
        setting("reference_rate", reference_rate, POSITIVE),
    )

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        rate, decay, reference = (cast(value(Time(step)), float) for value in settings)
        return jnp.clip(1 - (1 - decay) * elementwise.root(jnp.asarray(rate / reference)), 0, 1)

    return schedule
