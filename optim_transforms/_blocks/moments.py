"""Running statistics of each gradient entry, and the correction of their bias."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optim_transforms._core import checks, states
from optim_transforms._core.settings import DECAY, Setting, Time, cast, setting
from optim_transforms._core.states import BiasCorrectionState
from optim_transforms._core.types import (
    DType,
    Extra,
    PyTree,
    Scalar,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._engine import leaves, protocol
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Store
from optim_transforms._numerics import elementwise


def first_moment(
    decay: ScalarOrSchedule, *, nesterov: bool = False, dtype: DType | None = None
) -> Transformation:
    """A moving average of the gradients: m ← βm + (1-β) g. The buffer is `mu`.

    It starts at zero, so follow it with `bias_correction` where the scale matters.

    Args:
        decay: β, in [0, 1).
        nesterov: Output βm + (1-β) g in place of m.
        dtype: The buffer's dtype. bfloat16 and int8 are rounded stochastically.

    Examples:
        >>> tx = ot.first_moment(0.75)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [1.]
    """
    checks.flags(nesterov=nesterov)

    def average(g: jax.Array, mu: jax.Array, decay: Scalar, store: Store) -> jax.Array:
        mu = store("mu", elementwise.moving_average(mu, g, decay))
        return elementwise.moving_average(mu, g, decay) if nesterov else mu

    buffers = {"mu": Buffer(dtype=dtype)}
    settings = {"decay": setting("decay", decay, DECAY)}
    return build(
        Declaration(average, states.FirstMomentState, buffers, settings, statistics=("mu",))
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
        dtype: The buffer's dtype. bfloat16 and int8 are rounded stochastically.

    Examples:
        >>> tx = ot.second_moment(0.75)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [4.]
    """
    dtype = checks.buffer_dtype("dtype", dtype)
    widest = jnp.float64 if dtype in (jnp.float64, jnp.complex128) else jnp.float32

    def average(g: jax.Array, nu: jax.Array, decay: Scalar, store: Store) -> jax.Array:
        square = elementwise.bounded_square(g, nu.dtype if dtype is None else widest)
        return store("nu", elementwise.moving_average(nu, square, decay))

    buffers = {"nu": Buffer(setting("initial", initial), squares=True, dtype=dtype)}
    settings = {"decay": setting("decay", decay, DECAY)}
    return build(Declaration(average, states.SecondMomentState, buffers, settings))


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

    def add(g: jax.Array, sum_of_squares: jax.Array, store: Store) -> jax.Array:
        square = elementwise.bounded_square(g, sum_of_squares.dtype)
        # Capping the addend, not the sum, keeps XLA from copying the buffer.
        room = float(jnp.finfo(sum_of_squares.dtype).max) / 2 - sum_of_squares
        return store("sum_of_squares", sum_of_squares + jnp.minimum(square, room))

    buffers = {"sum_of_squares": Buffer(setting("initial", initial), squares=True)}
    return build(Declaration(add, states.SumOfSquaresState, buffers))


def running_max() -> Transformation:
    """The largest input so far, from zero up. The buffer is `nu_max`.

    After `second_moment` it makes AMSGrad (Reddi et al., arXiv 1904.09237).

    Examples:
        >>> tx = ot.running_max()
        >>> _, state = tx.update(jnp.array([3.0]), tx.init(jnp.zeros(1)))
        >>> print(tx.update(jnp.array([2.0]), state)[0])
        [3.]
    """

    def maximum(v: jax.Array, nu_max: jax.Array, store: Store) -> jax.Array:
        return store("nu_max", jnp.maximum(elementwise.keep_non_finite(nu_max, v.real), v.real))

    return build(Declaration(maximum, states.RunningMaxState, {"nu_max": Buffer(squares=True)}))


def bias_correction(decay: ScalarOrSchedule) -> Transformation:
    """Divides by 1 - β₁β₂..βₜ, the total weight of a moving average that started at zero.

    That is 1 - βᵗ for a constant decay, and it stays exact under a schedule. Place it after
    `first_moment` or `second_moment` (Kingma and Ba, arXiv 1412.6980).

    Args:
        decay: The moving average's β, in [0, 1).

    Examples:
        >>> tx = optax.chain(ot.first_moment(0.75), ot.bias_correction(0.75))
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [4.]
    """
    checked = setting("decay", decay, DECAY)

    def advance(time: Time, weight: jax.Array) -> dict[str, Scalar]:
        weight = next_weight(weight, checked(time))
        return {"weight": weight, "scale": elementwise.reciprocal(weight)}

    return build(
        Declaration(
            lambda update, scale: scale * update,
            BiasCorrectionState,
            settings={"decay": checked},
            scalars=("weight",),
            advance=advance,
        )
    )


def look_ahead_correction(
    moment: Transformation, decay: Setting, next_decay: Callable[[Time], Scalar]
) -> Transformation:
    """NAdam's numerator, βₜ₊₁ m / wₜ₊₁ + (1-βₜ) g / wₜ, where w is `bias_correction`'s weight.

    It needs both m and g, so it wraps the moment. Its state is that of a chain of the two.
    """
    correction = bias_correction(decay)

    def update(
        updates: PyTree, state: PyTree, params: PyTree, extra: Extra
    ) -> tuple[PyTree, PyTree]:
        moment_state, corrected = state
        moments, moment_state = moment.update(updates, moment_state, params, **extra)
        time = Time.of(corrected.step, extra)
        dtype = corrected.weight.dtype
        now = cast(decay(time), dtype)
        ahead = cast(next_decay(time), dtype)
        _, advanced = correction.update(None, corrected, **extra)
        scales = {
            "of_moment": ahead * elementwise.reciprocal(next_weight(advanced.weight, ahead)),
            "of_update": (1 - now) * elementwise.reciprocal(advanced.weight),
        }

        def blend(
            mu: jax.Array, update: jax.Array, of_moment: Scalar, of_update: Scalar
        ) -> jax.Array:
            return of_moment * mu + of_update * update.astype(mu.dtype)

        blended = jax.tree.map(
            lambda mu, update: None if mu is None else leaves.apply(blend, mu, update, **scales),
            moments,
            updates,
            is_leaf=lambda node: node is None,
        )
        return blended, (moment_state, advanced)

    return protocol.transformation(lambda p: (moment.init(p), correction.init(p)), update)


def next_weight(weight: jax.Array, decay: Scalar) -> jax.Array:
    """1 - β₁β₂..βₜ, from the same at the step before."""
    # Keeping the product of the decays instead would lose 3% in float32 at β = 0.999999.
    return elementwise.moving_average(weight, jnp.ones_like(weight), cast(decay, weight.dtype))
