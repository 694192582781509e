"""`torch.optim.Muon`, as a chain of our blocks."""

import math

import jax.numpy as jnp
import optax

from optim_transforms._blocks.moments import first_moment
from optim_transforms._blocks.route import for_routing
from optim_transforms._blocks.stateless import add_decayed_weights
from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.settings import DECAY, setting
from optim_transforms._core.types import PyTree, ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._optimizers.muon import scaling
from optim_transforms._optimizers.muon.coefficients import as_table
from optim_transforms._optimizers.muon.orthogonalize import orthogonalize_routed
from optim_transforms._routing.find_matrices import finder
from optim_transforms._routing.tables import Finder, Routing
from optim_transforms.pytorch._blocks import labelled

_SCALINGS = {
    None: scaling.SCALINGS["width"],
    "original": scaling.SCALINGS["width"],
    "match_rms_adamw": scaling.SCALINGS["match_adamw"],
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
            scaling.scale_by_shape(found, factor),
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
