"""Names for the leaves of a tree."""

import collections
import math
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import optax

from optim_transforms._core.states import Quantized
from optim_transforms._core.types import PyTree

_VALUE_BOX = jax.tree_util.GetAttrKey("value")


@jax.tree_util.register_pytree_node_class
class Absent(optax.MaskedNode):
    """Stands for a leaf that `grouped` keeps from an optimizer.

    Like its base class it has no children, so every transformation skips it. But it still tells
    the leaf's shape, by which Muon reads the leaves around it.
    """

    shape: tuple[int, ...] = ()
    is_floating = False

    @property
    def ndim(self) -> int:
        """For a mask function that walks the tree by itself, as Flax's do."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """Likewise."""
        return math.prod(self.shape)

    def tree_flatten(self) -> tuple[tuple[()], Any]:
        return (), (self.shape, self.is_floating)

    @classmethod
    def tree_unflatten(cls, facts: tuple[tuple[int, ...], bool], _: Any = ()) -> "Absent":
        node = cls()
        node.shape, node.is_floating = facts
        return node


def absent_leaves(tree: PyTree) -> dict[str, tuple[int, ...] | None]:
    """The shape of each `Absent` leaf by name, or `None` if it is not floating point."""
    absent = [(_join(path), leaf) for path, leaf in _entries(tree) if isinstance(leaf, Absent)]
    return {name: leaf.shape if leaf.is_floating else None for name, leaf in absent}


def with_absent_shapes(tree: PyTree) -> PyTree:
    """`tree` as the whole model: each `Absent` leaf becomes a `jax.ShapeDtypeStruct`."""

    def shown(node: Any) -> Any:
        if not isinstance(node, Absent):
            return node
        return jax.ShapeDtypeStruct(node.shape, "float32" if node.is_floating else "int32")

    return jax.tree.map(shown, tree, is_leaf=_is_masked)


def flatten_with_names(tree: PyTree) -> tuple[list[str], list[Any], Any]:
    """The leaves' names, the leaves and the structure. Here `None` counts as a leaf.

    A name is the path joined by "/". It leaves out Flax's `value` box, because NNX passes boxed
    parameters to `init` and bare ones to `update`.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is None)
    return [_join(path) for path, leaf in _entries(tree) if not _is_masked(leaf)], leaves, structure


def flatten_to(tree: PyTree, leaves: Collection[str]) -> tuple[list[str], list[Any], Any]:
    """`flatten_with_names` for buffers: `Quantized`, or a tuple under one of `leaves`, is one."""

    def is_leaf(path: Any, node: Any) -> bool:
        if not isinstance(node, tuple) or _is_masked(node):
            return node is None
        name = _join(path[:-1] if path[-1:] == (_VALUE_BOX,) else path)
        return isinstance(node, Quantized) or (name in leaves and type(node) is tuple)

    entries, structure = jax.tree.flatten_with_path(tree, is_leaf, is_leaf_takes_path=True)
    names = flatten_with_names(jax.tree.unflatten(structure, [0] * len(entries)))[0]
    return names, [node for _, node in entries], structure


def every_name(tree: PyTree) -> list[str]:
    """The leaves' names, with those that an enclosing `optax.partition` has sent elsewhere."""
    return [_join(path) for path, _ in _entries(tree)]


def by_keys(tree: PyTree) -> dict[tuple[str, ...], Any]:
    """Like `every_name`, with the leaves, and with the keys not joined: a key may hold a "/"."""
    return {tuple(_join((key,)) for key in path): leaf for path, leaf in _entries(tree)}


def prefixes(name: str) -> list[str]:
    """`name`, and then the name of each subtree that holds it, up to "" for the whole tree."""
    parts = name.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts), -1, -1)]


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves by name, in order, without the `None`s."""
    names, leaves, _ = flatten_with_names(tree)
    named = [(name, leaf) for name, leaf in zip(names, leaves, strict=True) if leaf is not None]
    refuse_repeats(name for name, _ in named)
    return dict(named)


def refuse_repeats(names: Iterable[str]) -> None:
    """Refuses a tree such as {"a/b": .., "a": {"b": ..}}, where leaves must be told by name."""
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"Two leaves have the path {name!r}. Rename the key that has a '/'.")


def replace_leaves(tree: PyTree, values: dict[str, Any]) -> PyTree:
    """`tree` with the leaves that `values` names replaced."""
    names, leaves, structure = flatten_with_names(tree)
    refuse_repeats(name for name in names if name in values)
    return structure.unflatten(map(values.get, names, leaves))


def children(node: Any) -> tuple[list[tuple[str, Any]], Any]:
    """The (key, child) pairs of a container, and the structure that puts it together again."""
    entries, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(_join(path), child) for path, child in entries], structure


def is_box(node: Any) -> bool:
    """Whether `node` is a Flax box: one leaf under the attribute `value`."""
    entries, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [path for path, _ in entries] == [(_VALUE_BOX,)] and every_name(node) == [""]


def unboxed(node: Any) -> Any:
    """The content of a Flax box. Anything else is returned as it is."""
    return children(node)[0][0][1] if is_box(node) else node


def label(name: str) -> str:
    """How an error message refers to a parameter."""
    return f"params[{name!r}]" if name else "params"


def some(names: Sequence[str], shown: int = 1) -> str:
    """How a message refers to several parameters."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(map(label, names[:shown])) + rest


def fingerprint(name: str) -> int:
    """32 bits that depend on `name` alone, in every process: for seeding each leaf's noise."""
    return zlib.crc32(name.encode())


def streams(tree: PyTree) -> list[str]:
    """The names of `flatten_with_names`, with each repeat numbered so that its noise differs."""
    seen: collections.Counter[str] = collections.Counter()
    distinct = []
    for path, leaf in _entries(tree):
        seen[name := _join(path)] += 1
        if not _is_masked(leaf):
            distinct.append(name if seen[name] == 1 else f"{name}\0{seen[name]}")
    return distinct


def _entries(tree: PyTree) -> list[tuple[Any, Any]]:
    # A masked leaf counts, or a field named `value` would look like a box once it stood alone.
    entries, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is None or _is_masked(x))
    sizes = collections.Counter(path[:-1] for path, _ in entries)
    return [
        (path[:-1] if path[-1:] == (_VALUE_BOX,) and sizes[path[:-1]] == 1 else path, leaf)
        for path, leaf in entries
    ]


def _join(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
