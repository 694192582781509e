"""Blocks that scale each matrix, or each of its neurons.

Their rules work on a leaf as it is stored, since they only reduce along its axes.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import checks
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.settings import Setting, cast, number
from optim_transforms._core.states import SecondMomentState
from optim_transforms._core.types import Scalar, Transformation
from optim_transforms._engine import sharding
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Shape, Store
from optim_transforms._numerics import elementwise
from optim_transforms._routing import axes
from optim_transforms._routing.tables import Finder, Routing

# Adam's updates have about this RMS, so its rate and weight decay carry over.
_ADAM_RMS = 0.2
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "match_adamw": lambda inputs, outputs: _ADAM_RMS * math.sqrt(max(inputs, outputs)),
    "width": lambda inputs, outputs: math.sqrt(max(1, outputs / max(inputs, 1))),
}


def checked_scaling(scaling: Any) -> Callable[[int, int], Scalar]:
    """The function that a user's `scaling` is or names."""
    if not callable(scaling):
        checks.choice("scaling", scaling, SCALINGS)
        return SCALINGS[scaling]
    return lambda *sides: number(f"scaling{sides}", scaling(*sides))


def scale_by_shape(found: Routing, factor: Callable[[int, int], Any]) -> Transformation:
    """Multiplies each matrix by `factor(inputs, outputs)`."""

    def scale(x: jax.Array, matrix: Matrix) -> jax.Array:
        return _scaled(x, matrix, factor)

    return build(Declaration(scale, routing=Finder.of(found), scaling=factor))


def scale_to_rms(found: Routing, factor: Callable[[int, int], Any]) -> Transformation:
    """Scales each matrix to the RMS that an orthogonal one has after `scale_by_shape`."""

    def rms(inputs: int, outputs: int) -> Scalar:
        return factor(inputs, outputs) / math.sqrt(max(inputs, outputs))

    def rescale(x: jax.Array, matrix: Matrix) -> jax.Array:
        mean_square = mean_of_each_matrix(elementwise.abs_square(x), matrix)
        return _scaled(elementwise.divide(x, elementwise.root(mean_square)), matrix, rms)

    return build(Declaration(rescale, routing=Finder.of(found), scaling=factor))


def mean_of_each_matrix(x: jax.Array, matrix: Matrix) -> jax.Array:
    """The means, in an array that broadcasts to `x`."""
    by_neuron = _mean(x, matrix.inputs)
    if matrix.blocks == 1 or not x.size:
        return _mean(by_neuron, matrix.outputs)
    return axes.map_stacks(
        lambda stack: jnp.broadcast_to(_mean(stack, (-1,)), stack.shape),
        sharding.replicated(by_neuron),
        matrix,
    )


def second_moment_by_neuron(found: Routing, decay: Setting) -> Transformation:
    """`second_moment` of each output neuron's RMS. `nu` keeps the input axes, with length 1."""

    def shape(leaf: Shape, matrix: Matrix) -> Shape:
        inputs = {axis % len(leaf) for axis in matrix.inputs}
        return tuple(1 if axis in inputs else length for axis, length in enumerate(leaf))

    def average(x: jax.Array, nu: jax.Array, decay: Scalar, matrix: Matrix, store: Store) -> Any:
        rms = elementwise.root(_mean(elementwise.abs_square(x), matrix.inputs))
        square = elementwise.bounded_square(rms, nu.dtype)
        nu = store("nu", elementwise.moving_average(nu, square, decay))
        return sharding.like(jnp.broadcast_to(nu, x.shape), x)

    buffers, settings = {"nu": Buffer(squares=True, shape=shape)}, {"decay": decay}
    return build(
        Declaration(average, SecondMomentState, buffers, settings, routing=Finder.of(found))
    )


def _scaled(x: jax.Array, matrix: Matrix, factor: Callable[[int, int], Any]) -> jax.Array:
    if not x.size:
        return x
    if not axes.is_uneven(matrix):
        return cast(factor(*axes.sides(matrix, x.shape)), x.dtype) * x
    inputs = math.prod(x.shape[axis] for axis in matrix.inputs)
    outputs = {axis % x.ndim for axis in matrix.outputs}
    ones = jnp.ones([n if axis in outputs else 1 for axis, n in enumerate(x.shape)], x.dtype)
    return x * axes.map_stacks(
        lambda stack: cast(factor(inputs, stack.shape[-1]), x.dtype) * stack, ones, matrix
    )


def _mean(x: jax.Array, along: tuple[int, ...]) -> jax.Array:
    """The mean, with 0 for none."""
    return jnp.sum(x, along, keepdims=True) / max(math.prod(x.shape[axis] for axis in along), 1)
