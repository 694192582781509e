"""Lion's direction."""

from typing import Any

import jax

from optim_transforms._core.settings import Setting
from optim_transforms._core.states import LionState
from optim_transforms._core.types import DType, Scalar, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration
from optim_transforms._numerics.elementwise import moving_average, sign


def sign_of_blend(b1: Setting, b2: Setting, dtype: DType | None) -> Transformation:
    """Outputs sign(β₁m + (1-β₁) g), and then sets m ← β₂m + (1-β₂) g."""

    def signed(g: jax.Array, mu: jax.Array, b1: Scalar, b2: Scalar) -> Any:
        return sign(moving_average(mu, g, b1)), {"mu": moving_average(mu, g, b2)}

    buffers, settings = {"mu": Buffer(dtype=dtype)}, {"b1": b1, "b2": b2}
    return build(Declaration(signed, LionState, buffers, settings, statistics=("mu",)))
