"""Names for the leaves of a tree."""

import collections
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import optax
from jax.tree_util import KeyPath, PyTreeDef

from optim_transforms._core import dtypes
from optim_transforms._core.states import Quantized
from optim_transforms._core.types import PyTree

_VALUE_BOX = jax.tree_util.GetAttrKey("value")


def flatten_with_names(tree: PyTree) -> tuple[list[str], list[Any], PyTreeDef]:
    """The leaves' names, the leaves and the structure. Here `None` counts as a leaf.

    A name is the path joined by "/". It leaves out Flax's `value` box, because NNX passes boxed
    parameters to `init` and bare ones to `update`.
    """
    entries, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is None)
    if any(path[-1:] == (_VALUE_BOX,) for path, _ in entries):
        entries = [(path, leaf) for path, leaf in with_paths(tree) if not is_masked(leaf)]
    return [name_of(path) for path, _ in entries], [leaf for _, leaf in entries], structure


def flatten_to(tree: PyTree, leaves: Collection[str]) -> tuple[list[str], list[Any], PyTreeDef]:
    """`flatten_with_names` for buffers: `Quantized`, or a tuple under one of `leaves`, is one."""

    def is_leaf(path: KeyPath, node: PyTree) -> bool:
        if not isinstance(node, tuple) or is_masked(node):
            return node is None
        name = name_of(path[:-1] if path[-1:] == (_VALUE_BOX,) else path)
        return isinstance(node, Quantized) or (name in leaves and type(node) is tuple)

    entries, structure = jax.tree.flatten_with_path(tree, is_leaf, is_leaf_takes_path=True)
    outline = jax.tree.unflatten(structure, [0] * len(entries))
    names, _, _ = flatten_with_names(outline)
    return names, [node for _, node in entries], structure


def every_name(tree: PyTree) -> list[str]:
    """The leaves' names, with those that an enclosing `optax.partition` has sent elsewhere."""
    return [name_of(path) for path, _ in with_paths(tree)]


def by_keys(tree: PyTree) -> dict[tuple[str, ...], Any]:
    """Like `every_name`, with the leaves, and with the keys not joined: a key may hold a "/"."""
    return {tuple(name_of((key,)) for key in path): leaf for path, leaf in with_paths(tree)}


def prefixes(name: str) -> list[str]:
    """`name`, and then the name of each subtree that holds it, up to "" for the whole tree."""
    parts = name.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts), -1, -1)]


def enclosing(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that is `name` or holds it, as a parameter holds a tree of buffers."""
    return next((prefix for prefix in prefixes(name) if prefix in names), None)


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves by name, in order, without the `None`s."""
    names, leaves, _ = flatten_with_names(tree)
    named = [(name, leaf) for name, leaf in zip(names, leaves, strict=True) if leaf is not None]
    refuse_repeats(name for name, _ in named)
    return dict(named)


def floating_leaves(tree: PyTree) -> dict[str, Any]:
    """Those of `named_leaves` that are floating point."""
    return {name: leaf for name, leaf in named_leaves(tree).items() if dtypes.is_floating(leaf)}


def refuse_repeats(names: Iterable[str]) -> None:
    """Refuses a tree such as {"a/b": .., "a": {"b": ..}}, since leaves are told by name."""
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"Two leaves have the path {name!r}. Rename the key that has a '/'.")


def replace_leaves(tree: PyTree, values: dict[str, Any]) -> PyTree:
    """`tree` with the leaves that `values` names replaced."""
    names, leaves, structure = flatten_with_names(tree)
    return structure.unflatten(map(values.get, names, leaves))


def children(node: PyTree) -> tuple[list[tuple[str, PyTree]], PyTreeDef]:
    """The (key, child) pairs of a container, and the structure that puts it together again."""
    entries, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(name_of(path), child) for path, child in entries], structure


def find(wanted: Callable[[Any], Any], tree: PyTree, *, nested: bool = False) -> list[PyTree]:
    """The containers and leaves that `wanted` picks, in order. With `nested`, those inside too."""
    found = []

    def stops(node: PyTree) -> bool:
        if not wanted(node):
            return False
        found.append(node)
        return not nested

    jax.tree.leaves(tree, is_leaf=stops)
    return found


def is_box(node: PyTree) -> bool:
    """Whether `node` is a Flax box: one leaf under the attribute `value`."""
    entries, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [path for path, _ in entries] == [(_VALUE_BOX,)] and every_name(node) == [""]


def is_empty_box(node: PyTree) -> bool:
    """Whether `node` is a Flax box around a placeholder."""
    return is_box(node) and not jax.tree.leaves(node)


def unboxed(node: PyTree) -> PyTree:
    """The content of a Flax box. Anything else is returned as it is."""
    if not is_box(node):
        return node
    [(_, content)], _ = children(node)
    return content


def figures_like(params: PyTree, values: dict[str, Any]) -> PyTree:
    """A tree like `params` of small arrays that describe some leaves, with `None` for the rest."""
    names = named_leaves(params)
    if not names:
        # `optax.tree_map_params` passes a tree with no leaves, and would take it for a buffer.
        return jax.numpy.ones(())
    # A Flax box holds its parameter's sharding, which such an array cannot take.
    bare = jax.tree.map(unboxed, params, is_leaf=is_box)
    return replace_leaves(bare, dict.fromkeys(names) | values)


def without_statistics(tree: PyTree) -> PyTree:
    """`tree` with `None` for what Flax keeps beside its parameters, such as a running variance.

    These are linen's `batch_stats`, and each variable of NNX that is no `Param`.
    """

    def is_statistic(path: KeyPath, node: object) -> bool:
        if path[-1:] == (jax.tree_util.DictKey("batch_stats"),):
            return True
        classes = type(node).__mro__
        names = {each.__name__ for each in classes if each.__module__.startswith("flax.nnx")}
        return "Variable" in names and "Param" not in names

    def kept(path: KeyPath, node: object) -> object:
        return None if is_statistic(path, node) else node

    return jax.tree.map_with_path(kept, tree, is_leaf=is_statistic, is_leaf_takes_path=True)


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


def with_paths(tree: PyTree) -> list[tuple[KeyPath, Any]]:
    """The leaves, `None` among them, each with its path without Flax's `value` box."""
    # A masked leaf counts, or a field named `value` would look like a box once it stood alone.
    entries, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is None or is_masked(x))
    sizes = collections.Counter(path[:-1] for path, _ in entries)
    return [
        (path[:-1] if path[-1:] == (_VALUE_BOX,) and sizes[path[:-1]] == 1 else path, leaf)
        for path, leaf in entries
    ]


def name_of(path: KeyPath) -> str:
    """The keys, joined by "/"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_masked(node: object) -> bool:
    """Whether `node` stands for a leaf that a mask or a partition has sent elsewhere."""
    return isinstance(node, optax.MaskedNode)
