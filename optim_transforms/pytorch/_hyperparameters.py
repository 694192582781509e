"""Compares the constant hyperparameters of a transformation with those of PyTorch's groups."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import optax

from optim_transforms._core import paths
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import AfterRateState, DivideByRootState, OptimizerState
from optim_transforms._inspect.state_tree import Stage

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
    return {path for node in root.walk() for named in node.buffers.values() for path in named}


def _weight_decays(root: Stage) -> dict[str, float | None]:
    """Each leaf's weight decay, after masks. It is `None` where it is not known."""
    nodes = list(root.walk())
    optimizers = (node for node in nodes if isinstance(node.value, OptimizerState))
    none = None if any(map(_may_decay, nodes)) else 0.0
    decays = {path: none for node in optimizers for path in node.info.trains()}
    for node in nodes:
        if not node.is_ours:
            decays |= {path: None for named in node.buffers.values() for path in named}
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
