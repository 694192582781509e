"""`torch.optim.SGD`, as a chain of our blocks."""

from optim_transforms._blocks.momentum import look_ahead
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, FRACTION, setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside
from optim_transforms.pytorch import _blocks
from optim_transforms.pytorch._blocks import gradient, labelled


def sgd(
    lr: ScalarOrSchedule = 1e-3,
    momentum: ScalarOrSchedule = 0,
    dampening: ScalarOrSchedule = 0,
    weight_decay: ScalarOrSchedule = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Transformation:
    """`torch.optim.SGD`. The first step is not dampened, and a plain 0 momentum keeps no buffer.

    Args:
        lr: The learning rate.
        momentum: β in v ← βv + (1-τ) g, in [0, 1).
        dampening: τ, in [0, 1].
        weight_decay: λ. Each step adds λθ to the gradient.
        nesterov: Step along g + βv. It needs a momentum, and no dampening.
        maximize: Ascend in place of descending.
        foreach: Ignored. It picks an implementation in PyTorch.
        fused: Ignored.
        capturable: Ignored.
        differentiable: Ignored. Every step here is differentiable.

    Examples:
        >>> tx = ot.pytorch.sgd(0.5, momentum=0.9, dampening=0.5)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [-2.]
    """
    rate, decay = setting("lr", lr), setting("momentum", momentum, DECAY)
    damp = setting("dampening", dampening, FRACTION)
    checks.nesterov(nesterov, has_momentum=not decay.is_zero)
    first = gradient(maximize, weight_decay)
    if not nesterov:
        blocks = [] if decay.is_zero else [_blocks.momentum(decay, damp)]
        return labelled("SGD", make_optimizer(rate, first, *blocks))
    if not damp.may_be_zero:
        raise ValueError(f"nesterov=True needs dampening=0, as in PyTorch, got {dampening!r}")
    step = look_ahead(rate, decay, "pytorch", weights=_blocks.paused_at_zero)
    return labelled("SGD", optimizer_with_rate_inside(rate, first, step))
