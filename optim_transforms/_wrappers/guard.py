"""The verdict of `guarded`, and the joint norm of the gradients on which it rests."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms import _xla
from optim_transforms._core import dtypes
from optim_transforms._core.settings import Domain, Setting, Time, cast
from optim_transforms._core.states import GuardedState, LossScaleState, SpikeState
from optim_transforms._core.types import Arrays, Init, PyTree, Scalar
from optim_transforms._engine import leaves, protocol, sharding
from optim_transforms._numerics import elementwise


class Norm(NamedTuple):
    """The norm of some arrays times `shift`, a power of 2 that is 1 at any usual scale."""

    shifted: jax.Array
    shift: jax.Array

    @classmethod
    def of_sums(cls, sums: jax.Array) -> "Norm":
        """The norm from the sums of the squares at each of `shifts`, along the first axis."""
        return cls(shifted=elementwise.root(_in_range(*sums)), shift=_shift(sums[0]))

    @property
    def value(self) -> jax.Array:
        """The norm of the arrays themselves."""
        return self.shifted / self.shift

    def clip(self, arrays: Arrays, limit: Scalar) -> tuple[Arrays, "Norm"]:
        """The arrays, scaled to a norm of at most `limit`, and that norm. A NaN spreads to all."""
        limit = cast(limit, self.shifted.dtype)
        is_within = self.shifted <= limit * self.shift
        shift = jnp.where(is_within, 1, self.shift)
        scale = jnp.where(is_within, 1, limit / jnp.where(is_within, 1, self.shifted))
        clipped = {
            name: leaves.apply(lambda x, a, b: x * a * b, array, a=shift, b=scale)
            for name, array in arrays.items()
        }
        return clipped, Norm(shifted=self.shifted * scale, shift=self.shift / shift)


def shifts(dtype: np.dtype) -> tuple[float, float, float]:
    """Three factors, at one of which the sum of the squares of any finite array is in range."""
    far = 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8)
    return 1.0, far, 1 / far


def squares(array: jax.Array, dtype: np.dtype, shift: Scalar) -> jax.Array:
    """The squared magnitudes of `array` times `shift`, in at least `dtype`."""
    wide = dtypes.as_array(array, dtypes.wider(dtypes.working_dtype(array), dtype))
    if isinstance(shift, jax.Array):
        return elementwise.abs_square(leaves.apply(lambda x, by: x * by, wide, by=shift))
    if shift == 1:
        return elementwise.abs_square(wide)
    # Without a step in between, XLA may square a constant shift first, which overflows.
    sizes = jnp.abs(shift * wide)
    return elementwise.abs_square(jnp.minimum(sizes, jnp.finfo(sizes.dtype).max))


def global_norm(
    arrays: Arrays, dtype: np.dtype, counted: Mapping[str, jax.Array] | None = None
) -> Norm:
    """The norm of `arrays`, without those whose flag in `counted` is false."""
    flags = dict(counted or {})
    plain = _sum_of_squares(arrays, flags, dtype)
    shift = _shift(plain)
    total = _shifted(plain, shift, jax.tree.map(jnp.asarray, arrays), flags)
    return Norm(shifted=elementwise.root(total), shift=shift)


@jax.custom_jvp
def _shifted(plain: jax.Array, shift: jax.Array, arrays: Arrays, flags: Arrays) -> jax.Array:
    """The sum of the squares of `arrays` times `shift`, which is `plain` at a shift of 1.

    Squares rarely leave the dtype's range. A branch for that costs a CPU nothing, where three sums
    take three times as long. An accelerator has the sums for free, and waits at a branch.
    """
    if not isinstance(plain, jax.core.Tracer):
        return _in_a_second_pass(plain, shift, arrays, flags)
    arguments = plain, shift, arrays, flags
    return _xla.by_platform(*arguments, cpu=_in_a_second_pass, default=_in_the_same_pass)


@_shifted.defjvp
def _shifted_jvp(
    primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    plain, shift, arrays, flags = primals
    return jax.jvp(
        lambda x: _sum_of_squares(x, flags, plain.dtype, shift), (arrays,), (tangents[2],)
    )


def _shift(plain: jax.Array) -> jax.Array:
    """The one of `shifts` at which a sum of squares is in range, from the sum at 1."""
    _, up, down = shifts(plain.dtype)
    return jnp.where(plain < down, up, jnp.where(plain < jnp.inf, jnp.ones_like(plain), down))


def _in_range(plain: jax.Array, raised: jax.Array, lowered: jax.Array) -> jax.Array:
    shift = _shift(plain)
    return jnp.where(shift == 1, plain, jnp.where(shift > 1, raised, lowered))


def _in_a_second_pass(
    plain: jax.Array, shift: jax.Array, arrays: Arrays, flags: Arrays
) -> jax.Array:
    return protocol.cond(
        shift == 1, lambda: plain, lambda: _sum_of_squares(arrays, flags, plain.dtype, shift)
    )


def _in_the_same_pass(
    plain: jax.Array, shift: jax.Array, arrays: Arrays, flags: Arrays
) -> jax.Array:
    others = (_sum_of_squares(arrays, flags, plain.dtype, by) for by in shifts(plain.dtype)[1:])
    return _in_range(plain, *others)


def _sum_of_squares(
    arrays: Arrays, flags: Arrays, dtype: np.dtype, shift: Scalar = 1.0
) -> jax.Array:
    total = jnp.zeros((), dtype)
    for name, array in arrays.items():
        own = jnp.sum(squares(array, dtype, shift)).astype(dtype)
        total += jnp.where(flags[name], own, 0) if name in flags else own
    return total


_LEAST_SCALE = 2.0**-14
_LARGEST_SCALE = 2.0**64
_GROWTH_INTERVAL = 2000
FIRST_SCALES = Domain("from 1 to 2**64", lambda value: 1 <= value <= _LARGEST_SCALE)
# A series that hardly varies would make a spike of every small rise.
_LEAST_DEVIATION = 0.01
# A spike enters the window at most this many times as far out as the threshold.
_FURTHEST_ENTRY = 4


class Loss(NamedTuple):
    """The loss of a step. `value` is NaN if there is none to compare with the recent ones."""

    value: jax.Array
    is_bad: jax.Array

    @classmethod
    def of(cls, extra: Mapping[str, Any]) -> "Loss":
        """The loss among the arguments of `update`: `value`, or else a scalar `loss`."""
        value = extra.get("value")
        if value is None and _is_number(extra.get("loss")) and not jnp.ndim(extra["loss"]):
            value = extra["loss"]
        if value is None:
            return cls(value=jnp.array(jnp.nan), is_bad=jnp.array(False))
        if not _is_number(value):
            raise ValueError(
                f"value= must be the loss alone, a scalar, got a {type(value).__name__}"
            )
        if jnp.ndim(value):
            raise ValueError(f"value= must be the loss, a scalar, got shape {jnp.shape(value)}")
        value = dtypes.as_array(value, dtypes.scalar_dtype(value))
        return cls(value=value, is_bad=~jnp.isfinite(value))

    def left_out(self, where: jax.Array) -> "Loss":
        """This loss, or none `where` its batch does not count."""
        return Loss(value=jnp.where(where, jnp.nan, self.value), is_bad=self.is_bad & ~where)


@dataclasses.dataclass(frozen=True)
class Guard:
    """The arguments of `guarded`."""

    max_norm: Setting | None
    spikes: Setting | None
    window: int
    loss_scale: Scalar | None
    max_skips: int | jax.Array

    state_class = GuardedState

    @property
    def settings(self) -> list[Setting]:
        return [setting for setting in (self.max_norm, self.spikes) if setting is not None]

    def init(self, inner_init: Init, params: PyTree) -> GuardedState:
        dtype = dtypes.scalar_dtype(params)
        spikes = None
        if self.spikes is not None:
            shape = (2, self.window)
            spikes = SpikeState(
                recent_norms=jnp.zeros(shape, dtype), recent_values=jnp.zeros(shape, dtype)
            )
        scaling = None
        if self.loss_scale is not None:
            scaling = LossScaleState(
                loss_scale=jnp.array(self.loss_scale, dtype), finite_steps=protocol.new_counter()
            )
        return GuardedState(
            step=protocol.new_counter(),
            skipped_steps=protocol.new_counter(),
            consecutive_skips=protocol.new_counter(),
            gradient_norm=jnp.zeros((), dtype),
            spikes=spikes,
            scaling=scaling,
            inner_state=inner_init(params),
        )

    def check(self, state: GuardedState) -> None:
        """Refuses the state of a guard with other arguments, which it would overrule."""
        parts = {"spikes": state.spikes, "loss_scale": state.scaling}
        for argument, part in parts.items():
            if part is None and getattr(self, argument) is not None:
                raise _other_guard(f"without {argument}=", "has it")
            if part is not None and getattr(self, argument) is None:
                raise _other_guard(f"with {argument}=", "has none")
        if state.spikes is not None and state.spikes.recent_norms.shape[-1] != self.window:
            saved = state.spikes.recent_norms.shape[-1]
            raise _other_guard(f"with window={saved}", f"has window={self.window}")

    def judge(
        self, state: GuardedState, norm: Norm, loss: Loss, time: Time
    ) -> tuple[jax.Array, GuardedState]:
        """Whether to take a step whose unscaled gradient has this norm, and the new state."""
        is_finite = jnp.isfinite(norm.shifted)
        scaling = state.scaling
        if scaling is not None:
            # Dividing by a scale under 1 may overflow.
            is_finite &= (scaling.loss_scale >= 1) | jnp.isfinite(norm.value)
            # No scale can make the loss bad, so such a step says nothing about it.
            scaling = optax.tree.where(loss.is_bad, scaling, _adjusted(scaling, is_finite))
        taken = is_finite & ~loss.is_bad
        spikes = state.spikes
        if self.spikes is not None:
            deviations = self.spikes(time)
            is_steep, norms = _observe(spikes.recent_norms, norm.value, is_finite, deviations)
            value = loss.value.astype(norms.dtype)
            is_high, values = _observe(spikes.recent_values, value, jnp.isfinite(value), deviations)
            spikes = SpikeState(recent_norms=norms, recent_values=values)
            taken &= ~(is_steep | is_high) | (state.consecutive_skips >= self.max_skips)
        return taken, state._replace(
            step=jnp.where(taken, optax.safe_increment(state.step), state.step),
            skipped_steps=state.skipped_steps + (~taken).astype(jnp.int32),
            consecutive_skips=jnp.where(taken, 0, state.consecutive_skips + 1),
            gradient_norm=norm.value.astype(state.gradient_norm.dtype),
            spikes=spikes,
            scaling=scaling,
        )


def unscaled(gradients: PyTree, scale: jax.Array) -> PyTree:
    """`gradients` over `scale`, in at least float32."""

    def divide(gradient: jax.Array) -> jax.Array:
        wide = dtypes.as_array(gradient, dtypes.working_dtype(gradient))
        return leaves.apply(lambda x, by: x / by, wide, by=scale)

    return jax.tree.map(lambda x: divide(x) if dtypes.is_floating(x) else x, gradients)


def _is_number(value: Any) -> bool:
    return dtypes.dtype_of(value) is not None or isinstance(value, int)


def _other_guard(saved: str, now: str) -> ValueError:
    return ValueError(
        f"The state is that of a guard {saved}, and this one {now}. Restore it with the old "
        "arguments, and move it with transfer_state."
    )


def _adjusted(state: LossScaleState, is_finite: jax.Array) -> LossScaleState:
    """The loss scale for the next step."""
    streak = jnp.where(is_finite, state.finite_steps + 1, 0)
    grows = streak >= _GROWTH_INTERVAL
    scale = jnp.where(grows, 2 * state.loss_scale, state.loss_scale)
    scale = jnp.where(is_finite, scale, scale / 2)
    return LossScaleState(
        loss_scale=jnp.clip(scale, _LEAST_SCALE, _LARGEST_SCALE),
        finite_steps=jnp.where(grows, 0, streak),
    )


def _observe(
    window: jax.Array, value: jax.Array, is_finite: jax.Array, deviations: Scalar
) -> tuple[jax.Array, jax.Array]:
    """Whether `value` is a spike, and the window after it."""
    # A trainer may have sharded the window, as it does every array that divides.
    whole = sharding.replicated(window)
    values, filled = whole
    count = jnp.sum(filled)
    largest = jnp.finfo(window.dtype).max
    # In these units no sum and no square can leave the range of the dtype.
    unit = jnp.clip(jnp.max(jnp.abs(values)), largest**-0.9, largest**0.9)
    mean = elementwise.divide(jnp.sum(values / unit), count)
    variance = elementwise.divide(jnp.sum(filled * (values / unit - mean) ** 2), count)
    deviation = jnp.maximum(elementwise.root(variance), _LEAST_DEVIATION * jnp.abs(mean))
    # After nothing but zeros there is no scale to judge by, and the window could never rise.
    is_ready = (2 * count >= values.size) & (deviation > 0)
    margin = jnp.where(is_ready, cast(deviations, window.dtype) * deviation, jnp.inf)
    entry = jnp.minimum(value, jnp.minimum(unit * (mean + _FURTHEST_ENTRY * margin), largest))
    column = jnp.stack([entry, jnp.ones_like(entry)])[:, None]
    shifted = jnp.concatenate([whole[:, 1:], column], 1)
    is_spike = value > unit * (mean + margin)
    return is_spike, sharding.like(jnp.where(is_finite, shifted, whole), window)
