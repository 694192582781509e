"""What PyTorch's optimizers have in common."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks.weight_decay import add_decayed_weights
from optim_transforms._core import checks, paths
from optim_transforms._core.settings import DECAY, Setting, setting
from optim_transforms._core.types import PyTree, ScalarOrSchedule, Transformation
from optim_transforms._engine import complex_pairs, notes, protocol


def gradient(maximize: bool, weight_decay: ScalarOrSchedule) -> Transformation:
    """The gradient as PyTorch's rules see it: negated to maximize, then with the L2 penalty."""
    checks.flags(maximize=maximize)
    return optax.chain(
        optax.scale(-1.0) if maximize else optax.identity(), add_decayed_weights(weight_decay)
    )


def split_betas(betas: Any) -> tuple[Setting, Setting]:
    """The two checked decays."""
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers or schedules, got {betas!r}")
    return setting("betas[0]", betas[0], DECAY), setting("betas[1]", betas[1], DECAY)


def componentwise(tx: Transformation) -> Transformation:
    """Runs `tx` on the real and imaginary parts of complex leaves, as separate numbers."""

    def update(updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]) -> Any:
        pairs, state = tx.update(
            complex_pairs.split(updates), state, complex_pairs.split(params), **extra
        )
        return complex_pairs.join(pairs, updates), state

    return protocol.transformation(lambda params: tx.init(complex_pairs.split(params)), update)


def labelled(kind: str, tx: Transformation) -> Transformation:
    """`tx`, which tells `import_state` what kind it is: Adam and NAdam keep the same buffers."""

    def init(params: PyTree) -> Any:
        return notes.attach(
            tx.init(params), imitates=dict.fromkeys(paths.named_leaves(params), kind)
        )

    return tx._replace(init=init)


def real_step(step: Any) -> jax.Array:
    """A step count in the widest float, for the formulas that PyTorch evaluates in Python."""
    return jnp.asarray(step, float)
