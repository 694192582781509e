"""Masks that pick leaves: a tree of booleans, a prefix of one, or a function that returns one."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.types import PyTree

_true_dtypes: contextvars.ContextVar[dict[str, np.dtype]] = contextvars.ContextVar("true_dtypes")


def check(mask: Any, argument: str = "mask", expected: str = "a tree of booleans") -> None:
    """Refuses a bare value, which is what `optax.inject_hyperparams` makes of a function."""
    if isinstance(mask, int | float | str | np.generic | np.ndarray | jax.Array):
        raise ValueError(
            f"{argument} must be {expected} or a function that returns one, got {mask!r}. To pick "
            "leaves by their paths, pass matching(pattern). " + checks.static_args_hint(argument)
        )


def selector(
    mask: Any, params: PyTree, updates: PyTree, argument: str = "mask"
) -> Callable[[int], bool]:
    """Tells from the index of a leaf of `updates` whether `mask` picks it.

    A mask that is nested as the parameters are is read key by key, since a key may hold a "/".
    Any other is read by its paths, so a flat one serves nested parameters.
    """
    if mask is None:
        return lambda index: True
    by_keys, leaves = _unmasked(_as_tree(mask, params)), list(_unmasked(updates))
    by_name = {"/".join(keys): flag for keys, flag in by_keys.items()}
    every = paths.by_keys(params)
    _refuse_strays(by_name, {"/".join(keys) for keys in every}, argument)
    is_nested_alike = by_keys.keys() <= {keys[:n] for keys in every for n in range(len(keys) + 1)}
    if not is_nested_alike:
        paths.refuse_repeats(map("/".join, leaves))

    def picks(index: int) -> bool:
        keys, name = leaves[index], "/".join(leaves[index])
        flags = [by_keys[keys[:n]] for n in range(len(keys) + 1) if keys[:n] in by_keys]
        if not (flags and is_nested_alike):
            flags = [by_name[prefix] for prefix in paths.prefixes(name) if prefix in by_name]
        return _as_flag(flags[0] if flags else None, name, argument)

    return picks


def picked(mask: Any, params: PyTree, argument: str = "mask") -> list[str]:
    """The names of the leaves that `mask` picks."""
    picks = selector(mask, params, params, argument)
    names, leaves, _ = paths.flatten_with_names(params)
    return [n for i, n in enumerate(names) if dtypes.is_floating(leaves[i]) and picks(i)]


def resolved(mask: Any, params: PyTree) -> dict[str, bool] | None:
    """`mask` as a flag for each path, which serves any part of `params`."""
    if mask is None:
        return None
    chosen = set(picked(mask, params))
    return {name: name in chosen for name in paths.named_leaves(params)}


def warnings(mask: Any, params: PyTree, argument: str = "mask") -> Iterator[str]:
    """A line for `explain` if `mask` is a function that seems to expect one name or one leaf."""
    if len(paths.every_name(params)) > 1 and np.isscalar(flag := _as_tree(mask, params)):
        yield (
            f"Warning: the function in {argument}= gets the whole tree, and its one {flag!r} holds "
            "for every leaf. To pick leaves by their paths, pass matching(pattern)."
        )


@contextlib.contextmanager
def with_dtypes_of(params: PyTree) -> Iterator[None]:
    """Shows mask functions the half-precision dtypes of `params`, though they get wider copies."""
    named = zip(*paths.flatten_with_names(params)[:2], strict=True)
    token = _true_dtypes.set(
        {n: x.dtype for n, x in named if dtypes.is_half(x)} | _true_dtypes.get({})
    )
    try:
        yield
    finally:
        _true_dtypes.reset(token)


def deferred(function: Callable[..., Iterable[str]], *arguments: Any) -> Callable[[], list[str]]:
    """For `explain` to call later, with the dtypes that masks are shown now."""
    return functools.partial(contextvars.copy_context().run, lambda: list(function(*arguments)))


def _unmasked(tree: PyTree) -> dict[tuple[str, ...], Any]:
    return {k: x for k, x in paths.by_keys(tree).items() if not isinstance(x, optax.MaskedNode)}


def _as_tree(mask: Any, params: PyTree) -> PyTree:
    # An Equinox module of booleans can be called, and is data all the same.
    holds_flags = any(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(mask))
    is_function = isinstance(mask, jax.tree_util.Partial) or (callable(mask) and not holds_flags)
    if not is_function:
        return mask
    model = freezing.whole_model(params)
    if true := _true_dtypes.get({}):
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
