"""Gradient descent, sign descent, and momentum: the heavy ball, Nesterov's and the leapfrog."""

import jax

from optim_transforms._blocks import momentum as momentum_blocks
from optim_transforms._blocks.stateless import scale_by_sign
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, Setting, setting
from optim_transforms._core.states import LeapfrogState
from optim_transforms._core.types import DType, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Store
from optim_transforms._engine.optimizer import make_optimizer, optimizer_with_rate_inside


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: DType | None = None,
) -> Transformation:
    """Gradient descent: v ← μv + g; θ ← θ - ηv. A drop-in for `optax.sgd`.

    The rate is outside the momentum, so a change of rate changes the whole step at once.

    Args:
        learning_rate: η.
        momentum: μ, in [0, 1), or `None` for no buffer.
        nesterov: Step by g + μv, as PyTorch does. `actual_params` then gives Nesterov's parameters.
        accumulator_dtype: The dtype of v. bfloat16 and int8 are rounded stochastically.

    Examples:
        >>> tx = ot.sgd(0.5, momentum=0.9)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [-2.]
    """
    checks.nesterov(nesterov, has_momentum=momentum is not None)
    rate = setting("learning_rate", learning_rate)
    dtype = checks.buffer_dtype("accumulator_dtype", accumulator_dtype)
    if momentum is None:
        return make_optimizer(rate)
    decay = setting("momentum", momentum, DECAY)
    if nesterov:
        return optimizer_with_rate_inside(
            rate, momentum_blocks.look_ahead(rate, decay, "pytorch", dtype)
        )
    return make_optimizer(rate, momentum_blocks.momentum(decay, dtype=dtype))


def sign_sgd(learning_rate: ScalarOrSchedule) -> Transformation:
    """Sign descent: θ ← θ - η sign(g). A drop-in for `optax.sign_sgd`.

    Every entry moves by the same amount, whatever its gradient's size (Bernstein et al., arXiv
    1802.04434).

    Args:
        learning_rate: η.

    Examples:
        >>> tx = ot.sign_sgd(0.5)
        >>> print(tx.update(jnp.array([4.0, -0.01]), tx.init(jnp.zeros(2)))[0])
        [-0.5  0.5]
    """
    return make_optimizer(learning_rate, scale_by_sign())


def heavy_ball(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Transformation:
    """Polyak's momentum: v ← μv + ηg; θ ← θ - v.

    It equals `sgd` at a constant rate. The rate is inside the momentum, so a change of rate seeps
    in over about 1/(1-μ) steps. The buffer `trace` holds the last step, -v.

    Args:
        learning_rate: η.
        momentum: μ, in [0, 1).

    Examples:
        >>> tx = ot.heavy_ball(0.5, 0.5)
        >>> _, state = tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))
        >>> print(tx.update(jnp.zeros(1), state)[0])
        [-1.]
    """
    rate = setting("learning_rate", learning_rate)
    return optimizer_with_rate_inside(
        rate, momentum_blocks.velocity(rate, setting("momentum", momentum, DECAY))
    )


def nesterov(
    learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9, *, form: str = "sutskever"
) -> Transformation:
    """Nesterov's accelerated gradient, in one of three forms that differ only under a schedule.

    | `form` | Rule |
    |---|---|
    | `"sutskever"` | v ← μv - η∇f(θ + μv); θ ← θ + v |
    | `"pytorch_note"` | v ← μv + ∇f(θ - ημv); θ ← θ - ηv |
    | `"pytorch"` | v ← μv + ∇f(φ); φ ← φ - η(∇f(φ) + μv) |

    In every form `params` holds the look-ahead point, so an ordinary loop takes the gradient in
    the right place, and `actual_params` gives θ. The first two forms read the next step's
    settings: pass schedules directly, not through `optax.inject_hyperparams`.

    Args:
        learning_rate: η.
        momentum: μ, in [0, 1).
        form: One of the three above.

    Examples:
        >>> tx = ot.nesterov(0.5, 0.5)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [-3.]
    """
    rate = setting("learning_rate", learning_rate)
    decay = setting("momentum", momentum, DECAY)
    return optimizer_with_rate_inside(rate, momentum_blocks.look_ahead(rate, decay, form))


def leapfrog(step_size: ScalarOrSchedule, friction: ScalarOrSchedule) -> Transformation:
    """Integrates θ'' + fθ' = -∇J: γ ← ((1 - fh/2) γ - hg) / (1 + fh/2); θ ← θ + hγ.

    At a constant h this is `heavy_ball` with momentum (1 - fh/2)/(1 + fh/2) and rate
    h²/(1 + fh/2). Use it to change the step and keep the physics. With f = 0 it never settles.

    Args:
        step_size: h. The state reports it as `last_rate`.
        friction: f.

    Examples:
        >>> tx = ot.leapfrog(0.5, friction=0.0)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [-1.]
    """
    size = setting("step_size", step_size)
    return optimizer_with_rate_inside(size, _leapfrog_step(size, setting("friction", friction)))


def _leapfrog_step(step_size: Setting, friction: Setting) -> Transformation:
    """γ ← ((1 - fh/2) γ - hg) / (1 + fh/2), and the output is hγ."""

    def kick(g: jax.Array, velocity: jax.Array, h: Scalar, f: Scalar, store: Store) -> jax.Array:
        drag = f * h / 2
        return h * store("velocity", (1 - drag) / (1 + drag) * velocity - h / (1 + drag) * g)

    settings = {"h": step_size, "f": friction}
    return build(Declaration(kick, LeapfrogState, {"velocity": Buffer()}, settings))
