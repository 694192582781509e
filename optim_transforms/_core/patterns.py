"""Glob patterns over the paths of leaves."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

Value = TypeVar("Value")


def select(pattern: str, names: Collection[str]) -> list[str]:
    """The names that `pattern` matches. An exact path matches itself, whatever its characters."""
    if pattern in names:
        return [pattern]
    return list(filter(re.compile(fnmatch.translate(pattern)).match, names))


def look_up(argument: str, table: Mapping[str, Value], names: Collection[str]) -> dict[str, Value]:
    """For each name that a pattern of `table` matches, the value of the first that does."""
    known = dict.fromkeys(names)
    chosen: dict[str, Value] = {}
    for pattern, value in table.items():
        matches = select(pattern, known)
        if not matches:
            near = difflib.get_close_matches(pattern, list(known), n=4, cutoff=0)
            place = "matching()" if argument == "matching" else f"{argument}="
            raise ValueError(
                f"The pattern {pattern!r} in {place} matches no parameter. A pattern must "
                f"match a whole path, such as {', '.join(map(repr, near))}."
            )
        for name in matches:
            chosen.setdefault(name, value)
    return chosen


def refuse_shadowed(argument: str, table: Collection[str], names: Collection[str]) -> None:
    """Refuses a pattern all of whose matches an earlier one has taken.

    An exact path may come from a table that the user has amended, and a last "*" is a default.
    """
    known = dict.fromkeys(names)
    taken: set[str] = set()
    for place, pattern in enumerate(table, start=1):
        matches = select(pattern, known)
        is_default = pattern == "*" and place == len(table)
        if matches and taken.issuperset(matches) and pattern not in known and not is_default:
            raise ValueError(
                f"The pattern {pattern!r} in {argument}= never applies, since the first match "
                "wins. Put it before the wider pattern, or remove it."
            )
        taken.update(matches)


def matched(argument: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """The names that any of `patterns` matches. Each must match one."""
    return set(look_up(argument, dict.fromkeys(patterns), names))


def are_patterns(value: Any) -> bool:
    """Whether `value` is one string, or a collection of strings."""
    is_collection = isinstance(value, Collection) and not isinstance(value, Mapping)
    is_collection = is_collection and not hasattr(value, "shape")
    return isinstance(value, str) or (is_collection and all(isinstance(x, str) for x in value))


def as_tuple(argument: str, value: Any) -> tuple[str, ...]:
    """The patterns in an argument, where one string is one pattern."""
    value = list(value) if isinstance(value, Iterator) else value
    if not are_patterns(value):
        raise ValueError(
            f"{argument} must be a pattern, such as 'encoder/*', or a list of them, got {value!r}"
        )
    return (value,) if isinstance(value, str) else tuple(value)


def from_first_star(pattern: str, name: str) -> str:
    """The end of a matching `name`, from where the pattern's first `*` begins to match."""
    head = pattern.partition("*")[0]
    ends = (at for at in range(len(name) + 1) if fnmatch.fnmatchcase(name[:at], head))
    return name[next(ends, len(name)) :]
