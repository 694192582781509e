"""Adafactor's second moment, which for a matrix is one number for each row and each column."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core.settings import Setting, Time, cast, formula
from optim_transforms._core.states import FactoredMomentState
from optim_transforms._core.types import Scalar, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Shape, Store
from optim_transforms._numerics import elementwise


def factored_axes(shape: Shape, least_side: float) -> dict[str, int]:
    """The axis along which each of the two buffers is a mean, or nothing if there are none."""
    by_length = sorted(range(len(shape)), key=shape.__getitem__)
    if len(shape) < 2 or shape[by_length[-2]] < least_side:
        return {}
    return {"v_row": by_length[-1], "v_col": by_length[-2]}


def scale_by_factored_rms(
    least_side: float, rate: Setting, offset: Setting, eps: Setting
) -> Transformation:
    """Divides by the root of an average of g² + ε, whose decay is 1 - max(t - offset, 1)^-rate.

    Where the two longest axes have at least `least_side` entries, only the means along them, R and
    C, are kept. The output is then (g/√R)(√R̄/√C), where R̄ is the mean of R.
    """

    def shape_of(name: str, leaf: Shape) -> Shape | None:
        axes = factored_axes(leaf, least_side)
        if name not in axes:
            return leaf if name == "v" and not axes else None
        return tuple(1 if axis == axes[name] else length for axis, length in enumerate(leaf))

    def newest_share(time: Time) -> Scalar:
        age = jnp.asarray(time.taken, float) + 1 - cast(offset(time), float)
        return jnp.maximum(age, 1) ** -cast(rate(time), float)

    def scale(
        g: jax.Array, v_row: Any, v_col: Any, v: Any, share: Any, eps: Scalar, store: Store
    ) -> jax.Array:
        def inverse_root(
            name: str, old: jax.Array, square: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            new = store(name, elementwise.blend(old, square + eps, share, 1 - share))
            return new, elementwise.reciprocal(elementwise.root(new))

        narrowest = (v_row if v is None else v).dtype
        # The squares carry a NaN or an infinity through. If `clipped` did too, XLA would keep it.
        clipped = elementwise.saturate(g, narrowest)
        if not (axes := factored_axes(g.shape, least_side)):
            return clipped * inverse_root("v", v, elementwise.bounded_square(g, narrowest))[1]
        # A sum of the squares themselves could overflow. A power of 2 changes no digit.
        shrink = 2.0 ** -math.ceil(math.log2(max(g.shape)) / 2)
        squares = shrink**2 * elementwise.bounded_square(g, narrowest)
        rows, columns = (
            jnp.mean(squares, axis, keepdims=True) / shrink**2 for axis in axes.values()
        )
        rows, by_row = inverse_root("v_row", v_row, rows)
        _, by_column = inverse_root("v_col", v_col, columns)
        overall = (
            elementwise.root(jnp.mean(shrink**2 * rows, axes["v_col"], keepdims=True)) / shrink
        )
        return clipped * by_row * (overall * by_column)

    buffers = {
        name: Buffer(squares=True, shape=functools.partial(shape_of, name))
        for name in ("v_row", "v_col", "v")
    }
    settings = {"share": formula("t^-decay_rate", newest_share), "eps": eps}
    return build(Declaration(scale, FactoredMomentState, buffers, settings))
