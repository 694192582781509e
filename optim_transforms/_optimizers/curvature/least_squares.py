"""A whole fit in one call: damped Gauss-Newton steps within bounds, until none of them helps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.types import PyTree
from optim_transforms._engine import leaves, protocol
from optim_transforms._optimizers.curvature import fit_step, operators, vectors
from optim_transforms._optimizers.curvature.bounds import like_params
from optim_transforms._optimizers.curvature.scaled_problem import ScaledProblem
from optim_transforms._optimizers.curvature.system import Model, Subspace


class Fit(NamedTuple):
    """The result of `least_squares`.

    Attributes:
        params: The best parameters that were found.
        loss: Half the sum of their squared residuals.
        steps: The number of steps that were tried, the rejected ones included.
        converged: Whether `params` is stationary within the bounds, to the precision of its dtype.
    """

    params: PyTree
    loss: jax.Array
    steps: jax.Array
    converged: jax.Array


def least_squares(
    residuals: Model,
    params: PyTree,
    batch: Any = None,
    *,
    bounds: tuple[Any, Any] | None = None,
    max_steps: int = 1000,
) -> Fit:
    """Minimizes half the sum of squared residuals, by Levenberg and Marquardt's method.

    It takes the derivatives itself, and stops when no step can lower the loss by more than its
    rounding. The units of the parameters and of the residuals do not matter. It works under `jit`
    and `vmap`. Jit it if you call it more than once, since each plain call compiles.

    Args:
        residuals: `residuals(params, batch)` returns an array, or a tree of arrays.
        params: The start: a tree of floating-point values. They are fitted, and returned, in the
            widest of their dtypes, and in at least float32.
        batch: The data, which is passed on to `residuals`.
        bounds: `(lower, upper)`, each a number or a tree like `params`, with infinities for no
            bound. `residuals` is never called outside them, and a start that is outside moves to
            the nearest bound.
        max_steps: The most steps to try.

    Examples:
        A line through y = 3x + 1, whose slope may be at most 2:

        >>> def residuals(w, x):
        ...     return w["slope"] * x + w["level"] - (3 * x + 1)
        >>> start, upper = {"slope": 0.0, "level": 0.0}, {"slope": 2.0, "level": jnp.inf}
        >>> fit = ot.least_squares(residuals, start, jnp.linspace(0, 1, 9), bounds=(0, upper))
        >>> print(f"{fit.params['slope']:.4f} {fit.params['level']:.4f} {fit.converged}")
        2.0000 1.5000 True
    """
    checks.function("residuals", residuals, "of (params, batch)")
    checks.step("max_steps", max_steps, least=0, traceable=True)
    params, batch = _widened(protocol.read_refs(params)), dtypes.widen_half(batch)
    space = Subspace(leaves.map_floating(lambda leaf: leaf, params))
    most = jnp.asarray(max_steps, jnp.int32)
    start, precisions = space.take(params), [space.dtype]

    def tree(x: jax.Array) -> PyTree:
        return space.put(vectors.unravel(x, start), params)

    def function(x: jax.Array) -> jax.Array:
        values = residuals(tree(x), batch)
        flat = vectors.ravel(operators.as_residuals(values, space.dtype))
        if not flat.size:
            raise ValueError("residuals must return at least one number, but its arrays are empty.")
        precisions.extend(map(dtypes.dtype_of, jax.tree.leaves(values)))
        return flat

    x, box = vectors.ravel(start), None
    if bounds is not None:
        lower, upper = (vectors.ravel(space.take(side)) for side in like_params(bounds, params))
        x, box = jnp.clip(x, lower, upper), (lower, upper)

    def advance(search: fit_step.Search) -> fit_step.Search:
        problem = ScaledProblem(function, search.x, search.sizes)
        eps = max(float(jnp.finfo(dtype).eps) for dtype in precisions)
        return fit_step.advance(search, problem, function, box, eps)

    # A GPU or TPU would multiply in TF32 or bfloat16, whose errors the solve amplifies.
    with jax.default_matmul_precision("highest"):
        last = jax.lax.while_loop(
            lambda s: ~s.is_done & (s.steps < most), advance, fit_step.start_at(x)
        )
        loss = jnp.sum(function(last.x) ** 2) / 2
    is_inside = True if box is None else jnp.all(box[0] <= box[1])
    converged = last.is_done & last.is_solved & last.is_stationary & is_inside
    return Fit(tree(last.x), loss, last.steps, converged)


def _widened(params: PyTree) -> PyTree:
    named = paths.named_leaves(params)
    for name, leaf in named.items():
        if not dtypes.is_floating(leaf) and (isinstance(leaf, int) or hasattr(leaf, "shape")):
            raise ValueError(
                f"{paths.label(name)} is not floating point, so it cannot be fitted. Write its "
                "start as a float, or pass it in batch if it is a constant."
            )
    arrays = {name: leaf for name, leaf in named.items() if dtypes.is_floating(leaf)}
    if not sum(map(jnp.size, arrays.values())):
        raise ValueError(f"params holds no value to fit, got {params!r}")
    dtype = dtypes.scalar_dtype(arrays)
    wide = {
        n: jnp.asarray(x, dtypes.wider(dtype, dtypes.working_dtype(x))) for n, x in arrays.items()
    }
    return paths.replace_leaves(params, wide)
