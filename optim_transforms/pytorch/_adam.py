"""`torch.optim.Adam`, `AdamW` and `NAdam`, as chains of our blocks."""

import optax

from optim_transforms._blocks import moments
from optim_transforms._blocks.branches import divide_by_root
from optim_transforms._blocks.moments import first_moment, running_max, second_moment
from optim_transforms._blocks.stateless import add_decayed_weights
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, Setting, Time, cast, formula, setting
from optim_transforms._core.types import Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms.pytorch._blocks import (
    componentwise,
    gradient,
    labelled,
    power_correction,
    real_step,
    split_betas,
)

Betas = tuple[ScalarOrSchedule, ScalarOrSchedule]


def adam(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Transformation:
    """`torch.optim.Adam`. The bias correction is 1 - βₜᵗ, and AMSGrad's maximum comes before it.

    Args:
        lr: The learning rate.
        betas: β₁ and β₂, the decays of the first and the second moment, each in [0, 1).
        eps: Added to the root of the second moment.
        weight_decay: λ. Each step adds λθ to the gradient.
        amsgrad: Divide by the largest second moment so far.
        maximize: Ascend in place of descending.
        decoupled_weight_decay: Multiply θ by 1 - lr · λ at each step, and leave the gradient alone.
        foreach: Ignored. It picks an implementation in PyTorch.
        fused: Ignored.
        capturable: Ignored.
        differentiable: Ignored. Every step here is differentiable.

    Examples:
        >>> tx = ot.pytorch.adam(0.5, maximize=True)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0].round(4))
        [0.5]
    """
    checks.flags(amsgrad=amsgrad)
    b1, b2 = split_betas(betas)
    maximum = [running_max()] if amsgrad else []
    scale = divide_by_root(
        optax.chain(first_moment(b1), power_correction(b1)),
        optax.chain(second_moment(b2), *maximum, power_correction(b2)),
        eps=eps,
    )
    return labelled("Adam", _decayed(lr, scale, weight_decay, decoupled_weight_decay, maximize))


def adamw(
    lr: ScalarOrSchedule = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Transformation:
    """`torch.optim.AdamW`. Its default weight decay is 100 times Optax's.

    Args:
        lr: The learning rate.
        betas: β₁ and β₂, the decays of the first and the second moment, each in [0, 1).
        eps: Added to the root of the second moment.
        weight_decay: λ. Each step multiplies θ by 1 - lr · λ.
        amsgrad: Divide by the largest second moment so far.
        maximize: Ascend in place of descending.
        foreach: Ignored. It picks an implementation in PyTorch.
        fused: Ignored.
        capturable: Ignored.
        differentiable: Ignored. Every step here is differentiable.

    Examples:
        >>> tx, params = ot.pytorch.adamw(1.0), jnp.array([100.0])
        >>> print(tx.update(jnp.zeros(1), tx.init(params), params)[0])
        [-1.]
    """
    return adam(
        lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True
    )


def nadam(
    lr: ScalarOrSchedule = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0,
    momentum_decay: ScalarOrSchedule = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Transformation:
    """`torch.optim.NAdam`. Its look-ahead ramps up as β₁ (1 - ½ · 0.96^(t · momentum_decay)).

    Args:
        lr: The learning rate.
        betas: β₁ and β₂, the decays of the first and the second moment, each in [0, 1).
        eps: Added to the root of the second moment.
        weight_decay: λ. Each step adds λθ to the gradient.
        momentum_decay: The pace of that ramp.
        decoupled_weight_decay: Multiply θ by 1 - lr · λ at each step, and leave the gradient alone.
        maximize: Ascend in place of descending.
        foreach: Ignored. It picks an implementation in PyTorch.
        fused: Ignored.
        capturable: Ignored.
        differentiable: Ignored. Every step here is differentiable.

    Examples:
        >>> tx = ot.pytorch.nadam(1.0)
        >>> print(f"{tx.update(jnp.array(4.0), tx.init(jnp.zeros(())))[0]:.3f}")
        -1.056
    """
    (b1, b2), pace = split_betas(betas), setting("momentum_decay", momentum_decay)

    def ramp(ahead: int) -> Setting:
        # PyTorch knows only the present settings, and uses them for the next step too.
        def value(time: Time) -> Scalar:
            exponent = (real_step(time.taken) + ahead) * cast(pace(time), float)
            return cast(b1(time), float) * (1 - 0.5 * 0.96**exponent)

        return formula("betas[0]", value, DECAY)

    scale = divide_by_root(
        moments.look_ahead_correction(first_moment(b1), ramp(1), ramp(2)),
        optax.chain(second_moment(b2), power_correction(b2)),
        eps=eps,
    )
    return labelled("NAdam", _decayed(lr, scale, weight_decay, decoupled_weight_decay, maximize))


def _decayed(
    lr: ScalarOrSchedule,
    scale: Transformation,
    weight_decay: ScalarOrSchedule,
    decoupled: bool,
    maximize: bool,
) -> Transformation:
    checks.flags(decoupled_weight_decay=decoupled)
    before, after = (0, weight_decay) if decoupled else (weight_decay, 0)
    return make_optimizer(
        setting("lr", lr),
        gradient(maximize, before),
        componentwise(scale),
        add_decayed_weights(after),
    )
