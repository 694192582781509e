"""Wrappers that keep small updates of bfloat16 and float16 parameters from being rounded away.

Both run the inner transformation in float32, and return the float32 update that lands exactly on a
value that the parameter can hold. So `optax.apply_updates` has nothing left to round.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.states import CompensatedState, StochasticRoundingState
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation
from optim_transforms._engine import leaves, notes, protocol, sharding
from optim_transforms._numerics import rounding
from optim_transforms._wrappers import absence


def compensated(tx: AnyTransformation) -> Transformation:
    """Keeps what rounding drops from each half-precision parameter, and adds it to the next step.

    The run follows the one with float32 master weights, and costs as much: a float32 buffer,
    `compensation`, for each half-precision leaf that is not frozen. Other leaves pass through.

    Args:
        tx: A complete optimizer. The wrapper must be the last thing to change the update.

    Examples:
        >>> tx, w = ot.compensated(ot.sgd(2.0**-10)), jnp.ones(1, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(256):
        ...     updates, state = tx.update(jnp.ones_like(w), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w)
        [0.75]
    """
    checks.transformation("tx", tx)

    def init(params: PyTree) -> CompensatedState:
        inner_state = tx.init(dtypes.widen_half(params))
        trained = absence.without(params, absence.frozen(inner_state, params))
        zeros = jax.tree.map(
            lambda p: sharding.full_like(p, 0, jnp.float32) if dtypes.is_half(p) else None, trained
        )
        return _noted(CompensatedState(zeros, inner_state), params)

    def update(
        updates: PyTree, state: CompensatedState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, CompensatedState]:
        checks.state(state, CompensatedState)
        starts, kept = _half_params(params, state), paths.named_leaves(state.compensation)
        if unmatched := sorted(starts.keys() ^ kept.keys()):
            raise ValueError(
                f"{paths.label(unmatched[0])} had another precision when compensated's init "
                "saw it. Call init with the parameters that update gets, and put compensated "
                "around the whole optimizer."
            )
        for name, start in starts.items():
            leaf = leaves.Leaf(name, None, None, start, {"compensation": kept[name]})
            leaves.check_buffer(leaf, "compensation", start.shape)
        exact = {name: start.astype(jnp.float32) + kept[name] for name, start in starts.items()}
        outputs, steps, inner_state = _update(tx, updates, state.inner_state, params, exact, extra)
        for name, step in steps.items():
            start, wanted = starts[name].astype(jnp.float32), step + kept[name]
            steps[name] = rounding.round_to_nearest(start + wanted, starts[name].dtype) - start
            kept[name] = sharding.like(wanted - steps[name], kept[name])
        compensation = paths.replace_leaves(state.compensation, kept)
        return paths.replace_leaves(outputs, steps), CompensatedState(compensation, inner_state)

    return protocol.transformation(init, update)


def stochastically_rounded(tx: AnyTransformation, *, seed: int = 0) -> Transformation:
    """Rounds each new half-precision parameter up with probability equal to the fraction dropped.

    That is right on average, with no extra buffer. The bits depend only on the seed, the step and
    the entry, so replicas stay equal and a restored state continues exactly. Other leaves pass
    through.

    Args:
        tx: A complete optimizer. The wrapper must be the last thing to change the update.
        seed: Picks the bits.

    Examples:
        >>> tx, w = ot.stochastically_rounded(ot.sgd(0.001)), jnp.ones(100_000, jnp.bfloat16)
        >>> updates, _ = tx.update(jnp.ones_like(w), tx.init(w), w)
        >>> print(f"{optax.apply_updates(w, updates).mean(dtype=jnp.float32):.3f}")
        0.999
    """
    checks.transformation("tx", tx)
    checks.integer("seed", seed, least=0, traceable=True)

    def init(params: PyTree) -> StochasticRoundingState:
        inner_state = tx.init(dtypes.widen_half(params))
        return _noted(StochasticRoundingState(protocol.new_counter(), inner_state), params)

    def update(
        updates: PyTree, state: StochasticRoundingState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, StochasticRoundingState]:
        checks.state(state, StochasticRoundingState)
        starts = _half_params(params, state)
        wide = dtypes.widen_half(starts)
        outputs, steps, inner_state = _update(tx, updates, state.inner_state, params, wide, extra)
        for name, step in steps.items():
            bits = rounding.random_bits(step.shape, seed, paths.fingerprint(name), state.step)
            end = rounding.round_stochastically(wide[name] + step, bits, starts[name].dtype)
            steps[name] = end - wide[name]
        new_state = StochasticRoundingState(optax.safe_increment(state.step), inner_state)
        return paths.replace_leaves(outputs, steps), new_state

    return protocol.transformation(init, update)


def _half_params(params: PyTree, state: Any) -> dict[str, jax.Array]:
    """The half-precision leaves that are not frozen."""
    leaves.require_params(params, "A rounding wrapper")
    named = paths.named_leaves(absence.without(params, absence.frozen(state, params)))
    return {name: jnp.asarray(param) for name, param in named.items() if dtypes.is_half(param)}


def _noted(state: Any, params: PyTree) -> Any:
    return notes.attach(
        state, rounded=[n for n, p in paths.named_leaves(params).items() if dtypes.is_half(p)]
    )


def _update(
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
        return optax.with_extra_args_support(tx).update(inputs, state, widened, **extra)

    _refuse_tiny(
        run,
        {x.name: x.gradient for x in aligned if x.update is not None and dtypes.is_tiny(x.param)},
    )
    outputs, new_state = run({})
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
