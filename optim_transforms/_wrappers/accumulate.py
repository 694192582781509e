"""Gradient accumulation that runs the optimizer on real steps only."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.settings import POSITIVE, Time, number, setting
from optim_transforms._core.states import AccumulateState, WeightedAccumulateState
from optim_transforms._core.types import AnyTransformation, PyTree, Schedule, Transformation
from optim_transforms._engine import leaves, protocol, sharding
from optim_transforms._numerics import elementwise


def accumulate(
    tx: AnyTransformation, every: int | Schedule, *, weighted: bool = False
) -> Transformation:
    """Runs `tx` on the mean of every few gradients, and outputs zeros in between.

    The mean is taken in at least float32. Unlike `optax.MultiSteps`, it does not run `tx` on the
    steps in between, so Muon orthogonalizes once. Schedules inside `tx` count real steps. Extra
    arguments are those of the last call: a curvature method sees only the `batch` given then. A
    leaf whose gradient is `None` in that call sits the step out, and keeps its sum for the next.

    Args:
        tx: Any transformation.
        every: The number of gradients in a real step, or a schedule of it over real steps, which
            is rounded to the nearest integer.
        weighted: Take a weighted mean, from `update(.., weight=tokens)`. That is the gradient of
            the whole batch when the micro-batches' losses are means over unequal numbers of
            tokens. One of weight 0 is left out even if it is NaN, and if all are, the mean is 0.
            A gradient of `None` counts as zeros, unless its leaf is frozen.

    Examples:
        >>> tx = ot.accumulate(ot.sgd(1.0), 2)
        >>> first, state = tx.update(jnp.array([1.0]), tx.init(jnp.zeros(1)))
        >>> second, state = tx.update(jnp.array([5.0]), state)
        >>> print(first, second)
        [0.] [-3.]
    """
    checks.transformation("tx", tx)
    if not callable(every):
        checks.integer("every", every, least=1, traceable=True)
    checks.flags(weighted=weighted)
    inner, length = optax.with_extra_args_support(tx), setting("every", every, POSITIVE)
    kind: Any = WeightedAccumulateState if weighted else AccumulateState
    field = "weighted_sum" if weighted else "gradient_sum"

    def init(params: PyTree) -> Any:
        inner_state = inner.init(params)
        sums = leaves.zero_buffers(
            freezing.without(params, freezing.frozen_leaves(inner_state, params))
        )
        total = [jnp.zeros((), dtypes.scalar_dtype(params))] if weighted else []
        return kind(protocol.new_counter(), protocol.new_counter(), *total, sums, inner_state)

    def update(updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]) -> Any:
        checks.state(state, kind)
        model, buffers = updates if params is None else params, getattr(state, field)
        frozen = freezing.frozen_leaves(state, model)
        tallies = {"mini_step": state.mini_step + 1}
        weight, total = None, tallies["mini_step"]
        if weighted:
            weight = jnp.asarray(_weight(extra), state.total_weight.dtype)
            total = tallies["total_weight"] = state.total_weight + weight
            # To an accumulator inside, the mean is one micro-batch of that weight.
            extra = protocol.with_argument(extra, "weight", total)
            # A sum that waited for the next real step would be divided by that step's weight.
            updates = _zeros_for_nones(updates, params, buffers)
        sums = {
            leaf.name: _add(leaf, field, weight)
            for leaf in leaves.align(updates, params, {field: buffers}, field).leaves
            if leaf.update is not None and leaf.name not in frozen
        }
        # What `tx` would make of these gradients fixes the dtypes, though it gets a wider mean.
        usual = jax.eval_shape(lambda: inner.update(updates, state.inner_state, params, **extra)[0])

        def with_sums(values: dict[str, jax.Array]) -> Any:
            return state._replace(**{field: paths.replace_leaves(buffers, values)})

        def real_step() -> tuple[PyTree, Any]:
            means = {name: _mean(x, total, weighted=weighted) for name, x in sums.items()}
            outputs, inner_state = inner.update(
                paths.replace_leaves(updates, means), state.inner_state, params, **extra
            )
            # Zeros, not a product with zero, so that a NaN does not outlive its step.
            cleared = with_sums(protocol.zero_updates(sums, sums))
            return outputs, cleared._replace(
                step=optax.safe_increment(state.step),
                inner_state=protocol.cast_like(inner_state, state.inner_state),
                **jax.tree.map(jnp.zeros_like, tallies),
            )

        def waiting() -> Any:
            return with_sums(sums)._replace(**tallies)

        needed = jnp.round(length(Time.of(state.step, extra))).astype(jnp.int32)
        is_due = tallies["mini_step"] >= needed
        return protocol.step_or_zeros(is_due, real_step, waiting, usual, model, frozen)

    return protocol.transformation(init, update, [length])


def _weight(extra: dict[str, Any]) -> Any:
    if extra.get("weight") is None:
        raise ValueError(
            "accumulate(weighted=True) needs each micro-batch's weight, such as its number of "
            "tokens: call update(grads, state, params, weight=tokens)."
        )
    return number("weight", dtypes.widen_half(extra["weight"]))


def _zeros_for_nones(updates: PyTree, params: PyTree, sums: PyTree) -> PyTree:
    given, held = paths.named_leaves(updates), paths.named_leaves(sums)
    leaves.align(updates, params)  # refuses trees that differ
    if held.keys() <= given.keys():
        return updates
    model = updates if params is None else params
    likes = held | paths.named_leaves(model)
    zeros = protocol.zero_updates({name: likes[name] for name in held.keys() - given.keys()}, likes)
    return paths.replace_leaves(model, dict.fromkeys(paths.named_leaves(model)) | given | zeros)


def _add(leaf: leaves.Leaf, field: str, weight: jax.Array | None) -> jax.Array:
    leaves.check_buffer(leaf, field, leaf.update.shape)
    total = leaf.buffers[field]
    addend = leaf.update.astype(total.dtype)
    if weight is not None:
        addend = leaves.apply(
            lambda g, w: w * jnp.where((w == 0) & ~jnp.isfinite(g), 0, g), addend, w=weight
        )
    return sharding.like(total + addend, total)


def _mean(summed: jax.Array, total: jax.Array, *, weighted: bool) -> jax.Array:
    if weighted:
        return leaves.apply(elementwise.divide, summed, divisor=total)
    return summed / total.astype(summed.dtype)
