"""Equinox calls nearly every leaf `weight`, so the type of its module decides."""

from collections.abc import Iterator
from typing import Any

import jax

from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import PyTree

_DENSE = {"Linear", "GRUCell", "LSTMCell"}
_CONVOLUTION = {"Conv", "ConvTranspose"}
_OTHER = {"Embedding", "LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "WeightNorm", "PReLU"}


def parents(tree: PyTree, parent: Any = None) -> Iterator[Any]:
    """The node that holds each leaf, in leaf order."""
    children, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    if jax.tree_util.treedef_is_leaf(structure) and children:
        yield parent
    else:
        for child in children:
            yield from parents(child, tree)


def is_layer(module: Any) -> bool:
    """Whether `module` is one of Equinox's own layers, or derives from one."""
    return bool(_kinds(module) & (_DENSE | _CONVOLUTION | _OTHER))


def is_table(module: Any) -> bool:
    """Whether `module` is an `Embedding`."""
    return "Embedding" in _kinds(module)


def layout(module: Any, field: str, rank: int) -> Matrix | None:
    """The axes of a layer's array: (.., out, in, window..), where the leading ones are a stack."""
    kinds = _kinds(module)
    if kinds & _OTHER or not field.startswith("weight"):
        return None
    outputs = rank - 2 - (module.num_spatial_dims if kinds & _CONVOLUTION else 0)
    return Matrix(inputs=tuple(range(outputs + 1, rank)), outputs=(outputs,))


def _kinds(module: Any) -> set[str]:
    return {
        kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("equinox.")
    }
