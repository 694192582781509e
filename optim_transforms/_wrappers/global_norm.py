"""The joint norm of many arrays, in at least float32, whatever their scale."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms import _xla
from optim_transforms._core import dtypes
from optim_transforms._core.settings import cast
from optim_transforms._core.types import Arrays, Scalar
from optim_transforms._engine import leaves, protocol
from optim_transforms._numerics import elementwise


class Norm(NamedTuple):
    """The norm of some arrays times `shift`, a power of 2 that is 1 at any usual scale."""

    shifted: jax.Array
    shift: jax.Array

    @classmethod
    def of_sums(cls, sums: jax.Array) -> "Norm":
        """The norm from the sums of the squares at each of `shifts`, along the first axis."""
        return cls(shifted=elementwise.root(_in_range(*sums)), shift=_shift(sums[0]))

    @property
    def value(self) -> jax.Array:
        """The norm of the arrays themselves."""
        return self.shifted / self.shift

    def clip(self, arrays: Arrays, limit: Scalar) -> tuple[Arrays, "Norm"]:
        """The arrays, scaled to a norm of at most `limit`, and that norm. A NaN spreads to all."""
        limit = cast(limit, self.shifted.dtype)
        is_within = self.shifted <= limit * self.shift
        shift = jnp.where(is_within, 1, self.shift)
        scale = jnp.where(is_within, 1, limit / jnp.where(is_within, 1, self.shifted))
        clipped = {
            name: leaves.apply(lambda x, a, b: x * a * b, array, a=shift, b=scale)
            for name, array in arrays.items()
        }
        return clipped, Norm(shifted=self.shifted * scale, shift=self.shift / shift)


def shifts(dtype: np.dtype) -> tuple[float, float, float]:
    """Three factors, at one of which the sum of the squares of any finite array is in range."""
    far = 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8)
    return 1.0, far, 1 / far


def squares(array: jax.Array, dtype: np.dtype, shift: Scalar) -> jax.Array:
    """The squared magnitudes of `array` times `shift`, in at least `dtype`."""
    wide = dtypes.as_array(array, dtypes.wider(dtypes.working_dtype(array), dtype))
    if isinstance(shift, jax.Array):
        return elementwise.abs_square(leaves.apply(lambda x, by: x * by, wide, by=shift))
    if shift == 1:
        return elementwise.abs_square(wide)
    # Without a step in between, XLA may square a constant shift first, which overflows.
    sizes = jnp.abs(shift * wide)
    return elementwise.abs_square(jnp.minimum(sizes, jnp.finfo(sizes.dtype).max))


def global_norm(
    arrays: Arrays, dtype: np.dtype, counted: Mapping[str, jax.Array] | None = None
) -> Norm:
    """The norm of `arrays`, without those whose flag in `counted` is false."""
    flags = dict(counted or {})
    plain = _sum_of_squares(arrays, flags, dtype)
    shift = _shift(plain)
    total = _shifted(plain, shift, jax.tree.map(jnp.asarray, arrays), flags)
    return Norm(shifted=elementwise.root(total), shift=shift)


@jax.custom_jvp
def _shifted(plain: jax.Array, shift: jax.Array, arrays: Arrays, flags: Arrays) -> jax.Array:
    """The sum of the squares of `arrays` times `shift`, which is `plain` at a shift of 1.

    Squares rarely leave the dtype's range. A branch for that costs a CPU nothing, where three sums
    take three times as long. An accelerator has the sums for free, and waits at a branch.
    """
    if not isinstance(plain, jax.core.Tracer):
        return _in_a_second_pass(plain, shift, arrays, flags)
    arguments = plain, shift, arrays, flags
    return _xla.by_platform(*arguments, cpu=_in_a_second_pass, default=_in_the_same_pass)


@_shifted.defjvp
def _shifted_jvp(
    primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    plain, shift, arrays, flags = primals
    return jax.jvp(
        lambda x: _sum_of_squares(x, flags, plain.dtype, shift), (arrays,), (tangents[2],)
    )


def _shift(plain: jax.Array) -> jax.Array:
    """The one of `shifts` at which a sum of squares is in range, from the sum at 1."""
    _, up, down = shifts(plain.dtype)
    return jnp.where(plain < down, up, jnp.where(plain < jnp.inf, jnp.ones_like(plain), down))


def _in_range(plain: jax.Array, raised: jax.Array, lowered: jax.Array) -> jax.Array:
    shift = _shift(plain)
    return jnp.where(shift == 1, plain, jnp.where(shift > 1, raised, lowered))


def _in_a_second_pass(
    plain: jax.Array, shift: jax.Array, arrays: Arrays, flags: Arrays
) -> jax.Array:
    return protocol.cond(
        shift == 1, lambda: plain, lambda: _sum_of_squares(arrays, flags, plain.dtype, shift)
    )


def _in_the_same_pass(
    plain: jax.Array, shift: jax.Array, arrays: Arrays, flags: Arrays
) -> jax.Array:
    others = (_sum_of_squares(arrays, flags, plain.dtype, by) for by in shifts(plain.dtype)[1:])
    return _in_range(plain, *others)


def _sum_of_squares(
    arrays: Arrays, flags: Arrays, dtype: np.dtype, shift: Scalar = 1.0
) -> jax.Array:
    total = jnp.zeros((), dtype)
    for name, array in arrays.items():
        own = jnp.sum(squares(array, dtype, shift)).astype(dtype)
        total += jnp.where(flags[name], own, 0) if name in flags else own
    return total
