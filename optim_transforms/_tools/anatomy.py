"""Reads any optimizer state, ours or Optax's, as a tree of blocks with buffers.

By Optax's convention a state is a named tuple whose class name contains "State". Each of its fields
holds other states, or one buffer for each parameter, or something shared, such as a counter.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._core import dtypes, paths
from optim_transforms._core.types import PyTree

COUNTERS = ("count", "step", "gradient_step")
# When the parameters are one scalar, only its name tells a buffer from a shared number.
_BUFFERS = {
    "mu",
    "nu",
    "nu_max",
    "trace",
    "sum_of_squares",
    "velocity",
    "direction",
    "compensation",
    "gradient_sum",
    "acc_grads",
}
# `optax.inject_hyperparams` keeps the settings in the state.
_SETTINGS = "hyperparams"


@dataclasses.dataclass(eq=False)
class Node:
    """A state, or a container of states."""

    value: Any
    parent: "Node | None"
    children: list["Node"] = dataclasses.field(default_factory=list)
    buffers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def kind(self) -> str:
        """The name of the state's class."""
        return type(self.value).__name__

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, in the order in which they run."""
        yield self
        for child in self.children:
            yield from child.walk()

    def lineage(self) -> Iterator["Node"]:
        """This node and all above it, nearest first."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()

    def counters(self) -> list[int]:
        """The values of this node's own step counters."""
        return [int(jax.tree.leaves(self.shared[n])[0]) for n in COUNTERS if n in self.shared]

    def rebuild(self, new_fields: Callable[["Node"], dict[str, Any]]) -> Any:
        """The state, with the fields that `new_fields` gives for each node."""
        rebuilt = iter([child.rebuild(new_fields) for child in self.children])
        parts, structure = _parts(self.value)
        value = structure.unflatten(next(rebuilt) if _holds_state(p) else p for p in parts)
        return value._replace(**new_fields(self)) if _is_state(value) else value


def dissect(state: Any, params: PyTree, parent: Node | None = None) -> Node:
    """The tree of `state`, which belongs to parameters like `params`."""
    node = Node(state, parent)
    node.children = [dissect(p, params, node) for p in _parts(state)[0] if _holds_state(p)]
    for field in state._fields if _is_state(state) else ():
        value = getattr(state, field)
        if _holds_state(value) or not (named := paths.named_leaves(value)):
            continue
        if field != _SETTINGS and _is_buffer(field, named, params):
            node.buffers[field] = named
        else:
            node.shared[field] = value
    return node


def _is_buffer(field: str, named: dict[str, Any], params: PyTree) -> bool:
    if "" not in named:
        return True
    is_array = field in _BUFFERS or (dtypes.is_floating(named[""]) and jnp.ndim(named[""]) > 0)
    return is_array and "" in paths.named_leaves(params)


def _is_state(value: Any) -> bool:
    return (
        isinstance(value, tuple) and hasattr(value, "_fields") and "State" in type(value).__name__
    )


def _holds_state(value: Any) -> bool:
    return any(map(_is_state, jax.tree.leaves(value, is_leaf=_is_state)))


def _parts(value: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(value, is_leaf=lambda node: node is not value)
