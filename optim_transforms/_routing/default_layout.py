"""Reads a leaf by the conventions of Flax, Haiku and Equinox, which hold where no layout is given.

A leaf's side and axes are part of a saved state, so what these rules read must never change.
"""

from typing import Any

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing import equinox_layers, names
from optim_transforms._routing.kernel_axes import Kernels, Shape
from optim_transforms._routing.names import Parts
from optim_transforms._routing.tables import Reading

IN_OUT, OUT_IN = Matrix(inputs=(0,), outputs=(1,)), Matrix(inputs=(1,), outputs=(0,))
UNNAMED = Reading(IN_OUT, "rank 2, as (in, out)")


class Reader:
    """Reads the floating leaves of a tree with the given shapes.

    Without `by_role`, heads and tables of rank 2 are matrices too, as in PyTorch's Muon.
    """

    def __init__(self, shapes: dict[Parts, Shape], *, by_role: bool = True) -> None:
        self.shapes, self.kernels, self.by_role = shapes, Kernels(shapes), by_role
        self._shared = names.common_length(shapes)

    def read(self, parts: Parts, rank: int, parent: Any) -> Reading | None:
        """The reading of a leaf that `parent` holds, or `None` if its axes are ambiguous."""
        # Tables have the same layout in every framework, and PyTorch reads their rows as outputs.
        by_rows = OUT_IN if rank == 2 and not self.by_role else None
        if rank < 2:
            return Reading(None, "a vector" if rank else "a scalar")
        if not by_rows and self.is_head(parts):
            return Reading(None, "named as a head")
        if equinox_layers.is_layer(parent):
            matrix = equinox_layers.layout(parent, parts[-1], rank)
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
        if parts[-1] not in ("kernel", "w") or not (matrix := self.kernels.layout(parts)):
            return None
        if self.kernels.in_attention(parts):
            return Reading(matrix, "attention, with heads")
        grounds = "its bias" if self.kernels.bias(parts) else "its name and neighbours"
        return Reading(matrix, f"a kernel, by {grounds}")
