"""The leapfrog integrator of a damped particle."""

import jax

from optim_transforms._core.settings import Setting, setting
from optim_transforms._core.states import LeapfrogState
from optim_transforms._core.types import Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Store
from optim_transforms._engine.optimizer import optimizer_with_rate_inside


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
