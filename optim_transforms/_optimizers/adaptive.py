"""Optimizers that give each entry a rate of its own."""

from typing import Any

from optim_transforms._blocks.adaptive import scale_by_adam, scale_by_rms, scale_by_rss
from optim_transforms._blocks.momentum import velocity
from optim_transforms._blocks.weight_decay import add_decayed_weights
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, setting
from optim_transforms._core.types import DType, ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside


def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: ScalarOrSchedule = 0.1,
    eps: ScalarOrSchedule = 1e-7,
) -> Transformation:
    """AdaGrad: G ← G + g²; θ ← θ - ηg/√(G + ε). A drop-in for `optax.adagrad`.

    Its steps shrink by themselves, most slowly for entries that are rarely hit (Duchi, Hazan and
    Singer, 2011).

    Args:
        learning_rate: η.
        initial_accumulator_value: The first G. The textbook's is 0.
        eps: ε.

    Examples:
        >>> tx = ot.adagrad(1.0, initial_accumulator_value=9.0)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [-0.8]
    """
    return make_optimizer(learning_rate, scale_by_rss(initial_accumulator_value, eps))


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


def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: DType | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DType | None = None,
) -> Transformation:
    """Adam: θ ← θ - η m̂/(√v̂ + ε). A drop-in for `optax.adam`.

    m̂ and v̂ are bias-corrected moving averages of g and g² (Kingma and Ba, arXiv 1412.6980).
    The arguments after the rate are those of `scale_by_adam`.

    Examples:
        >>> tx = ot.adam(0.5, b1=0.5, b2=0.75)
        >>> print(tx.update(jnp.array([4.0, -8.0]), tx.init(jnp.zeros(2)))[0])
        [-0.5  0.5]
    """
    scale = scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, nu_dtype=nu_dtype)
    return make_optimizer(learning_rate, scale)


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: DType | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    nu_dtype: DType | None = None,
) -> Transformation:
    """AdamW: θ ← θ - η (m̂/(√v̂ + ε) + λθ). A drop-in for `optax.adamw`.

    The usual first choice (Loshchilov and Hutter, arXiv 1711.05101). `weight_decay` and `mask` go
    to `add_decayed_weights`, and the other arguments to `scale_by_adam`.

    Examples:
        >>> tx, params = ot.adamw(0.5, b1=0.5, b2=0.75, weight_decay=0.25), jnp.array([2.0])
        >>> print(tx.update(jnp.array([4.0]), tx.init(params), params)[0])
        [-0.75]
    """
    return make_optimizer(
        learning_rate,
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, nu_dtype=nu_dtype),
        add_decayed_weights(weight_decay, mask),
    )


def nadam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: DType | None = None,
    *,
    nesterov: bool = True,
    nu_dtype: DType | None = None,
) -> Transformation:
    """NAdam: `adam` with m̂ = β₁m/(1-β₁ᵗ⁺¹) + (1-β₁) g/(1-β₁ᵗ). A drop-in for `optax.nadam`.

    It brings Nesterov's look-ahead to Adam (Dozat, 2016).

    Examples:
        >>> tx = ot.nadam(0.75, b1=0.5, b2=0.75)
        >>> print(f"{tx.update(jnp.array(4.0), tx.init(jnp.zeros(())))[0]:.3f}")
        -1.000
    """
    return adam(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, nu_dtype=nu_dtype
    )
