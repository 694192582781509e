"""Masks that pick leaves: a tree of booleans, a prefix of one, or a function that returns one."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, freezing, paths, surroundings
from optim_transforms._core.surroundings import Surroundings
from optim_transforms._core.types import Mask, PyTree


def check(mask: Mask, argument: str = "mask", expected: str = "a tree of booleans") -> None:
    """Refuses a bare value, which is what `optax.inject_hyperparams` makes of a function."""
    if isinstance(mask, int | float | str | np.generic | np.ndarray | jax.Array):
        raise ValueError(
            f"{argument} must be {expected} or a function that returns one, got {mask!r}. To pick "
            "leaves by their paths, pass matching(pattern). " + checks.static_args_hint(argument)
        )


def selector(
    mask: Mask, params: PyTree, updates: PyTree, argument: str = "mask"
) -> Callable[[int], bool]:
    """Tells from the index of a leaf of `updates` whether `mask` picks it.

    A mask that is nested as the parameters are is read key by key, since a key may hold a "/".
    Any other is read by its paths, so a flat one serves nested parameters.
    """
    if mask is None:
        return lambda index: True
    by_keys = _unmasked(_as_tree(mask, params))
    leaves = list(_unmasked(updates))
    by_name = {"/".join(keys): flag for keys, flag in by_keys.items()}
    every = paths.by_keys(params)
    _refuse_strays(by_name, {"/".join(keys) for keys in every}, argument)
    subtrees = {keys[:n] for keys in every for n in range(len(keys) + 1)}
    is_nested_alike = by_keys.keys() <= subtrees

    def picks(index: int) -> bool:
        keys = leaves[index]
        name = "/".join(leaves[index])
        flags = [by_keys[keys[:n]] for n in range(len(keys) + 1) if keys[:n] in by_keys]
        if not (flags and is_nested_alike):
            flags = [by_name[prefix] for prefix in paths.prefixes(name) if prefix in by_name]
        return _as_flag(flags[0] if flags else None, name, argument)

    return picks


def picked(mask: Mask, params: PyTree, argument: str = "mask") -> list[str]:
    """The names of the leaves that `mask` picks."""
    picks = selector(mask, params, params, argument)
    names, leaves, _ = paths.flatten_with_names(params)
    return [n for i, n in enumerate(names) if dtypes.is_floating(leaves[i]) and picks(i)]


def resolved(mask: Mask, params: PyTree) -> dict[str, bool] | None:
    """`mask` as a flag for each path, which serves any part of `params`."""
    if mask is None:
        return None
    refuse_function_of_a_path(mask, params)
    chosen = set(picked(mask, params))
    return {name: name in chosen for name in paths.named_leaves(params)}


def refuse_function_of_a_path(mask: Mask, params: PyTree, argument: str = "mask") -> None:
    """Refuses a function that answers for the whole tree at once, and otherwise for some path."""
    if not _is_function(mask):
        return
    flag = _as_tree(mask, params)
    if not np.isscalar(flag):
        return
    for keys in filter(None, paths.by_keys(params)):
        for path in ("/".join(keys), keys):
            try:
                differs = bool(mask(path)) != bool(flag)
            except Exception:
                continue  # It was not written for such a path.
            if differs:
                raise ValueError(
                    f"The function in {argument}= gets the whole tree, not a path, so its one "
                    f"{flag!r} would hold for every leaf. To pick leaves by their paths, pass "
                    "matching(pattern)."
                )


def with_dtypes_of(params: PyTree, around: Surroundings | None = None) -> Surroundings:
    """Surroundings that show mask functions the half-precision dtypes of widened `params`."""
    around = around or surroundings.current()
    names, leaves, _ = paths.flatten_with_names(params)
    own = {name: x.dtype for name, x in zip(names, leaves, strict=True) if dtypes.is_half(x)}
    known = own | dict(around.half_dtypes)
    return dataclasses.replace(around, half_dtypes=tuple(known.items()))


def deferred(function: Callable[..., Iterable[str]], *arguments: Any) -> Callable[[], list[str]]:
    """For `explain` to call later, with the dtypes that masks are shown now."""
    return functools.partial(contextvars.copy_context().run, lambda: list(function(*arguments)))


def _unmasked(tree: PyTree) -> dict[tuple[str, ...], Any]:
    return {k: x for k, x in paths.by_keys(tree).items() if not isinstance(x, optax.MaskedNode)}


def _is_function(mask: Mask) -> bool:
    # An Equinox module of booleans can be called, and is data all the same.
    holds_flags = any(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(mask))
    return isinstance(mask, jax.tree_util.Partial) or (callable(mask) and not holds_flags)


def _as_tree(mask: Mask, params: PyTree) -> PyTree:
    if not _is_function(mask):
        return mask
    model = freezing.whole_model(params)
    true = dict(surroundings.current().half_dtypes)
    if true:
        named = paths.named_leaves(model).items()
        narrowed = {n: x.astype(true[n]) for n, x in named if n in true and hasattr(x, "astype")}
        model = paths.replace_leaves(model, narrowed)
    return mask(model)


def _refuse_strays(flags: dict[str, Any], names: set[str], argument: str) -> None:
    scopes = {scope for name in names for scope in paths.prefixes(name)}
    for name, flag in flags.items():
        # One None in the parameters may stand for a whole subtree.
        if flag is not None and name not in scopes and names.isdisjoint(paths.prefixes(name)):
            raise ValueError(
                f"{argument} has an entry for {name!r}, which is no parameter. Remove it."
            )


def _as_flag(flag: Any, name: str, argument: str) -> bool:
    if isinstance(flag, jax.core.Tracer):
        raise ValueError(
            f"{argument} is traced at {paths.label(name)}, and must hold Python booleans. "
            + checks.static_args_hint(argument)
        )
    if flag is None or isinstance(flag, str) or np.ndim(flag) or float(flag) not in (0, 1):
        found = "no entry" if flag is None else f"{flag!r}"
        raise ValueError(
            f"{argument} must be True or False for {paths.label(name)}, found {found}."
        )
    return bool(flag)
