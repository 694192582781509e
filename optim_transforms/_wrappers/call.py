"""One call of `update`: its leaves are lined up once, and shown to the optimizer inside."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import dtypes, freezing, nesting, paths
from optim_transforms._core.states import GroupedState
from optim_transforms._core.surroundings import Surroundings
from optim_transforms._core.types import Arrays, Extra, PyTree
from optim_transforms._engine import half_params, leaves, protocol, sharding
from optim_transforms._engine.leaves import Aligned, Leaf
from optim_transforms._inspect import optax_states, state_tree
from optim_transforms._wrappers.description import Core, Description, States
from optim_transforms._wrappers.groups import Group


@dataclasses.dataclass(frozen=True)
class Call:
    """The trees that `update` got.

    Attributes:
        aligned: The gradients and the parameters, leaf by leaf.
        params: The parameters, or `None`.
        model: The parameters, or else the gradients.
        groups: Those of `grouped`, or one with every leaf.
        core: What is known of the optimizer inside.
        trained: The leaves that are floating point, of 16 bits or more, and not frozen.
        halves: The half-precision parameters that are widened for the optimizer, and rounded here.
        input_types: The dtype in which the optimizer needs a gradient, if not in at least float32.
        output_types: The dtype of a leaf's update, unless it stays as the optimizer gives it.
    """

    aligned: Aligned
    params: PyTree
    model: PyTree
    groups: list[Group]
    core: Core
    trained: dict[str, Leaf]
    halves: Arrays
    input_types: dict[str, np.dtype]
    output_types: dict[str, np.dtype]

    @classmethod
    def of(
        cls, description: Description, states: States, updates: PyTree, params: PyTree
    ) -> "Call":
        """Lines up the arguments of `update`."""
        for slot, name in _NEED_PARAMS.items():
            if slot in description.order:
                leaves.require_params(params, name)
        aligned = leaves.align(_with_a_none_for_each_leaf(updates, params), params)
        model = updates if params is None else params
        if description.groups is None:
            groups = [Group(start=0, present={leaf.name for leaf in aligned.leaves}, factors={})]
        else:
            groups = description.groups.of_step(states.of("groups"), model)
        core = Core.of(states.cores)
        trained = _trained(aligned, groups, states)
        halves = _halves(description, core, groups, trained)

        # Optax alone gets the user's gradients and gives its own dtypes, if nothing changes them.
        is_touched = _changes_numbers(description)
        is_narrow = core.is_rigid or not (core.holds_ours or is_touched)
        input_types = {}
        if is_narrow and not (description.accumulation or description.rounding):
            input_types = {
                name: leaves.output_dtype(leaf if is_touched else leaf._replace(param=None))
                for name, leaf in trained.items()
            }
        is_cast = core.has_optimizer or (is_touched and not core.holds_ours)
        output_types = {
            name: leaves.output_dtype(leaf)
            for name, leaf in trained.items()
            if is_cast or name in halves
        }
        return cls(
            aligned=aligned,
            params=params,
            model=model,
            groups=groups,
            core=core,
            trained=trained,
            halves=halves,
            input_types=input_types,
            output_types=output_types,
        )

    @property
    def gradients(self) -> Arrays:
        """Those of the trained leaves that have one, in at least float32."""
        return {name: x.update for name, x in self.trained.items() if x.update is not None}

    @property
    def integers(self) -> Arrays:
        """The gradients of integer leaves, which another library may use to count or to store."""
        return {
            leaf.name: jnp.asarray(leaf.gradient)
            for leaf in self.aligned.leaves
            if _is_integer(leaf.gradient) and _is_integer(_like(leaf))
        }

    @property
    def widens(self) -> bool:
        """Whether the optimizer gets float32 where the user has half precision."""
        is_narrow = any(dtypes.is_half(leaf.gradient) for leaf in self.trained.values())
        return bool(self.halves) or (is_narrow and not self.input_types)

    def inputs(self, gradients: Arrays) -> PyTree:
        """The tree for the optimizer, with these gradients in place of the user's."""

        def of_leaf(leaf: Leaf) -> PyTree:
            if leaf.name not in gradients:
                return leaf.gradient
            gradient = gradients[leaf.name]
            return dtypes.as_array(gradient, self.input_types.get(leaf.name, gradient.dtype))

        return self.aligned.tree(map(of_leaf, self.aligned.leaves))

    def cast(self, updates: Arrays) -> Arrays:
        """`updates` in the dtypes in which they are returned."""
        types = self.output_types
        return {name: dtypes.as_array(x, types.get(name, x.dtype)) for name, x in updates.items()}

    def outputs(self, updates: Arrays) -> PyTree:
        """The tree that `update` returns: these updates, and zeros for the other leaves."""
        known = self.trained.keys() | self.integers.keys()
        updates = self.cast({name: x for name, x in updates.items() if name in known})

        def of_leaf(leaf: Leaf) -> PyTree:
            if leaf.name not in updates:
                return leaves.zero_update(leaf)
            return sharding.like(updates[leaf.name], _like(leaf))

        return self.aligned.tree(map(of_leaf, self.aligned.leaves))


_NEED_PARAMS = {"average": "averaged", "monitor": "monitored", "rounding": "A rounding wrapper"}


def _is_integer(leaf: object) -> bool:
    dtype = dtypes.dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, jnp.integer)


def _like(leaf: Leaf) -> PyTree:
    return leaf.gradient if leaf.param is None else leaf.param


def _with_a_none_for_each_leaf(updates: PyTree, params: PyTree) -> PyTree:
    """One `None` among the gradients may stand for a whole subtree."""
    if params is None:
        return updates
    aligned = leaves.align(updates, params)
    return aligned.tree(
        jax.tree.map(lambda _: None, leaf.param) if leaf.gradient is None else leaf.gradient
        for leaf in aligned.leaves
    )


def _trained(aligned: Aligned, groups: list[Group], states: States) -> dict[str, Leaf]:
    named = {leaf.name: _like(leaf) for leaf in aligned.leaves}
    moving: set[str] = set()
    for group, state in zip(groups, states.cores, strict=True):
        moving |= group.present - freezing.frozen_leaves(state, named)

    def trains(leaf: Leaf) -> bool:
        # Without parameters, only an accumulator's sum can tell that a `None` stands for an array.
        is_unknown = not aligned.has_params and leaf.gradient is None
        is_floating = leaf.update is not None or dtypes.is_floating(leaf.param) or is_unknown
        return is_floating and leaf.name in moving and not dtypes.is_tiny(leaf.param)

    return {leaf.name: leaf for leaf in aligned.leaves if trains(leaf)}


def _changes_numbers(description: Description) -> bool:
    guard = description.guard
    groups = description.groups
    is_scaled = guard is not None and (guard.max_norm or guard.loss_scale is not None)
    has_factors = groups is not None and (groups.max_norm or groups.rates)
    return bool(description.accumulation or description.rounding or is_scaled or has_factors)


def _halves(
    description: Description, core: Core, groups: list[Group], trained: dict[str, Leaf]
) -> Arrays:
    """An optimizer of ours does not round a widened parameter, so the step can be rounded last."""
    halves = {name: jnp.asarray(x.param) for name, x in trained.items() if dtypes.is_half(x.param)}
    if description.rounding:
        return halves
    scaled = [name for group in groups for name in halves if group.factors.get(name)]
    if core.holding(nesting.ROUNDERS):
        if scaled:
            raise ValueError(
                f"The factor of {paths.label(scaled[0])} would follow its rounding, since another "
                "stage lies between grouped and the rounding wrapper. Put that wrapper outside."
            )
        return {}
    return halves if core.has_optimizer and (scaled or not core.is_rigid) else {}


def run_core(
    description: Description,
    call: Call,
    group: Group,
    old: PyTree,
    *,
    gradients: Arrays,
    params: PyTree,
    around: Surroundings,
    extra: Extra,
) -> tuple[Arrays, PyTree]:
    """The steps of the group's leaves, and the new state."""
    absent = freezing.placeholders(paths.named_leaves(call.model), group.present)
    missed = around.missed if description.groups else None
    if call.core.holds_ours:
        extra = around.added_to(extra)

    def shown(tree: PyTree) -> PyTree:
        tree = paths.replace_leaves(tree, absent) if absent else tree
        return _unboxed(tree) if description.for_nnx else tree

    def run(gradients: Arrays) -> tuple[PyTree, PyTree]:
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
    description: Description, updates: PyTree, old: PyTree, params: PyTree, extra: Extra
) -> tuple[PyTree, PyTree]:
    """`update` of another library, whose gradients need not be shaped like the parameters."""
    if not (description.for_nnx and paths.find(paths.is_box, updates)):
        return description.core.update(updates, old, params, **extra)
    results = description.core.update(*_unboxed((updates, old, params)), **extra)
    return jax.tree.unflatten(jax.tree.structure((updates, old)), jax.tree.leaves(results))


def selected(
    taken: jax.Array | None, new: PyTree, old: PyTree, done: Sequence[jax.Array] = ()
) -> Any:
    """The state `new` if the step is `taken`, or else `old`. Arrays in `done` are so already."""
    if taken is None:
        return new
    ready = set(map(id, done))

    def select(new: PyTree, old: PyTree) -> PyTree:
        if new is old or id(new) in ready:
            return new
        return jnp.where(taken, new, protocol.cast_like(old, new))

    return jax.tree.map(select, new, old)


def with_old_buffers(sits_out: Arrays, new: PyTree, old: PyTree, model: PyTree) -> PyTree:
    """The state `new`, with the buffers of `old` for each leaf whose flag in `sits_out` is true."""
    if not sits_out:
        return new
    root = state_tree.parse_state(new, model)
    olds = dict(zip(root.walk(), state_tree.parse_state(old, model).walk(), strict=True))

    def changes(stage: state_tree.Stage) -> tuple[dict[str, Any], dict[str, Any]]:
        buffers: dict[str, dict[str, PyTree]] = {field: {} for field in stage.buffers}
        for field, named in stage.buffers.items():
            for name, buffer in named.items():
                owner = paths.enclosing(name, sits_out)
                if owner is not None:
                    before = olds[stage].buffers[field][name]
                    buffers[field][name] = selected(~sits_out[owner], buffer, before)
        return buffers, {}

    return root.rebuild(changes)


def _unboxed(tree: PyTree) -> PyTree:
    """`tree` as `nnx.Optimizer` passes it. Only so does it match a state without empty boxes."""
    return jax.tree.map(paths.unboxed, tree, is_leaf=paths.is_box)


def _moved_on(state: PyTree, steps: int | jax.Array) -> PyTree:
    """`state`, with `steps` more on the counts from which Optax reads its schedules."""

    def is_scheduled(node: PyTree) -> bool:
        return type(node).__name__ in optax_states.SCHEDULED

    def move(node: PyTree) -> PyTree:
        if not is_scheduled(node):
            return node
        if hasattr(node, "inner_state"):
            node = node._replace(inner_state=_moved_on(node.inner_state, steps))
        return node._replace(count=jax.tree.map(lambda count: count + steps, node.count))

    # A `grouped` inside moves its own.
    return jax.tree.map(
        move, state, is_leaf=lambda x: is_scheduled(x) or isinstance(x, GroupedState)
    )
