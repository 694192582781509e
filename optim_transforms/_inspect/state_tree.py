"""Reads any optimizer state as a tree of stages, each with its buffers and its shared values."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import jax
import optax

from optim_transforms._core import dtypes, freezing, paths, states
from optim_transforms._core.settings import Time
from optim_transforms._core.states import (
    BiasCorrectionState,
    BlockState,
    FirstMomentState,
    GroupedState,
    GroupState,
    Role,
    SecondMomentState,
)
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import introspection, protocol
from optim_transforms._inspect import optax_states

Result = TypeVar("Result")
# The field name of a state that is one array or tree.
BARE = "state"
_BUFFERS = (Role.BUFFERS, Role.LOOSE_BUFFERS, Role.BUFFER_GROUP)


@dataclasses.dataclass(eq=False)
class Stage:
    """A state, or a container of states.

    Attributes:
        value: The state.
        parent: The node that holds it.
        key: Its field, index or label there.
        roles: The role of each field.
        children: The states inside.
        buffers: For each buffer, the array of each leaf.
        shared: The other fields that hold arrays.
        info: What its block says of it, if it comes from `new_state` or `trace_init`.
    """

    value: Any
    parent: "Stage | None"
    key: str
    roles: dict[str, Role] = dataclasses.field(default_factory=dict)
    children: list["Stage"] = dataclasses.field(default_factory=list)
    buffers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_bare: bool = False
    info: introspection.BlockInfo = dataclasses.field(default_factory=introspection.BlockInfo)

    @property
    def kind(self) -> str:
        """The name of the state's class."""
        return BARE if self.is_bare else type(self.value).__name__

    @property
    def is_ours(self) -> bool:
        """Whether the roles are declared, and not guessed."""
        return bool(states.roles_of(self.value))

    @property
    def statistics(self) -> Collection[str]:
        """The buffers of a new state that are misread if they start afresh in mid-run."""
        return self.info.statistics if self.is_ours else optax_states.STATISTICS

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The labels of the partitions that this node lies in, outermost first."""
        if self.parent is None:
            return ()
        if isinstance(self.parent.value, Mapping):
            return (*self.parent.labels, self.key)
        return self.parent.labels

    @property
    def owners(self) -> set[str]:
        """The leaves for which this stage itself has a buffer."""
        return {name for named in self.buffers.values() for name in named}

    @functools.cached_property
    def groups(self) -> list["Stage"]:
        """The groups of `grouped` that this stage is, or lies in, innermost first."""
        return [stage for stage in self.lineage() if isinstance(stage.value, GroupState)]

    @property
    def group(self) -> "Stage | None":
        """The innermost of those."""
        return next(iter(self.groups), None)

    @property
    def grouped(self) -> "Stage":
        """For a group, the stage that holds it and counts the steps of the run."""
        return next(stage for stage in self.lineage() if isinstance(stage.value, GroupedState))

    @functools.cached_property
    def members(self) -> set[str]:
        """The parameters that a group trains."""
        return freezing.members(self.value)

    @property
    def is_chain(self) -> bool:
        """Whether the children run one after another."""
        holder = None if self.parent is None else self.parent.value
        if type(self.value) is tuple:
            return not isinstance(holder, GroupedState)
        return isinstance(self.value, dict) and not isinstance(holder, optax.PartitionState)

    def walk(self) -> Iterator["Stage"]:
        """This node and all below it, in the order in which they run."""
        yield self
        for child in self.children:
            yield from child.walk()

    def lineage(self) -> Iterator["Stage"]:
        """This node and all above it, nearest first."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()

    def fields(self, *wanted: Role) -> list[str]:
        """The shared fields that have one of these roles."""
        return [field for field in self.shared if self.roles[field] in wanted]

    def integers(self, role: Role) -> list[int]:
        """The values of this node's own counters, or of its tally."""
        return [int(jax.tree.leaves(self.shared[field])[0]) for field in self.fields(role)]

    def rebuild(
        self, changes: Callable[["Stage"], tuple[Mapping[str, Any], Mapping[str, Any]]]
    ) -> PyTree:
        """The state, with the buffers and the shared fields that `changes` gives for each node."""
        buffers, shared = changes(self)
        rebuilt = iter([child.rebuild(changes) for child in self.children])

        def new(field: str, part: PyTree) -> PyTree:
            if self.roles[field] is Role.INNER:
                return next(rebuilt)
            if self.roles[field] is Role.BUFFER_GROUP:
                return {n: _replaced(tree, buffers.get(n, {})) for n, tree in part.items()}
            if self.roles[field] in _BUFFERS:
                return _replaced(part, buffers.get(field, {}))
            return shared.get(field, part)

        if self.is_bare:
            return new(BARE, self.value)
        parts, structure = paths.children(self.value)
        return structure.unflatten([new(field, part) for field, part in parts])


def parse_state(state: PyTree, params: PyTree) -> Stage:
    """The tree of `state`, which belongs to parameters like `params`."""
    reader = optax_states.Reader(params)
    names = paths.named_leaves(params)

    def visit(value: PyTree, parent: Stage | None, key: str) -> Stage:
        declared = states.roles_of(value)
        node = Stage(value, parent, key, is_bare=not declared and reader.is_bare(value))
        node.info = introspection.read(value) or node.info
        parts = [(BARE, value)] if node.is_bare else paths.children(value)[0]
        for field, part in parts:
            role = declared.get(field) or reader.role(value, field, part)
            node.roles[field] = role
            if role is Role.INNER:
                node.children.append(visit(part, node, field))
            elif role in _BUFFERS:
                trees = part if role is Role.BUFFER_GROUP else {field: part}
                named = {
                    name: _named(tree, names if declared else ()) for name, tree in trees.items()
                }
                node.buffers |= {name: arrays for name, arrays in named.items() if arrays}
            elif jax.tree.leaves(part):
                node.shared[field] = part
        return node

    return visit(state, None, "")


def _named(buffers: PyTree, params: Collection[str]) -> dict[str, Any]:
    names, arrays, _ = paths.flatten_to(buffers, params)
    return {name: array for name, array in zip(names, arrays, strict=True) if array is not None}


def _replaced(buffers: PyTree, values: Mapping[str, Any]) -> PyTree:
    names, old, structure = paths.flatten_to(buffers, values)
    return structure.unflatten(map(values.get, names, old))


def named_arrays(params: PyTree) -> dict[str, Any]:
    """The leaves that can be traced, by name: an Equinox module also holds functions and flags."""
    return {n: p for n, p in paths.named_leaves(params).items() if dtypes.dtype_of(p) is not None}


def new_state(tx: AnyTransformation, params: PyTree) -> Stage:
    """The tree of `tx.init(params)`, whose stages carry their `BlockInfo`."""
    infos = trace_init(tx, params, lambda root: [stage.info.settled() for stage in root.walk()])
    # The arrays come from a call of their own, in which a jitted `init` keeps its out_shardings.
    root = parse_state(tx.init(params), protocol.read_refs(params))
    for stage, info in zip(root.walk(), infos, strict=True):
        stage.info = info
    return root


def _annotated(tx: AnyTransformation, params: PyTree) -> Stage:
    with introspection.collecting():
        state = tx.init(params)
    return parse_state(state, protocol.read_refs(params))


def derived_scalars(
    tx: AnyTransformation, params: PyTree, times: Mapping[int, Time]
) -> list[dict[str, jax.Array]]:
    """What some stages, by their place in `walk`, derive from their settings at these times."""
    params = protocol.read_refs(params)

    # A setting may be traced along with `init`, as under `optax.inject_hyperparams`.
    @jax.jit
    def derive(arrays: dict[str, jax.Array]) -> list[dict[str, jax.Array]]:
        stages = list(_annotated(tx, paths.replace_leaves(params, arrays)).walk())
        functions: list[Any] = [stages[place].info.scalars_after for place in times]
        return [function(time) for function, time in zip(functions, times.values(), strict=True)]

    return derive({n: x for n, x in named_arrays(params).items() if isinstance(x, jax.Array)})


def trace_init(tx: AnyTransformation, params: PyTree, read: Callable[[Stage], Result]) -> Result:
    """`read(new_state(tx, params))`, which must hold no array. No buffer is allocated."""
    params = protocol.read_refs(params)
    results = []

    def traced(arrays: dict[str, Any]) -> None:
        results.append(read(_annotated(tx, paths.replace_leaves(params, arrays))))

    jax.eval_shape(traced, named_arrays(params))
    return results[0]


def corrected_averages(root: Stage) -> dict[Stage, list[Stage]]:
    """For each bias correction, the blocks before it that may be its moving average, in order.

    These are the last average of ours, and any user's block with buffers since.
    """
    pairs: dict[Stage, list[Stage]] = {}
    averages: list[Stage] = []
    for node in root.walk():
        if isinstance(node.value, FirstMomentState | SecondMomentState) and node.buffers:
            averages = [node]
        elif isinstance(node.value, BlockState) and node.buffers:
            averages.append(node)
        elif isinstance(node.value, BiasCorrectionState) and averages:
            pairs[node] = averages
            averages = []
    return pairs
