"""Finds what each weight of a large model is in a small one of the same design."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from optim_transforms._routing.tables import Role
from optim_transforms._scale_up.model import Leaf

# A layer's number, with what sets it off from the rest of the path.
_NUMBER = re.compile(r"[/_.-]?\d+")
_ROLES = {
    "hidden": "a hidden matrix",
    "input": "an input layer",
    "output": "an output layer",
    "table": "a table",
    "vector": "a vector",
    "unused": "unused",
}


class _Kind(NamedTuple):
    """What a leaf shares with its like in every other layer."""

    path: str
    role: Role
    is_added: bool

    @classmethod
    def of(cls, leaf: Leaf) -> "_Kind":
        path = _NUMBER.sub("", leaf.name).lstrip("/")
        return cls(path=path, role=leaf.role, is_added=leaf.is_added)

    def __str__(self) -> str:
        return _ROLES[self.role] + (
            " that is added to the residual stream" if self.is_added else ""
        )


def counterparts(small: Sequence[Leaf], large: Sequence[Leaf]) -> dict[str, Leaf]:
    """For each leaf of the large model, what it would be in the small one."""
    small_kinds = _by_kind(small)
    large_kinds = _by_kind(large)
    _check_kinds("large", large_kinds, "small", small_kinds)
    _check_kinds("small", small_kinds, "large", large_kinds)
    found: dict[str, Leaf] = {}
    for kind, leaves in large_kinds.items():
        theirs = small_kinds[kind]
        matches = _by_order(theirs, leaves) or _by_widths(theirs, leaves) or _refuse(theirs, leaves)
        found |= {leaf.name: match for leaf, match in zip(leaves, matches, strict=True)}
    return found


def _by_kind(leaves: Sequence[Leaf]) -> dict[_Kind, list[Leaf]]:
    kinds = collections.defaultdict(list)
    for leaf in sorted(leaves, key=lambda leaf: leaf.order):
        kinds[_Kind.of(leaf)].append(leaf)
    return dict(kinds)


def _check_kinds(
    name: str, kinds: Mapping[_Kind, list[Leaf]], other: str, others: Mapping[_Kind, list[Leaf]]
) -> None:
    for kind, (leaf, *_) in kinds.items():
        if kind in others:
            continue
        alike = [f"{others[each][0].name!r} is {each}" for each in others if each.path == kind.path]
        fault = " and ".join(alike) or "no path is the same apart from its numbers"
        raise ValueError(
            f"{name}[{leaf.name!r}], which is {kind}, has no counterpart in {other}, where "
            f"{fault}. The two models must be of one design, with the same kinds of layer."
        )


def _by_order(small: Sequence[Leaf], large: Sequence[Leaf]) -> list[Leaf] | None:
    """The counterparts, if both models repeat one block with the same number of these leaves."""
    period = math.gcd(len(small), len(large))
    for leaves in (small, large):
        sides = [(leaf.inputs, leaf.outputs) for leaf in leaves]
        if sides[period:] != sides[:-period]:
            return None
    return [small[place % period] for place in range(len(large))]


def _by_widths(small: Sequence[Leaf], large: Sequence[Leaf]) -> list[Leaf] | None:
    """The counterparts, if both models pass through as many widths, as a ResNet's stages do."""
    if len(_widths(small)) != len(_widths(large)):
        return None
    narrowed = dict(zip(_widths(large), _widths(small), strict=True))
    return [
        leaf._replace(
            inputs=tuple(narrowed[length] for length in leaf.inputs),
            outputs=tuple(narrowed[length] for length in leaf.outputs),
            blocks=1,
        )
        for leaf in large
    ]


def _widths(leaves: Sequence[Leaf]) -> list[int]:
    """The lengths of the leaves' axes, in the order in which the forward pass first meets them."""
    return list(dict.fromkeys(length for leaf in leaves for length in leaf.inputs + leaf.outputs))


def _refuse(small: Sequence[Leaf], large: Sequence[Leaf]) -> NoReturn:
    def shapes(leaves: Sequence[Leaf]) -> str:
        return ", ".join(str(leaf.shape) for leaf in leaves[:8]) + (", .." if leaves[8:] else "")

    raise ValueError(
        f"large[{large[0].name!r}] and its like have the shapes {shapes(large)}, and in small they "
        f"have {shapes(small)}. These neither repeat one block nor pass through as many widths, so "
        "the layers cannot be matched. Give the small model each kind of layer of the large one."
    )
