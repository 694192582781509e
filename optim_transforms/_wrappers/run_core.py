"""Runs the transformation inside the wrappers on one group of leaves."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import dtypes, freezing, paths
from optim_transforms._core.states import GroupedState
from optim_transforms._core.surroundings import Surroundings
from optim_transforms._core.types import Arrays, PyTree
from optim_transforms._engine import half_params, protocol
from optim_transforms._inspect import optax_states, state_tree
from optim_transforms._wrappers.call import Call
from optim_transforms._wrappers.description import Description
from optim_transforms._wrappers.groups import Group


def run_core(
    description: Description,
    call: Call,
    group: Group,
    old: Any,
    *,
    gradients: Arrays,
    params: PyTree,
    around: Surroundings,
    extra: dict[str, Any],
) -> tuple[Arrays, Any]:
    """The steps of the group's leaves, and the new state."""
    absent = freezing.placeholders(paths.named_leaves(call.model), group.present)
    missed = around.missed if description.groups else None
    if call.core.holds_ours:
        extra = around.added_to(extra)

    def shown(tree: PyTree) -> PyTree:
        tree = paths.replace_leaves(tree, absent) if absent else tree
        return _unboxed(tree) if description.for_nnx else tree

    def run(gradients: Arrays) -> tuple[PyTree, Any]:
        state = _unboxed(old) if description.for_nnx else old
        state = state if missed is None else _moved_on(state, missed)
        # An `update` that is jitted by itself would keep a traced value that it closes over.
        closed_over = around if group.start else dataclasses.replace(around, missed=None)
        with closed_over.in_force():
            inputs = shown(call.inputs(gradients))
            outputs, state = description.core.update(inputs, state, shown(params), **extra)
        return outputs, state if missed is None else _moved_on(state, -missed)

    outputs, new = run(gradients)
    tiny = [x for x in call.aligned.leaves if dtypes.is_tiny(x.param) and x.update is not None]
    unfrozen = group.present - freezing.frozen_leaves(old, call.model) if tiny else set()
    half_params.refuse_float8(
        lambda replaced: run(gradients | replaced)[0],
        {leaf.name: leaf.gradient for leaf in tiny if leaf.name in unfrozen},
    )
    if absent or description.for_nnx:
        new = jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))
    if description.accumulation or description.groups or call.widens:
        new = protocol.cast_like(new, old)
    known = gradients.keys() | call.integers.keys()
    return {name: x for name, x in paths.named_leaves(outputs).items() if name in known}, new


def run_foreign(
    description: Description, updates: PyTree, old: Any, params: PyTree, extra: dict[str, Any]
) -> tuple[PyTree, Any]:
    """`update` of another library, whose gradients need not be shaped like the parameters."""
    if not (description.for_nnx and paths.find(paths.is_box, updates)):
        return description.core.update(updates, old, params, **extra)
    results = description.core.update(*_unboxed((updates, old, params)), **extra)
    return jax.tree.unflatten(jax.tree.structure((updates, old)), jax.tree.leaves(results))


def selected(taken: jax.Array | None, new: Any, old: Any, done: Sequence[jax.Array] = ()) -> Any:
    """The state `new` if the step is `taken`, or else `old`. Arrays in `done` are so already."""
    if taken is None:
        return new
    ready = set(map(id, done))

    def select(new: Any, old: Any) -> Any:
        if new is old or id(new) in ready:
            return new
        return jnp.where(taken, new, protocol.cast_like(old, new))

    return jax.tree.map(select, new, old)


def with_old_buffers(sits_out: Arrays, new: Any, old: Any, model: PyTree) -> Any:
    """The state `new`, with the buffers of `old` for each leaf whose flag in `sits_out` is true."""
    if not sits_out:
        return new
    root = state_tree.parse_state(new, model)
    olds = dict(zip(root.walk(), state_tree.parse_state(old, model).walk(), strict=True))

    def changes(stage: state_tree.Stage) -> tuple[dict[str, Any], dict[str, Any]]:
        buffers = {
            field: {
                name: selected(~sits_out[owner], buffer, olds[stage].buffers[field][name])
                for name, buffer in named.items()
                if (owner := paths.enclosing(name, sits_out)) is not None
            }
            for field, named in stage.buffers.items()
        }
        return buffers, {}

    return root.rebuild(changes)


def _unboxed(tree: PyTree) -> PyTree:
    """`tree` as `nnx.Optimizer` passes it. Only so does it match a state without empty boxes."""
    return jax.tree.map(paths.unboxed, tree, is_leaf=paths.is_box)


def _moved_on(state: Any, steps: Any) -> Any:
    """`state`, with `steps` more on the counts from which Optax reads its schedules."""

    def is_scheduled(node: Any) -> bool:
        return type(node).__name__ in optax_states.SCHEDULED

    def move(node: Any) -> Any:
        if not is_scheduled(node):
            return node
        if hasattr(node, "inner_state"):
            node = node._replace(inner_state=_moved_on(node.inner_state, steps))
        return node._replace(count=jax.tree.map(lambda count: count + steps, node.count))

    # A `grouped` inside moves its own.
    return jax.tree.map(
        move, state, is_leaf=lambda x: is_scheduled(x) or isinstance(x, GroupedState)
    )
