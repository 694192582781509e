"""A user's function, linearized once: the products with its Jacobian J, or J itself."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from optim_transforms._core.types import PyTree
from optim_transforms._optimizers.curvature import solvers, vectors
from optim_transforms._optimizers.curvature.vectors import Vector


class Linear(NamedTuple):
    """A function's outputs at a point, the products with J and with Jᵀ, and Jᵀ if it is formed."""

    outputs: Vector
    push: solvers.Product
    pull: solvers.Product
    columns: jax.Array | None = None


def linearize(
    function: Callable[[Vector], PyTree], point: Vector, *, is_dense: bool
) -> tuple[Linear, PyTreeDef]:
    """`function` at `point`, and the structure of its outputs."""
    tree, push_tree = jax.linearize(function, point)
    outputs, structure = jax.tree.flatten(tree)

    def push(v: Vector) -> Vector:
        return jax.tree.leaves(push_tree(v))

    if not _has_custom_vjp(jax.make_jaxpr(push)(point)):
        transposed = jax.linear_transpose(push, point)
        return Linear(outputs, push, lambda z: transposed(z)[0]), structure
    if not is_dense:
        raise ValueError(
            "The model has a jax.custom_vjp, so it can only be differentiated in reverse, which "
            "needs at most 1024 parameters, or an optimizer with solver='dense'. Or give it a "
            "jax.custom_jvp: in Diffrax, that is adjoint=diffrax.ForwardMode()."
        )
    _, backward = jax.vjp(lambda point: jax.tree.leaves(function(point)), point)
    rows = solvers.formed(lambda z: backward(z)[0], outputs)
    return _by_matrix(outputs, rows.T, point), structure


def formed(linear: Linear, point: Vector) -> Linear:
    """`linear`, by products with the matrix J."""
    if linear.columns is not None:
        return linear
    return _by_matrix(linear.outputs, solvers.formed(linear.push, point), point)


def _by_matrix(outputs: Vector, columns: jax.Array, point: Vector) -> Linear:
    def push(v: Vector) -> Vector:
        return vectors.unravel(vectors.ravel(v) @ columns, outputs)

    def pull(z: Vector) -> Vector:
        return vectors.unravel(columns @ vectors.ravel(z), point)

    return Linear(outputs, push, pull, columns)


def _has_custom_vjp(program: object) -> bool:
    """Whether a linear program holds what JAX makes of a `custom_vjp`, which it cannot run."""
    return any(
        equation.primitive.name == "custom_lin"
        or any(map(_has_custom_vjp, jax.tree.leaves(equation.params)))
        for equation in getattr(program, "eqns", ())
    )
