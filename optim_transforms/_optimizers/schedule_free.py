"""Schedule-free AdamW."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._blocks.stateless import add_decayed_weights
from optim_transforms._core import checks
from optim_transforms._core.settings import (
    DECAY,
    FRACTION,
    Setting,
    Time,
    cast,
    formula,
    number,
    setting,
)
from optim_transforms._core.states import GapState
from optim_transforms._core.types import DType, Mask, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Store
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._numerics import elementwise
from optim_transforms._optimizers.rmsprop import scale_by_rms


def schedule_free_adamw(
    learning_rate: ScalarOrSchedule = 0.0025,
    warmup_steps: int | None = None,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_lr_power: ScalarOrSchedule = 2.0,
    state_dtype: DType | None = None,
    *,
    mask: Mask = None,
) -> Transformation:
    """AdamW that averages in place of decaying its rate. A drop-in for Optax's in `optax.contrib`.

    A point z takes the steps -η (g/(√v̂ + ε) + λy), and x is its weighted mean. `params` holds
    y = β₁x + (1-β₁) z, where the gradient is taken. Evaluate and save x, which `actual_params`
    gives. Use it when the length of the run is not known (Defazio et al., arXiv 2405.15682).

    Args:
        learning_rate: η.
        warmup_steps: The number of steps over which the rate rises from 0.
        b1: β₁, in [0, 1].
        b2: The decay of the second moment v, in [0, 1).
        eps: ε.
        weight_decay: λ.
        weight_lr_power: A step's weight in x is the largest learning rate up to the next step's,
            to this power. Optax looks one step ahead too.
        state_dtype: The dtype of the buffer `gap`, which is z - x. bfloat16 and int8 are rounded
            stochastically. The gap hardly decays, so int8's errors build up in it: prefer bfloat16.
        mask: As for `add_decayed_weights`.

    Examples:
        >>> tx, y = ot.schedule_free_adamw(1.0), jnp.zeros(())
        >>> state = tx.init(y)
        >>> for _ in range(3):
        ...     updates, state = tx.update(jnp.ones(()), state, y)
        ...     y = optax.apply_updates(y, updates)
        >>> print(f"{y:.1f} {ot.actual_params(state, y):.1f}")
        -2.1 -2.0
    """
    rate = _warmed_up(setting("learning_rate", learning_rate), warmup_steps)
    settings = setting("b1", b1, FRACTION), setting("weight_lr_power", weight_lr_power)
    return make_optimizer(
        rate,
        scale_by_rms(setting("b2", b2, DECAY), eps, eps_in_sqrt=False, bias_correction=True),
        add_decayed_weights(weight_decay, mask),
        then=[_interpolate(rate, *settings, checks.buffer_dtype("state_dtype", state_dtype))],
    )


def _warmed_up(rate: Setting, steps: int | jax.Array | None) -> Setting:
    """`rate`, times a ramp from 0 that reaches 1 after `steps` steps."""
    if steps is None:
        return rate
    length = number("warmup_steps", steps)

    def value(time: Time) -> Scalar:
        taken = jnp.asarray(time.taken, float)
        whole = jnp.asarray(length, float)
        return cast(rate(time), float) * jnp.where(
            taken < whole, elementwise.divide(taken, whole), 1
        )

    return formula(rate.name, value)


def _interpolate(rate: Setting, b1: Setting, power: Setting, dtype: DType | None) -> Transformation:
    """Turns a step u of z into the step of y = β₁x + (1-β₁) z, where x is a weighted mean of z.

    The buffer is the gap z - x, which starts at 0. With z itself, x would take a division by β₁.
    A step's weight is the largest rate so far, to the `power`. As in Optax, it reads the rate one
    step ahead.
    """

    def weights(
        time: Time, max_rate: jax.Array, weight_sum: jax.Array, reach: jax.Array
    ) -> dict[str, Scalar]:
        max_rate = jnp.maximum(max_rate, cast(rate.ahead(time), max_rate.dtype))
        return {
            "max_rate": max_rate,
            "weight_sum": weight_sum + _weight(max_rate, cast(power(time), max_rate.dtype)),
            "reach": b1(time) - 1,
            "previous_reach": reach,
        }

    def advance(
        u: jax.Array,
        gap: jax.Array,
        power: Scalar,
        max_rate: jax.Array,
        weight_sum: jax.Array,
        reach: Scalar,
        previous_reach: Scalar,
        store: Store,
    ) -> Any:
        share = elementwise.divide(_weight(max_rate, power), weight_sum)
        # x moves by share · (gap + u). Reading that off the new gap saves a pass over u. For that,
        # the first step, whose share is 1, leaves a gap that is below rounding but not 0.
        kept = jnp.maximum(1 - share, float(jnp.finfo(share.dtype).eps) / 16)
        return (share / kept - reach) * store("gap", kept * (gap + u)) + previous_reach * gap

    settings = {"rate": rate, "b1": b1, "power": power}
    return build(
        Declaration(
            advance,
            GapState,
            {"gap": Buffer(dtype=dtype)},
            settings,
            scalars=("max_rate", "weight_sum", "reach"),
            advance=weights,
            writes_first=True,
        )
    )


def _weight(rate: jax.Array, power: Scalar) -> jax.Array:
    """rate^power, with a finite derivative at a rate of 0."""
    return jnp.where((rate == 0) & (power != 0), 0, jnp.where(rate == 0, 1, rate) ** power)
