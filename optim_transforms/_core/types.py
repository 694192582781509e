"""Type aliases."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax

PyTree: TypeAlias = Any
Batch: TypeAlias = Any
# A tree of booleans, a prefix of one, a function from the parameters to either, or `None`.
Mask: TypeAlias = Any
# The keyword arguments of `update` that follow `params`.
Extra: TypeAlias = dict[str, Any]
Arrays: TypeAlias = dict[str, jax.Array]
Init: TypeAlias = Callable[[PyTree], PyTree]
Scalar: TypeAlias = float | jax.Array
Schedule: TypeAlias = Callable[[Any], Any]
ScalarOrSchedule: TypeAlias = jax.typing.ArrayLike | Schedule
DType: TypeAlias = jax.typing.DTypeLike
Transformation: TypeAlias = optax.GradientTransformationExtraArgs
AnyTransformation: TypeAlias = optax.GradientTransformation
