"""Solvers for (C + δI) v = g, where the curvature C is symmetric and known by its products."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import optax

from optim_transforms import _xla
from optim_transforms._core.types import Scalar
from optim_transforms._numerics import elementwise
from optim_transforms._numerics.products import full
from optim_transforms._optimizers.curvature import vectors
from optim_transforms._optimizers.curvature.vectors import Vector

Product: TypeAlias = Callable[[Vector], Vector]
# Takes g. Returns v and the number of iterations.
Solver: TypeAlias = Callable[[Vector], tuple[Vector, jax.Array]]

# Each product holds a copy of the model's activations, so a matrix is formed in bands of rows.
ROWS_AT_ONCE = 64


class Solution(NamedTuple):
    """A direction of descent, and how well it solves its system."""

    direction: Vector
    relative_residual: jax.Array
    iterations: jax.Array


def damped(curvature: Product, damping: Scalar) -> Product:
    """The product with C + δI."""
    return lambda v: optax.tree.add_scale(curvature(v), damping, v)


def solve(solver: Solver, product: Product, target: Vector) -> Solution:
    """Runs `solver`. If that gives no finite direction of descent, the direction is `target`.

    Derivatives are those of the exact solution for `product`, so they do not go through the solver.
    """

    def on_unit_scale(_: Product, g: Vector) -> tuple[Vector, jax.Array]:
        unit, peak = vectors.unit_peak(g)
        v, iterations = solver(unit)
        return optax.tree.scale(peak, v), iterations

    v, iterations = jax.lax.custom_linear_solve(
        product, target, on_unit_scale, symmetric=True, has_aux=True
    )
    unit, peak = vectors.unit_peak(target)
    unit_v = [a / peak for a in v]
    length = vectors.dot(unit, unit)
    error = optax.tree.add_scale(product(unit_v), -1, unit)
    residual = elementwise.root(elementwise.divide(vectors.dot(error, error), length))
    descends = (vectors.dot(unit, unit_v) > 0) | (length == 0)
    usable = vectors.is_finite(v) & jnp.isfinite(residual) & descends
    return Solution(
        direction=optax.tree.where(usable, v, target),
        relative_residual=jnp.where(usable, residual, 1),
        iterations=iterations,
    )


def formed(product: Product, like: Vector) -> jax.Array:
    """The matrix whose rows are the products with the unit vectors."""
    return rows(
        lambda unit: vectors.ravel(product(vectors.unravel(unit, like))), vectors.ravel(like)
    )


def dense(matrix: jax.Array) -> Solver:
    """Cholesky solves it, or else its eigenvalues, by their absolute values."""
    matrix = jax.lax.stop_gradient(matrix)
    noise = 4 * len(matrix) ** 0.5 * float(jnp.finfo(matrix.dtype).eps)
    factor = jnp.linalg.cholesky(matrix)
    # Each pivot is compared with its own diagonal entry, so badly scaled parameters still pass.
    is_definite = jnp.all(jnp.diag(factor) ** 2 > noise * jnp.diag(matrix))

    def solver(g: Vector) -> tuple[Vector, jax.Array]:
        flat = vectors.ravel(g)

        quick = jax.scipy.linalg.cho_solve((factor, True), flat)
        v = unless(is_definite, quick, lambda m: solve_indefinite(m, flat, noise), matrix)
        return vectors.unravel(v, g), jnp.ones((), jnp.int32)

    return solver


def unless(
    is_final: jax.Array,
    quick: jax.Array,
    carefully: Callable[[jax.Array], jax.Array],
    operand: jax.Array,
) -> jax.Array:
    """`quick` if it `is_final`, and else `carefully(operand)`.

    This is a loop that runs at most once. Under `vmap`, a `cond` would always run both branches.
    """

    def once(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jnp.ones_like(carry[0]), carefully(_xla.after(carry[0], operand))

    return jax.lax.while_loop(lambda carry: ~carry[0], once, (is_final, quick))[1]


def singular_pairs(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The singular values of a tall matrix, and the rows of its right singular vectors."""
    _, values, directions = jnp.linalg.svd(jnp.linalg.qr(x, mode="r"), full_matrices=False)
    return values, directions


def by_singular_values(x: jax.Array, g: jax.Array) -> jax.Array:
    """(XᵀX)⁺g. It never forms XᵀX, which would square the condition number."""
    values, directions = singular_pairs(x)
    values = jnp.where(values > 8 * float(jnp.finfo(x.dtype).eps) * values[0], values, 0)
    return elementwise.divide(elementwise.divide(directions @ g, values), values) @ directions


class _Iterate(NamedTuple):
    taken: jax.Array
    running: jax.Array
    v: Vector
    residual: Vector
    search: Vector
    alignment: jax.Array
    steepest: jax.Array


def conjugate_gradient(
    product: Product,
    g: Vector,
    max_iterations: int | jax.Array,
    precondition: Product = lambda r: r,
) -> tuple[Vector, jax.Array]:
    """Iterates until the residual is at rounding level, or the curvature is not positive."""
    last = _iterate(product, g, max_iterations, precondition)
    return last.v, last.taken


def least_curved(product: Product, probe: Vector, max_iterations: int) -> Vector:
    """A direction of negative curvature, if conjugate gradients on a random `probe` meet one."""
    return _iterate(product, probe, max_iterations, lambda r: r).search


def _iterate(
    product: Product, g: Vector, max_iterations: int | jax.Array, precondition: Product
) -> _Iterate:
    length = vectors.dot(g, g)
    eps = float(jnp.finfo(length.dtype).eps)

    def advance(old: _Iterate) -> _Iterate:
        pushed = product(old.search)
        bend = vectors.dot(old.search, pushed)
        curvature = bend / vectors.dot(old.search, old.search)
        positive = curvature > eps * old.steepest
        # Negative curvature along the first direction still says how far to go down it.
        step = elementwise.divide(old.alignment, jnp.abs(bend))
        step = jnp.where(positive | (old.taken == 0), step, 0)
        residual = optax.tree.add_scale(old.residual, -step, pushed)
        guess = precondition(residual)
        alignment = vectors.dot(residual, guess)
        search = optax.tree.add_scale(guess, alignment / old.alignment, old.search)
        return _Iterate(
            taken=old.taken + 1,
            running=positive & (vectors.dot(residual, residual) > (8 * eps) ** 2 * length),
            v=optax.tree.add_scale(old.v, step, old.search),
            residual=residual,
            search=optax.tree.where(positive, search, old.search),
            alignment=alignment,
            steepest=jnp.maximum(old.steepest, curvature),
        )

    guess = precondition(g)
    count = jnp.zeros_like(length, jnp.int32)
    first = _Iterate(
        taken=count,
        running=length > 0,
        v=optax.tree.scale(0, g),
        residual=g,
        search=guess,
        alignment=vectors.dot(g, guess),
        steepest=0 * length,
    )
    return jax.lax.while_loop(lambda it: it.running & (it.taken < max_iterations), advance, first)


def sample_space(
    product: Product,
    like: Vector,
    max_iterations: int | jax.Array,
    combine_rows: Callable[[jax.Array], Vector],
    count: int,
    damping: Scalar,
) -> Solver:
    """For C = XᵀX, with `combine_rows(z)` = Xᵀz: v = (g - Xᵀ(XXᵀ + δI)⁻¹Xg)/δ.

    That formula loses digits when δ is small. As the preconditioner of conjugate gradients it
    gets them back, usually in two or three iterations.
    """
    dtype = like[0].dtype
    damping = jax.lax.stop_gradient(damping)
    x = rows(lambda unit: vectors.ravel(combine_rows(unit)), jnp.zeros(count, dtype))
    x = jax.lax.stop_gradient(x)
    gram = full(x, x.T)
    # Below this floor the formula would not even be positive definite.
    shift = jnp.maximum(damping, 64 * float(jnp.finfo(dtype).eps) * vectors.norm([gram]))
    factor = jax.scipy.linalg.cho_factor(gram + shift * jnp.eye(count, dtype=dtype))

    def formula(residual: Vector) -> Vector:
        flat = vectors.ravel(residual)
        weights = jax.scipy.linalg.cho_solve(factor, full(x, flat))
        # A preconditioner's scale does not matter, and 1/δ could leave the range of the dtype.
        return vectors.unravel(flat - full(weights, x), residual)

    return lambda g: conjugate_gradient(product, g, max_iterations, formula)


def rows(row_for: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
    """The matrix of `row_for` each unit vector shaped `like`."""
    positions = jnp.arange(len(like))
    # Equal bands, so that there is no shorter last one to compile as well.
    bands = math.ceil(len(like) / ROWS_AT_ONCE)
    band = math.ceil(len(like) / bands)

    def one(index: jax.Array) -> jax.Array:
        return row_for(jnp.where(positions == index, 1, jnp.zeros_like(like)))

    return jax.lax.map(one, jnp.arange(bands * band), batch_size=band)[: len(like)]


# Above this side, a TPU's `eigh` is a divide-and-conquer that takes minutes to compile.
_LARGEST_QUICK_EIGH = 256


def solve_indefinite(matrix: jax.Array, target: jax.Array, noise: float) -> jax.Array:
    """|M|⁻¹ target, without the eigenvalues under `noise` times the largest.

    That is the solution of least norm, where M is singular.
    """
    if len(matrix) <= _LARGEST_QUICK_EIGH:
        return by_eigenvalues(matrix, target, noise)
    return jax.lax.platform_dependent(
        tpu=lambda: by_sign(matrix, target, noise),
        default=lambda: by_eigenvalues(matrix, target, noise),
    )


def by_eigenvalues(matrix: jax.Array, target: jax.Array, noise: float) -> jax.Array:
    """`solve_indefinite`, from the eigenvectors."""
    values, basis = jnp.linalg.eigh(matrix)
    sizes = jnp.abs(values)
    sizes = jnp.where(sizes > noise * jnp.max(sizes, initial=0), sizes, 0)
    return full(basis, elementwise.divide(full(target, basis), sizes))


def by_sign(matrix: jax.Array, target: jax.Array, noise: float) -> jax.Array:
    """`solve_indefinite` by two short loops of products. The cut is in the Frobenius norm.

    With S the sign of M, |M| is SM, and the sign of |M| less the cut tells which directions stay.
    """
    size = elementwise.rms(matrix) * len(matrix)
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    unit = elementwise.divide((matrix + matrix.T) / 2, size)
    # Each round multiplies a small eigenvalue by 1.5. These lift a hundredth of the cut to 1.
    rounds = math.ceil(math.log(100 / noise, 1.5)) + 6

    def sign(x: jax.Array) -> jax.Array:
        def advance(_: int, x: jax.Array) -> jax.Array:
            x = 1.5 * x - 0.5 * full(x, full(x, x))
            return (x + x.T) / 2

        return jax.lax.fori_loop(0, rounds, advance, x)

    absolute = full(sign(unit), unit)
    kept = (eye + sign(absolute - noise * eye)) / 2
    factor = jax.scipy.linalg.cho_factor((absolute + absolute.T) / 2 + (eye - kept))
    return elementwise.divide(
        full(kept, jax.scipy.linalg.cho_solve(factor, full(kept, target))), size
    )
