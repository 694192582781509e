"""What is noted of each leaf: its layers, its lookups and what cannot be read."""

import dataclasses
from typing import NamedTuple

from optim_transforms._routing.trace import gates
from optim_transforms._routing.trace.dataflow import Operation
from optim_transforms._routing.trace.follow import Use
from optim_transforms._routing.trace.products import Product


class Layer(NamedTuple):
    """A product whose weight is a leaf. It has the leaf's axes, or why not, or neither.

    One with neither has a single input or output, or is a depthwise convolution.
    """

    use: Use
    product: Product | None = None
    fault: str | None = None

    @classmethod
    def of(cls, use: Use) -> "Layer":
        """The layer in which `use` is a matrix."""
        if use.is_convolved:
            return cls(use, fault="is the input of a convolution")
        product = use.product
        if product.shared:
            return cls(use, fault=f"is reshaped so that axis {min(product.shared)} has two roles")
        experts = use.view.long_at(gates.gated_positions(use.operation, use.position))
        if use.view.long(product.inputs - experts):
            product = product.with_stack(experts)
        return cls(use, product)

    @property
    def operation(self) -> Operation:
        """The product itself."""
        return self.use.operation


@dataclasses.dataclass
class Record:
    """What a function does with one leaf.

    Attributes:
        layers: Those whose weight it is.
        lookups: The operations that read its rows.
        unreadable: What else uses it, where that may be as a matrix.
        opaque: The unknown operations that may be its layers.
        lesser: The reason for the fallback, if it is used in no such way.
        is_input: Whether it goes into another leaf's layer, as a table of positions does.
        is_differentiated: Whether a backward pass reads it.
    """

    layers: list[Layer] = dataclasses.field(default_factory=list)
    lookups: list[Operation] = dataclasses.field(default_factory=list)
    unreadable: list[str] = dataclasses.field(default_factory=list)
    opaque: list[Use] = dataclasses.field(default_factory=list)
    lesser: str | None = None
    is_input: bool = False
    is_differentiated: bool = False
