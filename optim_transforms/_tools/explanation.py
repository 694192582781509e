"""What `explain` returns, and how it prints."""

import collections
import dataclasses
import html
import math
from typing import NamedTuple

from optim_transforms._core.matrix import Matrix
from optim_transforms._routing import axes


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


def _route(row: Row) -> str:
    if not isinstance(row.routing, Matrix):
        return row.routing or ""
    inputs, outputs = axes.sides(row.routing, row.shape)
    count = math.prod(row.shape) // max(inputs * outputs, 1)
    return f"{count} of {inputs} -> {outputs}" if count > 1 else f"{inputs} -> {outputs}"


def _size(count: int) -> str:
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count} B"
