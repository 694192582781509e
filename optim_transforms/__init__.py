"""Composable optimizers for JAX, each an Optax `GradientTransformation`.

The public interface is the names exported here and in `optim_transforms.pytorch`.
"""

from optim_transforms import pytorch
from optim_transforms._blocks.branches import divide_by_root, parallel
from optim_transforms._blocks.moments import (
    bias_correction,
    first_moment,
    running_max,
    second_moment,
    sum_of_squares,
)
from optim_transforms._blocks.momentum import momentum
from optim_transforms._blocks.route import route
from optim_transforms._blocks.stateless import add_decayed_weights, decoupled_weight_decay
from optim_transforms._blocks.user_defined import leafwise, matrixwise
from optim_transforms._compare.compare import compare
from optim_transforms._compare.comparison import Comparison
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.states import OptimizerState, Quantized
from optim_transforms._engine.declaration import Buffer
from optim_transforms._engine.optimizer import make_optimizer
from optim_transforms._inspect.abstract_state import abstract_state
from optim_transforms._inspect.actual_params import actual_params
from optim_transforms._inspect.explain import explain
from optim_transforms._inspect.explanation import Explanation
from optim_transforms._inspect.metrics import metrics
from optim_transforms._optimizers.adafactor import adafactor
from optim_transforms._optimizers.adagrad import adagrad, scale_by_rss
from optim_transforms._optimizers.adam import adam, adamw, nadam, scale_by_adam
from optim_transforms._optimizers.curvature.least_squares import Fit, least_squares
from optim_transforms._optimizers.curvature.recipes import (
    gauss_newton,
    natural_gradient,
    newton,
    scale_by_inverse_fisher,
    scale_by_inverse_hessian,
)
from optim_transforms._optimizers.lamb import lamb
from optim_transforms._optimizers.langevin import langevin
from optim_transforms._optimizers.lion import lion
from optim_transforms._optimizers.muon.blocks import orthogonalize
from optim_transforms._optimizers.muon.newton_schulz import polar_express
from optim_transforms._optimizers.muon.recipes import adamuon, muon, normuon
from optim_transforms._optimizers.muon.zolotarev import zolotarev
from optim_transforms._optimizers.rmsprop import rmsprop, scale_by_rms
from optim_transforms._optimizers.schedule_free import schedule_free_adamw
from optim_transforms._optimizers.sgd import heavy_ball, leapfrog, nesterov, sgd, sign_sgd
from optim_transforms._optimizers.soap import soap
from optim_transforms._routing.find_matrices import find_matrices
from optim_transforms._routing.trace.trace_matrices import trace_matrices
from optim_transforms._scale_up.transfer_rates import transfer_rates
from optim_transforms._schedules import momentum_at_constant_friction, warmup_stable_decay
from optim_transforms._transfer.transfer_state import transfer_state
from optim_transforms._wrappers.average import averaged_params
from optim_transforms._wrappers.selection import layer_decay, matching
from optim_transforms._wrappers.wrappers import (
    accumulate,
    averaged,
    compensated,
    for_nnx,
    grouped,
    guarded,
    monitored,
    placed,
    stochastically_rounded,
)

__all__ = [
    "Buffer",
    "Comparison",
    "Explanation",
    "Fit",
    "Matrix",
    "OptimizerState",
    "Quantized",
    "abstract_state",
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
    "compare",
    "compensated",
    "decoupled_weight_decay",
    "divide_by_root",
    "explain",
    "find_matrices",
    "first_moment",
    "for_nnx",
    "gauss_newton",
    "grouped",
    "guarded",
    "heavy_ball",
    "lamb",
    "langevin",
    "layer_decay",
    "leafwise",
    "leapfrog",
    "least_squares",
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
    "placed",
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
    "trace_matrices",
    "transfer_rates",
    "transfer_state",
    "warmup_stable_decay",
    "zolotarev",
]
