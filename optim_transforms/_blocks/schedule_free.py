"""The averaging that takes the place of a schedule."""

from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core.settings import Setting, Time, cast, formula, number
from optim_transforms._core.states import GapState
from optim_transforms._core.types import DType, Scalar, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, SharedScalar, Store
from optim_transforms._numerics import elementwise


def warmed_up(rate: Setting, steps: Any) -> Setting:
    """`rate`, times a ramp from 0 that reaches 1 after `steps` steps."""
    if steps is None:
        return rate
    length = number("warmup_steps", steps)

    def value(time: Time) -> Scalar:
        taken, whole = jnp.asarray(time.taken, float), jnp.asarray(length, float)
        return cast(rate(time), float) * jnp.where(
            taken < whole, elementwise.divide(taken, whole), 1
        )

    return formula(rate.name, value)


def interpolate(rate: Setting, b1: Setting, power: Setting, dtype: DType | None) -> Transformation:
    """Turns a step u of z into the step of y = β₁x + (1-β₁) z, where x is a weighted mean of z.

    The buffer is the gap z - x, which starts at 0. With z itself, x would take a division by β₁.
    A step's weight is the largest rate so far, to the `power`. As in Optax, it reads the rate one
    step ahead.
    """

    def largest(old: jax.Array, time: Time) -> Scalar:
        return jnp.maximum(old, cast(rate.ahead(time), old.dtype))

    def total(old: jax.Array, time: Time, max_rate: jax.Array) -> Scalar:
        return old + _weight(max_rate, cast(power(time), old.dtype))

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

    scalars = {
        "max_rate": SharedScalar(largest, is_cumulative=True),
        "weight_sum": SharedScalar(total, is_cumulative=True, reads=("max_rate",)),
        "reach": SharedScalar(lambda _, time: b1(time) - 1),
    }
    settings = {"rate": rate, "b1": b1, "power": power}
    return build(
        Declaration(
            advance,
            GapState,
            {"gap": Buffer(dtype=dtype)},
            settings,
            scalars=scalars,
            writes_first=True,
        )
    )


def _weight(rate: jax.Array, power: Scalar) -> jax.Array:
    """rate^power, with a finite derivative at a rate of 0."""
    return jnp.where((rate == 0) & (power != 0), 0, jnp.where(rate == 0, 1, rate) ** power)
