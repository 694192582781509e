"""Every state class, and what its fields can be. This file is the stored format.

Checkpoints hold the names and order of the fields, and pickles also hold the names of the classes
and of this module. A change to any of them needs a migration (docs/state-format.md).

Each field is annotated with its role, which `explain` and `transfer_state` look up.
"""

import collections
import enum
import functools
import inspect
import typing
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax


class Role(enum.Enum):
    """The meaning of a field, which decides how it is shown and transferred."""

    COUNTER = "the number of steps taken"
    BUFFERS = "a tree like the parameters"
    BUFFER_GROUP = "a dict of such trees, by name"
    LOOSE_BUFFERS = "such a tree, whose leaves may each start afresh in mid-run"
    CARRIED = "a scalar that later steps depend on, and that goes wherever any buffers go"
    DERIVED = "a value that follows from the step and the settings"
    REPORT = "a value that no later step depends on"
    WINDOW = "the last few values of a scalar, which start afresh if their number changes"
    TALLY = "the number of gradients that the buffers hold"
    INNER = "the states of the transformations inside"
    MARKER = "an empty field that tells loaders the kind of state"
    # Only the states of other libraries have these two.
    SETTING = "a hyperparameter that is kept in the state"
    UNKNOWN = "an array that belongs to no parameter"


Counter: TypeAlias = Annotated[jax.Array, Role.COUNTER]
Buffers: TypeAlias = Annotated[Any, Role.BUFFERS]
BufferGroup: TypeAlias = Annotated[dict[str, Any], Role.BUFFER_GROUP]
LooseBuffers: TypeAlias = Annotated[Any, Role.LOOSE_BUFFERS]
Carried: TypeAlias = Annotated[jax.Array, Role.CARRIED]
Derived: TypeAlias = Annotated[jax.Array, Role.DERIVED]
Report: TypeAlias = Annotated[jax.Array, Role.REPORT]
Window: TypeAlias = Annotated[jax.Array, Role.WINDOW]
Tally: TypeAlias = Annotated[jax.Array, Role.TALLY]
Inner: TypeAlias = Annotated[Any, Role.INNER]
Marker: TypeAlias = Annotated[tuple[()], Role.MARKER]


def roles_of(state: Any) -> dict[str, Role]:
    """The role of each field of one of our states. It is empty for anything else."""
    return _roles_of_class(type(state)) if isinstance(state, tuple) else {}


@functools.lru_cache(maxsize=256)
def _roles_of_class(kind: type) -> dict[str, Role]:
    hints = collections.ChainMap(*(inspect.get_annotations(base) for base in kind.__mro__))
    notes = {field: typing.get_args(hint)[-1:] for field, hint in hints.items()}
    return {field: note[0] for field, note in notes.items() if note and isinstance(note[0], Role)}


class Quantized(NamedTuple):
    """A buffer in eight bits, as `dtype=jnp.int8` gives it. docs/state-format.md specifies it.

    Attributes:
        codes: One for each value, in the buffer's shape: int8, or uint8 for squares.
        scales: A float32 for each block of 32 or more values along the last axis.

    Examples:
        >>> mu = ot.first_moment(0.9, dtype=jnp.int8).init(jnp.ones((100, 64))).mu
        >>> print(isinstance(mu, ot.Quantized), mu.codes.shape, mu.scales.shape)
        True (100, 64) (100, 2)
    """

    codes: Any
    scales: Any


class OptimizerState(NamedTuple):
    """The state of every optimizer.

    Attributes:
        count: The number of steps taken.
        last_rate: The learning rate of the last step, for logging; 0 before the first.
        inner_state: The states of the optimizer's blocks.
    """

    count: Counter  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    last_rate: Report
    inner_state: Inner


class AfterRateState(NamedTuple):
    """The states of the blocks in `then=`, whose buffers have the rate inside them."""

    after_rate: Inner


class BlockState(NamedTuple):
    """A block made by `leafwise` or `matrixwise`: a tree for each buffer, under its name."""

    step: Counter
    buffers: BufferGroup


class StepState(NamedTuple):
    """A block with settings and no buffer."""

    step: Counter


class MomentumState(NamedTuple):
    """A decaying sum of gradients."""

    step: Counter
    trace: Buffers


class VelocityState(NamedTuple):
    """A decaying sum of steps: the rate, and its minus sign, are inside the trace.

    Loaders go by field names. The empty field makes them tell this from a `MomentumState`.
    """

    step: Counter
    trace: Buffers
    rate_inside: Marker = ()


class LookAheadMomentumState(NamedTuple):
    """`MomentumState` at a look-ahead point: the actual parameters are params + reach * trace."""

    step: Counter
    trace: Buffers
    reach: Derived


class LookAheadVelocityState(NamedTuple):
    """`VelocityState` at a look-ahead point: the actual parameters are params + reach * trace."""

    step: Counter
    trace: Buffers
    reach: Derived
    rate_inside: Marker = ()


class LeapfrogState(NamedTuple):
    """The velocity per unit of time, half a step behind the parameters."""

    step: Counter
    velocity: Buffers


class FirstMomentState(NamedTuple):
    """A moving average."""

    step: Counter
    mu: Buffers


class SecondMomentState(NamedTuple):
    """A moving average of squares."""

    step: Counter
    nu: Buffers


class SumOfSquaresState(NamedTuple):
    """A sum of squares."""

    step: Counter
    sum_of_squares: Buffers


class RunningMaxState(NamedTuple):
    """The largest value so far."""

    step: Counter
    nu_max: Buffers


class BiasCorrectionState(NamedTuple):
    """One minus the product of the decays so far."""

    step: Counter
    weight: Derived


class DivideByRootState(NamedTuple):
    """The states of the two branches of a quotient."""

    step: Counter
    numerator: Inner
    denominator: Inner


class LionState(NamedTuple):
    """A moving average that is never corrected, and is read before it moves."""

    step: Counter
    mu: Buffers


class FactoredMomentState(NamedTuple):
    """For each leaf, either two means of its second moment, along two axes, or the whole of it."""

    step: Counter
    v_row: Buffers
    v_col: Buffers
    v: Buffers


class GapState(NamedTuple):
    """Schedule-free's z - x, and the weights of the mean x, which is params + reach * gap."""

    step: Counter
    gap: Buffers
    max_rate: Carried
    weight_sum: Carried
    reach: Carried


class SoapState(NamedTuple):
    """Adam's moments in two bases, the Gram matrices that these follow, and two bias weights."""

    step: Counter
    rotated_mu: Buffers
    rotated_nu: Buffers
    left: Buffers
    right: Buffers
    left_basis: Buffers
    right_basis: Buffers
    mu_weight: Carried
    nu_weight: Carried


class CurvatureState(NamedTuple):
    """How the last solve went, and its solution where SPRING's momentum needs it."""

    step: Counter
    direction: Buffers
    relative_residual: Report
    iterations: Report


class AdaptiveCurvatureState(NamedTuple):
    """The next step's damping, the loss that the last one ended at, and how its solve went."""

    step: Counter
    damping: Carried
    last_loss: Carried
    relative_residual: Report
    iterations: Report


class AccumulateState(NamedTuple):
    """The real steps taken, and the count and sum of the gradients since the last one."""

    step: Counter
    mini_step: Tally
    gradient_sum: Buffers
    inner_state: Inner


class WeightedAccumulateState(NamedTuple):
    """`AccumulateState` with the sums of the weights and of the weighted gradients."""

    step: Counter
    mini_step: Tally
    total_weight: Carried
    weighted_sum: Buffers
    inner_state: Inner


class CompensatedState(NamedTuple):
    """What rounding has dropped from each half-precision parameter."""

    compensation: LooseBuffers
    inner_state: Inner


class StochasticRoundingState(NamedTuple):
    """The counter from which the rounding bits are drawn."""

    step: Counter
    inner_state: Inner


class GroupedState(NamedTuple):
    """The run's step, and a `GroupState` for start 0 and for each later start, earliest first."""

    step: Counter
    groups: Inner


class GroupState(NamedTuple):
    """The steps that some leaves have taken, and the last factor of each.

    `factors` is `None` for the other leaves. A floating leaf that is in no group is frozen.
    """

    step: Counter
    factors: Derived
    inner_state: Inner


class AveragedState(NamedTuple):
    """The average of the parameters θ is `average` + `share` · (θ - `average`)."""

    step: Counter
    average: LooseBuffers
    total_weight: Carried
    share: Carried
    inner_state: Inner


class MonitoredState(NamedTuple):
    """The figures of the last step."""

    step: Counter
    gradient_norm: Report
    update_norm: Report
    param_norm: Report
    lost_fraction: Report
    inner_state: Inner


class MonitoredLeavesState(NamedTuple):
    """`MonitoredState`, with three trees that hold figures for each trained leaf."""

    step: Counter
    gradient_norm: Report
    update_norm: Report
    param_norm: Report
    lost_fraction: Report
    gradient_rms: Report
    update_rms: Report
    param_rms: Report
    inner_state: Inner


class GuardedState(NamedTuple):
    """The steps taken and skipped, with a `SpikeState` and a `LossScaleState` where they are on."""

    step: Counter
    skipped_steps: Carried
    consecutive_skips: Carried
    gradient_norm: Report
    spikes: Inner
    scaling: Inner
    inner_state: Inner


class SpikeState(NamedTuple):
    """Two windows. Row 0 of each has the values, newest last, and row 1 is 1 where it is filled."""

    recent_norms: Window
    recent_values: Window


class LossScaleState(NamedTuple):
    """The factor on the next loss, and the number of finite gradients since it changed."""

    loss_scale: Carried
    finite_steps: Carried
