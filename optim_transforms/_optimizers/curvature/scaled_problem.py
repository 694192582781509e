"""A fit's linear model at one point, in units that do not depend on the user's.

The residuals are measured in their largest, and each parameter by the size of its column of J. So
no square leaves the range of the dtype, and one damping suits every parameter.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from optim_transforms import _xla
from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import operators, solvers
from optim_transforms._optimizers.curvature.jacobian import Linear

_PROBES, _CG_ITERATIONS, _SOLVED = 8, 200, 0.01

# A parameter that hardly matters just now would leap to where it never matters again. So a move of
# this share of its size is damped at least like one that could cancel all the residuals.
_BOLD_MOVE = 0.25


class ScaledProblem:
    """The residuals r and their Jacobian J at a flat vector x, which has been as large as `sizes`.

    Attributes:
        unit: The largest residual, or 1 if all are 0.
        residuals: r/`unit`.
        norms: Those of the columns of J.
        sensitivity: |J||x|/`unit`, by which a relative change of 1 in x can move each residual.
        scales: For each parameter, the change in the residuals that counts as a change of 1.
    """

    def __init__(
        self,
        function: Callable[[jax.Array], jax.Array],
        x: jax.Array,
        sizes: jax.Array,
    ) -> None:
        self._x = x
        self._linear = operators.linear_residuals(lambda point: [function(*point)], [x], "auto")
        (values,), info = self._linear.outputs, jnp.finfo(x.dtype)
        self.unit = jnp.where((peak := jnp.max(jnp.abs(values))) == 0, 1, peak)
        self.residuals = values / self.unit
        self.norms, sensitivity = _magnitudes(self._linear, jnp.abs(x) + info.tiny / info.eps)
        self.sensitivity = sensitivity / self.unit
        self.scales, self._columns = self.norms, None
        if self._linear.columns is not None:
            least = divide(_norm(values), _BOLD_MOVE * sizes)
            self.scales = jnp.clip(least, self.norms, jnp.minimum(self.norms / info.eps, info.max))
            self._columns = divide(self._linear.columns, self.scales[:, None])
        self.gradient = self.pull(self.residuals)

    def push(self, step: jax.Array) -> jax.Array:
        """The product with the scaled J."""
        if self._columns is not None:
            return jnp.sum(step[:, None] * self._columns, 0)
        return self._linear.push([divide(step, self.scales)])[0]

    def pull(self, weights: jax.Array) -> jax.Array:
        """The product with its transpose."""
        if self._columns is not None:
            return jnp.sum(self._columns * weights[None], 1)
        return divide(self._linear.pull([weights])[0], self.scales)

    def to_params(self, step: jax.Array) -> jax.Array:
        """A scaled step, in the units of x."""
        return step * divide(self.unit, self.scales)

    def from_params(self, change: jax.Array) -> jax.Array:
        """Undoes `to_params`."""
        return change * self.scales / self.unit

    def solve(
        self, target: jax.Array, is_free: jax.Array, damping: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """(JᵀJ + δI)⁻¹`target` among the free entries, and whether the solver got there."""

        def free(v: jax.Array) -> jax.Array:
            return jnp.where(is_free, v, 0)

        if self._columns is not None:
            # With columns of length 1, no solver can take a small one for a singular direction.
            by = free(jax.lax.rsqrt(divide(self.norms, self.scales) ** 2 + damping))
            ridge = jnp.where(is_free, damping * by**2, 1)
            return by * _dense(by[:, None] * self._columns, ridge, by * target), jnp.array(True)
        products = lambda v: [self.push(free(*v))], lambda z: [free(self.pull(*z))]
        curvature = operators.gram(Linear([self.residuals], *products))
        solver = operators.pick_solver("auto", curvature, [self._x], damping, _CG_ITERATIONS)
        solution = solvers.solve(solver, solvers.damped(curvature.times, damping), [free(target)])
        return free(*solution.direction), solution.relative_residual < _SOLVED

    def sum_for_each_parameter(self, values: jax.Array) -> jax.Array:
        """Sums a value of each residual over those that depend on the parameter, or else all."""
        depends = True if self._columns is None else self._columns != 0
        return jnp.sum(jnp.where(depends, values[None], 0), 1)


def _dense(columns: jax.Array, ridge: jax.Array, target: jax.Array) -> jax.Array:
    """(JᵀJ + diag(`ridge`))⁻¹`target`. Cholesky is quick, but loses the floor of a long valley."""
    factor = jax.scipy.linalg.cho_factor(columns @ columns.T + jnp.diag(ridge))
    quick = jax.scipy.linalg.cho_solve(factor, target)
    is_safe = jnp.min(ridge) > 1000 * jnp.finfo(ridge.dtype).eps

    def carefully(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        damped = _xla.after(carry[0], jnp.vstack([columns.T, jnp.diag(jnp.sqrt(ridge))]))
        return jnp.ones_like(carry[0]), solvers.by_singular_values(damped, target)

    # A loop that runs at most once. Under `vmap`, a `cond` would always run both branches.
    is_done = (is_safe & jnp.all(jnp.isfinite(quick))) | ~jnp.all(jnp.isfinite(columns))
    return jax.lax.while_loop(lambda carry: ~carry[0], carefully, (is_done, quick))[1]


def _magnitudes(linear: Linear, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The norms of the columns of J, and |J|`sizes`. Without the matrix, they are estimates."""
    if linear.columns is not None:
        return _norm(linear.columns), jnp.sum(sizes[:, None] * jnp.abs(linear.columns), 0)

    def estimate(product: solvers.Product, like: jax.Array) -> jax.Array:
        noise = jax.random.normal(jax.random.key(0), (_PROBES, len(like)), like.dtype)
        return _norm(jax.vmap(lambda z: product([z * like])[0], out_axes=1)(noise)) / _PROBES**0.5

    return estimate(linear.pull, jnp.ones_like(*linear.outputs)), estimate(linear.push, sizes)


def _norm(array: jax.Array) -> jax.Array:
    """Along the last axis, at any scale."""
    peak = jnp.max(jnp.abs(array), -1, keepdims=True)
    return peak[..., 0] * jnp.linalg.norm(divide(array, peak), axis=-1)
