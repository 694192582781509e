"""RMSProp."""

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks.branches import divide_by_root, parallel
from optim_transforms._blocks.moments import bias_correction as correct_bias
from optim_transforms._blocks.moments import first_moment, second_moment
from optim_transforms._blocks.momentum import velocity
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside
from optim_transforms._numerics import elementwise


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: ScalarOrSchedule = 0.9,
    eps: ScalarOrSchedule = 1e-8,
    initial_scale: ScalarOrSchedule = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Transformation:
    """RMSProp: v ← βv + (1-β) g²; θ ← θ - ηg/√(v + ε). A drop-in for `optax.rmsprop`.

    It is AdaGrad with a memory that fades, so its steps do not die away.

    Args:
        learning_rate: η.
        decay: β, in [0, 1).
        eps: ε.
        initial_scale: The first v.
        eps_in_sqrt: Whether ε is inside the root, or added to it.
        centered: Use the gradient's variance in place of v.
        momentum: The decay of a momentum that, as in Optax, has the rate inside it; or `None`.
        nesterov: Whether that momentum is Nesterov's.
        bias_correction: Whether to correct the averages for their start at zero.

    Examples:
        >>> tx = ot.rmsprop(0.5, decay=0.75)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [-1.]
    """
    checks.nesterov(nesterov, has_momentum=momentum is not None)
    rate = setting("learning_rate", learning_rate)
    scale = scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=centered)
    if momentum is None:
        return make_optimizer(rate, scale)
    return optimizer_with_rate_inside(
        rate, scale, velocity(rate, setting("momentum", momentum, DECAY), nesterov=nesterov)
    )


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
    correction = [correct_bias(decay)] if bias_correction else []
    initial = setting("initial_scale", initial_scale)
    spread = optax.chain(second_moment(decay, initial=initial), *correction)
    if centered:
        spread = parallel(_variance, optax.chain(first_moment(decay), *correction), spread)
    eps = setting("eps", eps)
    outside, inside = (0.0, eps) if eps_in_sqrt else (eps, 0.0)
    return divide_by_root(optax.identity(), spread, eps=outside, eps_root=inside)


def _variance(mean: jax.Array, mean_square: jax.Array) -> jax.Array:
    # Rounding takes the difference below zero when the gradient hardly varies.
    return jnp.maximum(mean_square - elementwise.abs_square(mean), 0)
