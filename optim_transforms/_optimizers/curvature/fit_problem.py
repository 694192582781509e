"""A fit as a function of one flat vector within a box, and the derivatives of that function.

Finite differences stand in wherever automatic differentiation gives no finite answer.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optim_transforms._numerics.elementwise import divide
from optim_transforms._optimizers.curvature import jacobian, solvers
from optim_transforms._optimizers.curvature.jacobian import Linear

Function: TypeAlias = Callable[[jax.Array], jax.Array]

# J is formed for up to this many parameters, unless it would take more memory than both this many
# entries and the band of products that any other solver needs.
_MOST_COLUMNS = 1024
_MOST_ENTRIES = 2**28


class Problem(NamedTuple):
    """Minimize ½‖`residuals`(x)‖² between `lower` and `upper`.

    Attributes:
        is_bounded: False if the box is known to be the whole space.
        eps: The precision of the residuals, which may be coarser than that of x.
    """

    residuals: Function
    lower: jax.Array
    upper: jax.Array
    is_bounded: bool
    eps: float

    def loss(self, x: jax.Array) -> jax.Array:
        """½‖r‖²."""
        return jnp.sum(self.residuals(x) ** 2) / 2

    def clip(self, x: jax.Array) -> jax.Array:
        """The nearest point of the box."""
        return jnp.clip(x, self.lower, self.upper) if self.is_bounded else x

    def is_blocked(self, x: jax.Array, direction: jax.Array) -> jax.Array:
        """For each entry, whether it is at a bound that `direction` points through."""
        return ((x <= self.lower) & (direction < 0)) | ((x >= self.upper) & (direction > 0))

    def linearize(self, x: jax.Array) -> Linear:
        """The residuals and J by automatic differentiation. J is formed unless it is too large."""
        is_narrow = len(x) <= _MOST_COLUMNS
        linear, _ = jacobian.linearize(lambda v: [self.residuals(*v)], [x], is_dense=is_narrow)
        is_small = len(x) <= solvers.ROWS_AT_ONCE or len(x) * len(*linear.outputs) <= _MOST_ENTRIES
        return jacobian.formed(linear, [x]) if is_narrow and is_small else linear

    def mended(self, columns: jax.Array, x: jax.Array, sizes: jax.Array) -> jax.Array:
        """Jᵀ, with differences for its entries that are not finite.

        Zeros would not do: one 0·∞, as from a dose of 0, spoils a residual's every derivative.
        """
        is_finite = jnp.isfinite(columns)

        def mend(x: jax.Array) -> jax.Array:
            rough = self.differences(self.residuals, x, self.spans(columns, x, sizes))
            return jnp.where(is_finite, columns, rough)

        return solvers.unless(jnp.all(is_finite), columns, mend, x)

    def spans(self, columns: jax.Array, x: jax.Array, sizes: jax.Array) -> jax.Array:
        """For each entry, the size of which a step for `differences` should be a share.

        That is its own, unless it is so near 0 that the other entries' terms would round the step
        away, as for a small baseline.
        """
        slopes = jnp.where(jnp.isfinite(columns), jnp.abs(columns), 0)
        largest_term = jnp.max(jnp.abs(x)[:, None] * slopes)
        visible = self.eps ** (1 / 6) * divide(largest_term, jnp.max(slopes, 1))
        own = jnp.where(x != 0, jnp.abs(x), jnp.where(sizes > 0, sizes, 1))
        return jax.lax.stop_gradient(jnp.maximum(own, visible))

    def differences(self, function: Function, x: jax.Array, spans: jax.Array) -> jax.Array:
        """A row of derivatives for each entry, from two steps towards its farther bound."""
        here = jax.lax.stop_gradient(x)
        above = self.upper - here
        below = here - self.lower
        length = jnp.minimum(self.eps ** (1 / 3) * spans, jnp.maximum(above, below) / 2)
        steps = jax.lax.stop_gradient(jnp.where(above >= below, length, -length))
        multiples = jnp.arange(3, dtype=x.dtype)

        def row(unit: jax.Array) -> jax.Array:
            points = x[None] + jnp.outer(multiples, unit * steps)
            # A clip would halve the derivative at a bound.
            points += jax.lax.stop_gradient(jax.vmap(self.clip)(points) - points)
            start, near, far = jax.vmap(function)(points)
            return divide(4 * (near - start) - (far - start), 2 * jnp.vdot(unit, steps))

        return solvers.rows(row, x)

    def second_derivatives(
        self, x: jax.Array, units: jax.Array, weights: jax.Array, unit: jax.Array
    ) -> Linear | None:
        """Σ wᵢ∇²rᵢ/`unit`, with x measured in `units`; `None` if JAX cannot take it."""

        def weighted(step: jax.Array) -> jax.Array:
            return jnp.vdot(weights, self.residuals(x + step * units) / unit)

        origin = [jnp.zeros_like(x)]
        try:
            return jacobian.linearize(lambda v: [jax.grad(weighted)(*v)], origin, is_dense=False)[0]
        except (ValueError, TypeError, NotImplementedError):
            # JAX has no other way to tell of a `while_loop`, a callback or a `custom_vjp`.
            return None

    def gradient(self, x: jax.Array) -> jax.Array:
        """Jᵀr, by automatic differentiation."""
        linear = self.linearize(x)
        return linear.pull(linear.outputs)[0]

    def scatter(self, x: jax.Array, step: jax.Array) -> jax.Array:
        """The rounding of each residual, as measured at points that are about `step` apart.

        It shows what J cannot, such as a large constant that the model adds and takes away.
        """
        longest = self.eps**0.5 * jnp.abs(x)
        step = jnp.clip(step, -longest, longest)
        end = x + 12 * step
        step = jnp.where(self.clip(end) == end, step, 0)
        points = x[None] + jnp.outer(jnp.arange(12, dtype=x.dtype), step)
        values = jax.vmap(self.residuals)(jax.vmap(self.clip)(points))
        # Third differences cancel what is smooth. A jump in the model shows in only one half.
        bumps = jnp.abs(jnp.diff(values.reshape(2, 6, -1), 3, axis=1))
        scatter = jnp.min(jnp.max(bumps, 1), 0) / 2
        return jnp.where(jnp.isfinite(scatter), scatter, 0)
