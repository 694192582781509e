"""Turns a block's two rules into a transformation that keeps Optax's protocol."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, freezing, paths, roles
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import OptimizerState
from optim_transforms._core.types import PyTree, Scalar, Transformation
from optim_transforms._engine import leaves, sharding


def transformation(
    init_rule: Callable[[PyTree], Any],
    update_rule: Callable[[PyTree, Any, PyTree, dict[str, Any]], tuple[PyTree, Any]],
    settings: Iterable[Setting] = (),
) -> Transformation:
    """Adds the argument names, the check of each schedule and the placing of the counters."""
    settings = tuple(settings)

    def init(params: PyTree) -> Any:
        for setting in settings:
            setting.check_start()
        params = sharding.on_device(sharding.summed(read_refs(params)))
        return sharding.place(init_rule(params), params)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        updates = sharding.summed(read_refs(updates))
        if leaves.is_in_step(params):
            return update_rule(updates, state, params, extra)
        with leaves.one_step(params := sharding.summed(read_refs(params))):
            return update_rule(updates, state, params, extra)

    return optax.GradientTransformationExtraArgs(init, update)


def read_refs(tree: PyTree) -> PyTree:
    """`tree`, with the present value of each mutable `jax.Ref`."""
    if not any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda leaf: leaf[...] if isinstance(leaf, jax.Ref) else leaf, tree)


def with_argument(extra: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """The extra arguments of an update, with one more that is meant for our own stages.

    Optax's line searches refuse an argument unless `value_fn` takes it, so that is made to.
    """
    function = extra.get("value_fn")
    if not callable(function) or name in (signature := inspect.signature(function)).parameters:
        return extra | {name: value}

    def value_fn(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{key: x for key, x in keywords.items() if key != name})

    ignored = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), ignored], key=lambda each: each.kind)
    value_fn.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return extra | {name: value, "value_fn": value_fn}


def holds_ours(state: Any) -> bool:
    """Whether a state of this library lies anywhere in `state`."""
    return bool(paths.find(roles.of, state))


def takes_float32(state: Any) -> bool:
    """Whether the transformation of `state` can be given wider gradients than the user's.

    A stage of Optax that keeps half-precision buffers needs gradients of that dtype.
    """

    def has_half_buffers(tree: Any) -> bool:
        for node in paths.find(lambda node: roles.of(node) or dtypes.is_half(node), tree):
            inner = [getattr(node, f) for f, r in roles.of(node).items() if r is roles.Role.INNER]
            is_widened = isinstance(node, OptimizerState)
            if dtypes.is_half(node) or (not is_widened and has_half_buffers(inner)):
                return True
        return False

    return holds_ours(state) and not has_half_buffers(state)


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


def step_or_zeros(
    predicate: jax.Array,
    step: Callable[[], tuple[PyTree, Any]],
    idle_state: Callable[[], Any],
    usual: PyTree,
    model: PyTree,
    frozen: set[str],
) -> tuple[PyTree, Any]:
    """`step()`, or else zero updates and `idle_state()`. The updates have the dtypes of `usual`."""
    likes = paths.named_leaves(model)
    # The results of a `cond` are written out, so the zeros of frozen leaves go around it.
    moving = freezing.without(usual, frozen)

    def take() -> tuple[PyTree, Any]:
        outputs, state = step()
        return cast_like(freezing.without(outputs, frozen), moving), state

    def wait() -> tuple[PyTree, Any]:
        return paths.replace_leaves(moving, zero_updates(moving, likes)), idle_state()

    outputs, state = cond(predicate, take, wait)
    still = {name: x for name, x in paths.named_leaves(usual).items() if name in frozen}
    return paths.replace_leaves(outputs, zero_updates(still, likes)), state


def zero_updates(outputs: PyTree, params: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Zeros by name, with the dtypes of `outputs`, which may be shapes, and sharded as `params`."""
    named = paths.named_leaves(outputs)
    return {name: sharding.full_like(params[name], 0, like.dtype) for name, like in named.items()}


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` with the floating dtypes of `like`. Optax's buffers take that of the gradients."""
    return jax.tree.map(
        lambda x, y: jnp.asarray(x, dtypes.dtype_of(y)) if dtypes.is_floating(x) else x, tree, like
    )
