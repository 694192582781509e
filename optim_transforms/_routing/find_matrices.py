"""`find_matrices`: the user's overrides first, then names, module types and shapes."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from optim_transforms._core import checks, dtypes, freezing, paths, patterns
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import PyTree
from optim_transforms._routing import equinox_layers, names, tables, warnings
from optim_transforms._routing.default_layout import Reader
from optim_transforms._routing.maxtext_layout import MaxTextReader
from optim_transforms._routing.pytorch_layout import PyTorchReader
from optim_transforms._routing.tables import Found, Routing

_READERS = {None: Reader, "pytorch": PyTorchReader, "maxtext": MaxTextReader}


def find_matrices(
    params: PyTree, overrides: Routing | None = None, *, layout: str | None = None
) -> dict[str, Matrix | None]:
    """Says for each leaf whether Muon takes it, and along which axes.

    Dense layers, convolutions and attention are matrices, also when stacked by `scan` or `vmap`.
    Embeddings, output heads, biases and gains are not. A head is known only by its name, such as
    `head`, `lm_head`, `logits` or `classifier`: `trace_matrices` finds any other.

    Args:
        params: Parameters, or their shapes, from Flax, Equinox, Haiku or plain containers.
        overrides: Maps glob patterns over the paths to a `Matrix` or `None`. The first match wins.
        layout: `"pytorch"` or `"maxtext"`, if the tree has that framework's names and axes.

    Returns:
        One entry for each leaf, in order, under its path joined by "/". `None` means the fallback.

    Raises:
        ValueError: A pattern matches nothing, a `Matrix` does not fit its leaf, or the axes of a
            leaf of rank 3 or more are ambiguous.

    Examples:
        >>> params = {"embedding": jnp.ones((9, 4)), "qkv": jnp.ones((4, 12))}
        >>> ot.find_matrices(params, {"qkv": ot.Matrix((0,), (1,), blocks=3)})
        {'embedding': None, 'qkv': Matrix(inputs=(0,), outputs=(1,), blocks=3)}
    """
    return dict(finder(overrides, layout)(params))


def finder(
    overrides: Routing | None, layout: str | None = None, *, by_role: bool = True
) -> Callable[[PyTree], Found]:
    """The function that routes a tree. Without `by_role` every leaf of rank 2 is a matrix."""
    tables.check("matrices", overrides)
    checks.choice("layout", layout, _READERS)
    return lambda params: _find(params, overrides or {}, _reader(params, layout, by_role=by_role))


def embeddings(params: PyTree) -> list[str]:
    """The names of the embeddings, the tables of positions and the learned tokens."""
    reader, leaves = _reader(params, "pytorch"), paths.named_leaves(params)

    def is_table(parts: names.Parts, parent: Any) -> bool:
        if len(reader.shapes.get(parts, ())) < 2 or reader.is_head(parts):
            return False
        return (
            equinox_layers.is_table(parent)
            if equinox_layers.is_layer(parent)
            else reader.is_table(parts)
        )

    pairs = zip(leaves, equinox_layers.parents(params), strict=True)
    return [name for name, parent in pairs if is_table(names.split(name), parent)]


def _reader(params: PyTree, layout: str | None, *, by_role: bool = True) -> Reader:
    shapes = {
        n: jnp.shape(x) for n, x in paths.named_leaves(params).items() if dtypes.is_floating(x)
    }
    # A frozen leaf is not routed, but it still tells what its neighbours are.
    every = shapes | freezing.hidden_leaves(params)
    by_parts = {names.split(name): shape for name, shape in every.items() if shape is not None}
    return _READERS[layout](by_parts, by_role=by_role)


def _find(params: PyTree, overrides: Routing, reader: Reader) -> Found:
    leaves, given = paths.named_leaves(params), tables.given("matrices", overrides, params)
    read, ambiguous = {}, []
    for (name, leaf), parent in zip(leaves.items(), equinox_layers.parents(params), strict=True):
        if name in given:
            continue
        if reading := reader.read(names.split(name), jnp.ndim(leaf), parent):
            read[name] = reading
        else:
            ambiguous.append(name)
    if ambiguous:
        raise ValueError(warnings.ambiguity(reader, ambiguous))
    readings = given | read
    found = Found((name, readings[name].matrix) for name in leaves)
    found.reasons = {name: reading.reason for name, reading in readings.items()}
    found.warnings = lambda: itertools.chain(
        warnings.warnings(reader, read, given), patterns.shadowed("matrices", overrides, leaves)
    )
    return found
