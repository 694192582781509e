"""Blocks that solve a system in the Fisher matrix or the Hessian."""

import functools
from typing import Any

import jax.numpy as jnp
import optax

from optim_transforms._blocks.curvature import likelihoods, products, system
from optim_transforms._blocks.curvature.system import Method, Model, System
from optim_transforms._core import checks, dtypes
from optim_transforms._core.settings import Setting, Time, cast, setting
from optim_transforms._core.states import CurvatureState
from optim_transforms._core.types import PyTree, ScalarOrSchedule, Transformation
from optim_transforms._engine import leaves, protocol

_SOLVERS = ("auto", "dense", "cg", "sample_space")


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
        model: `model(params, batch)` returns logits or means, or a tree of them. Their last axis is
            the event and the others are examples; outputs of rank 1 are scalar events.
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
    method = fisher_method(model, likelihood, solver, max_iterations)
    return inverse(method, damping=setting("damping", damping))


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
    return inverse(
        hessian_method(loss, solver, max_iterations), damping=setting("damping", damping)
    )


def fisher_method(
    model: Model, likelihood: likelihoods.Likelihood, solver: str, max_iterations: int
) -> Method:
    """The checked arguments of a method in the Fisher matrix."""
    checks.function("model", model, "of (params, batch)")
    if not callable(likelihood):
        checks.choice("likelihood", likelihood, likelihoods.NAMES)
    checks.choice("solver", solver, _SOLVERS)
    return Method(
        model, functools.partial(products.fisher, likelihood=likelihood), solver, max_iterations
    )


def gauss_newton_method(residuals: Model, solver: str, max_iterations: int) -> Method:
    """The same for JᵀJ."""
    checks.function("residuals", residuals, "of (params, batch)")
    checks.choice("solver", solver, _SOLVERS)
    return Method(
        residuals, functools.partial(products.gauss_newton, solver=solver), solver, max_iterations
    )


def hessian_method(loss: Model, solver: str, max_iterations: int) -> Method:
    """The same for the Hessian."""
    checks.function("loss", loss, "of (params, batch)")
    checks.choice("solver", solver, _SOLVERS[:-1])
    return Method(loss, products.hessian, solver, max_iterations)


def inverse(method: Method, **settings: Setting) -> Transformation:
    """Solves with a fixed `damping`. It may have a `momentum`, and a `max_kl` with its `rate`."""
    if method.solver == "sample_space" and settings["damping"].is_zero:
        raise ValueError(
            "solver='sample_space' divides by the damping, got damping=0. Raise it, or use "
            "solver='dense' or 'cg'."
        )

    def init(params: PyTree) -> CurvatureState:
        return CurvatureState(
            step=protocol.new_counter(),
            direction=leaves.zero_buffers(params) if "momentum" in settings else None,
            relative_residual=jnp.zeros((), dtypes.scalar_dtype(params)),
            iterations=jnp.zeros((), jnp.int32),
        )

    def update(
        updates: PyTree, state: CurvatureState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, CurvatureState]:
        checks.state(state, CurvatureState)
        saved = {} if state.direction is None else {"direction": state.direction}
        here, next_step = (
            System(method, updates, params, extra, saved),
            optax.safe_increment(state.step),
        )
        if not (space := here.space).size:
            return here.updates, state._replace(step=next_step)

        time, g = Time.of(state.step, extra), here.gradient
        values = {name: cast(value(time), space.dtype) for name, value in settings.items()}
        if "momentum" in values:
            g = optax.tree.add_scale(
                g, values["damping"] * values["momentum"], space.take(state.direction)
            )
        solution = here.inverse(values["damping"])(g)
        v = solution.direction
        if "max_kl" in values:
            v = products.within_trust_region(here.matrix, v, values["rate"], values["max_kl"])
        return space.put(v, here.updates), CurvatureState(
            step=next_step,
            direction=space.put(solution.direction, state.direction) if saved else None,
            relative_residual=protocol.typed_like(
                solution.relative_residual, state.relative_residual
            ),
            iterations=solution.iterations,
        )

    return system.transformation(method, init, update, settings.values())
