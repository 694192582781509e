"""What the `state_dict` of a PyTorch optimizer holds, in either direction."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from optim_transforms._core import paths
from optim_transforms._inspect import state_tree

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


def kind_of(groups: Groups, keys: Collection[str] = ()) -> str:
    """The kind of optimizer that has these groups, and these keys in its parameters' states."""
    for kind, mark in _MARKS.items():
        if mark in groups[0] and set(keys) <= BUFFERS[kind].keys() | SCALARS:
            return kind
    buffers = f"the buffers {sorted(keys)} and " if keys else ""
    raise ValueError(
        f"This is another kind of optimizer than {', '.join(_MARKS)}: it has {buffers}the "
        f"settings {sorted(groups[0].keys() - {'params'})}."
    )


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
        if set(own) == set(names) and own != list(names):
            given, stored = next(
                pair for pair in zip(names, own, strict=True) if len(set(pair)) > 1
            )
            raise ValueError(
                f"names has {given!r} where the optimizer has {stored!r}. List the names in the "
                "optimizer's order, group after group."
            )
    return dict(zip(names, keys, strict=True))


def imitated(root: state_tree.Stage) -> dict[str, str]:
    """For each leaf that an optimizer of `ot.pytorch` trains, the kind of that optimizer."""
    return {path: k for node in root.walk() for path, k in (node.info.imitates or {}).items()}


def check_kind(kinds: Mapping[str, str], trained: Collection[str], kind: str) -> None:
    """Refuses a `tx` that has `imitated` another kind."""
    for path in trained:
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
