"""Products with the Fisher matrix and the Hessian, and the choice of a solver for them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks.curvature import likelihoods, solvers, vectors
from optim_transforms._blocks.curvature.vectors import Vector
from optim_transforms._core import dtypes
from optim_transforms._core.types import Scalar
from optim_transforms._engine import sharding

# The side of the largest matrix that "auto" factors, and of the largest that anyone may.
_AUTO_SIDE, _LARGEST_SIDE = 1024, 8192
# The same for the number of entries in the sample-space solver's Jacobian.
_AUTO_ENTRIES, _MOST_ENTRIES = 2**24, 2**30


class Curvature(NamedTuple):
    """A symmetric matrix. Where it is XᵀX, `combine_rows(z)` is Xᵀz, and X has `rows` rows."""

    times: solvers.Product
    combine_rows: Callable[[jax.Array], Vector] | None = None
    rows: int = 0


def fisher(
    model: Callable[[Vector], Any], point: Vector, likelihood: likelihoods.Likelihood
) -> Curvature:
    """JᵀMJ, with the model linearized once."""

    def outputs_at(point: Vector) -> jax.Array:
        outputs = model(point)
        if not dtypes.is_floating(outputs) or jnp.iscomplexobj(outputs):
            raise ValueError(
                f"model must return one real array of logits or means, got {outputs!r}"
            )
        return jnp.asarray(outputs, point[0].dtype)

    outputs, push = jax.linearize(outputs_at, point)
    pull = jax.linear_transpose(push, point)
    metric = likelihoods.metric(likelihood, outputs)

    def combine_rows(weights: jax.Array) -> Vector:
        return pull(metric.factor_times(sharding.like(weights.reshape(outputs.shape), outputs)))[0]

    return Curvature(lambda v: pull(metric.times(push(v)))[0], combine_rows, outputs.size)


def hessian(loss: Callable[[Vector], Any], point: Vector) -> Curvature:
    """The Hessian, with the gradient linearized once."""

    def scalar_loss(point: Vector) -> jax.Array:
        value = loss(point)
        if not dtypes.is_floating(value) or jnp.ndim(value):
            raise ValueError(f"loss must return one real scalar, got {value!r}")
        return value

    return Curvature(jax.linearize(jax.grad(scalar_loss), point)[1])


def pick_solver(
    name: str, curvature: Curvature, point: Vector, damping: Scalar, max_iterations: Any
) -> solvers.Solver:
    """The solver called `name`, if the problem's size allows it."""
    size, rows, combine_rows = optax.tree.size(point), curvature.rows, curvature.combine_rows
    if name == "auto":
        few_rows = 0 < rows <= _AUTO_SIDE and rows * size <= _AUTO_ENTRIES
        undamped = isinstance(damping, float) and damping == 0
        name = (
            "dense" if size <= _AUTO_SIDE else "cg" if undamped or not few_rows else "sample_space"
        )
    if name == "dense":
        if size > _LARGEST_SIDE:
            raise ValueError(
                f"solver='dense' takes at most {_LARGEST_SIDE} parameters, got {size}. Use "
                "solver='cg'."
            )
        return solvers.dense
    if name == "cg" or combine_rows is None:
        return functools.partial(solvers.conjugate_gradient, max_iterations=max_iterations)
    if rows > _LARGEST_SIDE or rows * size > _MOST_ENTRIES:
        raise ValueError(
            f"solver='sample_space' takes at most {_LARGEST_SIDE} outputs and {_MOST_ENTRIES} "
            f"outputs times parameters, got {rows} outputs and {size} parameters. Use solver='cg'."
        )
    return functools.partial(
        solvers.sample_space,
        max_iterations=max_iterations,
        combine_rows=combine_rows,
        rows=rows,
        damping=damping,
    )


def within_trust_region(curvature: Curvature, v: Vector, rate: Scalar, max_kl: Scalar) -> Vector:
    """`v`, shrunk where needed until the step d = rate · v has ½ dᵀFd = max_kl."""
    unit, peak = vectors.unit_peak(v)
    bend = vectors.dot(unit, curvature.times(unit)) * rate**2
    bends = bend > 0
    allowed = jnp.sqrt(2 * max_kl / jnp.where(bends, bend, 1))
    return optax.tree.where(bends & (allowed < peak), optax.tree.scale(allowed, unit), v)
