"""Composable optimizers for JAX, each an Optax `GradientTransformation`.

The public interface is the names exported here and in `optim_transforms.pytorch`.
"""

import sys as _sys

# `python -m optim_transforms` runs this file before `__main__`, and the imports below take seconds.
if _sys.argv[:1] == ["-m"] and _sys.orig_argv[-len(_sys.argv)].removeprefix("-m") == __name__:
    from optim_transforms.demo import interrupts as _interrupts

    _interrupts.exit_on_interrupt()

from optim_transforms import pytorch
from optim_transforms._blocks.bias_correction import bias_correction
from optim_transforms._blocks.branches import divide_by_root, parallel
from optim_transforms._blocks.moments import (
    first_moment,
    running_max,
    second_moment,
    sum_of_squares,
)
from optim_transforms._blocks.momentum import momentum
from optim_transforms._blocks.route import route
from optim_transforms._blocks.user_defined import leafwise, matrixwise
from optim_transforms._blocks.weight_decay import add_decayed_weights, decoupled_weight_decay
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.states import OptimizerState, Quantized
from optim_transforms._engine.declaration import Buffer
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._inspect.actual_params import actual_params
from optim_transforms._inspect.explain import explain
from optim_transforms._inspect.explanation import Explanation
from optim_transforms._optimizers.adafactor import adafactor
from optim_transforms._optimizers.adagrad import adagrad, scale_by_rss
from optim_transforms._optimizers.adam import adam, adamw, nadam, scale_by_adam
from optim_transforms._optimizers.curvature.gauss_newton import gauss_newton
from optim_transforms._optimizers.curvature.natural_gradient import (
    natural_gradient,
    scale_by_inverse_fisher,
)
from optim_transforms._optimizers.curvature.newton import newton, scale_by_inverse_hessian
from optim_transforms._optimizers.lamb import lamb
from optim_transforms._optimizers.langevin import langevin
from optim_transforms._optimizers.leapfrog import leapfrog
from optim_transforms._optimizers.lion import lion
from optim_transforms._optimizers.muon.coefficients import polar_express, zolotarev
from optim_transforms._optimizers.muon.orthogonalize import orthogonalize
from optim_transforms._optimizers.muon.recipes import adamuon, muon, normuon
from optim_transforms._optimizers.rmsprop import rmsprop, scale_by_rms
from optim_transforms._optimizers.schedule_free import schedule_free_adamw
from optim_transforms._optimizers.sgd import heavy_ball, nesterov, sgd, sign_sgd
from optim_transforms._optimizers.soap import soap
from optim_transforms._routing.find_matrices import find_matrices
from optim_transforms._schedules import momentum_at_constant_friction
from optim_transforms._transfer.transfer_state import transfer_state
from optim_transforms._wrappers.accumulate import accumulate
from optim_transforms._wrappers.averaged import averaged, averaged_params
from optim_transforms._wrappers.compensated import compensated
from optim_transforms._wrappers.grouped import grouped
from optim_transforms._wrappers.monitored import metrics, monitored
from optim_transforms._wrappers.selection import layer_decay, matching
from optim_transforms._wrappers.stochastically_rounded import stochastically_rounded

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
