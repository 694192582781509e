"""The blocks that only PyTorch's conventions need."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._blocks.stateless import add_decayed_weights
from optim_transforms._core import checks, paths
from optim_transforms._core.settings import (
    DECAY,
    FINITE,
    FRACTION,
    Setting,
    Time,
    cast,
    formula,
    setting,
)
from optim_transforms._core.states import MomentumState
from optim_transforms._core.types import Extra, PyTree, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine import introspection, leaves, protocol
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Store
from optim_transforms._numerics import elementwise


def scale_by(factor: Setting) -> Transformation:
    """Outputs factor · u."""
    return build(Declaration(lambda update, factor: factor * update, settings={"factor": factor}))


def power_correction(decay: Setting) -> Transformation:
    """Divides by 1 - βₜᵗ, which is `bias_correction` only while β is constant."""

    def scale(time: Time) -> jax.Array:
        complement = jnp.asarray(1 - cast(decay(time), float), float)
        # At β = 0 the logarithm would have no derivative.
        logarithm = jnp.log1p(-jnp.where(complement == 1, 0, complement))
        weight = -jnp.expm1((jnp.asarray(time.taken, float) + 1) * logarithm)
        return elementwise.reciprocal(jnp.where(complement == 1, 1, weight))

    return scale_by(formula(f"1 / (1 - {decay.name}^t)", scale, FINITE))


def momentum(decay: Setting, dampening: Setting) -> Transformation:
    """`ot.momentum` as PyTorch runs it: skipped while β is 0, and undampened when first used."""

    @jax.jit
    def is_first_use(time: Time) -> jax.Array:
        def unused(earlier: jax.Array) -> jax.Array:
            return (earlier < time.taken) & (decay(time._replace(taken=earlier)) == 0)

        return jax.lax.while_loop(unused, lambda earlier: earlier + 1, time.taken * 0) == time.taken

    def after_first_use(time: Time) -> jax.Array:
        first = is_first_use(time) if callable(decay.source) else time.taken == 0
        return jnp.where(first, 0, jnp.asarray(dampening(time), float))

    def advance(
        g: jax.Array, trace: jax.Array, decay: Scalar, damp: Scalar, store: Store
    ) -> jax.Array:
        keep, take = paused_at_zero(decay, 1 - damp)
        return jnp.where(decay == 0, g, store("trace", keep * trace + take * g))

    damp = dampening if dampening.is_zero else formula("dampening", after_first_use, FRACTION)
    settings = {"decay": decay, "damp": damp}
    return build(Declaration(advance, MomentumState, {"trace": Buffer()}, settings))


def paused_at_zero(keep: Scalar, take: Scalar) -> tuple[Scalar, Scalar]:
    """The weights of the old trace and of the gradient, or (1, 0) where the first is 0."""
    return jnp.where(keep == 0, 1.0, keep), jnp.where(keep == 0, 0.0, take)


def gradient(maximize: bool, weight_decay: ScalarOrSchedule) -> Transformation:
    """The gradient as PyTorch's rules see it: negated to maximize, then with the L2 penalty."""
    checks.flags(maximize=maximize)
    return optax.chain(
        optax.scale(-1.0) if maximize else optax.identity(), add_decayed_weights(weight_decay)
    )


def split_betas(betas: Any) -> tuple[Setting, Setting]:
    """The two checked decays."""
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers or schedules, got {betas!r}")
    return setting("betas[0]", betas[0], DECAY), setting("betas[1]", betas[1], DECAY)


def componentwise(tx: Transformation) -> Transformation:
    """Runs `tx` on the real and imaginary parts of complex leaves, as separate numbers."""

    def update(
        updates: PyTree, state: PyTree, params: PyTree, extra: Extra
    ) -> tuple[PyTree, PyTree]:
        pairs, state = tx.update(
            leaves.split_complex(updates), state, leaves.split_complex(params), **extra
        )
        return leaves.join_complex(pairs, updates), state

    return protocol.transformation(lambda params: tx.init(leaves.split_complex(params)), update)


def labelled(kind: str, tx: Transformation) -> Transformation:
    """`tx`, which tells `import_state` what kind it is: Adam and NAdam keep the same buffers."""

    def init(params: PyTree) -> PyTree:
        return introspection.attach(
            tx.init(params), imitates=dict.fromkeys(paths.named_leaves(params), kind)
        )

    return tx._replace(init=init)


def real_step(step: jax.typing.ArrayLike) -> jax.Array:
    """A step count in the widest float, for the formulas that PyTorch evaluates in Python."""
    return jnp.asarray(step, float)
