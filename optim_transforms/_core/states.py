"""Every state class. This file is the stored format.

Checkpoints hold the names and order of the fields, and pickles also hold the names of the classes
and of this module. A change to any of them needs a migration (docs/state-format.md).
"""

from typing import NamedTuple

import jax

from optim_transforms._core.types import PyTree


class OptimizerState(NamedTuple):
    """The state of every optimizer.

    Attributes:
        count: The number of steps taken.
        last_rate: The learning rate of the last step, for logging; 0 before the first.
        inner_state: The states of the optimizer's blocks.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    last_rate: jax.Array
    inner_state: PyTree


class StepState(NamedTuple):
    """A block with settings and no buffer."""

    step: jax.Array


class MomentumState(NamedTuple):
    """A decaying sum of gradients."""

    step: jax.Array
    trace: PyTree


class VelocityState(NamedTuple):
    """A decaying sum of steps: the rate, and its minus sign, are inside the trace.

    Loaders go by field names. The empty field makes them tell this from a `MomentumState`.
    """

    step: jax.Array
    trace: PyTree
    rate_inside: tuple[()] = ()


class LookAheadMomentumState(NamedTuple):
    """`MomentumState` at a look-ahead point: the actual parameters are params + reach * trace."""

    step: jax.Array
    trace: PyTree
    reach: jax.Array


class LookAheadVelocityState(NamedTuple):
    """`VelocityState` at a look-ahead point: the actual parameters are params + reach * trace."""

    step: jax.Array
    trace: PyTree
    reach: jax.Array
    rate_inside: tuple[()] = ()


class LeapfrogState(NamedTuple):
    """The velocity per unit of time, half a step behind the parameters."""

    step: jax.Array
    velocity: PyTree


class FirstMomentState(NamedTuple):
    """A moving average."""

    step: jax.Array
    mu: PyTree


class SecondMomentState(NamedTuple):
    """A moving average of squares."""

    step: jax.Array
    nu: PyTree


class SumOfSquaresState(NamedTuple):
    """A sum of squares."""

    step: jax.Array
    sum_of_squares: PyTree


class RunningMaxState(NamedTuple):
    """The largest value so far."""

    step: jax.Array
    nu_max: PyTree


class BiasCorrectionState(NamedTuple):
    """One minus the product of the decays so far."""

    step: jax.Array
    weight: jax.Array


class DivideByRootState(NamedTuple):
    """The states of the two branches of a quotient."""

    step: jax.Array
    numerator: PyTree
    denominator: PyTree


class CurvatureState(NamedTuple):
    """How the last solve went, and its solution where SPRING's momentum needs it."""

    step: jax.Array
    direction: PyTree
    relative_residual: jax.Array
    iterations: jax.Array


class AccumulateState(NamedTuple):
    """The real steps taken, and the count and sum of the gradients since the last one."""

    step: jax.Array
    mini_step: jax.Array
    gradient_sum: PyTree
    inner_state: PyTree


class CompensatedState(NamedTuple):
    """What rounding has dropped from each half-precision parameter."""

    compensation: PyTree
    inner_state: PyTree


class StochasticRoundingState(NamedTuple):
    """The counter from which the rounding bits are drawn."""

    step: jax.Array
    inner_state: PyTree
