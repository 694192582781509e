"""Gauss-Newton, or Levenberg-Marquardt."""

import functools

from optim_transforms._core import checks
from optim_transforms._core.settings import setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside
from optim_transforms._optimizers.curvature import fixed_damping, operators
from optim_transforms._optimizers.curvature.adaptive_damping import levenberg_marquardt
from optim_transforms._optimizers.curvature.system import SOLVERS, Method, Model


def gauss_newton(
    learning_rate: ScalarOrSchedule,
    residuals: Model,
    *,
    damping: ScalarOrSchedule = 1e-3,
    adaptive: bool = True,
    solver: str = "auto",
    max_iterations: int = 50,
    corrections: int | None = None,
) -> Transformation:
    """Levenberg and Marquardt's least squares: θ ← θ - η (JᵀJ + δI)⁻¹g, with δ tuning itself.

    Use it to fit a curve or to train a physics-informed network. Call it as
    `update(grads, state, params, batch=x)`, where `grads` is the gradient of ½‖r‖². The gradient of
    a multiple of that loss, such as the mean, gives the same step. You may add the gradient of a
    ridge penalty to that of ½‖r‖². Any other penalty belongs in r.

    Args:
        learning_rate: η. 1 is the natural size.
        residuals: `residuals(params, batch)` returns r, an array or a tree of arrays.
        damping: δ. With `adaptive`, only its first value.
        adaptive: Try each step on the batch. One that raises the loss beyond rounding is not taken,
            and δ rises. Where the loss falls as predicted, δ falls.
        solver: As for `scale_by_inverse_fisher`.
        max_iterations: The limit for conjugate gradients.
        corrections: The most times to bend a step that fell short of its prediction, for one more
            call of `residuals` each. 3 follows a curved valley much further. It needs `adaptive`.

    Examples:
        >>> def residuals(w, x):
        ...     return jnp.exp(w * x) - jnp.exp(-2 * x)
        >>> tx, w, x = ot.gauss_newton(1.0, residuals), jnp.ones(()), jnp.linspace(0, 1, 5)
        >>> state, update = tx.init(w), jax.jit(tx.update)
        >>> for _ in range(10):
        ...     grads = jax.grad(lambda w: jnp.sum(residuals(w, x) ** 2) / 2)(w)
        ...     updates, state = update(grads, state, w, batch=x)
        ...     w += updates
        >>> print(f"{w:.4f}")
        -2.0000
    """
    rate = setting("learning_rate", learning_rate)
    damping = setting("damping", damping)
    method = gauss_newton_method(residuals, solver, max_iterations)
    checks.flags(adaptive=adaptive)
    rounds = 0 if corrections is None else corrections
    checks.integer("corrections", rounds, least=0)
    if adaptive:
        loss = operators.half_squares(residuals)
        return optimizer_with_rate_inside(
            rate, levenberg_marquardt(method, loss, rate, damping, corrections=rounds)
        )
    if corrections:
        raise ValueError(f"corrections={corrections} needs the trial step of adaptive=True.")
    return make_optimizer(rate, fixed_damping.scale_by_inverse_curvature(method, damping=damping))


def gauss_newton_method(residuals: Model, solver: str, max_iterations: int) -> Method:
    """The checked arguments of a method in JᵀJ."""
    checks.function("residuals", residuals, "of (params, batch)")
    checks.choice("solver", solver, SOLVERS)
    return Method(
        residuals, functools.partial(operators.gauss_newton, solver=solver), solver, max_iterations
    )
