"""Finds the best learning rate among the powers of 2 times 1e-3, in at most 12 runs."""

import math
from collections.abc import Callable

# The search strides over this range of powers until it has passed the best. That takes at most 8
# runs, and closing the two gaps beside the best at most 4.
_LOWEST, _HIGHEST, _STRIDE = -12, 16, 4


def search(score: Callable[[float], float]) -> dict[float, float]:
    """The rates that were tried, in ascending order, each with its score."""
    # A wide start keeps the search off the plateau of the rates that learn nothing.
    scores = {power: score(_rate(power)) for power in (0, _STRIDE, -_STRIDE)}
    while (power := _next_power(scores)) is not None:
        scores[power] = score(_rate(power))
    return {_rate(power): scores[power] for power in sorted(scores)}


def _rate(power: int) -> float:
    return 1e-3 * 2.0**power


def _next_power(scores: dict[int, float]) -> int | None:
    powers, least = sorted(scores), min(scores.values())
    if scores[powers[0]] == least and powers[0] > _LOWEST:
        return powers[0] - _STRIDE
    if least == math.inf:
        return None
    if scores[powers[-1]] == least and powers[-1] < _HIGHEST:
        return powers[-1] + _STRIDE
    at = powers.index(best := min(powers, key=scores.__getitem__))
    beside = powers[max(at - 1, 0) : at + 2]
    furthest = max(beside, key=lambda power: (abs(power - best), -scores[power]))
    return (best + furthest) // 2 if abs(furthest - best) > 1 else None
