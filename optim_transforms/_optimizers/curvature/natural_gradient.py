"""Natural gradient."""

import functools

from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, POSITIVE, Setting, setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside
from optim_transforms._optimizers.curvature import fixed_damping, likelihoods, operators
from optim_transforms._optimizers.curvature.adaptive_damping import levenberg_marquardt
from optim_transforms._optimizers.curvature.fixed_damping import scale_by_inverse_curvature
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
            rate, fixed_damping.scale_by_inverse_curvature(method, damping=damping, **more)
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
