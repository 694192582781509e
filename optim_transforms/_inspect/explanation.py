"""What `explain` returns, and how it prints."""

import collections
import dataclasses
import html
import math
from typing import Any, NamedTuple

import numpy as np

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
        routing: Under Muon, SOAP or `route`, the leaf's `Matrix` or `"fallback"`. Otherwise `None`.
        reason: Why Muon takes the leaf or leaves it. `None` under other optimizers.
        factor: The number, schedule or array by which `grouped` multiplies its step.
        start: The step at which it begins to move.
        frozen: Whether `grouped` freezes it.
        decayed: Whether a weight decay acts on it. `None` if Optax trains it, which does not say.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    buffers: tuple[tuple[str, str], ...]
    bytes: int
    routing: Matrix | str | None
    reason: str | None = None
    factor: Any = 1.0
    start: int = 0
    frozen: bool = False
    decayed: bool | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table, in a terminal and in a notebook.

    Attributes:
        rows: A named tuple for each parameter, with its `path`, `shape` and `dtype`; its `buffers`
            and their `bytes`; its `routing` and the `reason` for that; its `factor` and `start`;
            and whether it is `frozen` and `decayed`.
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
        return "\n".join([*lines, *self._footer()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            inner = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(inner)}</tr>"

        header, *body = self._table()
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._footer())
        return f"<table>{row('th', header)}{''.join(row('td', r) for r in body)}</table>{notes}"

    def _table(self) -> list[list[str]]:
        table = [["parameter", "shape", "dtype", "routing", "training", "buffers", "state"]]
        for row in self.rows:
            buffers = ", ".join(f"{name} {dtype}" for name, dtype in row.buffers) or "none"
            route = _route(row) + (f" ({row.reason})" if row.reason else "")
            cells = [row.path or "(params)", str(row.shape), row.dtype, route, _training(row)]
            table.append([*cells, buffers, format_bytes(row.bytes)])
        empty = [at for at in (3, 4) if not any(cells[at] for cells in table[1:])]
        return [[cell for at, cell in enumerate(cells) if at not in empty] for cells in table]

    def _footer(self) -> list[str]:
        counts = collections.Counter(name for name, _ in self.shared)
        names = ", ".join(name if n == 1 else f"{name} ({n})" for name, n in counts.items())
        lines = []
        if counts:
            size = sum(size for _, size in self.shared)
            lines.append(f"Shared: {format_bytes(size)} in {names}.")
        values = sum(math.prod(row.shape) for row in self.rows)
        lines.append(f"Total: {format_bytes(self.total_bytes)} of state for {values:,} parameters.")
        return [*lines, *self.warnings]


def _route(row: Row) -> str:
    if not isinstance(row.routing, Matrix):
        return row.routing or ""
    sizes = []
    for matrix, shape in axes.pieces(row.routing, row.shape):
        inputs, outputs = axes.sides(matrix, shape)
        count = math.prod(shape) // max(inputs * outputs, 1)
        size = f"{inputs} -> {outputs}"
        sizes.append(f"{count} of {size}" if count > 1 else size)
    return ", ".join(sizes)


def _training(row: Row) -> str:
    if row.frozen:
        return "frozen"
    words = []
    factor = _factor(row)
    if factor != "1":
        words.append(f"rate x {factor}")
    if row.start:
        words.append(f"from step {row.start}")
    if row.decayed:
        words.append("decayed")
    return ", ".join(words)


def _factor(row: Row) -> str:
    if callable(row.factor):
        return "a schedule"
    values = np.asarray(row.factor)
    least = f"{values.min():.3g}"
    most = f"{values.max():.3g}"
    return least if least == most else f"{least} to {most}"


def format_bytes(count: int) -> str:
    """A size such as "4.0 MB"."""
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count} B"
