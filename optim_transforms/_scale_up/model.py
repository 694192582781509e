"""What the forward pass shows of a model's size: each weight's sides, and the residual depth."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from optim_transforms._core import dtypes, paths
from optim_transforms._core.types import Batch, PyTree
from optim_transforms._routing.tables import Role, Traced
from optim_transforms._routing.trace.residual import ResidualStream
from optim_transforms._routing.trace.trace_matrices import trace


class Leaf(NamedTuple):
    """A leaf that trains.

    Attributes:
        name: Its path.
        shape: Its shape.
        role: As in `trace_matrices`, but the weight of a layer with one output is no vector.
        inputs: The lengths of the axes that its first product sums over, if it has a product.
        outputs: The lengths of the axes that this product keeps.
        blocks: As in `Matrix`.
        order: The place of this product in the forward pass.
        is_added: Whether one of its products is added to the residual stream.
    """

    name: str
    shape: tuple[int, ...]
    role: Role
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    blocks: int | tuple[int, ...] = 1
    order: int = 0
    is_added: bool = False


class Model(NamedTuple):
    """A traced model.

    Attributes:
        trained: The parameters as shapes, with `None` for the leaves that do not train.
        leaves: Those that do.
        matrices: The table of `trace_matrices`.
        additions: How often one forward pass adds to the residual stream.
    """

    trained: PyTree
    leaves: list[Leaf]
    matrices: Traced
    additions: int


def read(loss: Callable[[PyTree, Batch], jax.Array], params: PyTree, batch: Batch) -> Model:
    """Traces the model once."""
    matrices, judge = trace(loss, params, (batch,), overrides=None)
    stream = ResidualStream(judge.arrays, judge.layers)
    additions = sum(addition.repeats for addition in stream.additions)
    if math.isnan(additions):
        raise ValueError(
            "The model adds to its residual stream in a while_loop, whose length the trace does "
            "not show. Give transfer_rates a loss that uses scan or a Python loop."
        )

    def read_leaf(name: str, shape: tuple[int, ...]) -> Leaf:
        role = matrices.roles[name]
        layers = sorted(judge.layers.records[name].layers, key=lambda layer: layer.operation.order)
        if not layers or layers[0].use.is_convolved:
            return Leaf(name=name, shape=shape, role=role)
        first = layers[0]
        if role == "vector":
            role = judge.role_of(first)
        matrix = matrices[name] or first.product or first.use.product
        return Leaf(
            name=name,
            shape=shape,
            role=role,
            inputs=tuple(shape[axis] for axis in sorted(matrix.inputs)),
            outputs=tuple(shape[axis] for axis in sorted(matrix.outputs)),
            blocks=getattr(matrix, "blocks", 1),
            order=first.operation.order,
            is_added=role != "table" and any(layer.operation in stream.added for layer in layers),
        )

    shapes = {
        name: jax.ShapeDtypeStruct(leaf.shape, "float32")
        for name, leaf in paths.named_leaves(paths.without_statistics(params)).items()
        if hasattr(leaf, "shape") and dtypes.is_floating(leaf)
    }
    return Model(
        trained=paths.replace_leaves(params, dict.fromkeys(paths.named_leaves(params)) | shapes),
        leaves=[read_leaf(name, array.shape) for name, array in shapes.items()],
        matrices=matrices,
        additions=int(additions),
    )
