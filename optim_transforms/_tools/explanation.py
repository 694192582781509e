"""Shows what a transformation keeps for each parameter, from shapes alone."""

import collections
import dataclasses
import html
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_transforms._core import checks, dtypes, init_context, leaves, paths
from optim_transforms._core import matrix as layouts
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._tools import anatomy


class Row(NamedTuple):
    """One parameter in an `Explanation`.

    Attributes:
        path: The leaf's path, as `find_matrices` writes it.
        shape: The parameter's shape.
        dtype: The name of the parameter's dtype.
        buffers: A (name, dtype) pair for each of its buffers.
        bytes: The size of those buffers.
        routing: Under Muon, the leaf's `Matrix` or `"fallback"`. Otherwise `None`.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    buffers: tuple[tuple[str, str], ...]
    bytes: int
    routing: Matrix | str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table, in a terminal and in a notebook.

    Attributes:
        rows: A `Row` for each parameter.
        shared: A (name, bytes) pair for each array that belongs to no parameter.
        total_bytes: The size of the whole state.
        warnings: Lines about what is likely to go wrong.
    """

    rows: tuple[Row, ...]
    shared: tuple[tuple[str, int], ...]
    total_bytes: int
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([*map(str.ljust, cells[:-1], widths), cells[-1].rjust(widths[-1])])
            for cells in table
        ]
        return "\n".join([*lines, *self._notes()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            inner = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(inner)}</tr>"

        header, *body = self._table()
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<table>{row('th', header)}{''.join(row('td', r) for r in body)}</table>{notes}"

    def _table(self) -> list[list[str]]:
        table = [["parameter", "shape", "dtype", "Muon", "buffers", "state"]]
        for row in self.rows:
            buffers = ", ".join(f"{name} {dtype}" for name, dtype in row.buffers) or "none"
            cells = [row.path or "(params)", str(row.shape), row.dtype, _route(row), buffers]
            table.append([*cells, _size(row.bytes)])
        if not any(row.routing for row in self.rows):
            table = [cells[:3] + cells[4:] for cells in table]
        return table

    def _notes(self) -> list[str]:
        counts = collections.Counter(name for name, _ in self.shared)
        names = ", ".join(name if n == 1 else f"{name} ({n})" for name, n in counts.items())
        shared = [f"Shared: {_size(sum(size for _, size in self.shared))} in {names}."]
        values = sum(math.prod(row.shape) for row in self.rows)
        total = f"Total: {_size(self.total_bytes)} of state for {values:,} parameters."
        return [*(shared if counts else []), total, *self.warnings]


def explain(tx: AnyTransformation, params: PyTree) -> Explanation:
    """Lists each parameter's buffers and their size, and Muon's routing where it applies.

    It allocates nothing, so it works on the shapes of a model that does not fit in memory. It
    warns of half-precision parameters that no rounding wrapper covers.

    Args:
        tx: Any transformation.
        params: The parameters, or a tree of `jax.ShapeDtypeStruct`.

    Examples:
        >>> print(ot.explain(ot.adam(1e-3), {"w": jax.ShapeDtypeStruct((1000, 500), "float32")}))
        parameter  shape        dtype    buffers                  state
        w          (1000, 500)  float32  mu float32, nu float32  4.0 MB
        Shared: 36 B in count, last_rate, step (5), weight (2).
        Total: 4.0 MB of state for 500,000 parameters.
    """
    checks.transformation("tx", tx)
    arrays = leaves.named_arrays(params)
    with init_context.listening() as facts:
        state = jax.eval_shape(lambda some: tx.init(paths.replace_leaves(params, some)), arrays)

    buffers, shared = collections.defaultdict(list), []
    for node in anatomy.dissect(state, params).walk():
        shared += [(field, _bytes(value)) for field, value in node.shared.items()]
        for field, named in node.buffers.items():
            for name, buffer in named.items():
                if (owner := _owner(name, arrays)) is None:
                    shared.append((f"{field}/{name}", _bytes(buffer)))
                else:
                    buffers[owner].append((field, buffer))
    rows = tuple(
        Row(
            path=name,
            shape=jnp.shape(param),
            dtype=str(dtypes.dtype_of(param)),
            buffers=tuple((field, str(buffer.dtype)) for field, buffer in buffers[name]),
            bytes=_bytes([buffer for _, buffer in buffers[name]]),
            routing=(facts["routing"][name] or "fallback") if name in facts["routing"] else None,
        )
        for name, param in arrays.items()
    )
    if other := _bytes(state) - sum(row.bytes for row in rows) - sum(size for _, size in shared):
        shared.append(("other arrays", other))
    exposed = [n for n, p in arrays.items() if dtypes.is_half(p) and n not in facts["rounding"]]
    return Explanation(rows, tuple(shared), _bytes(state), _rounding_warning(exposed))


def _owner(name: str, params: dict[str, Any]) -> str | None:
    """The parameter that a buffer belongs to. One buffer may be a tree of arrays."""
    while name and name not in params:
        name = name.rpartition("/")[0]
    return name if name in params else None


def _rounding_warning(exposed: list[str]) -> tuple[str, ...]:
    if not exposed:
        return ()
    others = f" and {len(exposed) - 1} more" if len(exposed) > 1 else ""
    return (
        f"Warning: half precision will round away small updates of {paths.label(exposed[0])}"
        f"{others}. Wrap the optimizer in compensated or stochastically_rounded.",
    )


def _route(row: Row) -> str:
    if not isinstance(row.routing, Matrix):
        return row.routing or ""
    inputs, outputs = layouts.sides(row.routing, row.shape)
    count = math.prod(row.shape) // max(inputs * outputs, 1)
    return f"{count} of {inputs} -> {outputs}" if count > 1 else f"{inputs} -> {outputs}"


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _size(count: int) -> str:
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count} B"
