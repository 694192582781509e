"""The blocks of Muon: they orthogonalize each matrix, scale it, and hold it while it is idle."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms import _xla
from optim_transforms._core import checks, paths
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.settings import Setting, Time, cast, number
from optim_transforms._core.states import SecondMomentState, StepState
from optim_transforms._core.types import (
    AnyTransformation,
    DType,
    Extra,
    PyTree,
    Scalar,
    Transformation,
)
from optim_transforms._engine import introspection, leaves, protocol, sharding
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Shape, Store
from optim_transforms._numerics import elementwise
from optim_transforms._optimizers.muon.polar_factor import Coefficients, Polar, checked
from optim_transforms._optimizers.muon.sharding import map_stacks
from optim_transforms._routing import axes
from optim_transforms._routing.find_matrices import finder
from optim_transforms._routing.tables import Finder, Routing


def orthogonalize(
    *,
    coefficients: Coefficients | None = None,
    matrices: Routing | None = None,
    layout: str | None = None,
    matmul_dtype: DType | None = None,
) -> Transformation:
    """Moves the singular values of each matrix close to 1.

    The Newton-Schulz iteration starts from X = N/‖N‖, and each row (a, b, c) sets A = XXᵀ and
    X ← aX + (bA + cA²)X. The result ignores the scale of N, and 0 gives 0. Leaves that are not
    matrices pass through. On a mesh, each device takes a share of whole matrices.

    Args:
        coefficients: One row (a, b, c) for each iteration, such as `polar_express()`. The default
            is five rows of (3.4445, -4.7750, 2.0315), which send [0.01, 1] to [0.68, 1.14].
            `zolotarev()` replaces the iteration with a rational function.
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`.
        layout: As for `find_matrices`.
        matmul_dtype: The format to which the operands of the large products are rounded: float32,
            float16 or bfloat16. Sums stay float32. The default is float32 on a CPU, float16 on a
            GPU and bfloat16 on a TPU. Float64 and complex matrices always get full precision.

    Examples:
        >>> tx, grads = ot.orthogonalize(), jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [0.7 0.7]
    """
    function = checked("coefficients", coefficients)
    dtype = checks.matmul_dtype(matmul_dtype)
    return orthogonalize_routed(finder(matrices, layout), function, dtype)


def orthogonalize_routed(
    find: Finder,
    coefficients: Coefficients,
    matmul_dtype: np.dtype | None = None,
    **least_norm: Setting,
) -> Transformation:
    """`orthogonalize` for the matrices that `find` gives. `least_norm=` is a floor for ‖N‖."""
    rule = functools.partial(Polar, coefficients, matmul_dtype)

    def init(params: PyTree) -> StepState:
        state = StepState(step=protocol.new_counter())
        return introspection.attach(state, routing=find.in_init(params))

    def update(
        updates: PyTree, state: StepState, params: PyTree, extra: Extra
    ) -> tuple[PyTree, StepState]:
        checks.state(state, StepState)
        aligned = leaves.align(updates, params)
        routing = find.in_update(updates if params is None else params)
        matrices = [x for x in aligned.leaves if x.update is not None and routing.get(x.name)]
        values = {name: value(Time.of(state.step, extra)) for name, value in least_norm.items()}
        results = map_stacks(rule, matrices, routing, values)
        by_name = {leaf.name: result for leaf, result in zip(matrices, results, strict=True)}
        outputs = aligned.tree(by_name.get(leaf.name, leaf.update) for leaf in aligned.leaves)
        return outputs, StepState(step=optax.safe_increment(state.step))

    return protocol.transformation(init, update, least_norm.values())


# Adam's updates have about this RMS, so its rate and weight decay carry over.
_ADAM_RMS = 0.2
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "match_adamw": lambda inputs, outputs: _ADAM_RMS * math.sqrt(max(inputs, outputs)),
    "width": lambda inputs, outputs: math.sqrt(max(1, outputs / max(inputs, 1))),
}


def checked_scaling(scaling: str | Callable[[int, int], float]) -> Callable[[int, int], Scalar]:
    """The function that a user's `scaling` is or names."""
    if not callable(scaling):
        checks.choice("scaling", scaling, SCALINGS)
        return SCALINGS[scaling]
    return lambda *sides: number(f"scaling{sides}", scaling(*sides))


def scale_by_shape(found: Routing, factor: Callable[[int, int], Scalar]) -> Transformation:
    """Multiplies each matrix by `factor(inputs, outputs)`."""

    def scale(x: jax.Array, matrix: Matrix) -> jax.Array:
        return _scaled(x, matrix, factor)

    return build(Declaration(scale, routing=Finder.of(found), scaling=factor))


def scale_to_rms(found: Routing, factor: Callable[[int, int], Scalar]) -> Transformation:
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

    def average(
        x: jax.Array, nu: jax.Array, decay: Scalar, matrix: Matrix, store: Store
    ) -> jax.Array:
        rms = elementwise.root(_mean(elementwise.abs_square(x), matrix.inputs))
        square = elementwise.bounded_square(rms, nu.dtype)
        nu = store("nu", elementwise.moving_average(nu, square, decay))
        return sharding.like(jnp.broadcast_to(nu, x.shape), x)

    buffers = {"nu": Buffer(squares=True, shape=shape)}
    settings = {"decay": decay}
    return build(
        Declaration(average, SecondMomentState, buffers, settings, routing=Finder.of(found))
    )


def _scaled(x: jax.Array, matrix: Matrix, factor: Callable[[int, int], Scalar]) -> jax.Array:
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


def chain_holding_idle(
    found: Routing, direction: Sequence[AnyTransformation], rest: Sequence[AnyTransformation]
) -> Transformation:
    """`optax.chain(*direction, *rest)`, where an idle matrix enters `rest` as zeros."""
    first = optax.chain(*direction)
    second = optax.chain(*rest)
    cut = len(direction)

    def update(
        gradients: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        steps, before = first.update(gradients, state[:cut], params, **extra)
        hold = leaves.traced_once_per_shape(_held, static_argnums=2)
        own = paths.named_leaves(steps)
        given = paths.named_leaves(gradients)
        held = {name: hold(own[name], gradient, found[name]) for name, gradient in given.items()}
        steps = paths.replace_leaves(steps, held)
        steps, after = second.update(steps, state[cut:], params, **extra)
        return steps, before + after

    return optax.chain(*direction, *rest)._replace(update=update)


def _held(step: jax.Array, gradient: jax.Array, matrix: Matrix) -> jax.Array:
    # Blocks cut the outputs, so those are reduced later.
    whole = matrix.inputs + matrix.outputs if matrix.blocks == 1 else matrix.inputs
    along = sorted(axis % gradient.ndim for axis in whole)
    # The compiler joins the collectives of plain reductions, and of no others.
    reduce = jnp.any if sharding.mesh_of(gradient) else _xla.fused_any
    is_busy = jnp.expand_dims(reduce(gradient != 0, along), along)
    moves = mean_of_each_matrix(is_busy.astype(jnp.float32), matrix) > 0
    # A product with 1 keeps a busy matrix's bits. A selection changes how XLA rounds the step.
    return step * sharding.like(jnp.broadcast_to(moves.astype(step.dtype), step.shape), step)
