"""PyTorch's optimizers and their states, step for step. This package never imports torch.

Each optimizer takes the arguments and defaults of its `torch.optim` class, less `params`. Any
real-valued setting may be a schedule. `foreach`, `fused`, `capturable` and `differentiable` only
pick an implementation in PyTorch, so they are accepted by keyword, and ignored.
"""

from optim_transforms.pytorch._checkpoints import export_state, import_state
from optim_transforms.pytorch._one_cycle import one_cycle
from optim_transforms.pytorch._optimizers import adagrad, adam, adamw, muon, nadam, rmsprop, sgd

__all__ = [
    "adagrad",
    "adam",
    "adamw",
    "export_state",
    "import_state",
    "muon",
    "nadam",
    "one_cycle",
    "rmsprop",
    "sgd",
]
