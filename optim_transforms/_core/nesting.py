"""The wrappers, each known by the class of its state, and the order in which they nest."""

from typing import Any

import optax

from optim_transforms._core import states

ORDER = "for_nnx(placed(accumulate(guarded(monitored(compensated(averaged(grouped(tx))))))))"
_WRAPPERS = {
    states.AccumulateState: "accumulate",
    states.WeightedAccumulateState: "accumulate",
    states.GuardedState: "guarded",
    states.MonitoredState: "monitored",
    states.MonitoredLeavesState: "monitored",
    states.CompensatedState: "compensated",
    states.StochasticRoundingState: "stochastically_rounded",
    states.AveragedState: "averaged",
    states.GroupedState: "grouped",
}


def wrapper(state: Any) -> str:
    """The name of our wrapper that `state` belongs to, or "" for any other state."""
    return next((name for kind, name in _WRAPPERS.items() if isinstance(state, kind)), "")


def accumulates(state: Any) -> bool:
    """Whether `state` is that of `accumulate`, or of Optax's counterpart."""
    return wrapper(state) == "accumulate" or isinstance(state, optax.MultiStepsState)


def rounds(state: Any) -> bool:
    """Whether `state` is that of a wrapper that rounds half-precision parameters."""
    return wrapper(state) in ("compensated", "stochastically_rounded")
