"""What the `state_dict` of a PyTorch optimizer holds, in either direction."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from optim_transforms._core import paths
from optim_transforms._inspect import state_tree
from optim_transforms._transfer import quantities
from optim_transforms._transfer.quantities import Quantity

Groups = Sequence[Mapping[str, Any]]

_ADAM = {"exp_avg": "mu", "exp_avg_sq": "nu"}
# For each kind of optimizer, our name for each of its buffers.
BUFFERS = {
    "Muon": {"momentum_buffer": "mu"},
    "NAdam": _ADAM,
    "Adam": _ADAM | {"max_exp_avg_sq": "nu_max"},
    "RMSprop": {"square_avg": "nu", "grad_avg": "mu", "momentum_buffer": "trace"},
    "Adagrad": {"sum": "sum_of_squares"},
    "SGD": {"momentum_buffer": "trace"},
}
SCALARS = {"step", "mu_product"}
# These store no step, and do not split a complex number into its parts.
PLAIN = ("SGD", "Muon")
# For each kind, a setting that no kind below it has.
_MARKS = {
    "Muon": "ns_steps",
    "NAdam": "momentum_decay",
    "Adam": "amsgrad",
    "RMSprop": "centered",
    "Adagrad": "lr_decay",
    "SGD": "dampening",
}
# What DistributedDataParallel, torch.compile, FSDP and activation checkpoints add to a name.
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def kinds_of(groups: Groups, names: Sequence[str], entries: Mapping[str, Any]) -> dict[str, str]:
    """The kind of optimizer that trains each of `names`. A joined state dict has several."""
    kinds: dict[str, str] = {}
    for group in groups:
        own = names[len(kinds) : len(kinds) + len(group["params"])]
        kinds |= dict.fromkeys(own, _kind_of(group, {k for n in own for k in entries.get(n, ())}))
    return kinds


def _kind_of(group: Mapping[str, Any], keys: set[str]) -> str:
    # The fused Adams of other libraries have no `amsgrad`.
    marks = {*group, "amsgrad"} if group.get("bias_correction") and "betas" in group else {*group}
    for kind, mark in _MARKS.items():
        if mark in marks and keys <= BUFFERS[kind].keys() | SCALARS:
            return kind
    buffers = f"the buffers {sorted(keys)} and " if keys else ""
    raise ValueError(
        f"This is another kind of optimizer than {', '.join(_MARKS)}: it has {buffers}the "
        f"settings {sorted(group.keys() - {'params'})}."
    )


def group_of(groups: Groups, names: Sequence[str]) -> dict[str, Mapping[str, Any]]:
    """The group of each of `names`."""
    return dict(zip(names, (group for group in groups for _ in group["params"]), strict=True))


def keys_by_name(groups: Groups, names: Sequence[str]) -> dict[str, Any]:
    """The key under which `state` has each parameter: its index or, if it is a string, its name."""
    is_list = isinstance(groups, Sequence) and len(groups) > 0
    if not is_list or not all(isinstance(g, Mapping) and "params" in g for g in groups):
        raise ValueError(
            "param_groups must be an optimizer's state_dict()['param_groups']: a list of dicts, "
            f"each with 'params'. Got a {type(groups).__name__}."
        )
    keys = [key for group in groups for key in group["params"]]
    if any(getattr(key, "ndim", 0) or hasattr(key, "requires_grad") for key in keys):
        raise ValueError(
            "param_groups holds the parameters themselves. Pass the optimizer's "
            "state_dict()['param_groups'], which holds their indices."
        )
    if len(set(names)) != len(keys) or len(names) != len(keys):
        raise ValueError(
            f"names must name each of the optimizer's {len(keys)} parameters once, in its "
            f"order, got {len(names)} names, {len(set(names))} of them distinct."
        )
    labels = [name for group in groups for name in group.get("param_names", ())]
    for own in (labels, [key for key in keys if isinstance(key, str) and not key.isdigit()]):
        theirs, ours = ([_WRAPPERS.sub("", name) for name in each] for each in (own, names))
        if set(theirs) == set(ours) and theirs != ours:
            at = next(at for at, name in enumerate(ours) if name != theirs[at])
            given, stored = names[at], own[at]
            raise ValueError(
                f"names has {given!r} where the optimizer has {stored!r}. List the names in the "
                "optimizer's order, group after group."
            )
    return dict(zip(names, keys, strict=True))


def imitated(root: state_tree.Stage) -> dict[str, str]:
    """For each leaf that an optimizer of `ot.pytorch` trains, the kind of that optimizer."""
    return {path: k for node in root.walk() for path, k in (node.info.imitates or {}).items()}


def held(kind: str, field: str) -> Quantity:
    """What a buffer of this kind of optimizer holds."""
    is_normalized = (kind, field) == ("RMSprop", "trace")
    of = quantities.NORMALIZED if is_normalized else quantities.GRADIENT
    return Quantity(quantities.STATISTICS[field], of)


def check_kinds(kinds: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    """Refuses a `tx` that has `imitated` another kind than PyTorch has for a path."""
    for path, kind in theirs.items():
        if kinds.get(path, kind) != kind:
            raise ValueError(
                f"PyTorch's state is that of {kind}, but tx trains {paths.label(path)} with "
                f"{kinds[path]}, another kind of optimizer."
            )


def check_origins(
    origins: Mapping[str, list[str]],
    steps: Mapping[str, int],
    trained: Collection[str],
    remedy: str,
) -> None:
    """Refuses a conversion that drops a trained array, or joins arrays of different ages."""
    used = {name for sources in origins.values() for name in sources}
    if unused := [name for name in trained if name not in used]:
        raise ValueError(
            f"The buffers of {unused[0]!r} would be dropped: {remedy}, or convert joins it to a "
            "parameter that has no state."
        )
    for target, sources in origins.items():
        if len({steps[name] for name in sources}) > 1:
            raise ValueError(f"convert joins {sources} into {target!r}, but their steps differ.")
