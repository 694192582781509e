"""The optimizers of `torch.optim`, as chains of our blocks."""

import math

import jax.numpy as jnp
import optax

from optim_transforms._blocks import moments
from optim_transforms._blocks.branches import divide_by_root
from optim_transforms._blocks.moments import (
    first_moment,
    running_max,
    second_moment,
    sum_of_squares,
)
from optim_transforms._blocks.momentum import look_ahead
from optim_transforms._blocks.route import for_routing
from optim_transforms._blocks.stateless import add_decayed_weights
from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.settings import DECAY, FRACTION, Setting, Time, cast, formula, setting
from optim_transforms._core.types import PyTree, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside
from optim_transforms._optimizers.muon import blocks
from optim_transforms._optimizers.muon.blocks import orthogonalize_routed
from optim_transforms._optimizers.muon.newton_schulz import as_table
from optim_transforms._optimizers.rmsprop import scale_by_rms
from optim_transforms._routing.find_matrices import finder
from optim_transforms._routing.tables import Finder, Routing
from optim_transforms.pytorch import _blocks
from optim_transforms.pytorch._blocks import (
    componentwise,
    gradient,
    labelled,
    power_correction,
    real_step,
    scale_by,
    split_betas,
)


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
    rate = setting("lr", lr)
    decay = setting("momentum", momentum, DECAY)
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
    b1, b2 = split_betas(betas)
    pace = setting("momentum_decay", momentum_decay)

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


_SCALINGS = {
    None: blocks.SCALINGS["width"],
    "original": blocks.SCALINGS["width"],
    "match_rms_adamw": blocks.SCALINGS["match_adamw"],
    "spectral_unclamped": lambda inputs, outputs: math.sqrt(outputs / inputs),
}


def muon(
    lr: ScalarOrSchedule = 1e-3,
    weight_decay: ScalarOrSchedule = 0.1,
    momentum: ScalarOrSchedule = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: ScalarOrSchedule = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    matrices: Routing | None = None,
    layout: str | None = None,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
) -> Transformation:
    """`torch.optim.Muon`, with the products of `orthogonalize` in place of its bfloat16 ones.

    As in PyTorch there is no fallback: every leaf of rank 2 is a matrix, and a leaf that is no
    matrix is refused, so give those to another optimizer with `optax.partition`. The axes are those
    of `find_matrices`. For weights kept as PyTorch stores them, pass `layout="pytorch"`: the rows
    of every leaf are then its outputs, as PyTorch's Muon takes them, even in GPT-2.

    Args:
        lr: The learning rate.
        weight_decay: λ. Each step multiplies θ by 1 - lr · λ.
        momentum: The decay of the gradient's moving average, in [0, 1).
        nesterov: Mix the gradient into that average once more before orthogonalizing.
        ns_coefficients: a, b and c in the iteration X ← aX + (bXXᵀ + c(XXᵀ)²) X. They cannot be
            schedules.
        eps: The least norm by which a matrix is divided before the iteration.
        ns_steps: The number of iterations.
        adjust_lr_fn: `None` or `"original"` scales a step by √max(1, outputs/inputs),
            `"match_rms_adamw"` by 0.2 √max(inputs, outputs), and `"spectral_unclamped"` by
            √(outputs/inputs).
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`. PyTorch has
            no such argument.
        layout: As for `find_matrices`. PyTorch has no such argument.
        foreach: Ignored. It picks an implementation in PyTorch.
        fused: Ignored.
        capturable: Ignored.
        differentiable: Ignored. Every step here is differentiable.

    Examples:
        >>> tx, params = ot.pytorch.muon(1.0), jnp.zeros((25, 25))
        >>> print(f"{tx.update(jnp.eye(25), tx.init(params), params)[0][0, 0]:.1f}")
        -0.7
    """
    checks.choice("adjust_lr_fn", adjust_lr_fn, _SCALINGS)
    checks.integer("ns_steps", ns_steps, least=1)
    table = as_table("ns_coefficients", [ns_coefficients]) * ns_steps
    least_norm = setting("eps", eps)
    factor = _SCALINGS[adjust_lr_fn]
    average = first_moment(setting("momentum", momentum, DECAY), nesterov=nesterov)

    find = finder(matrices, layout, by_role=False)

    def for_matrices(found: Routing, params: PyTree) -> Transformation:
        _refuse_other_leaves(found, params)
        return optax.chain(
            average,
            orthogonalize_routed(Finder.of(found), table, least_norm=least_norm),
            blocks.scale_by_shape(found, factor),
        )

    tx = make_optimizer(
        setting("lr", lr),
        for_routing(find, for_matrices),
        add_decayed_weights(weight_decay),
    )
    return labelled("Muon", tx)


def _refuse_other_leaves(found: Routing, tree: PyTree) -> None:
    for name, leaf in paths.named_leaves(tree).items():
        if dtypes.is_floating(leaf) and not found[name]:
            raise ValueError(
                f"{paths.label(name)}, of shape {jnp.shape(leaf)}, is not a matrix, and "
                "PyTorch's Muon has no fallback. Give it to another optimizer with "
                "optax.partition, or use ot.muon."
            )
