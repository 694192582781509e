"""LAMB."""

import jax
import jax.numpy as jnp

from optim_transforms._blocks.stateless import add_decayed_weights
from optim_transforms._core.types import DType, Mask, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Declaration
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._numerics import elementwise
from optim_transforms._optimizers.adam import scale_by_adam


def lamb(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
    eps_root: ScalarOrSchedule = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    mu_dtype: DType | None = None,
    nu_dtype: DType | None = None,
) -> Transformation:
    """LAMB: r = m̂/(√v̂ + ε) + λθ; θ ← θ - η r ‖θ‖/‖r‖. A drop-in for `optax.lamb`.

    Each leaf moves by the same fraction η of its norm, which suits very large batches (You et al.,
    arXiv 1904.00962). The norms are of the whole leaf, stacked or not. If either is 0, the ratio
    is 1. The ratio applies to biases and gains too, as in Optax.

    Args:
        learning_rate: η.
        b1: The decay of the first moment m, in [0, 1).
        b2: The decay of the second moment v, in [0, 1).
        eps: ε, which is added outside the root.
        eps_root: Added inside the root.
        weight_decay: λ.
        mask: The parameters to decay, as for `add_decayed_weights`. By default, all.
        mu_dtype: The dtype of m, such as bfloat16 or int8.
        nu_dtype: The dtype of v, likewise.

    Examples:
        >>> tx, params = ot.lamb(0.5), jnp.array([8.0])
        >>> print(tx.update(jnp.array([0.01]), tx.init(params), params)[0])
        [-4.]
    """
    return make_optimizer(
        learning_rate,
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nu_dtype=nu_dtype),
        add_decayed_weights(weight_decay, mask),
        _scale_by_trust_ratio(),
    )


def _scale_by_trust_ratio() -> Transformation:
    """Outputs u ‖θ‖/‖u‖, or u where either norm is 0."""

    def rescale(u: jax.Array, param: jax.Array) -> jax.Array:
        own = elementwise.rms(u)
        wanted = elementwise.rms(param)
        is_zero = (own == 0) | (wanted == 0)
        # The ratio itself could overflow.
        return u / jnp.where(is_zero, 1, own) * jnp.where(is_zero, 1, wanted)

    return build(Declaration(rescale, title="LAMB's trust ratio"))
