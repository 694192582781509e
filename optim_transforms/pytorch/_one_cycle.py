"""PyTorch's `OneCycleLR`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, FRACTION, POSITIVE, cast, number
from optim_transforms._core.types import Scalar, Schedule
from optim_transforms.pytorch._blocks import real_step


class OneCycle(NamedTuple):
    """The schedules of the rate and, unless `cycle_momentum` is off, of the momentum."""

    lr: Schedule
    momentum: Schedule | None


def one_cycle(
    max_lr: float,
    total_steps: int,
    pct_start: float = 0.3,
    anneal_strategy: str = "cos",
    cycle_momentum: bool = True,
    base_momentum: float = 0.85,
    max_momentum: float = 0.95,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    three_phase: bool = False,
) -> OneCycle:
    """`torch.optim.lr_scheduler.OneCycleLR`, as two schedules, `.lr` and `.momentum`.

    PyTorch's scheduler overwrites the optimizer's momentum or `betas[0]`. Here, pass `.momentum`
    in that place. For `epochs` and `steps_per_epoch`, pass their product as `total_steps`. Past
    the last step both schedules keep their last value.

    Args:
        max_lr: The peak rate.
        total_steps: The length of the run.
        pct_start: The share of the run in which the rate rises.
        anneal_strategy: `"cos"` or `"linear"`, the shape of each phase.
        cycle_momentum: Without it, `.momentum` is `None`.
        base_momentum: The momentum at the peak rate.
        max_momentum: The momentum at the start and at the end.
        div_factor: The peak rate over the first.
        final_div_factor: The first rate over the last.
        three_phase: Fall to the first rate as fast as it rose, and only then to the last.

    Examples:
        >>> cycle = ot.pytorch.one_cycle(0.1, total_steps=100)
        >>> tx = ot.pytorch.adamw(cycle.lr, betas=(cycle.momentum, 0.999))
        >>> print(f"{cycle.lr(0):.3f} {cycle.lr(29):.3f} {cycle.momentum(29):.2f}")
        0.004 0.100 0.85
    """
    checks.integer("total_steps", total_steps, least=1)
    checks.choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
    checks.flags(cycle_momentum=cycle_momentum, three_phase=three_phase)
    peak = number("max_lr", max_lr)
    first = peak / number("div_factor", div_factor, POSITIVE)
    last = first / number("final_div_factor", final_div_factor, POSITIVE)
    low = number("base_momentum", base_momentum, DECAY)
    high = number("max_momentum", max_momentum, DECAY)
    rise = number("pct_start", pct_start, FRACTION) * total_steps - 1

    def through(values: Sequence[Scalar]) -> Schedule:
        knots = [0, rise, 2 * rise, total_steps - 1] if three_phase else [0, rise, total_steps - 1]

        def schedule(step: jax.typing.ArrayLike) -> jax.Array:
            step = jnp.minimum(real_step(step), total_steps - 1)
            at, to = ([cast(x, float) for x in xs] for xs in (knots, values))
            phases = [
                _anneal(anneal_strategy, step - at[i], at[i + 1] - at[i], to[i], to[i + 1])
                for i in range(len(at) - 1)
            ]
            value = phases[-1]
            for end, phase in reversed(list(zip(at[1:-1], phases[:-1], strict=True))):
                value = jnp.where(step <= end, phase, value)
            return value

        return schedule

    rates = [first, peak, first, last] if three_phase else [first, peak, last]
    momenta = [high, low, high, high][: len(rates)]
    return OneCycle(through(rates), through(momenta) if cycle_momentum else None)


def _anneal(
    strategy: str, elapsed: jax.Array, length: Scalar, start: Scalar, end: Scalar
) -> jax.Array:
    fraction = jnp.where(length == 0, 1, elapsed / jnp.where(length == 0, 1, length))
    remaining = (1 + jnp.cos(jnp.pi * fraction)) / 2 if strategy == "cos" else 1 - fraction
    return end + (start - end) * remaining
