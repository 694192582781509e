"""Langevin dynamics."""

import jax
import jax.numpy as jnp

from optim_transforms._blocks.stateless import scale_by_rate
from optim_transforms._core import checks, paths, surroundings
from optim_transforms._core.settings import Setting, setting
from optim_transforms._core.types import Extra, PyTree, Scalar, ScalarOrSchedule, Transformation
from optim_transforms._engine import leaves, masks, protocol
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Declaration
from optim_transforms._engine.optimizer import optimizer_with_rate_inside
from optim_transforms._numerics import elementwise


def langevin(
    learning_rate: ScalarOrSchedule,
    temperature: ScalarOrSchedule,
    *,
    seed: int | jax.Array | None = None,
) -> Transformation:
    """Langevin dynamics: θ ← θ - ηg + √(2ηT) ξ, with ξ standard normal.

    For small η it samples from the density proportional to exp(-J/T). The noise depends only on
    the seed, the step and the leaf's path, so a restored state continues exactly. Rounding would
    heat the samples, so half-precision parameters need `compensated`.

    Args:
        learning_rate: η.
        temperature: T.
        seed: An integer or a random key, which picks the noise. It is required: chains with one
            seed get the same noise, and end at the same point.

    Examples:
        >>> tx, zeros = ot.langevin(0.5, temperature=4.0, seed=0), jnp.zeros(100_000)
        >>> print(f"{tx.update(zeros, tx.init(zeros))[0].std():.1f}")
        2.0
    """
    if seed is None:
        raise ValueError("langevin needs a seed, such as seed=0. Give each chain its own.")
    rate = setting("learning_rate", learning_rate)
    noise = _add_noise(rate, setting("temperature", temperature), seed)
    return optimizer_with_rate_inside(rate, scale_by_rate(rate), _at_true_temperature(noise))


def _at_true_temperature(noise: Transformation) -> Transformation:
    """`noise`, kept from being changed by what happens to the step afterwards."""

    def update(
        drifts: PyTree, state: PyTree, params: PyTree, extra: Extra
    ) -> tuple[PyTree, PyTree]:
        around = masks.with_dtypes_of(params, surroundings.current(extra))
        moving = {leaf.name: leaf.update for leaf in leaves.align(drifts, params).leaves}
        halves = [name for name, _ in around.half_dtypes if moving.get(name) is not None]
        if halves and not around.is_compensated:
            raise ValueError(
                f"{paths.label(halves[0])} is in half precision, and rounding it would raise "
                "langevin's temperature. Put compensated around it, or keep it in float32."
            )
        steps, state = noise.update(drifts, state, params, **extra)
        if not around.factors:
            return steps, state
        cooled = {
            name: leaves.apply(_before_factor, moving[name], step, factor=around.factors[name])
            for name, step in paths.named_leaves(steps).items()
            if name in around.factors
        }
        return paths.replace_leaves(steps, cooled), state

    return protocol.transformation(noise.init, update)


def _before_factor(drift: jax.Array, step: jax.Array, factor: Scalar) -> jax.Array:
    """The step that `factor` turns into one of a learning rate `factor` times as large."""
    root = elementwise.root(jnp.asarray(factor, jnp.finfo(step.dtype).dtype))
    return drift + elementwise.broadcast_product(step - drift, elementwise.reciprocal(root))


def _add_noise(rate: Setting, temperature: Setting, seed: int | jax.Array) -> Transformation:
    """Outputs u + √(2ηT) ξ, where ξ depends only on the seed, the step and the leaf's path."""
    seed = checks.seed(seed)

    def heat(update: jax.Array, key: jax.Array, rate: Scalar, temperature: Scalar) -> jax.Array:
        # JAX splits a complex normal's unit variance between the two parts; each needs all of it.
        parts = 2 if jnp.iscomplexobj(update) else 1
        variance = jnp.asarray(2 * parts * rate * temperature, jnp.finfo(update.dtype).dtype)
        noise = jax.random.normal(key, update.shape, update.dtype)
        return update + elementwise.root(variance) * noise

    return build(Declaration(heat, settings={"rate": rate, "temperature": temperature}, seed=seed))
