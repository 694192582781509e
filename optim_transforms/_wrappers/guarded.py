"""One decision for the whole model in each step: skip it, or clip its gradients and take it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.settings import POSITIVE, Time, number, setting
from optim_transforms._core.states import GroupedState, GuardedState, LossScaleState, SpikeState
from optim_transforms._core.types import (
    AnyTransformation,
    PyTree,
    Scalar,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._engine import leaves, protocol
from optim_transforms._inspect import state_tree
from optim_transforms._wrappers.global_norm import Norm, global_norm
from optim_transforms._wrappers.loss_scale import SCALES, adjusted, unscaled
from optim_transforms._wrappers.spikes import empty_window, observe


def guarded(
    tx: AnyTransformation,
    *,
    max_norm: ScalarOrSchedule | None = None,
    spikes: ScalarOrSchedule | None = None,
    window: int = 128,
    loss_scale: Scalar | None = None,
    max_skips: int = 100,
) -> Transformation:
    """Skips steps that are not finite, and can clip gradients, skip spikes and scale the loss.

    A step is skipped if its gradient, or the loss that you pass as `update(.., value=loss)`, is
    not finite. It returns zeros and leaves the state of `tx` as it was, so schedules count only
    the steps that are taken. The gradient norm is taken once, in at least float32, over the leaves
    that move in this step. `metrics` reports it, and the number of skips.

    Args:
        tx: Any transformation. Put the guard inside `accumulate`, and around the other wrappers.
        max_norm: Clips the joint norm of the gradients to this.
        spikes: Also skips a step whose gradient norm or `value` is more than this many standard
            deviations above its recent mean. 6 is a good start.
        window: The number of recent steps for that mean. Judging begins when half are there.
        loss_scale: The first value of a dynamic scale for float16, such as `2**15`. Multiply your
            loss by `metrics(state)["loss_scale"]`, and the guard divides the gradients by it. It
            halves at each gradient that is not finite, and doubles after 2,000 finite ones.
        max_skips: After this many skips in a row the next step is taken, whatever it holds, so
            that a broken run fails visibly.

    Examples:
        >>> tx, w = ot.guarded(ot.sgd(1.0), max_norm=1.0), jnp.zeros(2)
        >>> skipped, state = tx.update(jnp.array([jnp.nan, 4.0]), tx.init(w), w)
        >>> clipped, state = tx.update(jnp.array([3.0, 4.0]), state, w)
        >>> print(skipped, clipped, ot.metrics(state)["skipped_steps"])
        [0. 0.] [-0.6 -0.8] 1
    """
    checks.transformation("tx", tx)
    checks.integer("window", window, least=2)
    checks.step("max_skips", max_skips, least=0, traceable=True)
    inner = optax.with_extra_args_support(tx)
    limit = None if max_norm is None else setting("max_norm", max_norm, POSITIVE)
    threshold = None if spikes is None else setting("spikes", spikes, POSITIVE)
    first_scale = None if loss_scale is None else number("loss_scale", loss_scale, SCALES)

    def init(params: PyTree) -> GuardedState:
        dtype, zero = dtypes.scalar_dtype(params), protocol.new_counter
        windows = SpikeState(empty_window(window, dtype), empty_window(window, dtype))
        scale = (
            None if first_scale is None else LossScaleState(jnp.array(first_scale, dtype), zero())
        )
        norm = jnp.zeros((), dtype)
        return GuardedState(
            zero(), zero(), zero(), norm, threshold and windows, scale, inner.init(params)
        )

    def update(
        updates: PyTree, state: GuardedState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, GuardedState]:
        checks.state(state, GuardedState)
        checks.state(state.spikes, type(None) if threshold is None else SpikeState)
        checks.state(state.scaling, type(None) if first_scale is None else LossScaleState)
        model, time = updates if params is None else params, Time.of(state.step, extra)
        frozen, dtype = freezing.frozen_leaves(state, model), state.gradient_norm.dtype
        given = leaves.align(updates, params).leaves
        trained = {x.name: x for x in given if x.update is not None and x.name not in frozen}
        gradients = {name: leaf.update for name, leaf in trained.items()}

        started = _started(inner, state, model, extra)
        norm = global_norm([*gradients.values()], dtype, [started.get(n, True) for n in gradients])
        is_finite, value = jnp.isfinite(norm.shifted), _value(extra, dtype)
        is_bad = ~is_finite if value is None else ~(is_finite & jnp.isfinite(value))
        if state.scaling:
            norm = norm._replace(shifted=norm.shifted / state.scaling.loss_scale)
        windows = state.spikes
        if threshold:
            is_spike, windows = _spikes(windows, norm, value, threshold(time))
            is_bad |= is_spike
        is_taken = ~is_bad | (state.consecutive_skips >= max_skips)

        def prepared() -> tuple[PyTree, dict[str, Any]]:
            arrays, others = gradients, extra
            if state.scaling:
                arrays = unscaled(arrays, state.scaling.loss_scale)
                if "grad" in extra:
                    others = extra | {"grad": unscaled(extra["grad"], state.scaling.loss_scale)}
            elif not limit:
                return updates, extra
            arrays = norm.clip(arrays, limit(time)) if limit else arrays
            # Half precision could round these to 0, but Optax's own stages need their dtype.
            if not protocol.takes_float32(state.inner_state):
                arrays = {n: x.astype(leaves.output_dtype(trained[n])) for n, x in arrays.items()}
            return paths.replace_leaves(updates, arrays), others

        usual, usual_state = jax.eval_shape(
            lambda: inner.update(updates, state.inner_state, params, **extra)
        )

        def step() -> tuple[PyTree, Any]:
            arrays, others = prepared()
            outputs, new = inner.update(arrays, state.inner_state, params, **others)
            return outputs, protocol.cast_like(new, usual_state)

        def old_state() -> Any:
            return protocol.cast_like(state.inner_state, usual_state)

        outputs, inner_state = protocol.step_or_zeros(
            is_taken, step, old_state, usual, model, frozen
        )
        return outputs, GuardedState(
            step=jnp.where(is_taken, optax.safe_increment(state.step), state.step),
            skipped_steps=state.skipped_steps + (~is_taken).astype(jnp.int32),
            consecutive_skips=jnp.where(is_taken, 0, state.consecutive_skips + 1),
            gradient_norm=norm.value,
            spikes=windows,
            scaling=state.scaling and adjusted(state.scaling, is_finite),
            inner_state=inner_state,
        )

    return protocol.transformation(init, update, filter(None, [limit, threshold]))


def _started(
    tx: Transformation, state: GuardedState, model: PyTree, extra: dict[str, Any]
) -> dict[str, jax.Array]:
    """For each leaf with a late start in a `grouped` inside, whether it moves in this step."""
    grouped = freezing.outermost_grouped(state)
    every = paths.find(lambda node: isinstance(node, GroupedState), grouped, nested=True)
    if grouped is None or all(len(each.groups) == 1 for each in every):
        return {}

    def starts(root: state_tree.Stage) -> dict[str, int]:
        late = sorted((n for n in root.walk() if n.info.start), key=lambda node: node.info.start)
        return {name: group.info.start for group in late for name in group.members}

    step = Time.of(grouped.step, extra).in_run
    return {n: step >= start for n, start in state_tree.trace_init(tx, model, starts).items()}


def _value(extra: dict[str, Any], dtype: Any) -> jax.Array | None:
    if (value := extra.get("value")) is None:
        return None
    if dtypes.dtype_of(value) is None and not isinstance(value, int):
        raise ValueError(f"value= must be the loss alone, a scalar, got a {type(value).__name__}")
    if jnp.ndim(value):
        raise ValueError(f"value= must be the loss, a scalar, got shape {jnp.shape(value)}")
    return jnp.asarray(value).astype(dtype)


def _spikes(
    state: SpikeState, norm: Norm, value: jax.Array | None, threshold: Scalar
) -> tuple[jax.Array, SpikeState]:
    is_spike, norms = observe(state.recent_norms, norm.value, jnp.isfinite(norm.shifted), threshold)
    if value is None:
        return is_spike, SpikeState(norms, state.recent_values)
    is_high, values = observe(state.recent_values, value, jnp.isfinite(value), threshold)
    return is_spike | is_high, SpikeState(norms, values)
