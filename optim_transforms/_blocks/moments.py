"""Running statistics of each gradient entry."""

import jax
import jax.numpy as jnp

from optim_transforms._blocks import rules
from optim_transforms._core import checks, states
from optim_transforms._core.settings import DECAY, setting
from optim_transforms._core.types import DType, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._numerics import elementwise


def first_moment(
    decay: ScalarOrSchedule, *, nesterov: bool = False, dtype: DType | None = None
) -> Transformation:
    """A moving average of the gradients: m ← βm + (1-β) g. The buffer is `mu`.

    It starts at zero, so follow it with `bias_correction` where the scale matters.

    Args:
        decay: β, in [0, 1).
        nesterov: Output βm + (1-β) g in place of m.
        dtype: The buffer's dtype. bfloat16 is rounded stochastically.

    Examples:
        >>> tx = ot.first_moment(0.75)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [1.]
    """
    checks.flags(nesterov=nesterov)

    def average(update: jax.Array, mu: jax.Array, decay: Scalar) -> jax.Array:
        return elementwise.moving_average(mu, update, decay)

    return rules.buffered(
        states.FirstMomentState,
        average,
        average if nesterov else None,
        dtype=checks.buffer_dtype("dtype", dtype),
        decay=setting("decay", decay, DECAY),
    )


def second_moment(
    decay: ScalarOrSchedule, *, initial: ScalarOrSchedule = 0.0, dtype: DType | None = None
) -> Transformation:
    """A moving average of the squared gradients: v ← βv + (1-β) |g|². The buffer is `nu`.

    It outputs v, for the denominator of `divide_by_root`. In float32 a gradient counts as at most
    2⁶⁰, so that v stays finite.

    Args:
        decay: β, in [0, 1).
        initial: The value of v before the first step.
        dtype: The buffer's dtype. bfloat16 is rounded stochastically.

    Examples:
        >>> tx = ot.second_moment(0.75)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [4.]
    """
    dtype = checks.buffer_dtype("dtype", dtype)

    def average(update: jax.Array, nu: jax.Array, decay: Scalar) -> jax.Array:
        square = elementwise.bounded_square(update, nu.dtype if dtype is None else dtype)
        return elementwise.moving_average(nu, square, decay)

    return rules.buffered(
        states.SecondMomentState,
        average,
        dtype=dtype,
        real=True,
        initial=setting("initial", initial),
        decay=setting("decay", decay, DECAY),
    )


def sum_of_squares(*, initial: ScalarOrSchedule = 0.0) -> Transformation:
    """AdaGrad's statistic: G ← G + |g|². The buffer is `sum_of_squares`.

    It outputs G, for the denominator of `divide_by_root`. G stops short of overflowing.

    Args:
        initial: The value of G before the first step.

    Examples:
        >>> tx = ot.sum_of_squares(initial=1.0)
        >>> print(tx.update(jnp.array([3.0]), tx.init(jnp.zeros(1)))[0])
        [10.]
    """

    def add(update: jax.Array, total: jax.Array) -> jax.Array:
        square = elementwise.bounded_square(update, total.dtype)
        # Capping the addend, not the sum, keeps XLA from copying the buffer.
        return total + jnp.minimum(square, float(jnp.finfo(total.dtype).max) / 2 - total)

    return rules.buffered(
        states.SumOfSquaresState, add, real=True, initial=setting("initial", initial)
    )


def running_max() -> Transformation:
    """The largest input so far, from zero up. The buffer is `nu_max`.

    After `second_moment` it makes AMSGrad (Reddi et al., arXiv 1904.09237).

    Examples:
        >>> tx = ot.running_max()
        >>> _, state = tx.update(jnp.array([3.0]), tx.init(jnp.zeros(1)))
        >>> print(tx.update(jnp.array([2.0]), state)[0])
        [3.]
    """

    def maximum(update: jax.Array, nu_max: jax.Array) -> jax.Array:
        return jnp.maximum(elementwise.keep_non_finite(nu_max, update.real), update.real)

    return rules.buffered(states.RunningMaxState, maximum, real=True)
