"""Real-valued hyperparameters: a number, a traced scalar or a schedule, behind one interface."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import dtypes, surroundings
from optim_transforms._core.types import DType, Scalar, ScalarOrSchedule


class Domain(NamedTuple):
    """The values that a setting may take."""

    description: str
    contains: Callable[[float], bool]
    # Three digits serve a rate or a strength. They would make 1 of a decay of 0.999.
    takes_bfloat16: bool = False


NON_NEGATIVE = Domain("finite and at least 0", lambda value: 0 <= value < math.inf, True)
POSITIVE = Domain("finite and above 0", lambda value: 0 < value < math.inf, True)
DECAY = Domain("in [0, 1)", lambda value: 0 <= value < 1)
FRACTION = Domain("in [0, 1]", lambda value: 0 <= value <= 1)
FINITE = Domain("finite", math.isfinite)


class Time(NamedTuple):
    """The steps that a block has taken, and those of the run that it missed by starting late."""

    taken: Any
    missed: Any = None

    @classmethod
    def of(cls, taken: Any, extra: Mapping[str, Any]) -> "Time":
        """The time in a call of `update` that got the arguments `extra`."""
        return cls(taken, surroundings.current(extra).missed)

    @property
    def last_step(self) -> "Time":
        """The time at which the last of a known number of steps began."""
        return self._replace(taken=jnp.int32(max(self.taken - 1, 0)))

    @property
    def in_run(self) -> Any:
        """The steps that the run has taken."""
        return self.taken if self.missed is None else self.taken + self.missed


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """A checked hyperparameter.

    A user's schedule is called with the run's step. A formula of ours gets the whole `Time`.
    """

    name: str
    source: Any
    domain: Domain
    is_formula: bool = False

    def __call__(self, time: Time) -> Scalar:
        if not callable(self.source):
            return self.source
        # Schedules mix an integer step with floats, which strict promotion forbids.
        with jax.numpy_dtype_promotion("standard"):
            value = self.source(time if self.is_formula else time.in_run)
        return _scalar(f"The value of the schedule {self.name}", value, self.domain)

    def at_start(self) -> Scalar:
        """The value at step 0."""
        return self(Time(jnp.zeros((), jnp.int32))) if callable(self.source) else self.source

    def ahead(self, time: Time) -> Scalar:
        """The value one step after `time`."""
        return self(time._replace(taken=optax.safe_increment(time.taken)))

    @property
    def is_zero(self) -> bool:
        """Whether this is a plain 0. An array is never plain: it may be traced the next time."""
        return isinstance(self.source, float) and self.source == 0

    @property
    def may_be_zero(self) -> bool:
        """Whether this is a constant that is 0, or that is traced and cannot be checked."""
        is_traced = isinstance(self.source, jax.core.Tracer)
        return is_traced or (not callable(self.source) and float(self.source) == 0)

    def check_start(self) -> None:
        """Checks a schedule's first value. Building an optimizer must not start JAX's backend."""
        if callable(self.source):
            # A schedule may pass through 1, as momentum at constant friction does at rate 0.
            domain = FRACTION if self.domain is DECAY else self.domain
            _check(f"{self.name} at step 0", self.at_start(), domain)


def setting(name: str, value: ScalarOrSchedule, domain: Domain = NON_NEGATIVE) -> Setting:
    """Checks `value`. A `Setting` passes through, so that errors use the name the user wrote."""
    if isinstance(value, Setting):
        return value
    if callable(value):
        return Setting(name, value, domain)
    scalar = _scalar(name, value, domain)
    _check(name, scalar, domain)
    return Setting(name, scalar, domain)


def formula(name: str, value: Callable[[Time], Scalar], domain: Domain = NON_NEGATIVE) -> Setting:
    """A setting that follows from others and from the block's own count."""
    return Setting(name, value, domain, is_formula=True)


def number(name: str, value: Any, domain: Domain = NON_NEGATIVE) -> Scalar:
    """Checks a value that cannot be a schedule."""
    if callable(value):
        raise ValueError(f"{name} must be a number, got {value!r}")
    return setting(name, value, domain).source


def cast(value: Scalar, dtype: DType) -> Scalar:
    """`value` in the real precision of `dtype`. A Python number keeps its double precision."""
    if not isinstance(value, jax.Array):
        return value
    return dtypes.as_array(value, dtypes.real(jax.dtypes.canonicalize_dtype(dtype)))


def _scalar(name: str, value: object, domain: Domain) -> Scalar:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    if not isinstance(value, jax.Array | np.ndarray | np.generic) or value.dtype == bool:
        raise ValueError(f"{name} must be a number, a scalar array or a schedule, got {value!r}")
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}. Use vmap to sweep.")
    if value.dtype == jnp.bfloat16 and domain.takes_bfloat16:
        value = value.astype(jnp.float32)
    if dtypes.is_half(value) or dtypes.is_tiny(value) or dtypes.is_complex(value):
        raise ValueError(
            f"{name} must be float32 or float64, got {value.dtype}. Under "
            "optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
        )
    if not isinstance(value, jax.Array):
        return float(value)
    return value


def _check(name: str, value: Scalar, domain: Domain) -> None:
    if not isinstance(value, jax.core.Tracer) and not domain.contains(float(value)):
        raise ValueError(f"{name} must be {domain.description}, got {value}")
