"""A whole fit in one call: its arguments, its bounds, and its derivatives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.custom_derivatives import SymbolicZero

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.types import Batch, PyTree
from optim_transforms._engine import protocol
from optim_transforms._optimizers.curvature import fit_search, operators, vectors
from optim_transforms._optimizers.curvature.fit_problem import Problem
from optim_transforms._optimizers.curvature.local_model import model_at
from optim_transforms._optimizers.curvature.system import Model, Subspace

# The lower bound, the upper bound, and each array that the residuals read besides the parameters.
_Inputs: TypeAlias = list[jax.Array]


class Fit(NamedTuple):
    """The result of `least_squares`.

    Attributes:
        params: The best parameters that were found.
        loss: Half the sum of their squared residuals.
        steps: The number of steps that were tried, the rejected ones included.
        converged: Whether `params` is a local minimum within the bounds, to its dtype's precision.
    """

    params: PyTree
    loss: jax.Array
    steps: jax.Array
    converged: jax.Array


def least_squares(
    residuals: Model,
    params: PyTree,
    batch: Batch = None,
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    max_steps: int = 1000,
) -> Fit:
    """Minimizes half the sum of squared residuals, by Levenberg and Marquardt's method.

    It takes the derivatives itself, and stops when no step can lower the loss by more than its
    rounding. The units of the parameters and of the residuals do not matter. It works under `jit`,
    `vmap` and `grad`. Jit it if you call it more than once, since each plain call compiles.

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
    params = protocol.read_refs(params)
    fitted = _fitted(params)
    params = paths.replace_leaves(params, paths.named_leaves(fitted))
    batch = dtypes.widen_half(batch)
    space = Subspace(fitted)
    like = space.take(params)

    def tree(x: jax.Array) -> PyTree:
        return space.put(vectors.unravel(x, like), params)

    def flat(x: jax.Array) -> tuple[jax.Array, PyTree]:
        values = residuals(tree(x), batch)
        return vectors.ravel(operators.as_residuals(values, space.dtype)), values

    start = vectors.ravel(like)
    lower = jnp.full_like(start, -jnp.inf)
    upper = jnp.full_like(start, jnp.inf)
    if bounds is not None:
        lower, upper = (
            vectors.ravel(space.take(side)) for side in _bounds_like_params(bounds, params)
        )

    # A GPU or TPU would multiply in TF32 or bfloat16, whose errors the solve amplifies.
    with jax.default_matmul_precision("highest"):
        # Tracing turns all that `residuals` reads, from `batch` or from a closure, into inputs.
        traced, (shape, values) = jax.make_jaxpr(flat, return_shape=True)(start)
        if not shape.size:
            raise ValueError("residuals must return at least one number, but its arrays are empty.")
        eps = max(float(jnp.finfo(each.dtype).eps) for each in jax.tree.leaves((start, values)))

        def problem_of(inputs: _Inputs) -> Problem:
            lower, upper, *constants = inputs
            return Problem(
                residuals=lambda x: jax.core.eval_jaxpr(traced.jaxpr, constants, x)[0],
                lower=lower,
                upper=upper,
                is_bounded=bounds is not None,
                eps=eps,
            )

        inputs = [lower, upper, *traced.consts]
        problem = problem_of(jax.lax.stop_gradient(inputs))
        start = problem.clip(jax.lax.stop_gradient(start))
        answer, steps = fit_search.minimize(problem, start, jnp.asarray(max_steps, jnp.int32))
        x, loss = _at_minimum(problem_of, answer.x, inputs)
    converged = answer.is_minimum & jnp.all(lower <= upper)
    return Fit(params=tree(x), loss=loss, steps=steps, converged=converged)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_minimum(
    problem_of: Callable[[_Inputs], Problem], x: jax.Array, inputs: _Inputs
) -> tuple[jax.Array, jax.Array]:
    """The minimum `x` and its loss, as functions of the problem's `inputs`."""
    return x, problem_of(inputs).loss(x)


@functools.partial(_at_minimum.defjvp, symbolic_zeros=True)
@jax.default_matmul_precision("highest")
def _implicit_derivative(
    problem_of: Callable[[_Inputs], Problem],
    primals: tuple[jax.Array, _Inputs],
    tangents: tuple[jax.Array, _Inputs],
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """An entry at a bound follows the bound. The others move so that their gradient stays 0."""
    inputs = primals[1]
    x, loss = _at_minimum(problem_of, *primals)
    problem = problem_of(inputs)
    is_free = (problem.lower < x) & (x < problem.upper)
    # An input that does not move must stay out of the derivative, where it could give 0·∞.
    moves = {at: d for at, d in enumerate(tangents[1]) if not isinstance(d, SymbolicZero)}

    def problem_with(moved: dict[int, jax.Array]) -> Problem:
        return problem_of([moved.get(at, value) for at, value in enumerate(inputs)])

    def gradient_at(x: jax.Array, moved: dict[int, jax.Array]) -> jax.Array:
        if columns is None:
            return problem_with(moved).gradient(x)
        # The selection of the inputs keeps a NaN out of a derivative in reverse.
        is_finite = jnp.all(jnp.isfinite(columns))
        safe = optax.tree.where(is_finite, (x, moved), jax.lax.stop_gradient((x, moved)))
        exact = problem_with(safe[1]).gradient(safe[0])
        changed = problem_with(moved)
        spans = problem.spans(columns, fixed, jnp.abs(fixed))
        rough = changed.differences(changed.residuals, x, spans) @ changed.residuals(x)
        return jnp.where(is_finite, exact, rough)

    def respond(moved: dict[int, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        changed = problem_with(moved)
        # Of two equal bounds, the one that holds is the one that the loss presses on.
        is_lower = (x <= problem.lower) & ((x < problem.upper) | (gradient > 0))
        held = jnp.where(is_free, x, jnp.where(is_lower, changed.lower, changed.upper))
        return held, gradient_at(held, moved), changed.loss(x)

    def times_hessian(v: jax.Array) -> jax.Array:
        _, product = jax.jvp(lambda x: gradient_at(x, {}), (x,), (jnp.where(is_free, v, 0),))
        return jnp.where(is_free, product, 0)

    fixed = jax.lax.stop_gradient(x)
    model = model_at(problem_of(jax.lax.stop_gradient(inputs)), fixed, jnp.abs(fixed))
    columns = model.problem.linearize(fixed).columns
    gradient = gradient_at(x, {})
    _, (with_bounds, tilt, rise) = jax.jvp(respond, ({at: inputs[at] for at in moves},), (moves,))
    hessian = model.hessian(model.residuals)
    shift = jax.lax.custom_linear_solve(
        times_hessian,
        jnp.where(is_free, -tilt, 0),
        lambda _, target: hessian.solve(is_free, target),
        symmetric=True,
    )
    return (x, loss), (with_bounds + shift, rise + jnp.vdot(gradient, with_bounds))


def _fitted(params: PyTree) -> PyTree:
    """The leaves to fit, in the dtype of the fit, with `None` for the others."""
    candidates = paths.without_statistics(params)
    named = paths.named_leaves(candidates)
    for name, leaf in named.items():
        if not dtypes.is_floating(leaf) and (isinstance(leaf, int) or hasattr(leaf, "shape")):
            raise ValueError(
                f"{paths.label(name)} is not floating point, so it cannot be fitted. Write its "
                "start as a float, or pass it in batch if it is a constant."
            )
    arrays = paths.floating_leaves(candidates)
    if not sum(map(jnp.size, arrays.values())):
        raise ValueError(f"params holds no value to fit, got {params!r}")
    dtype = dtypes.scalar_dtype(arrays)
    wide = {
        n: jnp.asarray(x, dtypes.wider(dtype, dtypes.working_dtype(x))) for n, x in arrays.items()
    }
    return paths.replace_leaves(candidates, dict.fromkeys(named) | wide)


def _bounds_like_params(bounds: Any, params: PyTree) -> tuple[PyTree, PyTree]:
    """The lower and the upper bound, each with an array in the shape of each floating leaf."""
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError(f"bounds must be a pair (lower, upper), got {bounds!r}")
    lower = _by_name("lower", bounds[0], params, -np.inf)
    upper = _by_name("upper", bounds[1], params, np.inf)
    for name in lower:
        pair = lower[name], upper[name]
        if all(isinstance(x, np.ndarray) for x in pair) and not np.all(pair[0] <= pair[1]):
            raise ValueError(
                f"The bounds of {paths.label(name)} cross, or are NaN: the lower is {pair[0]}, "
                f"and the upper is {pair[1]}."
            )
    return paths.replace_leaves(params, lower), paths.replace_leaves(params, upper)


def _by_name(side: str, bound: Any, params: PyTree, missing: float) -> dict[str, Any]:
    names, leaves, structure = paths.flatten_with_names(params)
    if bound is None or (jax.tree_util.all_leaves([bound]) and not np.ndim(bound)):
        entries = [bound] * len(names)
    else:
        # Beside a list of parameters, an array of bounds has an entry for each.
        is_listed = (
            type(params) in (list, tuple) and np.iterable(bound) and not isinstance(bound, dict)
        )
        try:
            entries = structure.flatten_up_to(type(params)(bound) if is_listed else bound)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The {side} of the bounds must be a number, or a tree like params: {error}"
            ) from None

    def broadcast(name: str, leaf: Any, entry: Any) -> Any:
        if dtypes.is_complex(leaf):
            raise ValueError(f"{paths.label(name)} is complex, so it cannot have bounds.")
        xp = jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(entry)) else np
        try:
            array = xp.asarray(missing if entry is None else entry, float)
            return xp.broadcast_to(array, jnp.shape(leaf))
        except (ValueError, TypeError):
            raise ValueError(
                f"The {side} of the bounds does not fit {paths.label(name)}, whose shape is "
                f"{jnp.shape(leaf)}: got {entry!r}"
            ) from None

    triples = zip(names, leaves, entries, strict=True)
    return {name: broadcast(name, x, entry) for name, x, entry in triples if dtypes.is_floating(x)}
