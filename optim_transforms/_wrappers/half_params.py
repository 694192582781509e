"""What the two rounding wrappers share.

Both run the inner transformation in float32, and return the float32 update that lands exactly on a
value that the parameter can hold. So `optax.apply_updates` has nothing left to round.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, freezing, paths
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import introspection, leaves, masks


def half_params(params: PyTree, state: Any) -> dict[str, jax.Array]:
    """The half-precision leaves that are not frozen."""
    leaves.require_params(params, "A rounding wrapper")
    named = paths.named_leaves(freezing.without(params, freezing.frozen_leaves(state, params)))
    return {name: jnp.asarray(param) for name, param in named.items() if dtypes.is_half(param)}


def init_in_float32(tx: AnyTransformation, params: PyTree) -> Any:
    """The state of `tx` for float32 copies of the half-precision leaves."""
    with masks.with_dtypes_of(params):
        return tx.init(dtypes.widen_half(params))


def step_between(start: jax.Array, end: jax.Array) -> jax.Array:
    """end - start, which is 0 for a parameter that stays infinite, as in an attention mask."""
    return jnp.where(jnp.isinf(start) & (end == start), 0, end - start)


def with_info(state: Any, params: PyTree) -> Any:
    """`state`, which tells `explain` the leaves that it rounds."""
    return introspection.attach(
        state, rounded=[n for n, p in paths.named_leaves(params).items() if dtypes.is_half(p)]
    )


def update_in_float32(
    tx: AnyTransformation,
    updates: PyTree,
    state: Any,
    params: PyTree,
    wide: dict[str, jax.Array],
    extra: dict[str, Any],
) -> tuple[PyTree, dict[str, jax.Array], Any]:
    """Runs `tx` with `wide` for the half-precision leaves. Also returns their steps, by name."""
    aligned = leaves.align(updates, params).leaves
    gradients = {x.name: x.update for x in aligned if x.name in wide and x.update is not None}

    def run(replaced: dict[str, Any]) -> Any:
        inputs = paths.replace_leaves(updates, gradients | replaced)
        widened = paths.replace_leaves(params, wide)
        with masks.with_dtypes_of(params):
            return optax.with_extra_args_support(tx).update(inputs, state, widened, **extra)

    # This comes first, so that an error of `tx` is not taken for the one below.
    outputs, new_state = run({})
    tiny = {x.name: x.gradient for x in aligned if x.update is not None and dtypes.is_tiny(x.param)}
    frozen = freezing.frozen_leaves(state, params) if tiny else ()
    _refuse_tiny(run, {name: gradient for name, gradient in tiny.items() if name not in frozen})
    steps = {
        n: u.astype(jnp.float32) for n, u in paths.named_leaves(outputs).items() if n in gradients
    }
    return outputs, steps, new_state


def _refuse_tiny(run: Callable[[dict[str, Any]], Any], gradients: dict[str, Any]) -> None:
    """Refuses to train float8 parameters. One whose update ignores its gradient is frozen."""

    def their_updates(gradients: dict[str, Any]) -> list[Any]:
        return list(map(paths.named_leaves(run(gradients)[0]).get, gradients))

    if not gradients:
        return
    try:
        # With out_axes=None, vmap refuses a result that depends on its input.
        jax.eval_shape(
            jax.vmap(their_updates, out_axes=None), jax.tree.map(lambda g: g[None], gradients)
        )
    except ValueError as error:
        raise ValueError(
            f"{paths.label(min(gradients))} has fewer than 16 bits, and a rounding wrapper serves "
            "bfloat16 and float16 only: optax.apply_updates cannot add a float32 update to it. "
            "Keep it in bfloat16 and cast it inside the model, or freeze it."
        ) from error
