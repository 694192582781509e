"""Blocks with no buffer: weight decay, the learning rate and the sign."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optim_transforms._core import checks
from optim_transforms._core.settings import Setting, setting
from optim_transforms._core.types import Mask, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine import masks
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Declaration
from optim_transforms._numerics import elementwise


def add_decayed_weights(
    weight_decay: ScalarOrSchedule = 0.0, mask: Mask = None, *, cautious: bool = False
) -> Transformation:
    """Outputs u + λθ. It goes before the learning rate.

    Last in an optimizer's blocks it is AdamW's decay. First, it is an L2 penalty.

    Args:
        weight_decay: λ. A plain 0 needs no `params`.
        mask: A tree of booleans, a prefix of one, or a function from the parameters to either.
            Only the leaves marked `True` decay.
        cautious: Decay only the entries where u·θ ≥ 0, which the step shrinks anyway.

    Examples:
        >>> tx, params = ot.add_decayed_weights(0.5), jnp.array([2.0])
        >>> print(tx.update(jnp.array([3.0]), tx.init(params), params)[0])
        [4.]
    """
    checks.flags(cautious=cautious)

    def add(update: jax.Array, param: jax.Array, strength: Scalar) -> jax.Array:
        if cautious:
            # The product of the values themselves could underflow to zero.
            agree = jnp.real(jnp.conj(jnp.sign(update)) * jnp.sign(param)) >= 0
            param = jnp.where(agree, param, 0)
        return update + strength * param

    return _decay(add, setting("weight_decay", weight_decay), mask)


def decoupled_weight_decay(rate: ScalarOrSchedule, mask: Mask = None) -> Transformation:
    """Outputs u - rate·θ. It follows the rate, so it goes in `make_optimizer`'s `then=`.

    The decay is then independent of the learning rate, as in the AdamW paper (Loshchilov and
    Hutter, arXiv 1711.05101). It also works after a complete optimizer in `optax.chain`, but there
    it decays a leaf whose gradient is `None` too, because that has become zeros.

    Args:
        rate: The fraction of each parameter to remove at each step.
        mask: As for `add_decayed_weights`.

    Examples:
        >>> tx = ot.make_optimizer(0.0, then=[ot.decoupled_weight_decay(0.25)])
        >>> params = jnp.array([2.0])
        >>> print(tx.update(jnp.array([3.0]), tx.init(params), params)[0])
        [-0.5]
    """

    def subtract(update: jax.Array, param: jax.Array, strength: Scalar) -> jax.Array:
        return update - strength * param

    return _decay(subtract, setting("rate", rate), mask)


def _decay(rule: Callable[..., jax.Array], strength: Setting, mask: Mask) -> Transformation:
    masks.check(mask)
    if strength.is_zero:
        return build(Declaration(lambda update: update))
    settings = {"strength": strength}
    return build(Declaration(rule, settings=settings, mask=mask, decays=True, title="Weight decay"))


def scale_by_rate(rate: Setting) -> Transformation:
    """Outputs -ηu, where a recipe needs the rate before its end."""
    return build(Declaration(lambda update, rate: -rate * update, settings={"rate": rate}))


def scale_by_sign() -> Transformation:
    """Outputs the sign. Unlike Optax's, it does not turn an infinity into 1."""
    return build(Declaration(elementwise.sign))
