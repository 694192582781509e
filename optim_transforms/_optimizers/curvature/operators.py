"""Products with the Fisher matrix and the Hessian, and the choice of a solver for them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes
from optim_transforms._core.types import Batch, DType, PyTree, Scalar
from optim_transforms._engine import leaves
from optim_transforms._optimizers.curvature import likelihoods, ridge, solvers, vectors
from optim_transforms._optimizers.curvature.jacobian import Linear, formed, linearize
from optim_transforms._optimizers.curvature.vectors import Vector

# The side of the largest matrix that "auto" factors, and of the largest that anyone may.
_AUTO_SIDE = 1024
_LARGEST_SIDE = 8192
# The same for the number of entries in the sample-space solver's Jacobian.
_AUTO_ENTRIES = 2**24
_MOST_ENTRIES = 2**30
_IDENTITY = likelihoods.Metric(lambda z: z, lambda z: z)


class Curvature(NamedTuple):
    """A symmetric matrix.

    Attributes:
        times: The product with it.
        combine_rows: Where it is XᵀX, gives Xᵀz.
        rows: The number of rows of X.
        has_cheap_rows: Whether `"auto"` may form X.
        linear: The function of which it is JᵀJ.
        whole: The matrix itself, where there is a cheaper way to it than by its products.
        rescale: Brings the user's gradient to the scale of the matrix, where that is known.
    """

    times: solvers.Product
    combine_rows: Callable[[jax.Array], Vector] | None = None
    rows: int = 0
    has_cheap_rows: bool = True
    linear: Linear | None = None
    whole: jax.Array | None = None
    rescale: solvers.Product = lambda g: g


def fisher(
    model: Callable[[Vector], PyTree],
    point: Vector,
    likelihood: likelihoods.Likelihood,
    solver: str,
) -> Curvature:
    """JᵀMJ, with the model linearized once."""

    def outputs_at(point: Vector) -> PyTree:
        outputs = model(point)
        arrays = jax.tree.leaves(outputs)
        if not arrays or any(not dtypes.is_floating(x) or jnp.iscomplexobj(x) for x in arrays):
            raise ValueError(
                "model must return one real array of logits or means, or a tree of them, got "
                f"{outputs!r}"
            )
        return jax.tree.map(lambda x: jnp.asarray(x, point[0].dtype), outputs)

    linear, structure = linearize(outputs_at, point, is_dense=_is_dense(solver, point))
    metric = likelihoods.metric(likelihood, linear.outputs, structure)
    is_cheap = len(linear.outputs) == 1 or not callable(likelihood)
    return gram(linear, metric)._replace(has_cheap_rows=is_cheap)


def gauss_newton(residuals: Callable[[Vector], PyTree], point: Vector, solver: str) -> Curvature:
    """JᵀJ, with the residuals linearized once."""
    linear = linear_residuals(
        lambda point: as_residuals(residuals(point), point[0].dtype), point, solver
    )
    whole = None if linear.columns is None else linear.columns @ linear.columns.T
    rescale = functools.partial(ridge.for_half_squares, linear=linear, point=point)
    return gram(linear)._replace(linear=linear, whole=whole, rescale=rescale)


def linear_residuals(residuals: Callable[[Vector], Vector], point: Vector, solver: str) -> Linear:
    """The residuals and their Jacobian J, which is formed where that pays."""
    is_dense = _is_dense(solver, point)
    linear, _ = linearize(residuals, point, is_dense=is_dense)
    entries = optax.tree.size(linear.outputs) * optax.tree.size(point)
    # With J at hand, no later product runs the model again.
    return formed(linear, point) if is_dense and 0 < entries <= _AUTO_ENTRIES else linear


def _is_dense(solver: str, point: Vector) -> bool:
    return optax.tree.size(point) <= {"dense": _LARGEST_SIDE, "auto": _AUTO_SIDE}.get(solver, 0)


def as_residuals(values: PyTree, dtype: DType) -> Vector:
    """What a user's `residuals` returned, as one real vector."""
    arrays = jax.tree.leaves(values)
    if not arrays or not all(map(dtypes.is_floating, arrays)):
        raise ValueError(
            f"residuals must return an array of floats, or a tree of them, got {values!r}"
        )
    return [jnp.asarray(array, dtype) for array in leaves.split_complex(arrays)]


def half_squares(
    residuals: Callable[[PyTree, Batch], PyTree],
) -> Callable[[PyTree, Batch], jax.Array]:
    """The loss ½‖r‖²."""

    def loss(params: PyTree, batch: Batch) -> jax.Array:
        values = as_residuals(residuals(params, batch), dtypes.scalar_dtype(params))
        return vectors.dot(values, values) / 2

    return loss


def hessian(loss: Callable[[Vector], PyTree], point: Vector) -> Curvature:
    """The Hessian, with the gradient linearized once."""
    gradient = jax.grad(lambda point: checked_loss(loss(point)))
    _, times = jax.linearize(gradient, point)
    return Curvature(times)


def checked_loss(value: Any) -> jax.Array:
    """What a user's `loss` returned."""
    if not dtypes.is_floating(value) or jnp.ndim(value) or jnp.iscomplexobj(value):
        raise ValueError(f"loss must return one real scalar, got {value!r}")
    return jnp.asarray(value)


def gram(linear: Linear, metric: likelihoods.Metric = _IDENTITY) -> Curvature:
    """JᵀMJ."""
    outputs, push, pull, _ = linear
    return Curvature(
        times=lambda v: pull(metric.times(push(v))),
        combine_rows=lambda weights: pull(metric.factor_times(vectors.unravel(weights, outputs))),
        rows=optax.tree.size(outputs),
    )


def pick_solver(
    name: str, curvature: Curvature, point: Vector, damping: Scalar, max_iterations: int | jax.Array
) -> solvers.Solver:
    """The solver called `name`, if the problem's size allows it."""
    size = optax.tree.size(point)
    rows = curvature.rows
    combine_rows = curvature.combine_rows
    product = solvers.damped(curvature.times, damping)
    if name == "auto":
        name = _best_solver(curvature, size, damping)
    if name == "dense":
        if size > _LARGEST_SIDE:
            raise ValueError(
                f"solver='dense' takes at most {_LARGEST_SIDE} parameters, got {size}. Use "
                "solver='cg'."
            )
        if curvature.whole is None:
            return solvers.dense(solvers.formed(product, point))
        identity = jnp.eye(len(curvature.whole), dtype=point[0].dtype)
        return solvers.dense(curvature.whole + damping * identity)
    if name == "cg" or combine_rows is None:
        return functools.partial(solvers.conjugate_gradient, product, max_iterations=max_iterations)
    if rows > _LARGEST_SIDE or rows * size > _MOST_ENTRIES:
        raise ValueError(
            f"solver='sample_space' takes at most {_LARGEST_SIDE} outputs and {_MOST_ENTRIES} "
            f"outputs times parameters, got {rows} outputs and {size} parameters. Use solver='cg'."
        )
    return solvers.sample_space(product, point, max_iterations, combine_rows, rows, damping)


def _best_solver(curvature: Curvature, size: int, damping: Scalar) -> str:
    if size <= _AUTO_SIDE:
        return "dense"
    has_few_rows = 0 < curvature.rows <= _AUTO_SIDE and curvature.rows * size <= _AUTO_ENTRIES
    is_undamped = isinstance(damping, float) and damping == 0
    return "sample_space" if has_few_rows and curvature.has_cheap_rows and not is_undamped else "cg"


def within_trust_region(curvature: Curvature, v: Vector, rate: Scalar, max_kl: Scalar) -> Vector:
    """`v`, shrunk where needed until the step d = rate · v has ½ dᵀFd = max_kl."""
    unit, peak = vectors.unit_peak(v)
    bend = vectors.dot(unit, curvature.times(unit)) * rate**2
    bends = bend > 0
    allowed = jnp.sqrt(2 * max_kl / jnp.where(bends, bend, 1))
    return optax.tree.where(bends & (allowed < peak), optax.tree.scale(allowed, unit), v)
