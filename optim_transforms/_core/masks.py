"""Masks that pick leaves: a tree of booleans, a prefix of one, or a function that returns one."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optim_transforms._core import checks, paths
from optim_transforms._core.types import PyTree


def check(mask: Any) -> None:
    """Refuses a bare value, which is what `optax.inject_hyperparams` makes of a function."""
    if isinstance(mask, int | float | str | np.generic | np.ndarray | jax.Array):
        raise ValueError(
            f"mask must be a tree of booleans or a function that returns one, got {mask!r}. "
            + checks.static_args_hint("mask")
        )


def selector(mask: Any, params: PyTree) -> Callable[[str], bool]:
    """Tells from a leaf's name whether `mask` picks it."""
    if mask is None:
        return lambda name: True
    flags = dict(zip(*paths.flatten_with_names(_as_tree(mask, params))[:2], strict=True))
    _refuse_strays(flags, params)
    return lambda name: _flag(flags, name)


def _as_tree(mask: Any, params: PyTree) -> PyTree:
    # An Equinox module of booleans can be called, and is data all the same.
    holds_flags = any(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(mask))
    is_function = isinstance(mask, jax.tree_util.Partial) or (callable(mask) and not holds_flags)
    return mask(params) if is_function else mask


def _refuse_strays(flags: dict[str, Any], params: PyTree) -> None:
    names = set(paths.every_name(params))
    scopes = {scope for name in names for scope in paths.prefixes(name)}
    for name, flag in flags.items():
        # One None in the parameters may stand for a whole subtree.
        if flag is not None and name not in scopes and names.isdisjoint(paths.prefixes(name)):
            raise ValueError(f"mask has an entry for {name!r}, which is no parameter. Remove it.")


def _flag(flags: dict[str, Any], name: str) -> bool:
    flag = next((flags[prefix] for prefix in paths.prefixes(name) if prefix in flags), None)
    if isinstance(flag, jax.core.Tracer):
        raise ValueError(
            f"mask is traced at {paths.label(name)}, and must hold Python booleans. "
            + checks.static_args_hint("mask")
        )
    if flag is None or isinstance(flag, str) or np.ndim(flag) or float(flag) not in (0, 1):
        found = "no entry" if flag is None else f"{flag!r}"
        raise ValueError(f"mask must be True or False for {paths.label(name)}, found {found}.")
    return bool(flag)
