"""Reads a leaf by the conventions of its framework.

A leaf's side and axes are part of a saved state, so what these rules read must never change.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import PyTree
from optim_transforms._routing import names
from optim_transforms._routing.names import WIDEST_WINDOW, Kernels, Parts, Shape
from optim_transforms._routing.tables import Reading

IN_OUT = Matrix(inputs=(0,), outputs=(1,))
OUT_IN = Matrix(inputs=(1,), outputs=(0,))
UNNAMED = Reading(IN_OUT, "rank 2, as (in, out)")


class Reader:
    """Reads the floating leaves of a tree with the given shapes.

    Without `by_role`, heads and tables of rank 2 are matrices too, as in PyTorch's Muon.
    """

    def __init__(self, shapes: dict[Parts, Shape], *, by_role: bool = True) -> None:
        self.shapes = shapes
        self.kernels = Kernels(shapes)
        self.by_role = by_role
        self._shared = names.common_length(shapes)

    def read(self, parts: Parts, rank: int, parent: object) -> Reading | None:
        """The reading of a leaf that `parent` holds, or `None` if its axes are ambiguous."""
        # Tables have the same layout in every framework, and PyTorch reads their rows as outputs.
        by_rows = OUT_IN if rank == 2 and not self.by_role else None
        if rank < 2:
            return Reading(None, "a vector" if rank else "a scalar")
        if not by_rows and self.is_head(parts):
            return Reading(None, "named as a head")
        if is_layer(parent):
            matrix = layout(parent, parts[-1], rank)
            return Reading(matrix or by_rows, f"in Equinox's {type(parent).__name__}")
        if self.is_bias_or_gain(parts):
            return Reading(by_rows, "named as a bias or gain")
        if self.is_table(parts):
            return Reading(by_rows, "named as a table")
        return self.read_weight(parts, rank)

    def is_head(self, parts: Parts) -> bool:
        """Whether the leaf lies in an output head."""
        return names.is_head(parts, self._shared)

    def is_bias_or_gain(self, parts: Parts) -> bool:
        """Whether the leaf holds vectors, whatever its rank."""
        return names.is_bias_or_gain(parts)

    def is_table(self, parts: Parts) -> bool:
        """Whether the leaf is looked up, and not multiplied."""
        return names.is_table(parts, len(self.shapes[parts]))

    def read_weight(self, parts: Parts, rank: int) -> Reading | None:
        """`read` for the weight of a hidden layer."""
        if rank == 2:
            return UNNAMED
        matrix = self.kernels.layout(parts) if parts[-1] in ("kernel", "w") else None
        if matrix is None:
            return None
        if self.kernels.in_attention(parts):
            return Reading(matrix, "attention, with heads")
        grounds = "its bias" if self.kernels.bias(parts) else "its name and neighbours"
        return Reading(matrix, f"a kernel, by {grounds}")


_DENSE = {"Linear", "GRUCell", "LSTMCell"}
_CONVOLUTION = {"Conv", "ConvTranspose"}
_OTHER = {"Embedding", "LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "WeightNorm", "PReLU"}


def parents(tree: PyTree, parent: object = None) -> Iterator[PyTree]:
    """The node that holds each leaf, in leaf order."""
    children, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    if jax.tree_util.treedef_is_leaf(structure) and children:
        yield parent
    else:
        for child in children:
            yield from parents(child, tree)


def is_layer(module: object) -> bool:
    """Whether `module` is one of Equinox's own layers, or derives from one."""
    return bool(_kinds(module) & (_DENSE | _CONVOLUTION | _OTHER))


def is_table(module: object) -> bool:
    """Whether `module` is an `Embedding`."""
    return "Embedding" in _kinds(module)


def layout(module: Any, field: str, rank: int) -> Matrix | None:
    """The axes of a layer's array: (.., out, in, window..), where the leading ones are a stack."""
    kinds = _kinds(module)
    if kinds & _OTHER or not field.startswith("weight"):
        return None
    outputs = rank - 2 - (module.num_spatial_dims if kinds & _CONVOLUTION else 0)
    return Matrix(inputs=tuple(range(outputs + 1, rank)), outputs=(outputs,))


def _kinds(module: object) -> set[str]:
    return {
        kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("equinox.")
    }


# What a task's class, DDP, PEFT or `torch.compile` puts in front of the model's own names.
_WRAPPERS = {"params", "model", "module", "base_model", "_orig_mod"}
_HEADS = {"fc", "score", "qa_outputs", "proj_out", "output", "vocab_projector", "embed_out"}
# GPT-2's layers, and whether each has more outputs than inputs where it is not square.
_GPT2_WIDENS = {"c_attn": True, "c_fc": True, "q_attn": True, "c_proj": False}


class PyTorchReader(Reader):
    """Dense layers are (out, in), and convolutions (out, in, window..)."""

    def is_head(self, parts: Parts) -> bool:
        own = _own(parts)
        is_top = len(own) == 2 and own[0] in _HEADS
        return super().is_head(parts) or is_top or (len(own) > 1 and own[0] == "cls")

    def is_table(self, parts: Parts) -> bool:
        is_shared = _own(parts)[:-1] == ("shared",)
        return is_shared or names.is_table(_unadapted(parts), len(self.shapes[parts]))

    def read_weight(self, parts: Parts, rank: int) -> Reading | None:
        if parts[-1] == "kernel":
            return super().read_weight(parts, rank)
        # PyTorch's own Muon knows nothing of GPT-2.
        if _gpt2_module(parts) and self.by_role:
            return self._gpt2(parts)
        if rank == 2:
            return Reading(OUT_IN, "PyTorch's (out, in)")
        return self._higher_rank(parts) if parts[-1] == "weight" else None

    def _higher_rank(self, parts: Parts) -> Reading | None:
        shape = self.shapes[parts]
        bias = self._bias(parts)
        rest = tuple(range(2, len(shape)))
        convolution = Reading(Matrix((1, *rest), (0,)), "PyTorch's convolution")
        transposed = Reading(Matrix((0, *rest), (1,)), "PyTorch's transposed convolution")
        if bias is None:
            has_window = max(shape[2:]) <= WIDEST_WINDOW and not names.is_projection(parts)
            if not has_window and not names.is_convolution(parts):
                return None
            return transposed if names.is_transposed(parts) else convolution
        if bias == shape[1:2] and (bias != shape[:1] or names.is_transposed(parts)):
            return transposed
        if bias == shape[:1]:
            return convolution
        if bias != shape[: len(bias)] or not 1 < len(bias) < len(shape):
            return None
        stacked = Matrix(tuple(range(len(bias), len(shape))), (len(bias) - 1,))
        return Reading(stacked, "a stack of PyTorch's layers, by its bias")

    def _gpt2(self, parts: Parts) -> Reading | None:
        """Hugging Face's GPT-2 stores (in, out). nanoGPT has the same names, and (out, in)."""
        scopes = (parts[:depth] for depth in range(len(parts), -1, -1))
        known = self._inputs_come_first
        first = next((known[scope] for scope in scopes if scope in known), None)
        if first is None:
            return None
        rank = len(self.shapes[parts])
        rows = (rank - 2,)
        columns = (rank - 1,)
        if first:
            return Reading(Matrix(rows, columns), "GPT-2's (in, out)")
        return Reading(Matrix(columns, rows), "PyTorch's (out, in)")

    @functools.cached_property
    def _inputs_come_first(self) -> dict[Parts, bool]:
        """What the layers that are not square say, for themselves and for the scopes above."""
        known: dict[Parts, bool] = {}
        for parts, shape in self.shapes.items():
            module = _gpt2_module(parts)
            if module and len(shape) > 1 and shape[-2] != shape[-1]:
                bias = self._bias(parts)
                widens = shape[-1] > shape[-2]
                first = bias[-1] == shape[-1] if bias else widens == _GPT2_WIDENS[module]
                for depth in range(len(parts) + 1):
                    known.setdefault(parts[:depth], first)
        return known

    def _bias(self, parts: Parts) -> Shape | None:
        return self.shapes.get((*parts[:-1], "bias"))


def _own(parts: Parts) -> Parts:
    """The path from the model's top level, without the indices of a `Sequential`."""
    start = next((at for at, part in enumerate(parts) if part not in _WRAPPERS), 0)
    rest = _unadapted(parts[start + 1 :])
    return (parts[start], *(part for part in rest if not part.isdigit()))


def _unadapted(parts: Parts) -> Parts:
    """The path that a layer had before PEFT wrapped it or copied it."""
    if parts[-3:-2] == ("modules_to_save",):
        return (*parts[:-3], parts[-1])
    return tuple(part for part in parts if part not in ("base_layer", "original_module"))


def _gpt2_module(parts: Parts) -> str | None:
    *_, module, leaf = ("", "", *_unadapted(parts))
    return module if leaf == "weight" and module in _GPT2_WIDENS else None


FEED_FORWARD = {"wi", "wi_0", "wi_1", "wo"}
_INTO_HEADS = {"query", "key", "value", "wq_b", "wkv_b", "qkv_proj"}


class MaxTextReader(Reader):
    """Each kind of layer has a fixed rank, and one more if it is scanned."""

    def is_bias_or_gain(self, parts: Parts) -> bool:
        return super().is_bias_or_gain(parts) or parts[-1] == "sinks"

    def read_weight(self, parts: Parts, rank: int) -> Reading | None:
        module = parts[-2] if len(parts) > 1 else ""
        if parts[-1] in FEED_FORWARD and rank in (3, 4):
            return Reading(Matrix((rank - 2,), (rank - 1,)), "MaxText's experts")
        if parts[-1] != "kernel" or rank == 2 or names.is_convolution(parts):
            return super().read_weight(parts, rank)
        if module in _INTO_HEADS:
            return Reading(Matrix((0,), (rank - 2, rank - 1)), "MaxText's attention")
        if module == "out":
            return Reading(Matrix((0, rank - 2), (rank - 1,)), "MaxText's attention")
        # A fused `wi` has one more axis, for its two halves.
        if rank == 3 or module == "wi":
            return Reading(Matrix((0,), (rank - 1,)), "MaxText's scanned dense layer")
        return super().read_weight(parts, rank)
