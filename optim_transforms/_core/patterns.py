"""Glob patterns over the paths of leaves."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value")


def select(pattern: str, names: Collection[str]) -> list[str]:
    """The names that `pattern` matches. An exact path matches itself, whatever its characters."""
    if pattern in names:
        return [pattern]
    return list(filter(re.compile(fnmatch.translate(pattern)).match, names))


def look_up(argument: str, table: Mapping[str, Value], names: Sequence[str]) -> dict[str, Value]:
    """For each name that a pattern of `table` matches, the value of the first that does."""
    known = dict.fromkeys(names)
    chosen: dict[str, Value] = {}
    for pattern, value in table.items():
        if not (matches := select(pattern, known)):
            near = difflib.get_close_matches(pattern, names, n=4, cutoff=0)
            raise ValueError(
                f"The pattern {pattern!r} in {argument}= matches no parameter. A pattern must "
                f"match a whole path, such as {', '.join(map(repr, near))}."
            )
        for name in matches:
            chosen.setdefault(name, value)
    return chosen
