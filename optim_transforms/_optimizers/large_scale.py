"""Optimizers for large models and large batches, as Optax defines them."""

import math
from typing import Any

import jax.numpy as jnp

from optim_transforms._blocks import leaf_scaling
from optim_transforms._blocks.adaptive import scale_by_adam, scale_by_rms
from optim_transforms._blocks.factored import scale_by_factored_rms
from optim_transforms._blocks.lion import sign_of_blend
from optim_transforms._blocks.moments import first_moment
from optim_transforms._blocks.schedule_free import interpolate, warmed_up
from optim_transforms._blocks.weight_decay import add_decayed_weights, decoupled_weight_decay
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, FINITE, FRACTION, POSITIVE, setting
from optim_transforms._core.types import DType, ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer


def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mu_dtype: DType | None = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Any = None,
) -> Transformation:
    """Lion: θ ← θ - η (sign(β₁m + (1-β₁) g) + λθ); m ← β₂m + (1-β₂) g. A drop-in for `optax.lion`.

    It keeps one buffer where Adam keeps two. Every entry moves by η, so it wants a rate 3 to 10
    times smaller than AdamW's, and a decay as much larger (Chen et al., arXiv 2302.06675).

    Args:
        learning_rate: η.
        b1: β₁, in [0, 1).
        b2: β₂, in [0, 1).
        mu_dtype: The dtype of m. bfloat16 and int8 are rounded stochastically.
        weight_decay: λ.
        mask: As for `add_decayed_weights`.

    Examples:
        >>> tx, params = ot.lion(0.5, weight_decay=0.25), jnp.array([2.0, 2.0])
        >>> print(tx.update(jnp.array([4.0, -0.01]), tx.init(params), params)[0])
        [-0.75  0.25]
    """
    decays = setting("b1", b1, DECAY), setting("b2", b2, DECAY)
    direction = sign_of_blend(*decays, checks.buffer_dtype("mu_dtype", mu_dtype))
    return make_optimizer(learning_rate, direction, add_decayed_weights(weight_decay, mask))


def lamb(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    mu_dtype: DType | None = None,
    nu_dtype: DType | None = None,
) -> Transformation:
    """LAMB: r = m̂/(√v̂ + ε) + λθ; θ ← θ - η r ‖θ‖/‖r‖. A drop-in for `optax.lamb`.

    Each leaf moves by the same fraction η of its norm, which suits very large batches (You et al.,
    arXiv 1904.00962). The norms are of the whole leaf, stacked or not. If either is 0, the ratio
    is 1. The arguments are those of `adamw`.

    Examples:
        >>> tx, params = ot.lamb(0.5), jnp.array([8.0])
        >>> print(tx.update(jnp.array([0.01]), tx.init(params), params)[0])
        [-4.]
    """
    return make_optimizer(
        learning_rate,
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nu_dtype=nu_dtype),
        add_decayed_weights(weight_decay, mask),
        leaf_scaling.scale_by_trust_ratio(),
    )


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
    weight_decay_mask: Any = None,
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
        scale_by_factored_rms(
            max(min_dim_size_to_factor, 1) if factored else math.inf,
            setting("decay_rate", decay_rate),
            setting("decay_offset", decay_offset, FINITE),
            setting("eps", eps),
        )
    ]
    if clipping_threshold is not None:
        blocks += [
            leaf_scaling.clip_rms(setting("clipping_threshold", clipping_threshold, POSITIVE))
        ]
    if multiply_by_parameter_scale:
        blocks += [leaf_scaling.scale_by_param_rms()]
    then = []
    if momentum is not None:
        dtype = checks.buffer_dtype("dtype_momentum", dtype_momentum)
        then += [first_moment(setting("momentum", momentum, DECAY), dtype=dtype)]
    decay = setting("weight_decay_rate", 0.0 if weight_decay_rate is None else weight_decay_rate)
    then += [decoupled_weight_decay(decay, weight_decay_mask)]
    return make_optimizer(1.0 if learning_rate is None else learning_rate, *blocks, then=then)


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
    mask: Any = None,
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
        weight_lr_power: A step's weight in x is the largest rate so far, to this power.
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
    rate = warmed_up(setting("learning_rate", learning_rate), warmup_steps)
    settings = setting("b1", b1, FRACTION), setting("weight_lr_power", weight_lr_power)
    return make_optimizer(
        rate,
        scale_by_rms(setting("b2", b2, DECAY), eps, eps_in_sqrt=False, bias_correction=True),
        add_decayed_weights(weight_decay, mask),
        then=[interpolate(rate, *settings, checks.buffer_dtype("state_dtype", state_dtype))],
    )
