"""PyTorch's optimizers and their states, step for step. This package never imports torch.

Each optimizer takes the arguments and defaults of its `torch.optim` class, less `params`. Any
real-valued setting may be a schedule. `foreach`, `fused`, `capturable` and `differentiable` only
pick an implementation in PyTorch, so they are accepted by keyword, and ignored.
"""

from optim_transforms.pytorch._adagrad import adagrad
from optim_transforms.pytorch._adam import adam, adamw, nadam
from optim_transforms.pytorch._export_state import export_state
from optim_transforms.pytorch._import_state import import_state
from optim_transforms.pytorch._muon import muon
from optim_transforms.pytorch._one_cycle import one_cycle
from optim_transforms.pytorch._rmsprop import rmsprop
from optim_transforms.pytorch._sgd import sgd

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
