"""Lines up gradients, parameters and buffers, so that a block can be written for one array."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import dtypes, paths, settings, sharding
from optim_transforms._core.complex_pairs import is_complex
from optim_transforms._core.types import PyTree, Scalar

_NO_BUFFERS: Any = object()


class Leaf(NamedTuple):
    """One parameter's share of an update.

    `update` is the gradient in the working dtype, or `None` if the leaf sits this step out. The
    other fields are as the caller gave them, and `None` if it did not.
    """

    name: str
    update: Any
    gradient: Any
    param: Any
    buffer: Any


def align(
    updates: PyTree, params: PyTree = None, buffers: PyTree = _NO_BUFFERS
) -> tuple[list[Leaf], Any]:
    """The checked leaves of an update, and the structure to put results back into."""
    names, gradients, structure = paths.flatten_with_names(updates)
    buffered = buffers is not _NO_BUFFERS
    absent = [None] * len(names)
    all_params = absent if params is None else _flatten_like(structure, names, params, "params")
    all_buffers = _flatten_like(structure, names, buffers, "the state") if buffered else absent
    leaves = []
    for name, gradient, param, buffer in zip(
        names, gradients, all_params, all_buffers, strict=True
    ):
        # Whether a leaf trains is decided by the best witness at hand.
        witness = param if params is not None else buffer if buffered else gradient
        update = None
        if gradient is not None and dtypes.dtype_of(gradient) != jax.dtypes.float0:
            _check_shape(name, gradient, witness)
            _check_real(name, gradient, param)
            if dtypes.is_floating(witness):
                update = jnp.asarray(gradient).astype(dtypes.working_dtype(gradient, witness))
        if update is not None and buffered and not dtypes.is_floating(buffer):
            raise ValueError(
                f"The state has no buffer for {paths.label(name)}. Call init with the parameters "
                "that update gets."
            )
        leaves.append(Leaf(name, update, gradient, param, buffer))
    return leaves, structure


def apply(rule: Callable[..., Any], *arrays: jax.Array, **values: Scalar) -> Any:
    """Calls a rule for one array, with the settings' values in that array's precision."""
    dtype = arrays[0].dtype
    cast = {name: settings.cast(value, dtype) for name, value in values.items()}
    # Strict promotion has no way to scale a complex array by a real one.
    mixed = jnp.issubdtype(dtype, jnp.complexfloating)
    with jax.numpy_dtype_promotion("standard") if mixed else contextlib.nullcontext():
        return rule(*arrays, **cast)


def map_leaves(rule: Callable[[Leaf], Any], updates: PyTree, params: PyTree = None) -> PyTree:
    """`rule(leaf)` for each leaf that trains, and `None` for the others."""
    leaves, structure = align(updates, params)
    return structure.unflatten(None if leaf.update is None else rule(leaf) for leaf in leaves)


def hand_on(rule: Callable[[Leaf], Any], updates: PyTree, params: PyTree) -> PyTree:
    """`map_leaves` for the input of inner blocks, which know more when `params` is `None`."""

    def prepare(leaf: Leaf) -> Any:
        if leaf.update is not None:
            return rule(leaf)
        if params is None:
            # An integer gradient may belong to a floating parameter: its buffer will tell.
            return leaf.gradient
        # One None may stand for a whole subtree, and Optax's masks need one for each leaf.
        return jax.tree.map(lambda _: None, leaf.param)

    leaves, structure = align(updates, params)
    return structure.unflatten(map(prepare, leaves))


def map_floating(rule: Callable[[Any], Any], params: PyTree) -> PyTree:
    """`rule(param)` for each floating leaf, and `None` for the others."""
    return jax.tree.map(lambda param: rule(param) if dtypes.is_floating(param) else None, params)


def named_arrays(params: PyTree) -> dict[str, Any]:
    """The leaves that can be traced, by name: an Equinox module also holds functions and flags."""
    return {n: p for n, p in paths.named_leaves(params).items() if dtypes.dtype_of(p) is not None}


def working_params(params: PyTree) -> PyTree:
    """What to give an inner `init`: Optax's blocks give their buffers the dtypes that they see."""

    def widen(param: Any) -> jax.Array:
        convert = jnp.zeros_like if isinstance(param, jax.ShapeDtypeStruct) else jnp.asarray
        return convert(param, dtypes.working_dtype(param))

    return map_floating(widen, params)


def zero_buffers(params: PyTree) -> PyTree:
    """Zeros in the working dtype and the sharding of each floating leaf."""
    return map_floating(lambda p: sharding.full_like(p, 0, dtypes.working_dtype(p)), params)


def zero_update(leaf: Leaf) -> PyTree:
    """The update that leaves a parameter as it is."""

    def zeros(like: Any) -> jax.Array | None:
        # Python values and random keys in an Equinox module must not be added to.
        if not isinstance(like, jax.Array | np.ndarray | np.generic):
            return None
        if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return None
        if like.dtype == jax.dtypes.float0:
            return jnp.zeros(jnp.shape(like), jnp.int32)
        return sharding.full_like(like, 0, dtypes.dtype_of(like))

    return jax.tree.map(zeros, leaf.gradient if leaf.param is None else leaf.param)


def require_params(params: PyTree, purpose: str) -> None:
    """Refuses `params=None`."""
    if params is None:
        raise ValueError(f"{purpose} needs the parameters: call update(grads, state, params).")


def _flatten_like(structure: Any, names: list[str], tree: PyTree, what: str) -> list[Any]:
    try:
        return structure.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        unmatched = sorted(set(names) ^ set(paths.flatten_with_names(tree)[0]))
        detail = f"at {', '.join(unmatched[:5])}" if unmatched else "in their containers"
        raise ValueError(
            f"The gradients and {what} differ {detail}. Pass the same tree to init and update, "
            "and pass params if a gradient is None."
        ) from error


def _check_shape(name: str, gradient: Any, like: Any) -> None:
    if like is None:
        return
    if not jax.tree_util.all_leaves([like]):
        raise ValueError(f"{paths.label(name)} is a tree, but its gradient is one array.")
    if jnp.shape(gradient) != jnp.shape(like):
        raise ValueError(
            f"{paths.label(name)} has shape {jnp.shape(like)}, but its gradient has shape "
            f"{jnp.shape(gradient)}. Give each gradient its parameter's shape."
        )


def _check_real(name: str, gradient: Any, param: Any) -> None:
    if is_complex(gradient) and dtypes.is_floating(param) and not is_complex(param):
        raise ValueError(
            f"{paths.label(name)} is real, but its gradient is complex. Pass the real part."
        )
