"""Resumes from the `state_dict` of a PyTorch optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optim_transforms._core import checks, paths
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import leaves
from optim_transforms._inspect import state_tree
from optim_transforms._transfer.read import SavedBuffer, SavedRun
from optim_transforms._transfer.transfer_state import fill_state
from optim_transforms.pytorch import _convert, _hyperparameters, _state_dict
from optim_transforms.pytorch._state_dict import PLAIN, SCALARS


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

    Buffers and step counts are carried, and settings are not: give `tx` the same ones. Other
    constant betas, momenta, eps or weight decay are refused. Parameter groups, frozen parameters
    and late starts become the tables of `grouped`. The `state_dict` is not changed.

    Args:
        tx: The matching optimizer of `ot.pytorch`, or one with the same buffers such as
            `ot.adamw`, alone or inside chains, partitions and wrappers.
        params: The JAX parameters.
        state_dict: The optimizer's `state_dict()`, with tensors or NumPy arrays in it. Its
            `state` may be keyed by name, as `torch.distributed.checkpoint` gives it.
        names: The parameters' names, in the optimizer's order, group after group.
        convert: The function that converts the weights, from `{name: array}` to a tree like
            `params`. It may rename, transpose, reshape, split and join.
        step: The number of steps taken, where PyTorch stores none: for SGD and Muon. With
            late starts, it is otherwise the largest sum of a start and a step count.

    Raises:
        ValueError: A name or a buffer is missing, a shape is wrong, an entry would be dropped,
            `names` are the checkpoint's own in another order, or the state is that of another
            kind of optimizer.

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
    kinds = _state_dict.kinds_of(state_dict["param_groups"], names, entries)
    if not entries and set(kinds.values()).isdisjoint(PLAIN) and not step:
        return tx.init(params)
    new = state_tree.new_state(tx, params)
    starts, frozen = _starts_and_frozen(new)
    steps = _steps(kinds, entries, step, has_starts=any(starts.values()))

    saved = []
    shapes = {n: tuple(e[min(e.keys() - SCALARS)].shape) for n, e in entries.items()}
    origins = _convert.origins(lambda x: _convert.run(convert, x, names), shapes) if shapes else {}
    _state_dict.check_origins(origins, steps, shapes, "convert does not use that name")
    first = {path: sources[0] for path, sources in origins.items()}
    _state_dict.check_kinds(_state_dict.imitated(new), {p: kinds[n] for p, n in first.items()})
    if dropped := sorted(frozen & origins.keys()):
        raise ValueError(
            f"state_dict has buffers for {paths.label(dropped[0])}, which would be dropped: tx "
            "freezes it. Take it out of frozen=, or its entry out of state_dict."
        )
    if step is None:
        own = {path: steps[sources[0]] + starts.get(path, 0) for path, sources in origins.items()}
        step = max(own.values(), default=0)
    for kind in dict.fromkeys(kinds.values()):
        for key, field in _state_dict.BUFFERS[kind].items():
            holds = _state_dict.held(kind, field)
            held = {n: e[key] for n, e in entries.items() if key in e and kinds[n] == kind}
            arrays = {name: _convert.to_numpy(tensor) for name, tensor in held.items()}
            converted = _convert.run(convert, arrays, names) if arrays else {}
            for path in (p for p, sources in origins.items() if arrays.keys() >= set(sources)):
                array = converted[path] if kind in PLAIN else leaves.split_complex(converted[path])
                # It waits on the host, since `convert` may have put all of it on one device.
                saved.append(SavedBuffer(field, path, np.asarray(array), steps[first[path]], holds))
    remedy = "Give tx the PyTorch optimizer's options, and check convert's paths against params."
    state = fill_state(tx, new, params, SavedRun(saved, int(step)), remedy, also_required=["trace"])
    groups = _state_dict.group_of(state_dict["param_groups"], names)
    _hyperparameters.check(
        _hyperparameters.constants(new),
        groups={path: groups[name] for path, name in first.items()},
        kinds={path: kinds[name] for path, name in first.items()},
    )
    return state


def _starts_and_frozen(root: state_tree.Stage) -> tuple[dict[str, int], set[str]]:
    info = [node.info for node in root.walk()]
    starts = {path: each.start for each in info for path in each.factors or ()}
    return starts, {path for each in info for path in each.frozen}


def _entries(state_dict: Mapping[str, Any], names: list[str]) -> dict[str, dict[str, Any]]:
    """The state of each parameter that has been trained."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "state_dict must be an optimizer's state_dict(), with 'state' and 'param_groups'."
        )
    # JSON and Orbax make strings of the indices.
    unread = {str(key): entry for key, entry in state_dict["state"].items()}
    entries = {}
    keys = _state_dict.keys_by_name(state_dict["param_groups"], names)
    groups = _state_dict.group_of(state_dict["param_groups"], names)
    for name, key in keys.items():
        entry = {k: v for k, v in unread.pop(str(key), {}).items() if v is not None}
        # Adagrad makes a state even for a frozen parameter.
        if not entry or float(entry.get("step", 1)) == 0:
            continue
        if not entry.keys() - SCALARS:
            raise ValueError(f"state_dict has a step for {name!r}, but none of its buffers.")
        # Some fused Adams count for the whole group.
        shared = {"step": groups[name]["step"]} if "step" in groups[name] else {}
        entries[name] = shared | entry
    if unread:
        raise ValueError(
            f"state_dict['state'] has an entry {min(unread)!r}, which would be dropped: no group "
            "of its param_groups lists it. Pass the state and the groups of one optimizer."
        )
    return entries


def _steps(
    kinds: dict[str, str], entries: dict[str, dict[str, Any]], step: int | None, *, has_starts: bool
) -> dict[str, int]:
    stored = {name: int(entry["step"]) for name, entry in entries.items() if "step" in entry}
    if step is None:
        if not stored:
            kind = min(kinds.values())
            raise ValueError(f"PyTorch's {kind} stores no step count. Pass the steps as step=.")
        return dict.fromkeys(kinds, max(stored.values())) | stored
    checks.step("step", step, least=0, traceable=True)
    # Under late starts the run may be older than any of its parameters.
    if stored and (step < max(stored.values()) or (step > max(stored.values()) and not has_starts)):
        raise ValueError(f"step is {step}, but state_dict has {max(stored.values())}. Omit step=.")
    return dict.fromkeys(kinds, int(step)) | stored
