"""Steps for parameters of fewer than 32 bits.

`optax.apply_updates` rounds a parameter to the nearest value of its dtype, which erases a small
step. So the update is the difference to a value that the parameter can hold.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import paths
from optim_transforms._core.types import PyTree
from optim_transforms._numerics import rounding


def stochastic_step(
    name: str, param: jax.Array, step: jax.Array, count: jax.Array, seed: int | jax.Array = 0
) -> jax.Array:
    """round(param + step) - param in float32, rounded up or down so that its mean is `step`."""
    start = jnp.asarray(param, jnp.float32)
    bits = rounding.random_bits(step.shape, seed, paths.fingerprint(name), count)
    end = rounding.round_stochastically(start + step.astype(jnp.float32), bits, param.dtype)
    return step_between(start, end)


def step_between(start: jax.Array, end: jax.Array) -> jax.Array:
    """end - start, which is 0 for a parameter that stays infinite, as in an attention mask."""
    return jnp.where(jnp.isinf(start) & (end == start), 0, end - start)


def refuse_float8(update: Callable[[dict[str, Any]], PyTree], gradients: dict[str, Any]) -> None:
    """Refuses to train the float8 parameters that have these `gradients`.

    One whose `update` ignores its gradient, as under `optax.set_to_zero`, does not train.
    """

    def their_updates(gradients: dict[str, Any]) -> list[PyTree]:
        return list(map(paths.named_leaves(update(gradients)).get, gradients))

    if not gradients:
        return
    batch = jax.tree.map(lambda gradient: gradient[None], gradients)
    try:
        # With out_axes=None, vmap refuses a result that depends on its input.
        jax.eval_shape(jax.vmap(their_updates, out_axes=None), batch)
    except ValueError as error:
        raise ValueError(
            f"{paths.label(min(gradients))} has fewer than 16 bits, which would round away most "
            "steps. Keep it in bfloat16 and cast it inside the model, or freeze it."
        ) from error
