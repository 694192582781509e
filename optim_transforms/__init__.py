"""Composable optimizers for JAX, each an Optax `GradientTransformation`.

The public interface is the names exported here and in `optim_transforms.pytorch`.
"""

import sys as _sys

# `python -m optim_transforms` runs this file before `__main__`, and the imports below take seconds.
if _sys.argv[:1] == ["-m"] and _sys.orig_argv[-len(_sys.argv)].removeprefix("-m") == __name__:
    from optim_transforms.demo import interrupts as _interrupts

    _interrupts.exit_on_interrupt()

from optim_transforms import pytorch
from optim_transforms._blocks.adaptive import scale_by_adam, scale_by_rms, scale_by_rss
from optim_transforms._blocks.bias import bias_correction
from optim_transforms._blocks.branches import divide_by_root, parallel
from optim_transforms._blocks.curvature.inverse import (
    scale_by_inverse_fisher,
    scale_by_inverse_hessian,
)
from optim_transforms._blocks.custom import leafwise, matrixwise
from optim_transforms._blocks.moments import (
    first_moment,
    running_max,
    second_moment,
    sum_of_squares,
)
from optim_transforms._blocks.momentum import momentum
from optim_transforms._blocks.orthogonal import orthogonalize
from optim_transforms._blocks.route import route
from optim_transforms._blocks.weight_decay import add_decayed_weights, decoupled_weight_decay
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.states import OptimizerState, Quantized
from optim_transforms._engine.declaration import Buffer
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._numerics.coefficients import polar_express, zolotarev
from optim_transforms._optimizers.adaptive import adagrad, adam, adamw, nadam, rmsprop
from optim_transforms._optimizers.descent import (
    heavy_ball,
    langevin,
    leapfrog,
    nesterov,
    sgd,
    sign_sgd,
)
from optim_transforms._optimizers.large_scale import adafactor, lamb, lion, schedule_free_adamw
from optim_transforms._optimizers.muon import adamuon, muon, normuon
from optim_transforms._optimizers.second_order import gauss_newton, natural_gradient, newton
from optim_transforms._optimizers.soap import soap
from optim_transforms._routing.find import find_matrices
from optim_transforms._tools.explain import explain
from optim_transforms._tools.explanation import Explanation
from optim_transforms._tools.look_ahead import actual_params
from optim_transforms._tools.schedules import momentum_at_constant_friction
from optim_transforms._tools.selection import layer_decay, matching
from optim_transforms._tools.transfer import transfer_state
from optim_transforms._wrappers.accumulation import accumulate
from optim_transforms._wrappers.averaging import averaged, averaged_params
from optim_transforms._wrappers.groups import grouped
from optim_transforms._wrappers.half_precision import compensated, stochastically_rounded
from optim_transforms._wrappers.monitoring import metrics, monitored

__all__ = [
    "Buffer",
    "Explanation",
    "Matrix",
    "OptimizerState",
    "Quantized",
    "accumulate",
    "actual_params",
    "adafactor",
    "adagrad",
    "adam",
    "adamuon",
    "adamw",
    "add_decayed_weights",
    "averaged",
    "averaged_params",
    "bias_correction",
    "compensated",
    "decoupled_weight_decay",
    "divide_by_root",
    "explain",
    "find_matrices",
    "first_moment",
    "gauss_newton",
    "grouped",
    "heavy_ball",
    "lamb",
    "langevin",
    "layer_decay",
    "leafwise",
    "leapfrog",
    "lion",
    "make_optimizer",
    "matching",
    "matrixwise",
    "metrics",
    "momentum",
    "momentum_at_constant_friction",
    "monitored",
    "muon",
    "nadam",
    "natural_gradient",
    "nesterov",
    "newton",
    "normuon",
    "orthogonalize",
    "parallel",
    "polar_express",
    "pytorch",
    "rmsprop",
    "route",
    "running_max",
    "scale_by_adam",
    "scale_by_inverse_fisher",
    "scale_by_inverse_hessian",
    "scale_by_rms",
    "scale_by_rss",
    "schedule_free_adamw",
    "second_moment",
    "sgd",
    "sign_sgd",
    "soap",
    "stochastically_rounded",
    "sum_of_squares",
    "transfer_state",
    "zolotarev",
]
