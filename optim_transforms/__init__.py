"""Composable optimizers for JAX, each an Optax `GradientTransformation`.

The public interface is the names exported here and in `optim_transforms.pytorch`.
"""

# ruff: noqa: F403, F405

import importlib
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from optim_transforms._exports import *
else:
    # JAX takes seconds to load, and `python -m optim_transforms` runs this file before `__main__`.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        exports = importlib.import_module("optim_transforms._exports")
        globals().update({each: getattr(exports, each) for each in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("_"))})
