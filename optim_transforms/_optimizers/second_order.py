"""Optimizers that follow the curvature of the whole model."""

from optim_transforms._blocks.curvature.inverse import (
    Model,
    inverse_fisher,
    scale_by_inverse_hessian,
)
from optim_transforms._blocks.curvature.likelihoods import Likelihood
from optim_transforms._core.settings import DECAY, POSITIVE, Setting, setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer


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
) -> Transformation:
    """Steepest descent in KL divergence: v = (F + δI)⁻¹g; θ ← θ - ηv.

    Undamped, the step does not depend on how the model is parametrized (Amari, 1998). Call it as
    `update(grads, state, params, batch=x)`. The other arguments are those of
    `scale_by_inverse_fisher`.

    Args:
        learning_rate: η. 1 is the natural size.
        momentum: SPRING's μ, which makes v = (F + δI)⁻¹(g + δμ v_previous); or `None`.
        max_kl: Shrinks the step d, where needed, until ½ dᵀFd = max_kl; or `None`.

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
    block = inverse_fisher(model, likelihood, solver, max_iterations, damping, **more)
    return make_optimizer(rate, block)


def newton(
    learning_rate: ScalarOrSchedule,
    loss: Model,
    *,
    damping: ScalarOrSchedule = 0.0,
    solver: str = "auto",
    max_iterations: int = 50,
) -> Transformation:
    """Newton's method: θ ← θ - η (H + δI)⁻¹g. It descends even where H is indefinite.

    Use it for small, smooth problems. Call it as `update(grads, state, params, batch=x)`. The
    arguments after the rate are those of `scale_by_inverse_hessian`.

    Examples:
        At a maximum's flank, plain Newton would climb. This descends:

        >>> tx, w = ot.newton(1.0, lambda w, batch: -w @ w), jnp.array([1.0])
        >>> print(tx.update(-2 * w, tx.init(w), w, batch=None)[0])
        [1.]
    """
    return make_optimizer(
        learning_rate,
        scale_by_inverse_hessian(
            loss, damping=damping, solver=solver, max_iterations=max_iterations
        ),
    )
