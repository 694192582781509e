"""Names for the leaves of a tree."""

import collections
import zlib
from typing import Any

import jax
import optax

from optim_transforms._core.types import PyTree

_VALUE_BOX = jax.tree_util.GetAttrKey("value")


def flatten_with_names(tree: PyTree, is_leaf: Any = None) -> tuple[list[str], list[Any], Any]:
    """The leaves' names, the leaves and the structure. Here `None` counts as a leaf.

    A name is the path joined by "/". It leaves out Flax's `value` box, because NNX passes boxed
    parameters to `init` and bare ones to `update`.
    """
    entries, structure = jax.tree.flatten_with_path(
        tree, is_leaf=lambda node: node is None or (is_leaf is not None and is_leaf(node))
    )
    children = collections.Counter(path[:-1] for path, _ in entries)
    names = []
    for path, _ in entries:
        boxed = path[-1:] == (_VALUE_BOX,) and children[path[:-1]] == 1
        names.append(jax.tree_util.keystr(path[:-1] if boxed else path, simple=True, separator="/"))
    return names, [leaf for _, leaf in entries], structure


def every_name(tree: PyTree) -> list[str]:
    """The leaves' names, with those that an enclosing `optax.partition` has sent elsewhere."""
    return flatten_with_names(tree, _is_masked)[0]


def prefixes(name: str) -> list[str]:
    """`name`, and then the name of each subtree that holds it, up to "" for the whole tree."""
    parts = name.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts), -1, -1)]


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves by name, in order, without the `None`s."""
    names, leaves, _ = flatten_with_names(tree)
    named: dict[str, Any] = {}
    for name, leaf in zip(names, leaves, strict=True):
        if leaf is None:
            continue
        if name in named:
            raise ValueError(f"Two leaves have the path {name!r}. Rename the key that has a '/'.")
        named[name] = leaf
    return named


def replace_leaves(tree: PyTree, values: dict[str, Any]) -> PyTree:
    """`tree` with the leaves that `values` names replaced."""
    names, leaves, structure = flatten_with_names(tree)
    return structure.unflatten(map(values.get, names, leaves))


def unboxed(tree: PyTree) -> PyTree:
    """`tree` without Flax's `value` boxes. Its leaves keep their names."""

    def is_box(node: Any) -> bool:
        entries, _ = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is None or _is_masked(x))
        return [path for path, _ in entries] == [(_VALUE_BOX,)]

    def content(node: Any) -> Any:
        return jax.tree.leaves(node, is_leaf=lambda x: x is not node)[0] if is_box(node) else node

    return jax.tree.map(content, tree, is_leaf=is_box)


def label(name: str) -> str:
    """How an error message refers to a parameter."""
    return f"params[{name!r}]" if name else "params"


def fingerprint(name: str) -> int:
    """32 bits that depend on `name` alone, in every process: for seeding each leaf's noise."""
    return zlib.crc32(name.encode())


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
