"""A schedule for the momentum that follows the schedule of the rate."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core.settings import DECAY, POSITIVE, Time, cast, setting
from optim_transforms._core.types import ScalarOrSchedule, Schedule
from optim_transforms._numerics import elementwise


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

    def schedule(step: Any) -> jax.Array:
        rate, decay, reference = (cast(value(Time(step)), float) for value in settings)
        return jnp.clip(1 - (1 - decay) * elementwise.root(jnp.asarray(rate / reference)), 0, 1)

    return schedule
