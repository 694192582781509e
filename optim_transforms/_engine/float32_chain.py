"""Runs a transformation inside another, in at least float32."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, nesting, paths, roles
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation
from optim_transforms._engine import leaves, masks


def chain_in_float32(*stages: AnyTransformation) -> Transformation:
    """A chain of `stages`, whose buffers stay float32 though the parameters are narrower.

    Optax's blocks give their buffers the dtypes of the parameters, some of them at every step.
    """
    return _with_wide_init(optax.chain(*map(_with_wide_params, stages or [optax.identity()])))


def in_float32(stage: AnyTransformation) -> Transformation:
    """`chain_in_float32` for one stage, whose state is not put in a tuple."""
    return _with_wide_init(_with_wide_params(stage))


def _with_wide_init(stage: Transformation) -> Transformation:
    def init(params: PyTree) -> Any:
        with masks.with_dtypes_of(params):
            return stage.init(leaves.map_floating(_widen, params))

    return stage._replace(init=init)


def _with_wide_params(stage: AnyTransformation) -> Transformation:
    stage = optax.with_extra_args_support(stage)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        # Our own stages get the true parameters: a mask or a rounding wrapper may read their dtype.
        if not _has_optax_arrays(state):
            return stage.update(updates, state, params, **extra)
        wide = jax.tree.map(lambda p: _widen(p) if dtypes.is_floating(p) else p, params)
        with masks.with_dtypes_of(params):
            return stage.update(updates, state, wide, **extra)

    return stage._replace(update=update)


def _widen(param: Any) -> jax.Array:
    convert = jnp.zeros_like if isinstance(param, jax.ShapeDtypeStruct) else dtypes.as_array
    return convert(param, dtypes.working_dtype(param))


def _has_optax_arrays(state: Any) -> bool:
    for node in paths.find(lambda node: roles.of(node) or dtypes.is_floating(node), state):
        inner = [getattr(node, f) for f, role in roles.of(node).items() if role is roles.Role.INNER]
        if dtypes.is_floating(node) or (not nesting.rounds(node) and _has_optax_arrays(inner)):
            return True
    return False
