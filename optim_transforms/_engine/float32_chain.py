"""Runs a transformation inside another, in at least float32."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, nesting
from optim_transforms._core.states import OptimizerState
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
        with masks.with_dtypes_of(params).in_force():
            return stage.init(leaves.map_floating(_widen, params))

    return stage._replace(init=init)


def _with_wide_params(stage: AnyTransformation) -> Transformation:
    stage = optax.with_extra_args_support(stage)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        if not _reads_dtypes(state):
            return stage.update(updates, state, params, **extra)
        wide = jax.tree.map(lambda p: _widen(p) if dtypes.is_floating(p) else p, params)
        with masks.with_dtypes_of(params).in_force():
            return stage.update(updates, state, wide, **extra)

    return stage._replace(update=update)


def _widen(param: Any) -> jax.Array:
    convert = jnp.zeros_like if isinstance(param, jax.ShapeDtypeStruct) else dtypes.as_array
    return convert(param, dtypes.working_dtype(param))


def _reads_dtypes(state: Any) -> bool:
    """Whether half-precision parameters would narrow a buffer, or make an optimizer round its step.

    A rounding wrapper needs the true parameters, and widens them itself.
    """
    if any(isinstance(stage, OptimizerState) for stage in nesting.stages(state, nesting.ROUNDERS)):
        return True
    return next(nesting.foreign_arrays(state, nesting.ROUNDERS), None) is not None
