"""Records the figures of a step that a training loop logs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms import _xla
from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.states import MonitoredLeavesState, MonitoredState
from optim_transforms._core.types import AnyTransformation, DType, PyTree, Transformation
from optim_transforms._engine import leaves, protocol, sharding
from optim_transforms._inspect.metrics import FIGURES, LEAF_FIGURES
from optim_transforms._numerics import elementwise, rounding
from optim_transforms._routing import axes, tables
from optim_transforms._routing.tables import Routing
from optim_transforms._wrappers.global_norm import global_norm


def monitored(
    tx: AnyTransformation, *, per_leaf: bool = False, matrices: Routing | None = None
) -> Transformation:
    """Records each step's norms in the state, for `metrics`. It changes no update.

    Put it inside `accumulate` and `guarded`, and around the other wrappers.

    Args:
        tx: Any transformation.
        per_leaf: Also record the root mean square of each trained leaf, its gradient and its
            update.
        matrices: A table from `trace_matrices` or `find_matrices`. With it, a stack has one such
            figure for each layer or expert.

    Examples:
        >>> tx, w = ot.monitored(ot.sgd(0.5)), jnp.ones(2)
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(w), w)
        >>> print(ot.metrics(state)["update_norm"])
        2.5
    """
    checks.transformation("tx", tx)
    checks.flags(per_leaf=per_leaf)
    tables.check("matrices", matrices)
    if matrices is not None and not per_leaf:
        raise ValueError("matrices= only serves the figures of each leaf. Pass per_leaf=True too.")
    inner = optax.with_extra_args_support(tx)
    kind: Any = MonitoredLeavesState if per_leaf else MonitoredState

    def stack_axes(params: PyTree, trained: dict[str, Any]) -> dict[str, list[int]]:
        given = tables.given("matrices", matrices or {}, params)
        stacks = {name: reading.matrix for name, reading in given.items() if reading.matrix}
        return {
            name: axes.batch_axes(stacks[name], jnp.ndim(param)) if name in stacks else []
            for name, param in trained.items()
        }

    def init(params: PyTree) -> Any:
        dtype, inner_state = dtypes.scalar_dtype(params), inner.init(params)
        figures = {name: jnp.zeros((), dtype) for name in FIGURES}
        if per_leaf:
            trained = _trained(params, inner_state)
            kept = stack_axes(params, trained)
            shapes = {n: [jnp.shape(trained[n])[at] for at in kept[n]] for n in kept}
            for field in LEAF_FIGURES:
                zeros = {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}
                figures[field] = paths.figures_like(params, zeros)
        return kind(protocol.new_counter(), **figures, inner_state=inner_state)

    def update(updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]) -> Any:
        checks.state(state, kind)
        leaves.require_params(params, "monitored")
        outputs, inner_state = inner.update(updates, state.inner_state, params, **extra)
        trained, dtype = _trained(params, inner_state), state.gradient_norm.dtype
        given = (leaf for leaf in leaves.align(updates, params).leaves if leaf.name in trained)
        gradients = {leaf.name: leaf.update for leaf in given if leaf.update is not None}
        steps = {n: u for n, u in paths.named_leaves(outputs).items() if n in trained}
        trees = gradients, steps, trained
        figures = [global_norm([*arrays.values()], dtype).value for arrays in trees]
        figures.append(_lost_fraction(steps, trained, dtype))
        if per_leaf:
            kept = stack_axes(params, trained)
            for field, arrays in zip(LEAF_FIGURES, trees, strict=True):
                figures.append(_rms_of_each(arrays, kept, getattr(state, field)))
        return outputs, kind(optax.safe_increment(state.step), *figures, inner_state)

    return protocol.transformation(init, update)


def _trained(params: PyTree, state: Any) -> dict[str, Any]:
    frozen, named = freezing.frozen_leaves(state, params), paths.named_leaves(params)
    return {n: p for n, p in named.items() if dtypes.is_floating(p) and n not in frozen}


def _rms_of_each(arrays: dict[str, Any], kept: dict[str, list[int]], previous: PyTree) -> PyTree:
    """The tree `previous` with new figures, and with 0 for a leaf that `arrays` lacks."""
    figures = {
        name: _rms(arrays[name], kept[name]).astype(old.dtype)
        if name in arrays
        else jnp.zeros_like(old)
        for name, old in paths.named_leaves(previous).items()
    }
    return paths.replace_leaves(previous, figures)


def _rms(array: Any, kept: list[int]) -> jax.Array:
    sizes = jnp.abs(dtypes.as_array(array, dtypes.working_dtype(array)))
    along, largest = [at for at in range(sizes.ndim) if at not in kept], jnp.finfo(sizes.dtype).max
    # In these units no square can leave the range of the dtype.
    peak = jnp.max(sizes, along, initial=0, keepdims=True)
    unit = jax.lax.stop_gradient(jnp.clip(peak, largest**-0.9, largest**0.9))
    count = max(math.prod(sizes.shape[at] for at in along), 1)
    rms = jnp.squeeze(unit, along) * elementwise.root(jnp.sum((sizes / unit) ** 2, along) / count)
    return sharding.replicated(rms)


def _lost_fraction(steps: dict[str, jax.Array], params: dict[str, Any], dtype: DType) -> jax.Array:
    totals = jnp.zeros(2, dtype)
    for name, step in steps.items():
        moves = step != 0
        erased = moves & rounding.is_absorbed(jnp.asarray(params[name]), step)
        flags = erased.astype(jnp.uint32), moves.astype(jnp.uint32)
        counts = _xla.fused_reduce(flags, jnp.add, range(step.ndim))
        totals += jnp.stack(counts).astype(dtype)
    return elementwise.divide(*totals)
