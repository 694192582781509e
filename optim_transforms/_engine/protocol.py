"""Turns a block's two rules into a transformation that keeps Optax's protocol."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes
from optim_transforms._core.settings import Setting
from optim_transforms._core.types import PyTree, Scalar, Transformation
from optim_transforms._engine import leaves, sharding


def transformation(
    init_rule: Callable[[PyTree], PyTree],
    update_rule: Callable[[PyTree, Any, PyTree, dict[str, Any]], tuple[PyTree, PyTree]],
    settings: Iterable[Setting] = (),
) -> Transformation:
    """Adds the argument names, the check of each schedule and the placing of the counters."""
    settings = tuple(settings)

    def init(params: PyTree) -> PyTree:
        for setting in settings:
            setting.check_start()
        params = sharding.on_device(sharding.summed(read_refs(params)))
        return sharding.place(init_rule(params), params)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        updates = sharding.summed(read_refs(updates))
        if leaves.is_in_step(params):
            return update_rule(updates, state, params, extra)
        params = sharding.summed(read_refs(params))
        with leaves.one_step(params):
            return update_rule(updates, state, params, extra)

    return optax.GradientTransformationExtraArgs(init, update)


def read_refs(tree: PyTree) -> PyTree:
    """`tree`, with the present value of each mutable `jax.Ref`."""
    if not any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda leaf: leaf[...] if isinstance(leaf, jax.Ref) else leaf, tree)


def new_counter() -> jax.Array:
    """A step counter at 0."""
    return jnp.zeros((), jnp.int32)


def typed_like(value: Scalar, previous: jax.Array) -> jax.Array:
    """`value` in a new array of the type that the state has for it."""
    return jnp.array(value, previous.dtype)


def cond(predicate: jax.Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, except outside `jit`, where it would compile both closures at every call."""
    if isinstance(predicate, jax.core.Tracer):
        return jax.lax.cond(predicate, if_true, if_false)
    return if_true() if predicate else if_false()


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` with the floating dtypes of `like`. Optax's buffers take that of the gradients."""
    return jax.tree.map(
        lambda x, y: jnp.asarray(x, dtypes.dtype_of(y)) if dtypes.is_floating(x) else x, tree, like
    )
