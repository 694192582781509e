"""Tables and JSON."""

import json
import os
import platform
from pathlib import Path
from typing import Any

import jax
import optax

Record = dict[str, Any]


def machine() -> Record:
    """What the figures were measured on."""
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "optax": optax.__version__,
    }


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """The memory of a program's arguments, temporaries and results, with donated ones once."""
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def show(title: str, records: list[Record]) -> None:
    """Prints a Markdown table with a column for each key."""
    columns = list(dict.fromkeys(key for record in records for key in record))
    rows = [columns, *([_cell(record.get(key)) for key in columns] for record in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


def save(path: Path | None, results: Record) -> None:
    """Writes the results, with the machine's description, if there is a path."""
    if path is not None:
        path.write_text(json.dumps({"machine": machine(), **results}, indent=1) + "\n")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.4g}"
    return "" if value is None else str(value)
