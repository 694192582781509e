"""Elementwise arithmetic that stays finite on finite input and never hides a NaN or infinity."""

import functools

import jax
import jax.numpy as jnp

from optim_transforms._core.types import DType, Scalar

# Outside `jit` such a function is one call, not one for each operation. Inside, it leaves no trace.
_one_call = functools.partial(jax.jit, inline=True)


def abs_square(x: jax.Array) -> jax.Array:
    """|x|², as a real array."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@functools.partial(_one_call, static_argnums=1)
def saturate(x: jax.Array, dtype: DType) -> jax.Array:
    """Clips `x`, infinities too, so that 256 of its squares fit in `dtype`: to ±2⁶⁰ in float32."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(saturate(x.real, dtype), saturate(x.imag, dtype))
    limit = 2.0 ** (min(jnp.finfo(dtype).maxexp, jnp.finfo(x.dtype).maxexp) // 2 - 4)
    return jax.lax.clamp(x.dtype.type(-limit), x, x.dtype.type(limit))


@functools.partial(_one_call, static_argnums=1)
def bounded_square(x: jax.Array, dtype: DType) -> jax.Array:
    """|x|² of the saturated `x`; NaN for an infinity."""
    return abs_square(keep_non_finite(saturate(x, dtype), x))


@_one_call
def keep_non_finite(result: jax.Array, x: jax.Array) -> jax.Array:
    """`result`, with NaN wherever `x` is not finite."""
    return result + 0 * x


def broadcast_product(x: jax.Array, by: jax.typing.ArrayLike) -> jax.Array:
    """`x` times a real number or array, which may have fewer axes."""
    by = jnp.asarray(by, jnp.finfo(x.dtype).dtype)
    return x * by.reshape((1,) * (x.ndim - by.ndim) + by.shape)


def for_each_member(x: jax.typing.ArrayLike, leading: int, rank: int) -> jax.Array:
    """`x` with `rank` axes, whose `leading` ones, which `vmap` has added, stay in front."""
    x = jnp.asarray(x)
    return x.reshape(x.shape[:leading] + (1,) * (rank - x.ndim) + x.shape[leading:])


def sign(x: jax.Array) -> jax.Array:
    """The sign of `x`; NaN for an infinity."""
    return keep_non_finite(jnp.sign(x), x)


def moving_average(average: jax.Array, x: jax.Array, decay: Scalar) -> jax.Array:
    """decay · average + (1 - decay) · x.

    Near 1, the rounded decay and the rounded 1 - decay do not sum to 1, so the average moves by a
    fraction of the difference. Near 0 that form would lose a small `x` to a large average.
    """
    if isinstance(decay, jax.Array):
        return blend(average, x, 1 - decay, decay)
    if decay >= 0.5:
        return _approach(average, x, 1 - decay)
    return decay * average + (1 - decay) * x


def blend(average: jax.Array, x: jax.Array, share: jax.Array, decay: jax.Array) -> jax.Array:
    """`moving_average` with both the decay and `share`, 1 - decay, each to all its digits."""
    slow = (decay >= 0.5).astype(decay.dtype)
    return _unstuck(jnp.maximum(decay, slow) * average + share * (x - slow * average), x, share)


@_one_call
def _approach(average: jax.Array, x: jax.Array, share: Scalar) -> jax.Array:
    return _unstuck(average + share * (x - average), x, share)


@jax.custom_jvp
def _unstuck(average: jax.Array, x: jax.Array, share: Scalar) -> jax.Array:
    """`average`, with 0 where `x` is 0 and the decay would underflow, and so never end."""
    info = jnp.finfo(average.dtype)
    least = divide(jnp.asarray(info.tiny), jnp.asarray(share, info.dtype))
    return jnp.where((x == 0) & (jnp.abs(average) < least), 0, average)


_unstuck.defjvps(lambda tangent, *_: tangent, None, None)


@_one_call
def root(x: jax.Array) -> jax.Array:
    """√x, with derivative 0 at 0 in place of infinity."""
    return _root(x)


@jax.custom_jvp
def _root(x: jax.Array) -> jax.Array:
    return jnp.sqrt(x)


@_root.defjvp
def _root_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    value = root(primals[0])
    return value, tangents[0] * divide(jnp.full_like(value, 0.5), value)


@_one_call
def divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """x / divisor for a real divisor, and 0 where that is 0 and `x` is finite."""
    if jnp.iscomplexobj(x):
        return jax.lax.complex(divide(x.real, divisor), divide(x.imag, divisor))
    return x / jnp.where(divisor == 0, jnp.inf, divisor)


def reciprocal(x: jax.Array) -> jax.Array:
    """1 / x, and 0 where `x` is 0."""
    return divide(jnp.ones_like(x), x)


def unit_peak(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """`x` over its largest magnitude along `axes`, so that it can be squared; and that magnitude.

    The magnitude is a constant to differentiation, which is exact for a result that ignores scale.
    """
    peak = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), axes, keepdims=True, initial=0)
    return divide(x, peak), peak


def rms(x: jax.Array) -> jax.Array:
    """The root of the mean square of all of `x`, at any scale; 0 if it is empty."""
    unit, peak = unit_peak(x, tuple(range(x.ndim)))
    return peak.reshape(()) * root(jnp.sum(abs_square(unit)) / max(x.size, 1))


def bounded_norm(x: jax.Array) -> jax.Array:
    """`x`, shrunk as a whole until its norm is at most what `saturate` allows one entry."""
    size = rms(x)
    limit = saturate(jnp.full_like(size, jnp.inf), x.dtype) / max(x.size, 1) ** 0.5
    is_large = size > limit
    return x * jnp.where(is_large, limit / jnp.where(is_large, size, 1), 1)
