"""The precision policy: arithmetic and buffers are at least float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core.types import DType, PyTree


def dtype_of(leaf: Any) -> Any:
    """The dtype of an array, a shape or a Python float; `None` for any other leaf."""
    if isinstance(leaf, jax.Array):
        return leaf.dtype
    if isinstance(leaf, float | complex):
        return jnp.result_type(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        return jax.dtypes.canonicalize_dtype(leaf.dtype)
    # A class such as jnp.float32, which a module may hold, has a dtype and is no array.
    return getattr(leaf, "dtype", None) if hasattr(leaf, "shape") else None


def is_floating(leaf: object) -> bool:
    """Whether `leaf` holds real or complex floating-point numbers."""
    return _is_a(dtype_of(leaf), jnp.inexact)


def is_complex(leaf: object) -> bool:
    """Whether `leaf` holds complex numbers."""
    return _is_a(dtype_of(leaf), jnp.complexfloating)


def is_half(leaf: object) -> bool:
    """Whether `leaf` is bfloat16 or float16."""
    return is_floating(leaf) and dtype_of(leaf) in (jnp.bfloat16, jnp.float16)


def is_double(leaf: object) -> bool:
    """Whether `leaf` is float64 or complex128."""
    return dtype_of(leaf) in (np.float64, np.complex128)


def is_tiny(leaf: object) -> bool:
    """Whether `leaf` is a float of eight bits or fewer."""
    return is_floating(leaf) and dtype_of(leaf).itemsize == 1


@functools.cache
def wider(*dtypes: DType) -> np.dtype:
    """The narrowest dtype that holds all of `dtypes`."""
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(jnp.promote_types, dtypes, jnp.dtype(dtypes[0]))


@functools.cache
def real(dtype: DType) -> np.dtype:
    """The dtype of the real part."""
    return jnp.finfo(dtype).dtype


def working_dtype(*leaves: object) -> np.dtype:
    """The dtype for arithmetic on the floating ones among `leaves`."""
    return _working(frozenset(map(dtype_of, leaves)))


def scalar_dtype(tree: PyTree) -> np.dtype:
    """The real dtype for a scalar that all leaves of `tree` share."""
    return real(working_dtype(*jax.tree.leaves(tree)))


def widen_half(tree: PyTree) -> PyTree:
    """`tree` with its half-precision leaves in float32."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_half(x) else x, tree)


def as_array(leaf: Any, dtype: DType) -> jax.Array:
    """`jnp.asarray`, which is slow enough to skip where a large tree needs no change."""
    is_ready = isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type
    return leaf if is_ready else jnp.asarray(leaf).astype(dtype)


@functools.cache
def _working(dtypes: frozenset[np.dtype]) -> np.dtype:
    wide = [dtype for dtype in dtypes if _is_a(dtype, jnp.inexact) and dtype.itemsize >= 4]
    return wider(jnp.float32, *wide)


@functools.cache
def _is_a(dtype: np.dtype | None, kind: type) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, kind)
