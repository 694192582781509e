"""Moves a run from the `state_dict` of a PyTorch optimizer to a state of ours, and back."""

import collections
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.states import Role
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import leaves, storage
from optim_transforms._inspect import state_tree
from optim_transforms._transfer import quantities, read
from optim_transforms._transfer.read import SavedBuffer, SavedRun, counts, own_steps
from optim_transforms._transfer.transfer_state import fill_state
from optim_transforms.pytorch import _convert, _state_dict
from optim_transforms.pytorch._state_dict import PLAIN, SCALARS


def import_state(
    tx: AnyTransformation,
    params: PyTree,
    state_dict: Mapping[str, Any],
    names: Sequence[str],
    convert: _convert.Convert,
    *,
    step: int | None = None,
) -> PyTree:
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
    dropped = sorted(frozen & origins.keys())
    if dropped:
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
    _state_dict.check(
        _state_dict.constants(new),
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


# The buffers that exist only while a setting is on.
_SWITCHES = {"max_exp_avg_sq": "amsgrad", "grad_avg": "centered", "momentum_buffer": "momentum"}


def export_state(
    tx: AnyTransformation,
    params: PyTree,
    state: PyTree,
    names: Sequence[str],
    convert: Callable[[PyTree], Mapping[str, Any]],
    param_groups: Sequence[Mapping[str, Any]],
) -> dict[str, Any]:
    """Builds the `state_dict` from which a PyTorch optimizer continues where `tx` stopped.

    Make the arrays under `"state"` tensors, and pass the result to `load_state_dict`. Buffers and
    step counts are carried, and settings are not. A leaf that is frozen or has not started gets no
    entry. PyTorch has no place for the buffers of `averaged` and `compensated`, so they stay here.

    Args:
        tx: The optimizer, alone or inside chains, partitions and wrappers.
        params: The JAX parameters.
        state: The state of `tx`. It is not changed.
        names: The parameters' names, in the PyTorch optimizer's order, group after group.
        convert: The function that converts the weights, from a tree like `params` to
            `{name: array}`. It may rename, transpose, reshape, split and join.
        param_groups: The PyTorch optimizer's `state_dict()["param_groups"]`, which is copied.

    Raises:
        ValueError: A name or a buffer is missing, a buffer would be dropped, or the optimizers are
            of different kinds.

    Examples:
        >>> tx, params = ot.pytorch.sgd(0.1, momentum=0.9), {"kernel": jnp.zeros((2, 1))}
        >>> _, state = tx.update({"kernel": jnp.array([[1.0], [2.0]])}, tx.init(params))
        >>> def convert(tree):
        ...     return {"weight": tree["kernel"].T}
        >>> groups = [{"params": [0], "momentum": 0.9, "dampening": 0}]
        >>> ot.pytorch.export_state(tx, params, state, ["weight"], convert, groups)["state"]
        {0: {'momentum_buffer': array([[1., 2.]], dtype=float32)}}
    """
    checks.transformation("tx", tx)
    names = list(names)
    keys = _state_dict.keys_by_name(param_groups, names)
    kinds = _state_dict.kinds_of(param_groups, names, {})
    groups = _state_dict.group_of(param_groups, names)
    root = read.parse_users_state("state", state, params)
    leaves = state_tree.named_arrays(params)
    saved = _buffers(root, leaves)
    steps = {path: max(source.step for source in own.values()) for path, own in saved.items()}
    # A leaf that has moved, and has no buffer, must not start afresh in PyTorch.
    moved = max(counts(root.walk()), default=0)
    taken = dict.fromkeys(leaves, moved) | own_steps(root, leaves)
    trained, imitated, constants = state_tree.trace_init(tx, params, _facts)
    for path in trained - saved.keys():
        if taken.get(path) and dtypes.is_floating(leaves[path]) and hasattr(leaves[path], "shape"):
            saved[path] = {}
            steps[path] = taken[path]

    def run(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return _convert.run_backwards(convert, params, arrays, keys)

    origins = _convert.origins(run, {path: jnp.shape(leaves[path]) for path in saved})
    _state_dict.check_origins(origins, steps, saved, "it becomes none of names")
    targets = {path: name for name, sources in origins.items() for path in sources}
    _state_dict.check_kinds(imitated, {path: kinds[name] for path, name in targets.items()})
    entries: dict[str, dict[str, Any]] = {name: {} for name in origins}
    for kind in dict.fromkeys(kinds.values()):
        held = {path: own for path, own in saved.items() if kinds[targets[path]] == kind}
        _check_known(held, kind)
        for key, field in _state_dict.BUFFERS[kind].items():
            arrays = {
                p: _to_numpy(x[field], leaves[p], kind) for p, x in held.items() if field in x
            }
            if not arrays:
                continue
            for name, array in run(arrays).items():
                if name in origins and all(path in arrays for path in origins[name]):
                    entries[name][key] = (
                        array.astype(np.float32) if dtypes.is_half(array) else array
                    )
    _check_complete(entries, groups, kinds)
    # PyTorch derives its bias corrections from the betas. The other settings may change here.
    with_betas = {path: groups[name] for path, name in targets.items() if "betas" in groups[name]}
    kind_of = {path: kinds[name] for path, name in targets.items()}
    _state_dict.check(constants, with_betas, kind_of, only=("mu", "nu"))

    weights = {
        average: correction.value.weight
        for correction, averages in state_tree.corrected_averages(root).items()
        for average in averages
    }
    for name, (path, *_) in origins.items():
        if kinds[name] not in _state_dict.PLAIN:
            entries[name]["step"] = np.array(steps[path], np.float32)
        if kinds[name] == "NAdam":
            if path not in imitated:
                raise ValueError("PyTorch's NAdam can continue only from ot.pytorch.nadam.")
            (weight,) = jax.tree.leaves(weights[saved[path]["mu"].node])
            entries[name]["mu_product"] = np.array(1 - np.asarray(weight))
    return {
        "state": {key: entries[name] for name, key in keys.items() if entries.get(name)},
        "param_groups": copy.deepcopy([dict(group) for group in param_groups]),
    }


def _facts(root: state_tree.Stage) -> tuple[set[str], dict[str, str], _state_dict.Constants]:
    trained = {path for node in root.walk() for path in node.info.trains()}
    return trained, _state_dict.imitated(root), _state_dict.constants(root)


def _buffers(root: state_tree.Stage, params: Mapping[str, Any]) -> dict[str, Any]:
    """The buffers of each leaf that has taken a step, by path and then by field."""
    if any(any(node.integers(Role.TALLY)) for node in root.walk()):
        raise ValueError(
            "state holds gradients that are being accumulated, which PyTorch's state has no place "
            "for. Export it right after a real step."
        )
    saved: dict[str, dict[str, SavedBuffer]] = collections.defaultdict(dict)
    # Without any counter, as in Optax's sgd, all that matters is that the run has begun.
    for source in read.read_run(root, max(counts(root.walk()), default=1)).saved:
        field, path, _, steps, _, node = source
        if node is None or node.roles.get(field) is Role.LOOSE_BUFFERS or not steps:
            continue
        if field in saved[path]:
            raise ValueError(
                f"One of the state's two {field!r} for {paths.label(path)} would be dropped: "
                "PyTorch keeps no second one. Export to the same kind of optimizer."
            )
        if path not in params:
            raise ValueError(f"state has {paths.label(path)}, and params does not.")
        saved[path][field] = source
    return dict(saved)


def _check_known(saved: Mapping[str, Mapping[str, Any]], kind: str) -> None:
    """Refuses buffers that this kind of optimizer has no place for."""
    sources = [source for own in saved.values() for source in own.values()]
    for field, path, *_, holds, node in sources:
        if field not in _state_dict.BUFFERS[kind].values() or quantities.user_buffers(node):
            raise ValueError(
                f"The state's {field!r} for {paths.label(path)} would be dropped: PyTorch's {kind} "
                "keeps no such buffer. Export to the same kind of optimizer."
            )
        if holds != _state_dict.held(kind, field):
            raise ValueError(
                f"The state's {field!r} for {paths.label(path)} holds {holds}, but PyTorch's is "
                f"{_state_dict.held(kind, field)}: it is another kind of optimizer."
            )


def _to_numpy(source: SavedBuffer, param: Any, kind: str) -> np.ndarray:
    is_paired = dtypes.is_complex(param) and kind not in _state_dict.PLAIN
    array = dtypes.widen_half(storage.values(source.array))
    shape = jnp.shape(array)
    needed = (*jnp.shape(param), 2) if is_paired else jnp.shape(param)
    if shape != needed:
        raise ValueError(
            f"The state's {source.field!r} for {paths.label(source.name)} has shape {shape}, but "
            f"PyTorch's {kind} needs {needed}. Use the optimizer of ot.pytorch."
        )
    return np.array(leaves.join_complex(array, param) if is_paired else array)


def _check_complete(
    entries: Mapping[str, Mapping[str, Any]],
    groups: Mapping[str, Mapping[str, Any]],
    kinds: Mapping[str, str],
) -> None:
    """Refuses buffers that are not those which the settings of each parameter's group call for."""
    for name, group in groups.items():
        if name not in entries:
            continue
        kind = kinds[name]
        for key in _state_dict.BUFFERS[kind]:
            switch = None if kind == "Muon" else _SWITCHES.get(key)
            is_needed = switch is None or bool(group.get(switch, key in entries[name]))
            if is_needed != (key in entries[name]):
                fault = "needs" if is_needed else "would drop"
                setting = f", with {switch}={group[switch]!r}," if switch else ""
                raise ValueError(
                    f"PyTorch's {kind}{setting} {fault} {key!r} for {name!r}, unlike tx. Give both "
                    "optimizers the same options."
                )
