"""`torch.optim.Adagrad`, as a chain of our blocks."""

import optax

from optim_transforms._blocks.branches import divide_by_root
from optim_transforms._blocks.moments import sum_of_squares
from optim_transforms._core.settings import Time, cast, formula, setting
from optim_transforms._core.types import Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms.pytorch._blocks import componentwise, gradient, labelled, real_step, scale_by


def adagrad(
    lr: ScalarOrSchedule = 1e-2,
    lr_decay: ScalarOrSchedule = 0,
    weight_decay: ScalarOrSchedule = 0,
    initial_accumulator_value: ScalarOrSchedule = 0,
    eps: ScalarOrSchedule = 1e-10,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Transformation:
    """`torch.optim.Adagrad`. Step t has the rate lr / (1 + (t-1) lr_decay).

    Args:
        lr: The learning rate.
        lr_decay: How fast the rate falls.
        weight_decay: λ. Each step adds λθ to the gradient.
        initial_accumulator_value: The first value of the sum of squares.
        eps: Added to the root of that sum.
        maximize: Ascend in place of descending.
        foreach: Ignored. It picks an implementation in PyTorch.
        fused: Ignored.
        capturable: Ignored.
        differentiable: Ignored. Every step here is differentiable.

    Examples:
        >>> tx = ot.pytorch.adagrad(0.5)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [-0.5]
    """
    slowing = setting("lr_decay", lr_decay)
    total = sum_of_squares(initial=setting("initial_accumulator_value", initial_accumulator_value))

    def slowdown(time: Time) -> Scalar:
        return 1 / (1 + real_step(time.taken) * cast(slowing(time), float))

    tx = make_optimizer(
        setting("lr", lr),
        gradient(maximize, weight_decay),
        componentwise(divide_by_root(optax.identity(), total, eps=eps)),
        scale_by(formula("1 / (1 + step * lr_decay)", slowdown)),
    )
    return labelled("Adagrad", tx)
