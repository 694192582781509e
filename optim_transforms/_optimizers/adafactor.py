"""Adafactor, whose second moment of a matrix is one number for each row and each column."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._blocks.moments import first_moment
from optim_transforms._blocks.stateless import decoupled_weight_decay
from optim_transforms._core import checks
from optim_transforms._core.settings import (
    DECAY,
    FINITE,
    POSITIVE,
    Setting,
    Time,
    cast,
    formula,
    setting,
)
from optim_transforms._core.states import FactoredMomentState
from optim_transforms._core.types import DType, Mask, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Shape, Store
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._numerics import elementwise

# So that a parameter that starts at zero can leave it.
_LEAST_SCALE = 1e-3


def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: ScalarOrSchedule = 0.8,
    decay_offset: ScalarOrSchedule = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: ScalarOrSchedule | None = 1.0,
    momentum: ScalarOrSchedule | None = None,
    dtype_momentum: DType = jnp.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: ScalarOrSchedule = 1e-30,
    factored: bool = True,
    weight_decay_mask: Mask = None,
) -> Transformation:
    """Adafactor: RMSProp with one number for each row and column. A drop-in for `optax.adafactor`.

    Its state is almost free (Shazeer and Stern, arXiv 1804.04235). In order, the gradient is
    divided by the root of its second moment, clipped, multiplied by η and by the size of the
    parameter, and averaged. Then the decay is added. `None` skips a stage.

    Args:
        learning_rate: η. `None` means 1, which is far too much for most models.
        min_dim_size_to_factor: A leaf is factored along its two longest axes if both are this long.
        decay_rate: c, where the second moment's decay at step t is 1 - t^-c.
        decay_offset: Subtracted from that t, which is then at least 1.
        multiply_by_parameter_scale: Whether to multiply by the leaf's RMS, at least 0.001.
        clipping_threshold: The largest RMS that a leaf's direction may have.
        momentum: The decay of a moving average of the steps, which has the rate inside it.
        dtype_momentum: Its dtype. bfloat16 and int8 are rounded stochastically.
        weight_decay_rate: The fraction of each parameter to remove. η does not multiply it.
        eps: Added to each squared gradient.
        factored: Without it, every leaf keeps a whole second moment.
        weight_decay_mask: As `mask` is for `add_decayed_weights`.

    Examples:
        >>> print(ot.explain(ot.adafactor(0.01), jnp.zeros((1000, 500))).rows[0].bytes)
        6000
    """
    checks.flags(multiply_by_parameter_scale=multiply_by_parameter_scale, factored=factored)
    checks.integer("min_dim_size_to_factor", min_dim_size_to_factor, least=0)
    blocks = [
        _scale_by_factored_rms(
            max(min_dim_size_to_factor, 1) if factored else math.inf,
            setting("decay_rate", decay_rate),
            setting("decay_offset", decay_offset, FINITE),
            setting("eps", eps),
        )
    ]
    if clipping_threshold is not None:
        blocks += [_clip_by_rms(setting("clipping_threshold", clipping_threshold, POSITIVE))]
    if multiply_by_parameter_scale:
        blocks += [_scale_by_param_rms()]
    then = []
    if momentum is not None:
        dtype = checks.buffer_dtype("dtype_momentum", dtype_momentum)
        then += [first_moment(setting("momentum", momentum, DECAY), dtype=dtype)]
    decay = setting("weight_decay_rate", 0.0 if weight_decay_rate is None else weight_decay_rate)
    then += [decoupled_weight_decay(decay, weight_decay_mask)]
    return make_optimizer(1.0 if learning_rate is None else learning_rate, *blocks, then=then)


def factored_axes(shape: Shape, least_side: float) -> dict[str, int]:
    """The axis along which each of the two buffers is a mean, or nothing if there are none."""
    by_length = sorted(range(len(shape)), key=shape.__getitem__)
    if len(shape) < 2 or shape[by_length[-2]] < least_side:
        return {}
    return {"v_row": by_length[-1], "v_col": by_length[-2]}


def _scale_by_factored_rms(
    least_side: float, rate: Setting, offset: Setting, eps: Setting
) -> Transformation:
    """Divides by the root of an average of g² + ε, whose decay is 1 - max(t - offset, 1)^-rate.

    Where the two longest axes have at least `least_side` entries, only the means along them, R and
    C, are kept. The output is then (g/√R)(√R̄/√C), where R̄ is the mean of R.
    """

    def shape_of(name: str, leaf: Shape) -> Shape | None:
        axes = factored_axes(leaf, least_side)
        if name not in axes:
            return leaf if name == "v" and not axes else None
        return tuple(1 if axis == axes[name] else length for axis, length in enumerate(leaf))

    def newest_share(time: Time) -> Scalar:
        age = jnp.asarray(time.taken, float) + 1 - cast(offset(time), float)
        return jnp.maximum(age, 1) ** -cast(rate(time), float)

    def scale(
        g: jax.Array, v_row: Any, v_col: Any, v: Any, share: jax.Array, eps: Scalar, store: Store
    ) -> jax.Array:
        def inverse_root(
            name: str, old: jax.Array, square: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            new = store(name, elementwise.blend(old, square + eps, share, 1 - share))
            return new, elementwise.reciprocal(elementwise.root(new))

        narrowest = (v_row if v is None else v).dtype
        # The squares carry a NaN or an infinity through. If `clipped` did too, XLA would keep it.
        clipped = elementwise.saturate(g, narrowest)
        axes = factored_axes(g.shape, least_side)
        if not axes:
            return clipped * inverse_root("v", v, elementwise.bounded_square(g, narrowest))[1]
        # A sum of the squares themselves could overflow. A power of 2 changes no digit.
        shrink = 2.0 ** -math.ceil(math.log2(max(g.shape)) / 2)
        squares = shrink**2 * elementwise.bounded_square(g, narrowest)
        rows, columns = (
            jnp.mean(squares, axis, keepdims=True) / shrink**2 for axis in axes.values()
        )
        rows, by_row = inverse_root("v_row", v_row, rows)
        _, by_column = inverse_root("v_col", v_col, columns)
        overall = (
            elementwise.root(jnp.mean(shrink**2 * rows, axes["v_col"], keepdims=True)) / shrink
        )
        return clipped * by_row * (overall * by_column)

    buffers = {
        name: Buffer(squares=True, shape=functools.partial(shape_of, name))
        for name in ("v_row", "v_col", "v")
    }
    settings = {"share": formula("t^-decay_rate", newest_share), "eps": eps}
    return build(Declaration(scale, FactoredMomentState, buffers, settings))


def _clip_by_rms(threshold: Setting) -> Transformation:
    """Outputs u / max(1, rms(u)/threshold)."""

    def clip(u: jax.Array, threshold: Scalar) -> jax.Array:
        return u * (threshold / jnp.maximum(threshold, elementwise.rms(u)))

    return build(Declaration(clip, settings={"threshold": threshold}))


def _scale_by_param_rms() -> Transformation:
    """Outputs u max(rms(θ), 0.001)."""

    def rescale(u: jax.Array, param: jax.Array) -> jax.Array:
        return u * jnp.maximum(elementwise.rms(param), _LEAST_SCALE)

    return build(Declaration(rescale, title="multiply_by_parameter_scale"))
