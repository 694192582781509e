"""The joint norm of many arrays, in at least float32, whatever their scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import dtypes
from optim_transforms._core.settings import cast
from optim_transforms._core.types import Scalar
from optim_transforms._engine import leaves, protocol
from optim_transforms._numerics import elementwise


class Norm(NamedTuple):
    """The norm of some arrays times `shift`, a power of 2 that is 1 at any usual scale."""

    shifted: jax.Array
    shift: jax.Array

    @property
    def value(self) -> jax.Array:
        """The norm of the arrays themselves."""
        return self.shifted / self.shift

    def clip(self, arrays: dict[str, jax.Array], limit: Scalar) -> dict[str, jax.Array]:
        """The arrays, scaled so that the norm is at most `limit`. A NaN spreads to all of them."""
        limit = cast(limit, self.shifted.dtype)
        is_within = self.shifted <= limit * self.shift
        shift = jnp.where(is_within, 1, self.shift)
        scale = jnp.where(is_within, 1, limit / jnp.where(is_within, 1, self.shifted))
        return {
            name: leaves.apply(lambda x, a, b: x * a * b, array, a=shift, b=scale)
            for name, array in arrays.items()
        }


def global_norm(
    arrays: Sequence[Any], dtype: np.dtype, counted: Sequence[Any] | None = None
) -> Norm:
    """The norm of `arrays`, or of those whose flag in `counted`, which may be traced, is true."""

    def sum_of_squares(shift: Any) -> jax.Array:
        total = jnp.zeros((), dtype)
        for array, flag in zip(arrays, counted or [True] * len(arrays), strict=True):
            wide = dtypes.as_array(array, dtypes.wider(dtypes.working_dtype(array), dtype))
            wide = wide if shift is None else leaves.apply(lambda x, by: x * by, wide, by=shift)
            own = jnp.sum(elementwise.abs_square(wide)).astype(dtype)
            total += own if flag is True else jnp.where(flag, own, 0)
        return total

    # Squares that leave the dtype's range are rare, so only they pay for a second pass.
    far, total = 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8), sum_of_squares(None)
    shift = jnp.where(
        total < 1 / far, far, jnp.where(total < jnp.inf, jnp.ones_like(total), 1 / far)
    )
    total = protocol.cond(shift == 1, lambda: total, lambda: sum_of_squares(shift))
    return Norm(elementwise.root(total), shift)
