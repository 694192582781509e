"""Newton's method."""

from optim_transforms._core import checks
from optim_transforms._core.settings import setting
from optim_transforms._core.types import ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside
from optim_transforms._optimizers.curvature import fixed_damping, operators
from optim_transforms._optimizers.curvature.adaptive_damping import levenberg_marquardt
from optim_transforms._optimizers.curvature.fixed_damping import scale_by_inverse_curvature
from optim_transforms._optimizers.curvature.system import SOLVERS, Method, Model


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
    return make_optimizer(rate, fixed_damping.scale_by_inverse_curvature(method, damping=damping))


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
