"""Optax's adaptive scalings, built from the smaller blocks."""

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks import bias
from optim_transforms._blocks.branches import divide_by_root, parallel
from optim_transforms._blocks.moments import first_moment, second_moment, sum_of_squares
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, setting
from optim_transforms._core.types import DType, ScalarOrSchedule, Transformation
from optim_transforms._numerics import elementwise


def scale_by_rss(
    initial_accumulator_value: ScalarOrSchedule = 0.1, eps: ScalarOrSchedule = 1e-7
) -> Transformation:
    """AdaGrad's scaling: G ← G + g², and the output is g / √(G + ε).

    Args:
        initial_accumulator_value: The value of G before the first step.
        eps: ε, inside the root.

    Examples:
        >>> tx = ot.scale_by_rss(9.0, eps=0.0)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [0.8]
    """
    total = sum_of_squares(initial=setting("initial_accumulator_value", initial_accumulator_value))
    return divide_by_root(optax.identity(), total, eps=0.0, eps_root=setting("eps", eps))


def scale_by_rms(
    decay: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-8,
    initial_scale: ScalarOrSchedule = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    centered: bool = False,
) -> Transformation:
    """RMSProp's scaling: v ← βv + (1-β) g², and the output is g / √(v + ε).

    Args:
        decay: β, in [0, 1).
        eps: ε.
        initial_scale: The value of v before the first step.
        eps_in_sqrt: Whether ε is inside the root, or added to it.
        bias_correction: Whether to correct the averages for their start at zero.
        centered: Use the variance, v - m², in place of v, where m is the average of g.

    Examples:
        >>> tx = ot.scale_by_rms(0.75, eps=0.0)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [2.]
    """
    checks.flags(eps_in_sqrt=eps_in_sqrt, bias_correction=bias_correction, centered=centered)
    correction = [bias.bias_correction(decay)] if bias_correction else []
    initial = setting("initial_scale", initial_scale)
    spread = optax.chain(second_moment(decay, initial=initial), *correction)
    if centered:
        spread = parallel(_variance, optax.chain(first_moment(decay), *correction), spread)
    eps = setting("eps", eps)
    outside, inside = (0.0, eps) if eps_in_sqrt else (eps, 0.0)
    return divide_by_root(optax.identity(), spread, eps=outside, eps_root=inside)


def scale_by_adam(
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: DType | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DType | None = None,
) -> Transformation:
    """Adam's scaling: m̂ / (√(v̂ + eps_root) + eps), from the bias-corrected moments.

    Args:
        b1: The decay of the first moment m, in [0, 1).
        b2: The decay of the second moment v, in [0, 1).
        eps: Added outside the root.
        eps_root: Added inside the root.
        mu_dtype: The dtype of m. bfloat16 and int8 are rounded stochastically.
        nesterov: Use NAdam's m̂ = β₁m/(1-β₁ᵗ⁺¹) + (1-β₁) g/(1-β₁ᵗ). Under a schedule, the first
            term takes the next step's β₁.
        nu_dtype: The dtype of v, likewise.

    Examples:
        >>> tx = ot.scale_by_adam(0.5, 0.75)
        >>> print(tx.update(jnp.array([4.0, -8.0]), tx.init(jnp.zeros(2)))[0])
        [ 1. -1.]
    """
    checks.flags(nesterov=nesterov)
    b1, b2 = setting("b1", b1, DECAY), setting("b2", b2, DECAY)
    mu = first_moment(b1, dtype=checks.buffer_dtype("mu_dtype", mu_dtype))
    nu = second_moment(b2, dtype=checks.buffer_dtype("nu_dtype", nu_dtype))
    if nesterov:
        numerator = bias.look_ahead_correction(mu, b1, b1.ahead)
    else:
        numerator = optax.chain(mu, bias.bias_correction(b1))
    denominator = optax.chain(nu, bias.bias_correction(b2))
    return divide_by_root(numerator, denominator, eps=eps, eps_root=eps_root)


def _variance(mean: jax.Array, mean_square: jax.Array) -> jax.Array:
    # Rounding takes the difference below zero when the gradient hardly varies.
    return jnp.maximum(mean_square - elementwise.abs_square(mean), 0)
