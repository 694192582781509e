"""Reads the states of other libraries. This is the one module that guesses what a field means.

By Optax's convention a state is a named tuple. Each field holds other states, or one buffer for
each parameter, or something shared, such as a counter. An array that fits none of these is
`UNKNOWN`, and a transfer moves it only into the same stage of the new optimizer.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, paths
from optim_transforms._core.states import Role
from optim_transforms._core.types import PyTree

# Without one of these, a state is that of another kind of optimizer.
STATISTICS = ("mu", "nu", "nu_max", "sum_of_squares")
# The classes of Optax whose buffers mean what ours of the same name mean.
ALIKE = {
    "TraceState",
    "ScaleByAdamState",
    "ScaleByAmsgradState",
    "ScaleByRssState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
    "MuonState",
}
# Optax's AMSGrad takes its maximum after the bias correction.
CORRECTED_MAXIMUM = {"ScaleByAmsgradState"}
# The stage of a constant rate has an empty state, like many others.
SCHEDULED_RATE = optax.ScaleByScheduleState
POSSIBLE_RATE = optax.EmptyState

# The stages that call a schedule with a count of their own.
SCHEDULED = {
    "InjectHyperparamsState",
    "ScaleByScheduleState",
    "WeightDecaySchedule",
    "WrappedScheduleState",
}

_COUNTERS = ("count", "step", "gradient_step")
# When the parameters are one scalar, only its name tells a buffer from a shared number.
_BUFFERS = {*STATISTICS, "trace", "acc_grads"}
# The fields of Optax that the conventions would misread.
_KNOWN = {
    ("AddNoiseState", "rng_key"): Role.REPORT,
    ("ApplyEvery", "count"): Role.TALLY,
    ("ApplyIfFiniteState", "last_finite"): Role.REPORT,
    ("ApplyIfFiniteState", "notfinite_count"): Role.REPORT,
    ("ApplyIfFiniteState", "total_notfinite"): Role.REPORT,
    ("InjectHyperparamsState", "hyperparams"): Role.SETTING,
    ("InjectStatefulHyperparamsState", "hyperparams"): Role.SETTING,
    ("MonitorState", "measurements"): Role.REPORT,
    ("MultiStepsState", "mini_step"): Role.TALLY,
    ("MultiStepsState", "skip_state"): Role.REPORT,
    ("MuonState", "ns_coeffs"): Role.SETTING,
    ("ReduceLROnPlateauState", "count"): Role.UNKNOWN,
    ("SnapshotState", "measurement"): Role.REPORT,
}


class Reader:
    """Guesses for states that belong to parameters like `params`."""

    def __init__(self, params: PyTree) -> None:
        names, _, _ = paths.flatten_with_names(params)
        self._params = set(names)
        nodes = paths.find(lambda _: True, params, nested=True)
        self._containers = {optax.MaskedNode, *map(type, nodes)}

    def is_bare(self, state: PyTree) -> bool:
        """Whether a whole state is one array, or one tree like the parameters, with no field."""
        if jax.tree_util.all_leaves([state]) or paths.is_box(state):
            return True
        if self._is_record(state) or paths.find(self._is_state, state):
            return False
        names = _names(state)
        return not names.isdisjoint(self._params) and not paths.find(self._is_record, state)

    def role(self, state: PyTree, field: str, value: PyTree) -> Role:
        """The role of one field, or item, of a state."""
        known = _KNOWN.get((type(state).__name__, field))
        if known:
            return known
        is_stage = type(state) in (tuple, list) and value is not state
        if is_stage or paths.find(self._is_state, value):
            return Role.INNER
        names = _names(value)
        if not names:
            return Role.MARKER
        if names == {""}:
            return self._role_of_array(field, jax.tree.leaves(value)[0])
        is_owned = any(not self._params.isdisjoint(paths.prefixes(name)) for name in names)
        return Role.BUFFERS if is_owned or not paths.find(self._is_record, value) else Role.INNER

    def _role_of_array(self, field: str, array: Any) -> Role:
        if field in _COUNTERS and not jnp.ndim(array):
            return Role.COUNTER
        is_buffer = field in _BUFFERS or (dtypes.is_floating(array) and jnp.ndim(array) > 0)
        return Role.BUFFERS if is_buffer and "" in self._params else Role.UNKNOWN

    def _is_record(self, node: PyTree) -> bool:
        """Whether `node` is a named tuple or a dataclass of a kind that holds no parameters."""
        has_fields = is_named_tuple(node) or dataclasses.is_dataclass(node)
        return has_fields and type(node) not in self._containers and not paths.is_box(node)

    def _is_state(self, node: PyTree) -> bool:
        return "State" in type(node).__name__ and self._is_record(node)


def is_named_tuple(node: PyTree) -> bool:
    """Whether `node` is a named tuple."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _names(tree: PyTree) -> set[str]:
    names, leaves, _ = paths.flatten_with_names(tree)
    return {name for name, leaf in zip(names, leaves, strict=True) if leaf is not None}
