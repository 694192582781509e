"""`Matrix`, the description of a leaf's axes. Pickles of it name this module."""

import dataclasses
from collections.abc import Sequence

from optim_transforms._core import checks


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Says which axes of a parameter are a layer's inputs and which are its outputs.

    Any other axes are a batch of matrices, each of which Muon treats on its own.

    Args:
        inputs: The axes that join into the inputs. Negative ones count from the end.
        outputs: The axes that join into the outputs.
        blocks: Cuts the outputs into this many equal matrices: 3 for a fused query, key and
            value, 2 for a gated MLP. A tuple gives each matrix's number of outputs, such as
            (4096, 1024, 1024) for grouped-query attention.

    Examples:
        >>> ot.Matrix(inputs=(1,), outputs=(2,))  # (experts, inputs, outputs)
        Matrix(inputs=(1,), outputs=(2,), blocks=1)
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    blocks: int | tuple[int, ...] = 1

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs"):
            axes = getattr(self, name)
            is_sequence = isinstance(axes, Sequence) and len(axes) > 0
            if not is_sequence or not all(hasattr(axis, "__index__") for axis in axes):
                raise ValueError(f"{name} must be a tuple of axes, such as (0,), got {axes!r}")
            object.__setattr__(self, name, tuple(map(int, axes)))
        if not isinstance(self.blocks, tuple | list) or not self.blocks:
            checks.integer("blocks", self.blocks, least=1)
            return
        for index, size in enumerate(self.blocks):
            checks.integer(f"blocks[{index}]", size, least=1)
        object.__setattr__(self, "blocks", tuple(map(int, self.blocks)))
