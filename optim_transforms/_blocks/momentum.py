"""Decaying sums of gradients, with the learning rate outside or inside them."""

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._blocks import rules
from optim_transforms._core import checks, states
from optim_transforms._core.settings import DECAY, FINITE, FRACTION, Setting, cast, setting
from optim_transforms._core.types import DType, Scalar, ScalarOrSchedule, Transformation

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
        dtype: The buffer's dtype. bfloat16 is rounded stochastically.

    Examples:
        >>> tx = ot.momentum(0.5)
        >>> _, state = tx.update(jnp.ones(1), tx.init(jnp.zeros(1)))
        >>> print(tx.update(jnp.ones(1), state)[0])
        [1.5]
    """
    checks.flags(nesterov=nesterov)
    return rules.buffered(
        states.MomentumState,
        lambda update, trace, decay, dampening: decay * trace + (1 - dampening) * update,
        (lambda update, trace, decay, dampening: update + decay * trace) if nesterov else None,
        dtype=checks.buffer_dtype("dtype", dtype),
        decay=setting("decay", decay, DECAY),
        dampening=setting("dampening", dampening, FRACTION),
    )


def velocity(rate: Setting, decay: Setting, *, nesterov: bool = False) -> Transformation:
    """A decaying sum of steps, v ← βv - ηg. It outputs v, or βv - ηg with `nesterov`."""

    def advance(update: jax.Array, trace: jax.Array, rate: Scalar, decay: Scalar) -> jax.Array:
        return decay * trace - rate * update

    return rules.buffered(
        states.VelocityState, advance, advance if nesterov else None, rate=rate, decay=decay
    )


def look_ahead(
    rate: Setting,
    decay: Setting,
    form: str,
    dtype: np.dtype | None = None,
    *,
    pause_at_zero: bool = False,
) -> Transformation:
    """Nesterov's step, rate included, for parameters that hold the look-ahead point φ.

    One rule serves every form: w ← μw + kg; φ ← φ - ηg - cw; θ = φ + cw. The state keeps c as
    `reach`. Sutskever's form stores -w and -c, which makes its trace a velocity.
    """
    checks.choice("form", form, _FORMS)
    has_rate_inside = form == "sutskever"

    def reach(step: jax.Array) -> Scalar:
        if has_rate_inside:
            return -cast(decay.ahead(step), float)
        if form == "pytorch_note":
            return cast(rate.ahead(step), float) * cast(decay.ahead(step), float)
        return cast(rate(step), float) * cast(decay(step), float)

    def advance(
        update: jax.Array, trace: jax.Array, rate: Scalar, decay: Scalar, reach: Scalar
    ) -> jax.Array:
        keep, take = _paused(decay, 1.0) if pause_at_zero else (decay, 1.0)
        return keep * trace + (-rate if has_rate_inside else take) * update

    return rules.buffered(
        states.LookAheadVelocityState if has_rate_inside else states.LookAheadMomentumState,
        advance,
        lambda update, trace, rate, decay, reach: -rate * update - reach * trace,
        dtype=dtype,
        record=reach,
        rate=rate,
        decay=decay,
        reach=setting("learning_rate * momentum", reach, FINITE),
    )


def pytorch_momentum(decay: Setting, dampening: Setting) -> Transformation:
    """`momentum` as PyTorch runs it: skipped while β is 0, and undampened when first used."""

    @jax.jit
    def is_first_use(step: jax.Array) -> jax.Array:
        def unused(earlier: jax.Array) -> jax.Array:
            return (earlier < step) & (decay(earlier) == 0)

        return jax.lax.while_loop(unused, lambda earlier: earlier + 1, step * 0) == step

    def dampening_after_first_use(step: jax.Array) -> jax.Array:
        first = is_first_use(step) if callable(decay.source) else step == 0
        return jnp.where(first, 0, jnp.asarray(dampening(step), float))

    def advance(update: jax.Array, trace: jax.Array, decay: Scalar, dampening: Scalar) -> jax.Array:
        keep, take = _paused(decay, 1 - dampening)
        return keep * trace + take * update

    return rules.buffered(
        states.MomentumState,
        advance,
        lambda update, trace, decay, dampening: jnp.where(decay == 0, update, trace),
        decay=decay,
        dampening=dampening
        if dampening.is_zero
        else setting("dampening", dampening_after_first_use, FRACTION),
    )


def _paused(keep: Scalar, take: Scalar) -> tuple[Scalar, Scalar]:
    """The weights of the old trace and of the gradient, or (1, 0) where the first is 0."""
    return jnp.where(keep == 0, 1.0, keep), jnp.where(keep == 0, 0.0, take)
