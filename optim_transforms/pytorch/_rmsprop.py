"""`torch.optim.RMSprop`, as a chain of our blocks."""

import optax

from optim_transforms._core.settings import DECAY, setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._optimizers.rmsprop import scale_by_rms
from optim_transforms.pytorch import _blocks
from optim_transforms.pytorch._blocks import componentwise, gradient, labelled


def rmsprop(
    lr: ScalarOrSchedule = 1e-2,
    alpha: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    momentum: ScalarOrSchedule = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Transformation:
    """`torch.optim.RMSprop`. Its eps is outside the root, and its rate outside the momentum.

    Where rounding makes PyTorch's centered variance negative, and its step NaN, this takes 0.

    Args:
        lr: The learning rate.
        alpha: The decay of the second moment, in [0, 1).
        eps: Added to the root of the second moment.
        weight_decay: λ. Each step adds λθ to the gradient.
        momentum: The decay of a momentum of the scaled gradients, in [0, 1). A plain 0 keeps no
            buffer.
        centered: Divide by the gradient's deviation from its moving mean.
        maximize: Ascend in place of descending.
        foreach: Ignored. It picks an implementation in PyTorch.
        fused: Ignored.
        capturable: Ignored.
        differentiable: Ignored. Every step here is differentiable.

    Examples:
        >>> tx = ot.pytorch.rmsprop(0.5, alpha=0.75)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [-1.]
    """
    decay = setting("momentum", momentum, DECAY)
    scale = scale_by_rms(setting("alpha", alpha, DECAY), eps, eps_in_sqrt=False, centered=centered)
    blocks = [] if decay.is_zero else [_blocks.momentum(decay, setting("dampening", 0))]
    first = gradient(maximize, weight_decay)
    tx = make_optimizer(setting("lr", lr), first, componentwise(optax.chain(scale, *blocks)))
    return labelled("RMSprop", tx)
