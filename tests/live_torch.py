"""PyTorch itself. Importing this skips a test file where torch is missing, unless CI forbids it."""

import os

import pytest

if os.environ.get("REQUIRE_TORCH"):
    import torch
else:
    torch = pytest.importorskip("torch")

CLASSES = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "nadam": torch.optim.NAdam,
    "muon": torch.optim.Muon,
}


@pytest.fixture(autouse=True)
def float64(x64):
    # PyTorch keeps NAdam's product of momenta in the default dtype.
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
