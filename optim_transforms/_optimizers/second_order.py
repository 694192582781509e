"""Optimizers that follow the curvature of the whole model."""

from optim_transforms._blocks.curvature import inverse, products
from optim_transforms._blocks.curvature.adaptive import tried_step
from optim_transforms._blocks.curvature.likelihoods import Likelihood
from optim_transforms._blocks.curvature.system import Model
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, POSITIVE, Setting, setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside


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
    any multiple of that loss, such as the mean, gives the same step. A penalty belongs in r.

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
    rate, damping = setting("learning_rate", learning_rate), setting("damping", damping)
    method = inverse.gauss_newton_method(residuals, solver, max_iterations)
    checks.flags(adaptive=adaptive)
    rounds = 0 if corrections is None else corrections
    checks.integer("corrections", rounds, least=0)
    if adaptive:
        loss = products.half_squares(residuals)
        return optimizer_with_rate_inside(
            rate, tried_step(method, loss, rate, damping, corrections=rounds)
        )
    if corrections:
        raise ValueError(f"corrections={corrections} needs the trial step of adaptive=True.")
    return make_optimizer(rate, inverse.inverse(method, damping=damping))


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
    `update(grads, state, params, batch=x)`. The other arguments are those of
    `scale_by_inverse_fisher`.

    Args:
        learning_rate: η. 1 is the natural size.
        momentum: SPRING's μ, which makes v = (F + δI)⁻¹(g + δμ v_previous); or `None`.
        max_kl: Shrinks the step d, where needed, until ½ dᵀFd = max_kl; or `None`.
        adaptive: Tune δ as `gauss_newton` does, from `damping` on. It also rises with the noise
            between batches. This takes the place of `momentum` and `max_kl`.
        loss: For `adaptive`: `loss(params, batch)`, the scalar of which `grads` is the gradient.

    Examples:
        Linear regression takes one step:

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
    method, damping = (
        inverse.fisher_method(model, likelihood, solver, max_iterations),
        setting("damping", damping),
    )
    checks.flags(adaptive=adaptive)
    if not adaptive:
        return make_optimizer(rate, inverse.inverse(method, damping=damping, **more))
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
        rate, tried_step(method, loss, rate, damping, for_minibatches=True)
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

    Use it for small, smooth problems. Call it as `update(grads, state, params, batch=x)`. With
    `adaptive`, δ tunes itself as in `gauss_newton`, and the loss never climbs. The other arguments
    are those of `scale_by_inverse_hessian`.

    Examples:
        At a maximum's flank, plain Newton would climb. This descends:

        >>> tx, w = ot.newton(1.0, lambda w, batch: -w @ w), jnp.array([1.0])
        >>> print(tx.update(-2 * w, tx.init(w), w, batch=None)[0])
        [1.]
    """
    rate, damping = setting("learning_rate", learning_rate), setting("damping", damping)
    method = inverse.hessian_method(loss, solver, max_iterations)
    checks.flags(adaptive=adaptive)
    if adaptive:
        return optimizer_with_rate_inside(rate, tried_step(method, loss, rate, damping))
    return make_optimizer(rate, inverse.inverse(method, damping=damping))
