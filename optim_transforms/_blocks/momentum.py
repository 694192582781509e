"""Decaying sums of gradients, with the learning rate outside or inside them."""

from collections.abc import Callable

import jax
import numpy as np

from optim_transforms._core import checks, states
from optim_transforms._core.settings import DECAY, FRACTION, Setting, Time, cast, setting
from optim_transforms._core.types import DType, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Store

_FORMS = ("sutskever", "pytorch_note", "pytorch")


def momentum(
    decay: ScalarOrSchedule,
    *,
    nesterov: bool = False,
    dampening: ScalarOrSchedule = 0.0,
    dtype: DType | None = None,
) -> Transformation:
    """A decaying sum of the gradients: v ← βv + (1 - dampening) g. The buffer is `trace`.

    Unlike `first_moment` it grows to 1/(1-β) times a steady gradient.

    Args:
        decay: β, in [0, 1).
        nesterov: Output g + βv in place of v.
        dampening: The fraction of each gradient to leave out, in [0, 1].
        dtype: The buffer's dtype. bfloat16 and int8 are rounded stochastically.

    Examples:
        >>> tx = ot.momentum(0.5)
        >>> _, state = tx.update(jnp.ones(1), tx.init(jnp.zeros(1)))
        >>> print(tx.update(jnp.ones(1), state)[0])
        [1.5]
    """
    checks.flags(nesterov=nesterov)

    def advance(
        g: jax.Array, trace: jax.Array, decay: Scalar, dampening: Scalar, store: Store
    ) -> jax.Array:
        trace = store("trace", decay * trace + (1 - dampening) * g)
        return g + decay * trace if nesterov else trace

    settings = {
        "decay": setting("decay", decay, DECAY),
        "dampening": setting("dampening", dampening, FRACTION),
    }
    return build(
        Declaration(advance, states.MomentumState, {"trace": Buffer(dtype=dtype)}, settings)
    )


def velocity(rate: Setting, decay: Setting, *, nesterov: bool = False) -> Transformation:
    """A decaying sum of steps, v ← βv - ηg. It outputs v, or βv - ηg with `nesterov`."""

    def advance(
        g: jax.Array, trace: jax.Array, rate: Scalar, decay: Scalar, store: Store
    ) -> jax.Array:
        trace = store("trace", decay * trace - rate * g)
        return decay * trace - rate * g if nesterov else trace

    settings = {"rate": rate, "decay": decay}
    return build(Declaration(advance, states.VelocityState, {"trace": Buffer()}, settings))


def look_ahead(
    rate: Setting,
    decay: Setting,
    form: str,
    dtype: np.dtype | None = None,
    *,
    weights: Callable[[Scalar, Scalar], tuple[Scalar, Scalar]] = lambda keep, take: (keep, take),
) -> Transformation:
    """Nesterov's step, rate included, for parameters that hold the look-ahead point φ.

    One rule serves every form: w ← μw + kg; φ ← φ - ηg - cw; θ = φ + cw. The state keeps c as
    `reach`. Sutskever's form stores -w and -c, which makes its trace a velocity. `weights` may
    change μ and k.
    """
    checks.choice("form", form, _FORMS)
    has_rate_inside = form == "sutskever"

    def reach_after(time: Time) -> Scalar:
        if has_rate_inside:
            return -cast(decay.ahead(time), float)
        if form == "pytorch_note":
            return cast(rate.ahead(time), float) * cast(decay.ahead(time), float)
        return cast(rate(time), float) * cast(decay(time), float)

    def advance(
        g: jax.Array, trace: jax.Array, rate: Scalar, decay: Scalar, reach: Scalar, store: Store
    ) -> jax.Array:
        keep, take = weights(decay, -rate if has_rate_inside else 1.0)
        return -rate * g - reach * store("trace", keep * trace + take * g)

    return build(
        Declaration(
            advance,
            states.LookAheadVelocityState if has_rate_inside else states.LookAheadMomentumState,
            {"trace": Buffer(dtype=dtype)},
            {"rate": rate, "decay": decay},
            scalars=("reach",),
            advance=lambda time, reach: {"reach": reach_after(time)},
        )
    )
