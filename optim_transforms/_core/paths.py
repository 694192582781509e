"""Names for the leaves of a tree."""

import collections
import zlib
from typing import Any

import jax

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


def label(name: str) -> str:
    """How an error message refers to a parameter."""
    return f"params[{name!r}]" if name else "params"


def fingerprint(name: str) -> int:
    """32 bits that depend on `name` alone, in every process: for seeding each leaf's noise."""
    return zlib.crc32(name.encode())
