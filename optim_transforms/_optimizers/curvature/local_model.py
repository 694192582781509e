"""What a fit's derivatives say at one point, in units that do not depend on the user's.

The residuals are measured in their largest, and each parameter by the size of its column of J. So
no square leaves the range of the dtype, and one damping suits every parameter. Steps come and go
in the user's units.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import operators, solvers
from optim_transforms._optimizers.curvature.fit_problem import Function, Problem
from optim_transforms._optimizers.curvature.jacobian import Linear

_PROBES = 8
_STEP_ITERATIONS = 200
_NEWTON_ITERATIONS = 1000
# A parameter that hardly matters just now would leap to where it never matters again. So a move of
# this share of its size is damped at least like one that could cancel all the residuals.
_BOLD_MOVE = 0.25


class Quadratic(NamedTuple):
    """The loss to second order, among the free entries.

    Attributes:
        newton: Newton's step, with each curvature made positive. It leaves out the directions whose
            slope is lost in rounding.
        promise: The fall that it predicts; the whole loss if its system could not be solved.
        gauss_newton: The undamped step for JᵀJ, with no direction left out. Only a trial can tell
            whether it is more than rounding.
        downhill: The step along the most negative curvature that would cancel the loss; or zeros.
        hope: The larger fall that those two predict.
    """

    newton: jax.Array
    promise: jax.Array
    gauss_newton: jax.Array
    downhill: jax.Array
    hope: jax.Array


class Hessian(NamedTuple):
    """JᵀJ + Σ wᵢ∇²rᵢ. Both functions take the mask of the free entries first.

    Attributes:
        quadratic: Gives the model of the loss.
        solve: Gives H⁺ times a vector, in the user's units.
    """

    quadratic: Callable[[jax.Array], Quadratic]
    solve: Callable[[jax.Array, jax.Array], jax.Array]


class LocalModel(abc.ABC):
    """The residuals r and their Jacobian J at x, whose entries have been as large as `sizes`.

    Attributes:
        unit: The largest residual, or 1 if all are 0.
        residuals: r/`unit`.
        loss: Half the sum of their squares.
        norms: Those of the columns of J.
        scales: For each parameter, the change in the residuals that counts as a change of 1.
        gradient: That of `loss`, in the scaled parameters.
    """

    norms: jax.Array
    scales: jax.Array
    gradient: jax.Array

    def __init__(self, problem: Problem, x: jax.Array, sizes: jax.Array, values: jax.Array) -> None:
        self.problem = problem
        self.x = x
        self.sizes = sizes
        peak = jnp.max(jnp.abs(values))
        self.unit = jnp.where(peak == 0, 1, peak)
        self.residuals = values / self.unit
        self.loss = jnp.sum(self.residuals**2) / 2

    @abc.abstractmethod
    def push(self, step: jax.Array) -> jax.Array:
        """The product with the scaled J."""

    @abc.abstractmethod
    def pull(self, weights: jax.Array) -> jax.Array:
        """The product with its transpose."""

    @abc.abstractmethod
    def solve(self, target: jax.Array, is_free: jax.Array, damping: jax.Array) -> jax.Array:
        """(JᵀJ + δI)⁻¹`target` among the free entries, scaled."""

    @abc.abstractmethod
    def hessian(self, weights: jax.Array) -> Hessian:
        """The Hessian of the loss, where the scaled residuals are `weights`."""

    @abc.abstractmethod
    def can_go_on_from(self, goal: jax.Array) -> jax.Array:
        """Whether this kind of model would have a finite J at `goal`."""

    @abc.abstractmethod
    def _spread(self, changes: jax.Array) -> jax.Array:
        """How far each residual moves when the parameters make `changes` of random signs."""

    def rounding(self, x: jax.Array) -> jax.Array:
        """How far each scaled residual moves when each entry of `x` moves in its last place."""
        info = jnp.finfo(x.dtype)
        return self.problem.eps * self._spread(jnp.abs(x) + info.tiny / info.eps) / self.unit

    def noise(self, rounding: jax.Array, where: jax.Array | bool = True) -> jax.Array:
        """How far that `rounding` can move the part of the loss that `where` picks."""
        residuals = jnp.where(where, self.residuals, 0)
        rounding = jnp.where(where, rounding, 0)
        squares = self.problem.eps * jnp.sum(residuals**2) + jnp.sum(rounding**2) / 2
        return squares + jnp.linalg.norm(residuals * rounding)

    def to_params(self, step: jax.Array) -> jax.Array:
        """A scaled step, in the user's units."""
        return step * divide(self.unit, self.scales)

    def from_params(self, change: jax.Array) -> jax.Array:
        """Undoes `to_params`."""
        return change * self.scales / self.unit

    @property
    def _units(self) -> jax.Array:
        """The change of each parameter that moves the residuals by 1, or else a vast one."""
        longest = jnp.maximum(self.sizes, 1) / self.problem.eps
        return jnp.minimum(self.unit / self.norms, longest)

    def _downhill(self, direction: jax.Array, slope: jax.Array, curvature: jax.Array) -> jax.Array:
        length = jnp.sqrt(divide(2 * self.loss, jnp.maximum(-curvature, 0)))
        return direction * jnp.where(slope > 0, -length, length)


def model_at(problem: Problem, x: jax.Array, sizes: jax.Array) -> LocalModel:
    """The model that suits the size of `problem`."""
    linear = problem.linearize(x)
    if linear.columns is None:
        return _ByProducts(problem, x, sizes, linear)
    return _ByMatrix(problem, x, sizes, linear.outputs[0], problem.mended(linear.columns, x, sizes))


class _ByMatrix(LocalModel):
    """With the matrix J at hand."""

    def __init__(
        self,
        problem: Problem,
        x: jax.Array,
        sizes: jax.Array,
        values: jax.Array,
        columns: jax.Array,
    ) -> None:
        super().__init__(problem, x, sizes, values)
        info = jnp.finfo(x.dtype)
        self._columns = columns
        self.norms = norm(columns)
        cautious = divide(norm(values), _BOLD_MOVE * sizes)
        self.scales = jnp.clip(cautious, self.norms, jnp.minimum(self.norms / info.eps, info.max))
        self._scaled = divide(columns, self.scales[:, None])
        self.gradient = self.pull(self.residuals)

    def push(self, step: jax.Array) -> jax.Array:
        return jnp.sum(step[:, None] * self._scaled, 0)

    def pull(self, weights: jax.Array) -> jax.Array:
        return jnp.sum(self._scaled * weights[None], 1)

    def can_go_on_from(self, goal: jax.Array) -> jax.Array:
        return jnp.array(True)

    def _spread(self, changes: jax.Array) -> jax.Array:
        moves = changes[:, None] * self._columns / self.unit
        return self.unit * jnp.linalg.norm(moves, axis=0)

    def solve(self, target: jax.Array, is_free: jax.Array, damping: jax.Array) -> jax.Array:
        # With columns of length 1, no solver can take a small one for a singular direction.
        by = jnp.where(is_free, jax.lax.rsqrt(divide(self.norms, self.scales) ** 2 + damping), 0)
        columns = by[:, None] * self._scaled
        ridge = jnp.where(is_free, damping * by**2, 1)

        def carefully(columns: jax.Array) -> jax.Array:
            damped = jnp.vstack([columns.T, jnp.diag(jnp.sqrt(ridge))])
            return solvers.by_singular_values(damped, by * target)

        # Cholesky is quick, but loses the floor of a long valley.
        factor = jax.scipy.linalg.cho_factor(columns @ columns.T + jnp.diag(ridge))
        quick = jax.scipy.linalg.cho_solve(factor, by * target)
        is_damped = jnp.min(ridge) > 1000 * jnp.finfo(ridge.dtype).eps
        is_hopeless = ~jnp.all(jnp.isfinite(columns))
        is_final = (is_damped & jnp.all(jnp.isfinite(quick))) | is_hopeless
        return by * solvers.unless(is_final, quick, carefully, columns)

    def hessian(self, weights: jax.Array) -> Hessian:
        columns = self._columns * (self._units / self.unit)[:, None]
        second = self._second_order_term(weights)
        # Where a column vanishes, as for x² + 5, the second derivatives set the parameter's unit.
        size = jnp.maximum(norm(columns), jnp.sqrt(jnp.abs(jnp.diag(second))))
        size = jnp.where(size > 0, size, 1)
        coupling = jnp.max(jnp.abs(second) / size[:, None] / size[None], 1)
        size *= jnp.sqrt(jnp.maximum(coupling, 1))
        columns = columns / size[:, None]
        second = second / size[:, None] / size[None]
        units = self._units / size
        gradient = jnp.sum(columns * self.residuals[None], 1)

        def sure_slopes(directions: jax.Array, residuals: jax.Array) -> jax.Array:
            terms = columns * residuals[None]
            least = self.problem.eps * jnp.max(jnp.sum(jnp.abs(terms), 1))
            slopes = directions @ jnp.sum(terms, 1)
            return jnp.where(jnp.abs(slopes) > least * norm(directions), slopes, 0)

        def quadratic(is_free: jax.Array) -> Quadratic:
            modes = _modes(columns, second, is_free, self.problem.eps)
            slopes = sure_slopes(modes.directions, self.residuals)
            # The part of the residuals that those slopes would remove can hide a gentler one.
            sure_step = -(slopes / modes.stiffness) @ modes.directions
            left = self.residuals + sure_step @ columns
            slopes = jnp.where(slopes == 0, sure_slopes(modes.directions, left), slopes)
            lengths = -slopes / modes.stiffness
            reach = divide(modes.singular_vectors @ gradient, modes.singular_values)
            gauss_newton = -divide(reach, modes.singular_values) @ modes.singular_vectors
            lowest = modes.curvatures[0]
            return Quadratic(
                newton=units * (lengths @ modes.directions),
                promise=jnp.minimum(-jnp.vdot(slopes, lengths) / 2, self.loss),
                gauss_newton=units * gauss_newton,
                downhill=self._downhill(units * modes.directions[0], slopes[0], lowest),
                hope=jnp.where(lowest < 0, self.loss, jnp.fmin(jnp.sum(reach**2) / 2, self.loss)),
            )

        def solve(is_free: jax.Array, target: jax.Array) -> jax.Array:
            modes = _modes(columns, second, is_free, self.problem.eps)
            is_flat = modes.stiffness <= (8 * self.problem.eps * norm(modes.directions)) ** 2
            by = units / self.unit
            lengths = jnp.where(is_flat, 0, modes.directions @ (by * target) / modes.stiffness)
            return by * (lengths @ modes.directions)

        return Hessian(quadratic, solve)

    def _second_order_term(self, weights: jax.Array) -> jax.Array:
        """Σ wᵢ∇²rᵢ in `_units`. It is 0 where not even differences give it."""
        problem = self.problem
        units = self._units

        def weighted_slopes(x: jax.Array) -> jax.Array:
            columns = problem.linearize(x).columns
            assert columns is not None
            return problem.mended(columns, x, self.sizes) @ weights * (units / self.unit)

        def by_differences(x: jax.Array) -> jax.Array:
            spans = problem.spans(self._columns, x, self.sizes)
            return problem.differences(weighted_slopes, x, spans) * units[:, None]

        products = problem.second_derivatives(self.x, units, weights, self.unit)
        if products is None:
            term = by_differences(self.x)
        else:
            term = solvers.formed(products.push, [self.x])
            term = solvers.unless(jnp.all(jnp.isfinite(term)), term, by_differences, self.x)
        term = (term + term.T) / 2
        return jnp.where(jnp.isfinite(term), term, 0)


class _Modes(NamedTuple):
    """Rows of `directions` in which a Hessian is diagonal, by rising curvature; and J's own.

    Attributes:
        stiffness: The sizes of the `curvatures`, raised to their rounding.
    """

    directions: jax.Array
    curvatures: jax.Array
    stiffness: jax.Array
    singular_vectors: jax.Array
    singular_values: jax.Array


def _modes(columns: jax.Array, second: jax.Array, is_free: jax.Array, eps: float) -> _Modes:
    """Diagonalizes JᵀJ + `second` without forming JᵀJ, which would lose the floor of a valley."""
    held = jnp.diag((~is_free).astype(columns.dtype))
    values, basis = solvers.singular_pairs(
        jnp.vstack([jnp.where(is_free[None], columns.T, 0), held])
    )
    basis = jnp.where(is_free[None], basis, 0)
    rotated = basis @ second @ basis.T
    # In these units no entry is above 1, and a weak direction keeps its digits.
    sizes = jnp.sqrt(values**2 + norm(rotated) + eps**2)
    balanced = (jnp.diag(values**2) + rotated) / sizes[:, None] / sizes[None]
    curvatures, mixtures = jnp.linalg.eigh(balanced)
    return _Modes(
        directions=mixtures.T @ (basis / sizes[:, None]),
        curvatures=curvatures,
        stiffness=jnp.maximum(jnp.abs(curvatures), eps),
        singular_vectors=basis,
        singular_values=jnp.maximum(values, eps / 4),
    )


class _ByProducts(LocalModel):
    """With products alone. Norms are estimates from random probes."""

    def __init__(self, problem: Problem, x: jax.Array, sizes: jax.Array, linear: Linear) -> None:
        super().__init__(problem, x, sizes, *linear.outputs)
        self._linear = linear
        self.norms = _row_norms(lambda z: linear.pull([z])[0], self.residuals)
        self.scales = self.norms
        self.gradient = self.pull(self.residuals)

    def push(self, step: jax.Array) -> jax.Array:
        return self._linear.push([divide(step, self.scales)])[0]

    def pull(self, weights: jax.Array) -> jax.Array:
        return divide(self._linear.pull([weights])[0], self.scales)

    def can_go_on_from(self, goal: jax.Array) -> jax.Array:
        (slopes,) = self.problem.linearize(goal).pull([self.residuals])
        return jnp.all(jnp.isfinite(slopes))

    def _spread(self, changes: jax.Array) -> jax.Array:
        return _row_norms(lambda z: self._linear.push([z * changes])[0], changes)

    def solve(self, target: jax.Array, is_free: jax.Array, damping: jax.Array) -> jax.Array:
        def free(v: jax.Array) -> jax.Array:
            return jnp.where(is_free, v, 0)

        linear = Linear(
            outputs=[self.residuals],
            push=lambda v: [self.push(free(*v))],
            pull=lambda z: [free(self.pull(*z))],
        )
        curvature = operators.gram(linear)
        solver = operators.pick_solver("auto", curvature, [self.x], damping, _STEP_ITERATIONS)
        solution = solvers.solve(solver, solvers.damped(curvature.times, damping), [free(target)])
        return free(*solution.direction)

    def hessian(self, weights: jax.Array) -> Hessian:
        products = self.problem.second_derivatives(self.x, self._units, weights, self.unit)

        def second(v: jax.Array) -> jax.Array:
            term = jnp.zeros_like(v) if products is None else products.push([v])[0]
            return jnp.where(jnp.isfinite(term), term, 0)

        # Where a column vanishes, as for x² + 5, the second derivatives set the parameter's unit.
        size = jnp.sqrt((self.norms * self._units / self.unit) ** 2 + _row_norms(second, self.x))
        by = divide(self._units / self.unit, size)

        def among(is_free: jax.Array) -> solvers.Product:
            def times(vector: list[jax.Array]) -> list[jax.Array]:
                v = jnp.where(is_free, vector[0], 0)
                (first,) = self._linear.pull(self._linear.push([by * v]))
                return [jnp.where(is_free, by * first + divide(second(divide(v, size)), size), 0)]

            return times

        def inverse(is_free: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The solution, and the norm of what it leaves of `target`."""
            times = among(is_free)
            target = jnp.where(is_free, target, 0)
            peak = jnp.max(jnp.abs(target))
            (v,), _ = solvers.conjugate_gradient(times, [divide(target, peak)], _NEWTON_ITERATIONS)
            return peak * v, norm(times([peak * v])[0] - target)

        def quadratic(is_free: jax.Array) -> Quadratic:
            gradient = by * self._linear.pull([self.residuals])[0]
            step, left = inverse(is_free, -gradient)
            # Any more than the gradient's rounding could be the slope of a long valley.
            is_solved = left <= 2 * self.problem.eps * norm(self.residuals)
            probe = jax.random.normal(jax.random.key(1), step.shape, step.dtype)
            (lowest,) = solvers.least_curved(
                among(is_free), [jnp.where(is_free, probe, 0)], _STEP_ITERATIONS
            )
            curvature = jnp.vdot(lowest, among(is_free)([lowest])[0])
            units = by * self.unit
            return Quadratic(
                newton=units * step,
                promise=jnp.where(
                    is_solved, jnp.minimum(-jnp.vdot(gradient, step) / 2, self.loss), self.loss
                ),
                gauss_newton=jnp.zeros_like(step),
                downhill=self._downhill(units * lowest, jnp.vdot(gradient, lowest), curvature),
                hope=jnp.where(curvature < 0, self.loss, 0),
            )

        def solve(is_free: jax.Array, target: jax.Array) -> jax.Array:
            target = jnp.where(is_free, by * target, 0)
            v, left = inverse(is_free, target)
            return jnp.where(left <= self.problem.eps**0.5 * norm(target), by * v, jnp.nan)

        return Hessian(quadratic, solve)


def _row_norms(product: Function, like: jax.Array) -> jax.Array:
    """Estimates them for the matrix whose `product` takes vectors `like` this one."""
    probes = jax.random.normal(jax.random.key(0), (_PROBES, len(like)), like.dtype)
    return norm(jax.vmap(product, out_axes=1)(probes)) / _PROBES**0.5


def norm(array: jax.Array) -> jax.Array:
    """Along the last axis, at any scale."""
    peak = jnp.max(jnp.abs(array), -1, keepdims=True)
    return peak[..., 0] * jnp.linalg.norm(divide(array, peak), axis=-1)
