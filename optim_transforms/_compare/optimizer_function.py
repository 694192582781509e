"""A user's function from a learning rate to an optimizer, and the keywords that it takes."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from optim_transforms._core.types import AnyTransformation
from optim_transforms._routing.tables import Routing

OptimizerFunction: TypeAlias = Callable[..., AnyTransformation]


def with_matrices(function: OptimizerFunction, trace: Callable[[], Routing]) -> OptimizerFunction:
    """`function` with the traced table, if it has a `matrices` argument with no value yet."""
    argument = inspect.signature(function).parameters.get("matrices")
    if argument is None or not (argument.default is None or argument.default is argument.empty):
        return function
    return functools.partial(function, matrices=trace())


def first_values(
    name: str, function: OptimizerFunction, values: Mapping[str, Sequence[float]]
) -> dict[str, float]:
    """Where a search begins: next to each keyword's default, or else in the middle of its list."""
    signature = inspect.signature(function)
    first = {}
    for keyword, choices in values.items():
        try:
            signature.bind_partial("learning_rate", **{keyword: choices[0]})
        except TypeError:
            raise ValueError(
                f"hyperparameters has {keyword!r}, which is not among the keywords of "
                f"optimizers[{name!r}]: {', '.join([*signature.parameters][1:]) or 'it has none'}. "
                f"To give each optimizer its own, write hyperparameters={{{name!r}: {{..}}, ..}}."
            ) from None
        default = getattr(signature.parameters.get(keyword), "default", None)
        if isinstance(default, int | float):
            first[keyword] = _nearest(choices, default)
        else:
            first[keyword] = choices[len(choices) // 2]
    return first


def _nearest(choices: Sequence[float], target: float) -> float:
    return min(choices, key=lambda value: abs(value - target))
