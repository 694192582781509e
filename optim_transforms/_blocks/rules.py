"""Makes a block from a rule for one array."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, init_context, leaves, paths, protocol, sharding
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import StepState
from optim_transforms._core.types import PyTree, Scalar, Transformation
from optim_transforms._numerics import rounding


def stepped(rule: Callable[..., PyTree], *settings: Setting) -> Transformation:
    """A block that keeps only its step, from `rule(updates, params, step)` on whole trees."""

    def update(
        updates: PyTree, state: StepState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, StepState]:
        return rule(updates, params, state.step), StepState(optax.safe_increment(state.step))

    return protocol.transformation(lambda _: StepState(init_context.first_step()), update, settings)


def elementwise(rule: Callable[..., jax.Array], **settings: Setting) -> Transformation:
    """A block with no buffer, from `rule(update, **values)`."""

    def on_trees(updates: PyTree, params: PyTree, step: jax.Array) -> PyTree:
        values = _evaluate(settings, step)
        return leaves.map_leaves(
            lambda leaf: leaves.apply(rule, leaf.update, **values), updates, params
        )

    return stepped(on_trees, *settings.values())


def buffered(
    state_class: Any,
    advance: Callable[..., jax.Array],
    emit: Callable[..., jax.Array] | None = None,
    *,
    dtype: np.dtype | None = None,
    real: bool = False,
    initial: Setting | None = None,
    record: Callable[[jax.Array], Scalar] | None = None,
    **settings: Setting,
) -> Transformation:
    """A block with one buffer for each leaf.

    Args:
        state_class: A named tuple of the step, the buffers and, with `record`, a scalar.
        advance: `advance(update, buffer, **values)` gives the new buffer.
        emit: `emit(update, new_buffer, **values)` gives the output. By default, the new buffer.
        dtype: The buffers' dtype, if not the parameters' working dtype.
        real: Whether the buffer of a complex leaf is real.
        initial: The buffers' first value, if not 0.
        record: Gives a scalar to keep about the step just taken.
        **settings: Evaluated at each step into `values`.
    """
    field = state_class._fields[1]

    def init(params: PyTree) -> Any:
        value = 0.0 if initial is None else initial(jnp.zeros((), jnp.int32))
        buffers = leaves.map_floating(
            lambda param: sharding.full_like(param, value, _storage_dtype(param, dtype, real)),
            params,
        )
        records = [] if record is None else [protocol.first_record(record, params)]
        return state_class(init_context.first_step(), buffers, *records)

    def update(
        updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        checks.state(state, state_class)
        values = _evaluate(settings, state.step)

        def step_leaf(leaf: leaves.Leaf) -> tuple[Any, Any]:
            if leaf.update is None:
                return None, leaf.buffer
            update = leaf.update.astype(dtypes.working_dtype(leaf.update, leaf.buffer))
            working = jnp.finfo(update.dtype).dtype if real else update.dtype
            new = leaves.apply(advance, update, jnp.asarray(leaf.buffer, working), **values)
            stored = _store(new, leaf.buffer, f"{field}/{leaf.name}", state.step)
            # The output comes from what is stored, so that XLA needs no copy of the old buffer.
            new = stored.astype(working)
            return new if emit is None else leaves.apply(emit, update, new, **values), stored

        aligned, structure = leaves.align(updates, params, state[1])
        results = [step_leaf(leaf) for leaf in aligned]
        outputs, buffers = (structure.unflatten(pair[i] for pair in results) for i in (0, 1))
        records = [] if record is None else [protocol.next_record(record(state.step), state[2])]
        return outputs, state_class(optax.safe_increment(state.step), buffers, *records)

    return protocol.transformation(init, update, [*settings.values(), *filter(None, [initial])])


def _evaluate(settings: dict[str, Setting], step: jax.Array) -> dict[str, Scalar]:
    """The value of each setting at `step`."""
    return {name: setting(step) for name, setting in settings.items()}


def _storage_dtype(param: Any, requested: np.dtype | None, real: bool) -> np.dtype:
    """The dtype of a parameter's buffer. No complex dtype is narrower than complex64."""
    working = dtypes.working_dtype(param)
    precision = jnp.finfo(working if requested is None else requested).dtype
    is_complex = jnp.issubdtype(working, jnp.complexfloating) and not real
    return dtypes.wider(precision, jnp.complex64) if is_complex else precision


def _store(value: jax.Array, buffer: jax.Array, name: str, step: jax.Array) -> jax.Array:
    """`value` with the dtype and sharding of `buffer`, rounded without bias if that is bfloat16."""
    if buffer.dtype == jnp.bfloat16:
        bits = rounding.random_bits(value.shape, paths.fingerprint(name), step)
        value = rounding.round_stochastically(value.astype(jnp.float32), bits, jnp.bfloat16)
    return sharding.like(value.astype(buffer.dtype), buffer)
