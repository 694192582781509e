"""What the `state_dict` of a PyTorch optimizer holds, and how it must agree with ours."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import optax

from optim_transforms._core import paths
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import AfterRateState, DivideByRootState, OptimizerState
from optim_transforms._inspect import state_tree
from optim_transforms._inspect.state_tree import Stage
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
        keys = {key for name in own for key in entries.get(name, ())}
        kinds |= dict.fromkeys(own, _kind_of(group, keys))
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
    named_keys = [key for key in keys if isinstance(key, str) and not key.isdigit()]
    ours = [_WRAPPERS.sub("", name) for name in names]
    for own in (labels, named_keys):
        theirs = [_WRAPPERS.sub("", name) for name in own]
        if set(theirs) == set(ours) and theirs != ours:
            at = next(at for at, name in enumerate(ours) if name != theirs[at])
            given = names[at]
            stored = own[at]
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
    unused = [name for name in trained if name not in used]
    if unused:
        raise ValueError(
            f"The buffers of {unused[0]!r} would be dropped: {remedy}, or convert joins it to a "
            "parameter that has no state."
        )
    for target, sources in origins.items():
        if len({steps[name] for name in sources}) > 1:
            raise ValueError(f"convert joins {sources} into {target!r}, but their steps differ.")


# By a leaf's path, and then by "eps", "weight_decay" or the buffer that a decay acts on.
Constants = dict[tuple[str, str], float]

_DECAYS = {
    "Muon": {"mu": "momentum"},
    "RMSprop": {"mu": "alpha", "nu": "alpha", "trace": "momentum"},
    "SGD": {"trace": "momentum"},
}


def constants(root: Stage) -> Constants:
    """The hyperparameters that our blocks have for each leaf, without those that are schedules."""
    found: dict[tuple[str, str], float | None] = {}
    for node in root.walk():
        settings = node.info.settings or {}
        for field, named in node.buffers.items():
            found |= {(path, field): _constant(settings.get("decay")) for path in named}
        if isinstance(node.value, DivideByRootState):
            eps = settings["eps_root" if settings["eps"].is_zero else "eps"]
            found |= {(path, "eps"): _constant(eps) for path in _leaves_with_buffers(node)}
    found |= {(path, "weight_decay"): value for path, value in _weight_decays(root).items()}
    return {key: value for key, value in found.items() if value is not None}


def check(
    ours: Constants,
    groups: Mapping[str, Mapping[str, Any]],
    kinds: Mapping[str, str],
    only: Collection[str] | None = None,
) -> None:
    """Refuses constants that differ from those of each path's group, or `only` some of them."""
    for (path, key), value in ours.items():
        if path not in groups or (only is not None and key not in only):
            continue
        name, theirs = _setting(groups[path], kinds[path], key)
        if theirs is not None and not math.isclose(float(theirs), value, rel_tol=1e-6):
            raise ValueError(
                f"PyTorch's optimizer has {name}={float(theirs):g} for {paths.label(path)}, but tx "
                f"has {value:g}, so it would not continue the run. Give both the same. The state "
                "holds no hyperparameters, so you can change them afterwards."
            )


def _setting(group: Mapping[str, Any], kind: str, key: str) -> tuple[str, Any]:
    if key in ("mu", "nu") and "betas" in group:
        index = ("mu", "nu").index(key)
        return f"betas[{index}]", group["betas"][index]
    name = _DECAYS.get(kind, {}).get(key, key)
    return name, group.get(name)


def _constant(setting: Setting | None) -> float | None:
    if setting is None or callable(setting.source) or isinstance(setting.source, jax.core.Tracer):
        return None
    return float(setting.source)


def _leaves_with_buffers(root: Stage) -> set[str]:
    return {path for node in root.walk() for path in node.owners}


def _weight_decays(root: Stage) -> dict[str, float | None]:
    """Each leaf's weight decay, after masks. It is `None` where it is not known."""
    nodes = list(root.walk())
    optimizers = (node for node in nodes if isinstance(node.value, OptimizerState))
    none = None if any(map(_may_decay, nodes)) else 0.0
    decays = {path: none for node in optimizers for path in node.info.trains()}
    for node in nodes:
        if not node.is_ours:
            decays |= dict.fromkeys(node.owners)
    for node in nodes:
        if node.info.decayed is None or node.info.settings is None:
            continue
        # A decay that follows the learning rate has other units.
        is_last = any(isinstance(above.value, AfterRateState) for above in node.lineage())
        strength = None if is_last else _constant(node.info.settings["strength"])
        decays |= dict.fromkeys(node.info.decayed(), strength)
    return decays


def _may_decay(node: Stage) -> bool:
    """Whether the user has added this stage of Optax. Its weight decay would leave no trace."""
    if node.kind not in (optax.EmptyState.__name__, "WeightDecaySchedule"):
        return False
    built_in = (x.info.imitates or isinstance(x.value, DivideByRootState) for x in node.lineage())
    return not any(built_in)
