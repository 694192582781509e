"""AdaGrad."""

import optax

from optim_transforms._blocks.branches import divide_by_root
from optim_transforms._blocks.moments import sum_of_squares
from optim_transforms._core.settings import setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer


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
