"""Resumes from the `state_dict` of a PyTorch optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optim_transforms._core import checks, paths
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import complex_pairs
from optim_transforms._tools import anatomy
from optim_transforms._tools.pairing import Saved
from optim_transforms._tools.refill import History, refill
from optim_transforms.pytorch import _convert

_ADAM = {"exp_avg": "mu", "exp_avg_sq": "nu"}
# For each kind: a setting that no kind below it has, and our name for each of its buffers.
_KINDS = {
    "Muon": ("ns_steps", {"momentum_buffer": "mu"}),
    "NAdam": ("momentum_decay", _ADAM),
    "Adam": ("amsgrad", _ADAM | {"max_exp_avg_sq": "nu_max"}),
    "RMSprop": ("centered", {"square_avg": "nu", "grad_avg": "mu", "momentum_buffer": "trace"}),
    "Adagrad": ("lr_decay", {"sum": "sum_of_squares"}),
    "SGD": ("dampening", {"momentum_buffer": "trace"}),
}
# These are rebuilt from the step.
_SCALARS = {"step", "mu_product"}


def import_state(
    tx: AnyTransformation,
    params: PyTree,
    state_dict: Mapping[str, Any],
    names: Sequence[str],
    convert: _convert.Convert,
    *,
    step: int | None = None,
) -> Any:
    """Builds a state for `tx` that continues where a PyTorch optimizer stopped.

    Buffers and step counts are carried, and settings are not: give `tx` the same ones. Parameter
    groups become an `optax.partition`, with `optax.set_to_zero()` for frozen parameters. The
    `state_dict` is not changed.

    Args:
        tx: The matching optimizer of `ot.pytorch`, alone or inside chains and partitions.
        params: The JAX parameters.
        state_dict: The optimizer's `state_dict()`, with tensors or NumPy arrays in it.
        names: The parameters' names, in the optimizer's order, group after group.
        convert: The function that converts the weights, from `{name: array}` to a tree like
            `params`. It may rename, transpose, reshape, split and join.
        step: The number of steps taken, where PyTorch stores none: for SGD and Muon.

    Raises:
        ValueError: A name or a buffer is missing, a shape is wrong, a buffer would be dropped, or
            the state is that of another kind of optimizer.

    Examples:
        >>> state_dict = {
        ...     "state": {0: {"momentum_buffer": np.array([[1.0, 2.0]])}},
        ...     "param_groups": [{"params": [0], "dampening": 0}],
        ... }
        >>> tx, params = ot.pytorch.sgd(0.1, momentum=0.9), {"kernel": jnp.zeros((2, 1))}
        >>> def convert(arrays):
        ...     return {"kernel": arrays["weight"].T}
        >>> state = ot.pytorch.import_state(tx, params, state_dict, ["weight"], convert, step=50)
        >>> print(state.count, optax.tree.get(state, "trace")["kernel"].ravel())
        50 [1. 2.]
    """
    checks.transformation("tx", tx)
    names = list(names)
    entries = _entries(state_dict, names)
    kind = _kind(state_dict["param_groups"], entries)
    if not entries and kind not in ("SGD", "Muon") and not step:
        return tx.init(params)
    steps = _steps(kind, entries, names, step)
    kinds = anatomy.trace_init(tx, params, _kinds_by_leaf)

    saved = []
    shapes = {n: tuple(e[min(e.keys() - _SCALARS)].shape) for n, e in entries.items()}
    origins = _convert.origins(convert, shapes, names) if shapes else {}
    _check_origins(origins, shapes, steps, kind, kinds)
    for key, field in _KINDS[kind][1].items():
        arrays = {name: _to_numpy(entry[key]) for name, entry in entries.items() if key in entry}
        converted = _convert.run(convert, arrays, names) if arrays else {}
        for path, sources in origins.items():
            if all(source in arrays for source in sources):
                paired = kind not in ("SGD", "Muon")
                array = complex_pairs.split(converted[path]) if paired else converted[path]
                saved.append(Saved(field, path, array, steps[sources[0]]))
    remedy = "Give tx the PyTorch optimizer's options, and check convert's paths against params."
    return refill(tx, params, History(saved, max(steps.values())), remedy, also_required=["trace"])


def _kinds_by_leaf(root: anatomy.Node) -> dict[str, str]:
    return {
        path: kind for node in root.walk() for path, kind in (node.notes.imitates or {}).items()
    }


def _entries(state_dict: Mapping[str, Any], names: list[str]) -> dict[str, dict[str, Any]]:
    """The state of each parameter that has been trained."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "state_dict must be an optimizer's state_dict(), with 'state' and 'param_groups'."
        )
    indices = [index for group in state_dict["param_groups"] for index in group["params"]]
    if len(set(names)) != len(indices) or len(names) != len(indices):
        raise ValueError(
            f"names must name each of the optimizer's {len(indices)} parameters once, in its "
            f"order, got {len(names)} names, {len(set(names))} of them distinct."
        )
    entries = {}
    for name, index in zip(names, indices, strict=True):
        entry = {k: v for k, v in state_dict["state"].get(index, {}).items() if v is not None}
        # Adagrad makes a state even for a frozen parameter.
        if entry.keys() - _SCALARS and float(entry.get("step", 1)) > 0:
            entries[name] = entry
    return entries


def _kind(groups: Sequence[Mapping[str, Any]], entries: dict[str, dict[str, Any]]) -> str:
    keys = {key for entry in entries.values() for key in entry}
    for kind, (mark, buffers) in _KINDS.items():
        if mark in groups[0] and keys <= buffers.keys() | _SCALARS:
            return kind
    raise ValueError(
        f"state_dict is that of another kind of optimizer than {', '.join(_KINDS)}: it has the "
        f"buffers {sorted(keys)} and the settings {sorted(groups[0].keys() - {'params'})}."
    )


def _steps(
    kind: str, entries: dict[str, dict[str, Any]], names: list[str], step: int | None
) -> dict[str, int]:
    stored = {name: int(entry["step"]) for name, entry in entries.items() if "step" in entry}
    if step is None:
        if not stored:
            raise ValueError(f"PyTorch's {kind} stores no step count. Pass the steps as step=.")
        return stored
    checks.integer("step", step, least=0, traceable=True)
    if stored and step != max(stored.values()):
        raise ValueError(f"step is {step}, but state_dict has {max(stored.values())}. Omit step=.")
    return stored or dict.fromkeys(names, int(step))


def _check_origins(
    origins: dict[str, list[str]],
    trained: Mapping[str, Any],
    steps: dict[str, int],
    kind: str,
    kinds: dict[str, str],
) -> None:
    used = {name for sources in origins.values() for name in sources}
    if unused := [name for name in trained if name not in used]:
        raise ValueError(
            f"The buffers of {unused[0]!r} would be dropped: convert does not use that name, or "
            "joins it to a parameter that has no state."
        )
    for path, sources in origins.items():
        if kinds.get(path, kind) != kind:
            raise ValueError(
                f"state_dict is that of {kind}, but tx trains {paths.label(path)} with "
                f"{kinds[path]}, another kind of optimizer."
            )
        if len({steps[name] for name in sources}) > 1:
            raise ValueError(f"{paths.label(path)} joins {sources}, whose step counts differ.")


def _to_numpy(value: Any) -> np.ndarray:
    """A copy, since `convert` may work in place."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        # NumPy cannot take a bfloat16 tensor.
        value = (tensor.float() if tensor.element_size() < 4 else tensor).numpy()
    return np.array(value)
