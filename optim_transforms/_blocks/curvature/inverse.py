"""Blocks that solve a system in the Fisher matrix or the Hessian."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks.curvature import likelihoods, products, solvers
from optim_transforms._blocks.curvature.subspace import Subspace
from optim_transforms._blocks.curvature.vectors import Vector
from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.settings import Setting, Time, cast, setting
from optim_transforms._core.states import CurvatureState
from optim_transforms._core.types import PyTree, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine import leaves, protocol

Model = Callable[[PyTree, Any], jax.Array]


def scale_by_inverse_fisher(
    model: Model,
    likelihood: likelihoods.Likelihood,
    *,
    damping: ScalarOrSchedule = 1e-3,
    solver: str = "auto",
    max_iterations: int = 50,
) -> Transformation:
    """Outputs (F + δI)⁻¹g, where F is the true Fisher matrix on a batch.

    Call it as `update(grads, state, params, batch=x)`. The state reports the `relative_residual`
    and the `iterations` of the last solve. A solve that fails outputs g, with a residual of 1.

    Args:
        model: `model(params, batch)` returns logits or means. Their last axis is the event and
            the others are examples; outputs of rank 1 are scalar events.
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"` (of unit variance), or a function
            `kl(outputs_p, outputs_q)` that returns the mean KL divergence.
        damping: δ.
        solver: `"dense"` for up to 8192 parameters, `"sample_space"` for up to 8192 outputs,
            `"cg"` for any size, or `"auto"` to choose by size.
        max_iterations: The limit for conjugate gradients.

    Examples:
        >>> tx = ot.scale_by_inverse_fisher(lambda w, x: x @ w, "gaussian", damping=0.0)
        >>> w, x = jnp.zeros(1), jnp.array([[2.0], [-2.0]])
        >>> print(tx.update(jnp.array([8.0]), tx.init(w), w, batch=x)[0])
        [2.]
    """
    return inverse_fisher(model, likelihood, solver, max_iterations, damping)


def inverse_fisher(
    model: Model,
    likelihood: likelihoods.Likelihood,
    solver: str,
    max_iterations: int,
    damping: ScalarOrSchedule,
    **more: Setting,
) -> Transformation:
    """`scale_by_inverse_fisher`, and optionally a `momentum`, and a `max_kl` with its `rate`."""
    checks.function("model", model, "of (params, batch)")
    if not callable(likelihood):
        checks.choice("likelihood", likelihood, likelihoods.NAMES)
    checks.choice("solver", solver, ("auto", "dense", "cg", "sample_space"))
    damping = setting("damping", damping)
    if solver == "sample_space" and damping.is_zero:
        raise ValueError(
            "solver='sample_space' divides by the damping, got damping=0. Raise it, or use "
            "solver='dense' or 'cg'."
        )
    fisher = functools.partial(products.fisher, likelihood=likelihood)
    return _inverse(model, fisher, solver, max_iterations, damping=damping, **more)


def scale_by_inverse_hessian(
    loss: Model, *, damping: ScalarOrSchedule = 0.0, solver: str = "auto", max_iterations: int = 50
) -> Transformation:
    """Outputs (H + δI)⁻¹g, where H is the Hessian of the loss on a batch.

    Where that matrix is not positive definite the output still descends: the dense solver takes
    absolute eigenvalues, and conjugate gradients stop at negative curvature. It is called, and
    reports, as `scale_by_inverse_fisher` does.

    Args:
        loss: `loss(params, batch)` returns a scalar.
        damping: δ.
        solver: `"dense"` for up to 8192 parameters, `"cg"` for any size, or `"auto"`.
        max_iterations: The limit for conjugate gradients.

    Examples:
        >>> tx, w = ot.scale_by_inverse_hessian(lambda w, batch: 2 * w @ w), jnp.zeros(1)
        >>> print(tx.update(jnp.array([8.0]), tx.init(w), w, batch=None)[0])
        [2.]
    """
    checks.function("loss", loss, "of (params, batch)")
    checks.choice("solver", solver, ("auto", "dense", "cg"))
    damping = setting("damping", damping)
    return _inverse(loss, products.hessian, solver, max_iterations, damping=damping)


def _inverse(
    function: Model,
    curvature_of: Callable[..., products.Curvature],
    solver: str,
    max_iterations: int,
    **settings: Setting,
) -> Transformation:
    checks.integer("max_iterations", max_iterations, least=1, traceable=True)

    def init(params: PyTree) -> CurvatureState:
        _refuse_masked(params)
        return CurvatureState(
            step=protocol.new_counter(),
            direction=leaves.zero_buffers(params) if "momentum" in settings else None,
            relative_residual=jnp.zeros((), dtypes.scalar_dtype(params)),
            iterations=jnp.zeros((), jnp.int32),
        )

    def solve(
        matrix: products.Curvature, g: Vector, previous: Vector, values: dict[str, Scalar]
    ) -> tuple[Vector, solvers.Solution]:
        damping = values["damping"]
        if "momentum" in values:
            g = optax.tree.add_scale(g, damping * values["momentum"], previous)
        method = products.pick_solver(solver, matrix, g, damping, max_iterations)
        solution = solvers.solve(method, matrix.times, damping, g)
        v = solution.direction
        if "max_kl" in values:
            v = products.within_trust_region(matrix, v, values["rate"], values["max_kl"])
        return v, solution

    def update(
        updates: PyTree, state: CurvatureState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, CurvatureState]:
        checks.state(state, CurvatureState)
        leaves.require_params(params, "A curvature method")
        _refuse_masked(params)
        if "batch" not in extra:
            raise ValueError(
                "A curvature method needs its data: call update(grads, state, params, batch=x)."
            )
        saved = {} if state.direction is None else {"direction": state.direction}
        aligned = leaves.align(updates, params, saved)
        for leaf in aligned.leaves if saved else ():
            if leaf.update is not None:
                leaves.check_buffer(leaf, "direction", leaf.update.shape)
        working = aligned.tree(leaf.update for leaf in aligned.leaves)
        space, next_step = Subspace(working), optax.safe_increment(state.step)
        if not space.size:
            return working, state._replace(step=next_step)

        # Curvature computed in half precision would be mostly rounding.
        whole, batch = dtypes.widen_half((params, extra["batch"]))
        matrix = curvature_of(lambda v: function(space.put(v, whole), batch), space.take(whole))
        time = Time.of(state.step, extra)
        values = {name: cast(value(time), space.dtype) for name, value in settings.items()}
        previous = [] if state.direction is None else space.take(state.direction)
        v, solution = solve(matrix, space.take(working), previous, values)
        return space.put(v, working), CurvatureState(
            step=next_step,
            direction=space.put(solution.direction, state.direction) if previous else None,
            relative_residual=protocol.typed_like(
                solution.relative_residual, state.relative_residual
            ),
            iterations=solution.iterations,
        )

    return protocol.transformation(init, update, settings.values())


def _refuse_masked(params: PyTree) -> None:
    if absent := paths.absent_leaves(params):
        raise ValueError(
            f"A curvature method calls the whole model, but grouped's frozen= or starts= hides "
            f"{paths.label(min(absent))} from it. To freeze a leaf, give it a None gradient."
        )
    if hidden := set(paths.every_name(params)) - set(paths.flatten_with_names(params)[0]):
        raise ValueError(
            f"A curvature method calls the model, but optax.masked or optax.partition hides "
            f"{paths.label(min(hidden))} from it. To freeze a leaf, give it a None gradient, or "
            "close over it in the model and leave it out of params."
        )
