"""Elementwise blocks with no buffer."""

from optim_transforms._blocks import rules
from optim_transforms._core.settings import Setting
from optim_transforms._core.types import Transformation
from optim_transforms._numerics import elementwise


def scale_by_rate(rate: Setting) -> Transformation:
    """Outputs -ηu, where a recipe needs the rate before its end."""
    return rules.elementwise(lambda update, rate: -rate * update, rate=rate)


def scale_by(factor: Setting) -> Transformation:
    """Outputs factor · u."""
    return rules.elementwise(lambda update, factor: factor * update, factor=factor)


def scale_by_sign() -> Transformation:
    """Outputs the sign. Unlike Optax's, it does not turn an infinity into 1."""
    return rules.elementwise(elementwise.sign)
