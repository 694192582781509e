"""Masks and tables of factors, from patterns over the paths."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks, paths
from optim_transforms._core.patterns import as_tuple, from_first_star, look_up, matched
from optim_transforms._core.settings import FRACTION, number
from optim_transforms._core.types import PyTree, Scalar
from optim_transforms._routing import find_matrices, names

_EMBEDDING = re.compile(r"(?<![a-z])embed|Embed")
_NUMBERED_BLOCKS = re.compile(r"\*.*(block|layer|unit)s?[._/]?\*", re.IGNORECASE)


def matching(*patterns: str, exclude: str | Sequence[str] = ()) -> Callable[[PyTree], PyTree]:
    """A mask that picks leaves by their paths, for our `mask=` and `frozen=`, and for Optax's.

    A pattern is a glob over the whole path, as `explain` prints it, and `*` also matches `/`. An
    exact path matches itself, whatever its characters. One that matches no leaf is an error.

    Args:
        *patterns: A leaf is picked if one of these matches it.
        exclude: It is not picked if one of these does.

    Examples:
        >>> params = {"dense": {"kernel": 0.0, "bias": 0.0}, "head": {"kernel": 0.0}}
        >>> ot.matching("*kernel", exclude="head/*")(params)
        {'dense': {'bias': False, 'kernel': True}, 'head': {'kernel': False}}
    """
    if not patterns:
        raise ValueError("matching needs a pattern. For all leaves but some, begin with '*'.")
    wanted = [each for given in patterns for each in as_tuple("patterns", given)]
    unwanted = as_tuple("exclude", exclude)

    def mask(params: PyTree) -> PyTree:
        named = paths.named_leaves(params)
        every = paths.every_name(params)
        if not named:
            return params
        picked = matched("matching", wanted, every)
        picked -= matched("exclude", unwanted, every)
        return paths.replace_leaves(params, {name: name in picked for name in named})

    return mask


def layer_decay(
    params: PyTree,
    decay: Scalar,
    layers: str | Sequence[str],
    *,
    embeddings: str | Sequence[str] | None = None,
    axis: int | None = None,
) -> dict[str, Any]:
    """A dict for `grouped(rates=)` that slows each layer by `decay` more than the one after it.

    The last layer gets `decay`, the one before it `decay`², and so on. The embeddings get one power
    more than the first layer. The other leaves, such as the head, are left out, and so stay at 1.

    Args:
        params: The parameters, or their shapes.
        decay: In [0, 1]. The usual values are 0.65 to 0.95.
        layers: A pattern for the leaves of the layers. A layer's number is the integer that begins
            what the pattern's first `*` matches. Numbers that restart in each stage are refused.
        embeddings: Patterns for the leaves before the first layer. By default they are the
            tables outside the layers, and all that lies in a module named as an embedding.
        axis: The axis along which the layers are stacked. No number is then read from the paths.

    Examples:
        >>> params = {"embedding": jnp.ones((9, 4)), "layer_0": 0.0, "layer_1": 0.0, "head": 0.0}
        >>> ot.layer_decay(params, 0.5, "layer_*")
        {'embedding': 0.125, 'layer_0': 0.25, 'layer_1': 0.5}
    """
    base = number("decay", decay, FRACTION)
    named = paths.named_leaves(params)
    shapes = {name: jnp.shape(leaf) for name, leaf in paths.floating_leaves(params).items()}
    table = {pattern: pattern for pattern in as_tuple("layers", layers)}
    found = look_up("layers", table, list(shapes))
    if not found:
        raise ValueError("layers must hold a pattern, such as 'encoder/layer_*', got none")
    if axis is None:
        numbers = {name: _layer_number(pattern, name) for name, pattern in found.items()}
        _refuse_stages(found)
        first = min(numbers.values())
        last = max(numbers.values())
        powers: dict[str, Any] = {name: last + 1 - own for name, own in numbers.items()}
        depth = last + 1 - first
    else:
        powers = _stacked_powers({name: shapes[name] for name in found}, axis)
        depth = next(iter(powers.values())).size
    if embeddings is None:
        tables = {*find_matrices.embeddings(params), *_in_embedding_modules(shapes, found)}
    else:
        tables = matched("embeddings", as_tuple("embeddings", embeddings), named)
    # A table that is named on purpose may lie under the pattern of the layers.
    earliest = dict.fromkeys(tables, depth + 1)
    powers = earliest | powers if embeddings is None else powers | earliest
    return {name: base ** powers[name] for name in shapes if name in powers}


def _layer_number(pattern: str, name: str) -> int:
    digits = re.match(r"\d+", from_first_star(pattern, name))
    if digits:
        return int(digits[0])
    raise ValueError(
        f"{paths.label(name)} matches {pattern!r} in layers=, but no layer number begins where its "
        "first * does. Put that * just before the number or, if the layers are stacked, pass axis=."
    )


def _refuse_stages(found: Mapping[str, str]) -> None:
    """Refuses blocks that are numbered within stages. `found` has the pattern of each leaf."""
    stages: dict[tuple[str, int], str] = {}
    for name, pattern in found.items():
        stage = name.removesuffix(from_first_star(pattern, name))
        place = re.sub(r"\d+", "", stage), _layer_number(pattern, name)
        first = stages.setdefault(place, stage)
        if first != stage or _NUMBERED_BLOCKS.search(pattern):
            raise ValueError(
                f"The blocks' numbers restart in each stage, as at {paths.label(name)}, so their "
                "factors would repeat. List the blocks' patterns in order, and pass "
                "rates={block: decay ** (len(blocks) - i) for i, block in enumerate(blocks)}."
            )


def _in_embedding_modules(leaves: Collection[str], layers: Collection[str]) -> set[str]:
    """The leaves of a module such as a vision transformer's `patch_embed`, or BERT's embeddings."""
    around_layers = {parts[:n] for parts in map(names.split, layers) for n in range(len(parts))}

    def is_embedding(module: names.Parts) -> bool:
        is_named = _EMBEDDING.search(module[-1]) and "out" not in module[-1].lower()
        return bool(is_named) and module not in around_layers

    def is_inside(parts: names.Parts) -> bool:
        modules = (parts[:length] for length in range(1, len(parts)))
        return any(map(is_embedding, modules)) and not names.is_head(parts, 0)

    return {name for name in leaves if is_inside(names.split(name))}


def _stacked_powers(shapes: dict[str, tuple[int, ...]], axis: int) -> dict[str, np.ndarray]:
    powers: dict[str, np.ndarray] = {}
    for name, shape in shapes.items():
        checks.integer("axis", axis, least=-max(map(len, shapes.values())))
        depth = next(iter(powers.values())).size if powers else None
        if not -len(shape) <= axis < len(shape) or depth not in (None, shape[axis]):
            count = "the" if depth is None else depth
            raise ValueError(
                f"{paths.label(name)} has shape {shape}, so axis={axis} does not hold {count} "
                "layers. Correct axis=, or narrow layers= to the stacked leaves."
            )
        lengths = [length if at == axis % len(shape) else 1 for at, length in enumerate(shape)]
        powers[name] = np.arange(shape[axis], 0, -1, dtype=float).reshape(lengths)
    return powers
