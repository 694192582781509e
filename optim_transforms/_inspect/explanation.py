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
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    buffers: tuple[tuple[str, str], ...]
    bytes: int
    routing: Matrix | str | None


class Note(NamedTuple):
    """How one parameter in an `Explanation` is trained.

    Attributes:
        reason: Why Muon takes the leaf or leaves it. `None` under other optimizers.
        factor: The number, schedule or array by which `grouped` multiplies its step.
        start: The step at which it begins to move.
        frozen: Whether `grouped` freezes it.
        decayed: Whether a weight decay acts on it. `None` if Optax trains it, which does not say.
    """

    reason: str | None = None
    factor: Any = 1.0
    start: int = 0
    frozen: bool = False
    decayed: bool | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table, in a terminal and in a notebook.

    Attributes:
        rows: A `Row` for each parameter.
        shared: A (name, bytes) pair for each array that belongs to no parameter.
        total_bytes: The size of the whole state.
        warnings: Lines about what is likely to go wrong.
        notes: For each path, a named tuple of the `reason` for its routing, its `factor` and
            `start`, and whether it is `frozen` and `decayed`. `decayed` is `None` under an
            optimizer of Optax, which does not say.
    """

    rows: tuple[Row, ...]
    shared: tuple[tuple[str, int], ...]
    total_bytes: int
    warnings: tuple[str, ...]
    notes: dict[str, Note] = dataclasses.field(default_factory=dict, compare=False)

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
            note = self.notes.get(row.path, Note())
            route = _route(row) + (f" ({note.reason})" if note.reason else "")
            cells = [row.path or "(params)", str(row.shape), row.dtype, route, _training(note)]
            table.append([*cells, buffers, format_bytes(row.bytes)])
        empty = [at for at in (3, 4) if not any(cells[at] for cells in table[1:])]
        return [[cell for at, cell in enumerate(cells) if at not in empty] for cells in table]

    def _footer(self) -> list[str]:
        counts = collections.Counter(name for name, _ in self.shared)
        names = ", ".join(name if n == 1 else f"{name} ({n})" for name, n in counts.items())
        shared = [f"Shared: {format_bytes(sum(size for _, size in self.shared))} in {names}."]
        values = sum(math.prod(row.shape) for row in self.rows)
        total = f"Total: {format_bytes(self.total_bytes)} of state for {values:,} parameters."
        return [*(shared if counts else []), total, *self.warnings]


def _route(row: Row) -> str:
    if not isinstance(row.routing, Matrix):
        return row.routing or ""
    sizes = []
    for matrix, shape in axes.pieces(row.routing, row.shape):
        inputs, outputs = axes.sides(matrix, shape)
        count = math.prod(shape) // max(inputs * outputs, 1)
        sizes.append(f"{count} of " * (count > 1) + f"{inputs} -> {outputs}")
    return ", ".join(sizes)


def _training(note: Note) -> str:
    if note.frozen:
        return "frozen"
    words = ["rate x a schedule"]
    if not callable(note.factor):
        ends = dict.fromkeys(f"{end(np.asarray(note.factor)):.3g}" for end in (np.min, np.max))
        words = [] if [*ends] == ["1"] else [f"rate x {' to '.join(ends)}"]
    words += [f"from step {note.start}"] if note.start else []
    return ", ".join([*words, "decayed"] if note.decayed else words)


def format_bytes(count: int) -> str:
    """A size such as "4.0 MB"."""
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count} B"
