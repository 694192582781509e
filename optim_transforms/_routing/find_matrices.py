"""`find_matrices`: the user's overrides first, then names, module types and shapes."""

import jax.numpy as jnp

from optim_transforms._core import checks, freezing, paths, patterns
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import PyTree
from optim_transforms._routing import doubts, layouts, names, tables
from optim_transforms._routing.layouts import MaxTextReader, PyTorchReader, Reader
from optim_transforms._routing.tables import Finder, Found, Reading, Routing

_READERS = {None: Reader, "pytorch": PyTorchReader, "maxtext": MaxTextReader}


def find_matrices(
    params: PyTree, overrides: Routing | None = None, *, layout: str | None = None
) -> dict[str, Matrix | None]:
    """Says for each leaf whether Muon takes it, and along which axes.

    Dense layers, convolutions and attention are matrices, also when stacked by `scan` or `vmap`.
    Embeddings, output heads, biases and gains are not. A head is known only by its name, such as
    `head`, `lm_head`, `logits` or `classifier`: `trace_matrices` finds any other.

    An optimizer with no table reads names in the same way, but refuses a leaf that is in doubt.
    Pass it this result as `matrices=` to accept what the names suggest.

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
    _check(overrides, layout)
    # The caller asks for the names, so only a table that is still a trace is taken as whole.
    settle = tables.given if isinstance(overrides, tables.Traced) else tables.overridden
    given = settle("matrices", overrides or {}, params)
    read = _read(params, given, _reader(params, layout))
    return dict(_found(params, given | read))


def finder(overrides: Routing | None, layout: str | None = None, *, by_role: bool = True) -> Finder:
    """How a block routes a tree. Without `by_role` every leaf of rank 2 is a matrix."""
    _check(overrides, layout)
    table = {} if overrides is None else overrides

    def in_init(params: PyTree) -> Found:
        reader = _reader(params, layout, by_role=by_role)
        given = tables.given("matrices", table, params)
        read = _read(params, given, reader)
        doubts.refuse(reader, read, given)
        return _found(params, given | read)

    def in_update(params: PyTree) -> Found:
        # Another order of the patterns gives another state, so `init` must still give the old one.
        if not tables.is_whole(table, params):
            patterns.refuse_shadowed("matrices", table, paths.every_name(params))
        given = tables.given("matrices", table, params)
        read = _read(params, given, _reader(params, layout, by_role=by_role))
        return _found(params, given | read)

    return Finder(in_init, in_update)


def embeddings(params: PyTree) -> list[str]:
    """The names of the embeddings, the tables of positions and the learned tokens."""
    reader = _reader(params, "pytorch")
    leaves = paths.named_leaves(params)

    def is_table(parts: names.Parts, parent: object) -> bool:
        if len(reader.shapes.get(parts, ())) < 2 or reader.is_head(parts):
            return False
        return layouts.is_table(parent) if layouts.is_layer(parent) else reader.is_table(parts)

    pairs = zip(leaves, layouts.parents(params), strict=True)
    return [name for name, parent in pairs if is_table(names.split(name), parent)]


def _reader(params: PyTree, layout: str | None, *, by_role: bool = True) -> Reader:
    shapes = {name: jnp.shape(leaf) for name, leaf in paths.floating_leaves(params).items()}
    # A frozen leaf is not routed, but it still tells what its neighbours are.
    every = shapes | freezing.hidden_leaves(params)
    by_parts = {names.split(name): shape for name, shape in every.items() if shape is not None}
    return _READERS[layout](by_parts, by_role=by_role)


def _check(overrides: Routing | None, layout: str | None) -> None:
    tables.check("matrices", overrides)
    checks.choice("layout", layout, _READERS)


def _read(params: PyTree, given: dict[str, Reading], reader: Reader) -> dict[str, Reading]:
    """What the names say of the leaves that are not `given`."""
    leaves = paths.named_leaves(params)
    read = {}
    ambiguous = []
    for (name, leaf), parent in zip(leaves.items(), layouts.parents(params), strict=True):
        if name in given:
            continue
        reading = reader.read(names.split(name), jnp.ndim(leaf), parent)
        if reading:
            read[name] = reading
        else:
            ambiguous.append(name)
    if ambiguous:
        raise ValueError(doubts.ambiguity(reader, ambiguous))
    return read


def _found(params: PyTree, readings: dict[str, Reading]) -> Found:
    found = Found((name, readings[name].matrix) for name in paths.named_leaves(params))
    found.reasons = {name: reading.reason for name, reading in readings.items()}
    return found
