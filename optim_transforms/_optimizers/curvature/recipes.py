"""Natural gradient, Newton's method and Gauss-Newton."""

import functools

from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, POSITIVE, Setting, setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside
from optim_transforms._optimizers.curvature import blocks, likelihoods, operators
from optim_transforms._optimizers.curvature.blocks import (
    levenberg_marquardt,
    scale_by_inverse_curvature,
)
from optim_transforms._optimizers.curvature.likelihoods import Likelihood
from optim_transforms._optimizers.curvature.system import SOLVERS, Method, Model


def natural_gradient(
    learning_rate: ScalarOrSchedule,
    model: Model,
    likelihood: Likelihood,
    *,
    damping: ScalarOrSchedule = 1e-3,
    momentum: ScalarOrSchedule | None = None,
    max_kl: ScalarOrSchedule | None = None,
    solver: str = "auto",
    max_iterations: int = 50,
    adaptive: bool = False,
    loss: Model | None = None,
) -> Transformation:
    """Steepest descent in KL divergence: v = (F + δI)⁻¹g; θ ← θ - ηv.

    Undamped, the step does not depend on how the model is parametrized (Amari, 1998). Call it as
    `update(grads, state, params, batch=x)`.

    On minibatches, pass `adaptive=True` and your `loss`. A small fixed damping fits each batch in
    turn, and diverges.

    Args:
        learning_rate: η. Use 1 with `adaptive`, or on the whole data set.
        model: `model(params, batch)` returns logits or means, as for `scale_by_inverse_fisher`.
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"`, or a function for the mean KL.
        damping: δ. With `adaptive`, only its first value.
        momentum: SPRING's μ, which makes v = (F + δI)⁻¹(g + δμ v_previous); or `None`.
        max_kl: Shrinks the step d, where needed, until ½ dᵀFd = max_kl; or `None`.
        solver: `"dense"`, `"sample_space"`, `"cg"`, or `"auto"` to choose by size.
        max_iterations: The limit for conjugate gradients.
        adaptive: Tune δ as `gauss_newton` does, from `damping` on. It also rises with the noise
            between batches. This takes the place of `momentum` and `max_kl`.
        loss: `loss(params, batch)`, the scalar of which `grads` is the gradient. `adaptive` needs
            it. Without `adaptive` it is ignored.

    Examples:
        A classifier that will see minibatches:

        >>> def logits(w, batch):
        ...     return batch[0] @ w
        >>> def loss(w, batch):
        ...     log_p = jax.nn.log_softmax(logits(w, batch))
        ...     return -jnp.take_along_axis(log_p, batch[1][:, None], 1).mean()
        >>> tx = ot.natural_gradient(1.0, logits, "categorical", adaptive=True, loss=loss)

        Linear regression on the whole data set takes one step:

        >>> x, y, w = jnp.array([[1.0, 0.0], [1.0, 2.0]]), jnp.array([3.0, 7.0]), jnp.zeros(2)
        >>> tx = ot.natural_gradient(1.0, lambda w, x: x @ w, "gaussian", damping=0.0)
        >>> grads = jax.grad(lambda w: jnp.mean((x @ w - y) ** 2) / 2)(w)
        >>> print(tx.update(grads, tx.init(w), w, batch=x)[0].round(4))
        [3. 2.]
    """
    rate = setting("learning_rate", learning_rate)
    more: dict[str, Setting] = {}
    if momentum is not None:
        more.update(momentum=setting("momentum", momentum, DECAY))
    if max_kl is not None:
        more.update(max_kl=setting("max_kl", max_kl, POSITIVE), rate=rate)
    method = fisher_method(model, likelihood, solver, max_iterations)
    damping = setting("damping", damping)
    checks.flags(adaptive=adaptive)
    if not adaptive:
        return make_optimizer(
            rate, blocks.scale_by_inverse_curvature(method, damping=damping, **more)
        )
    if more:
        raise ValueError(
            f"adaptive=True judges each step by itself, so it cannot take {next(iter(more))}. "
            "Leave one of them out."
        )
    if not callable(loss):
        raise ValueError(
            "adaptive=True tries each step on the batch, so it needs loss=, the function of "
            f"(params, batch) whose gradient you pass, got {loss!r}"
        )
    return optimizer_with_rate_inside(
        rate, levenberg_marquardt(method, loss, rate, damping, for_minibatches=True)
    )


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
    return scale_by_inverse_curvature(method, damping=setting("damping", damping))


def fisher_method(
    model: Model, likelihood: likelihoods.Likelihood, solver: str, max_iterations: int
) -> Method:
    """The checked arguments of a method in the Fisher matrix."""
    checks.function("model", model, "of (params, batch)")
    if not callable(likelihood):
        checks.choice("likelihood", likelihood, likelihoods.NAMES)
    checks.choice("solver", solver, SOLVERS)
    return Method(
        model,
        functools.partial(operators.fisher, likelihood=likelihood, solver=solver),
        solver,
        max_iterations,
    )


def newton(
    learning_rate: ScalarOrSchedule,
    loss: Model,
    *,
    damping: ScalarOrSchedule = 0.0,
    solver: str = "auto",
    max_iterations: int = 50,
    adaptive: bool = False,
) -> Transformation:
    """Newton's method: θ ← θ - η (H + δI)⁻¹g. It descends even where H is indefinite.

    Use it for small, smooth problems. Call it as `update(grads, state, params, batch=x)`.

    Args:
        learning_rate: η. 1 is the natural size.
        loss: `loss(params, batch)`, the scalar of which `grads` is the gradient.
        damping: δ. With `adaptive`, only its first value.
        solver: `"dense"` for up to 8192 parameters, `"cg"` for any size, or `"auto"`.
        max_iterations: The limit for conjugate gradients.
        adaptive: Tune δ as `gauss_newton` does, so that the loss never climbs.

    Examples:
        At a maximum's flank, plain Newton would climb. This descends:

        >>> tx, w = ot.newton(1.0, lambda w, batch: -w @ w), jnp.array([1.0])
        >>> print(tx.update(-2 * w, tx.init(w), w, batch=None)[0])
        [1.]
    """
    rate = setting("learning_rate", learning_rate)
    damping = setting("damping", damping)
    method = hessian_method(loss, solver, max_iterations)
    checks.flags(adaptive=adaptive)
    if adaptive:
        return optimizer_with_rate_inside(rate, levenberg_marquardt(method, loss, rate, damping))
    return make_optimizer(rate, blocks.scale_by_inverse_curvature(method, damping=damping))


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
    return scale_by_inverse_curvature(
        hessian_method(loss, solver, max_iterations), damping=setting("damping", damping)
    )


def hessian_method(loss: Model, solver: str, max_iterations: int) -> Method:
    """The checked arguments of a method in the Hessian."""
    checks.function("loss", loss, "of (params, batch)")
    checks.choice("solver", solver, SOLVERS[:-1])
    return Method(loss, operators.hessian, solver, max_iterations)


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
    return make_optimizer(rate, blocks.scale_by_inverse_curvature(method, damping=damping))


def gauss_newton_method(residuals: Model, solver: str, max_iterations: int) -> Method:
    """The checked arguments of a method in JᵀJ."""
    checks.function("residuals", residuals, "of (params, batch)")
    checks.choice("solver", solver, SOLVERS)
    return Method(
        residuals, functools.partial(operators.gauss_newton, solver=solver), solver, max_iterations
    )
