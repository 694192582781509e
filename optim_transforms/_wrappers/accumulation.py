"""Gradient accumulation that runs the optimizer on real steps only."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.settings import POSITIVE, Time, setting
from optim_transforms._core.states import AccumulateState
from optim_transforms._core.types import AnyTransformation, PyTree, Schedule, Transformation
from optim_transforms._engine import leaves, protocol, sharding


def accumulate(tx: AnyTransformation, every: int | Schedule) -> Transformation:
    """Runs `tx` on the mean of every few gradients, and outputs zeros in between.

    The mean is taken in at least float32. Unlike `optax.MultiSteps`, it does not run `tx` on the
    steps in between, so Muon orthogonalizes once. Schedules inside `tx` count real steps. Extra
    arguments are those of the last call: a curvature method sees only the `batch` given then. A
    leaf whose gradient is `None` in that call sits the step out, and keeps its sum for the next.

    Args:
        tx: Any transformation.
        every: The number of gradients in a real step, or a schedule of it over real steps, which
            is rounded to the nearest integer.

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
    inner, length = optax.with_extra_args_support(tx), setting("every", every, POSITIVE)

    def init(params: PyTree) -> AccumulateState:
        counters = protocol.new_counter(), protocol.new_counter()
        return AccumulateState(*counters, leaves.zero_buffers(params), inner.init(params))

    def update(
        updates: PyTree, state: AccumulateState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, AccumulateState]:
        checks.state(state, AccumulateState)
        aligned = leaves.align(
            updates, params, {"gradient_sum": state.gradient_sum}, "gradient_sum"
        )
        sums = {leaf.name: _add(leaf) for leaf in aligned.leaves if leaf.update is not None}
        count = state.mini_step + 1
        # What `tx` would make of these gradients fixes the dtypes, though it gets a wider mean.
        shapes = jax.eval_shape(
            lambda: inner.update(updates, state.inner_state, params, **extra)[0]
        )

        def real_step() -> tuple[PyTree, AccumulateState]:
            means = {name: total / count.astype(total.dtype) for name, total in sums.items()}
            outputs, inner_state = inner.update(
                paths.replace_leaves(updates, means), state.inner_state, params, **extra
            )
            # Zeros, not a product with zero, so that a NaN does not outlive its step.
            cleared = {name: sharding.full_like(x, 0, x.dtype) for name, x in sums.items()}
            return _cast_like(outputs, shapes), AccumulateState(
                optax.safe_increment(state.step),
                jnp.zeros_like(count),
                paths.replace_leaves(state.gradient_sum, cleared),
                _cast_like(inner_state, state.inner_state),
            )

        def wait() -> tuple[PyTree, AccumulateState]:
            likes = paths.named_leaves(updates if params is None else params)
            zeros = {
                name: sharding.full_like(likes[name], 0, shape.dtype)
                for name, shape in paths.named_leaves(shapes).items()
            }
            gradient_sum = paths.replace_leaves(state.gradient_sum, sums)
            return paths.replace_leaves(shapes, zeros), state._replace(
                mini_step=count, gradient_sum=gradient_sum
            )

        due = count >= jnp.round(length(Time.of(state.step, extra))).astype(jnp.int32)
        return protocol.cond(due, real_step, wait)

    return protocol.transformation(init, update, [length])


def _add(leaf: leaves.Leaf) -> jax.Array:
    leaves.check_buffer(leaf, "gradient_sum", leaf.update.shape)
    total = leaf.buffers["gradient_sum"]
    return sharding.like(total + leaf.update.astype(total.dtype), total)


def _cast_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, y: jnp.asarray(x, dtypes.dtype_of(y)) if dtypes.is_floating(x) else x, tree, like
    )
