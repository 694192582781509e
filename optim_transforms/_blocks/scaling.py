"""Elementwise blocks with no buffer."""

from optim_transforms._core.settings import Setting
from optim_transforms._core.types import Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Declaration
from optim_transforms._numerics import elementwise


def scale_by_rate(rate: Setting) -> Transformation:
    """Outputs -ηu, where a recipe needs the rate before its end."""
    return build(Declaration(lambda update, rate: -rate * update, settings={"rate": rate}))


def scale_by_sign() -> Transformation:
    """Outputs the sign. Unlike Optax's, it does not turn an infinity into 1."""
    return build(Declaration(elementwise.sign))
