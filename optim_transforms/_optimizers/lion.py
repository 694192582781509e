"""Lion."""

import jax

from optim_transforms._blocks.stateless import add_decayed_weights
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, Setting, setting
from optim_transforms._core.states import LionState
from optim_transforms._core.types import DType, Mask, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._numerics.elementwise import moving_average, sign


def lion(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    mu_dtype: DType | None = None,
    weight_decay: ScalarOrSchedule = 1e-3,
    mask: Mask = None,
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
    direction = _scale_by_lion(*decays, checks.buffer_dtype("mu_dtype", mu_dtype))
    return make_optimizer(learning_rate, direction, add_decayed_weights(weight_decay, mask))


def _scale_by_lion(b1: Setting, b2: Setting, dtype: DType | None) -> Transformation:
    """Outputs sign(β₁m + (1-β₁) g), and then sets m ← β₂m + (1-β₂) g."""

    def signed(
        g: jax.Array, mu: jax.Array, b1: Scalar, b2: Scalar
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        return sign(moving_average(mu, g, b1)), {"mu": moving_average(mu, g, b2)}

    buffers = {"mu": Buffer(dtype=dtype)}
    settings = {"b1": b1, "b2": b2}
    return build(Declaration(signed, LionState, buffers, settings, statistics=("mu",)))
