"""Adam, AdamW and NAdam."""

import optax

from optim_transforms._blocks import moments
from optim_transforms._blocks.branches import divide_by_root
from optim_transforms._blocks.moments import first_moment, second_moment
from optim_transforms._blocks.stateless import add_decayed_weights, scale_by_rate
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, Setting, setting
from optim_transforms._core.types import DType, Mask, PyTree, ScalarOrSchedule, Transformation
from optim_transforms._engine import introspection
from optim_transforms._engine.optimizer import make_optimizer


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

    Args:
        learning_rate: η.
        b1: The decay of the first moment m, in [0, 1).
        b2: The decay of the second moment v, in [0, 1).
        eps: ε, which is added outside the root.
        eps_root: Added inside the root.
        mu_dtype: The dtype of m, such as bfloat16 or int8.
        nesterov: Use NAdam's look-ahead for m̂.
        nu_dtype: The dtype of v, likewise.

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
    mask: Mask = None,
    *,
    nesterov: bool = False,
    nu_dtype: DType | None = None,
) -> Transformation:
    """AdamW: θ ← θ - η (m̂/(√v̂ + ε) + λθ). A drop-in for `optax.adamw`.

    The usual first choice (Loshchilov and Hutter, arXiv 1711.05101).

    Args:
        learning_rate: η.
        b1: The decay of the first moment m, in [0, 1).
        b2: The decay of the second moment v, in [0, 1).
        eps: ε, which is added outside the root.
        eps_root: Added inside the root.
        mu_dtype: The dtype of m, such as bfloat16 or int8.
        weight_decay: λ.
        mask: The parameters to decay, as for `add_decayed_weights`. By default, all.
        nesterov: Use NAdam's look-ahead for m̂.
        nu_dtype: The dtype of v, likewise.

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

    Args:
        learning_rate: η.
        b1: The decay of the first moment m, in [0, 1).
        b2: The decay of the second moment v, in [0, 1).
        eps: ε, which is added outside the root.
        eps_root: Added inside the root.
        mu_dtype: The dtype of m, such as bfloat16 or int8.
        nesterov: Use NAdam's look-ahead for m̂.
        nu_dtype: The dtype of v, likewise.

    Examples:
        >>> tx = ot.nadam(0.75, b1=0.5, b2=0.75)
        >>> print(f"{tx.update(jnp.array(4.0), tx.init(jnp.zeros(())))[0]:.3f}")
        -1.000
    """
    return adam(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, nu_dtype=nu_dtype
    )


def default_fallback(direction: Transformation, rate: Setting) -> Transformation:
    """The Adam of Muon and SOAP, from its `scale_by_adam`.

    It is made of blocks: with a second `OptimizerState`, `optax.tree.get` would find two counts.
    """

    def init(params: PyTree) -> PyTree:
        return introspection.attach(direction.init(params), is_default_fallback=True)

    return optax.chain(direction._replace(init=init), scale_by_rate(rate))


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
    b1 = setting("b1", b1, DECAY)
    b2 = setting("b2", b2, DECAY)
    mu = first_moment(b1, dtype=checks.buffer_dtype("mu_dtype", mu_dtype))
    nu = second_moment(b2, dtype=checks.buffer_dtype("nu_dtype", nu_dtype))
    if nesterov:
        numerator = moments.look_ahead_correction(mu, b1, b1.ahead)
    else:
        numerator = optax.chain(mu, moments.bias_correction(b1))
    denominator = optax.chain(nu, moments.bias_correction(b2))
    return divide_by_root(numerator, denominator, eps=eps, eps_root=eps_root)
