"""Searches the learning rate and other hyperparameters, one at a time, in few runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

LEARNING_RATE = "learning_rate"

# The first search strides over this range of powers of 2 until it has passed the best learning
# rate. That takes at most 8 runs, and closing the two gaps beside the best at most 4.
_LOWEST = -12
_HIGHEST = 16
_STRIDE = 4
_RATES = [1e-3 * 2.0**power for power in range(_LOWEST, _HIGHEST + 1)]

# The learning rate and the other hyperparameters of one run, by name.
Settings = Mapping[str, float]


class Score(NamedTuple):
    """The result of a run, where lower is better.

    A score such as an error rate is the same for all runs that learn little, so the training loss
    breaks its ties.
    """

    final: float
    training_loss: float


class Search:
    """The search of one optimizer.

    Args:
        train: Makes a run.
        start: The first value of each hyperparameter but the learning rate.
        values: The values that each of those may take, in ascending order.
        learning_rates: Those to try, or `None` for the powers of 2 times 1e-3.

    Attributes:
        best: Settings that no neighbour beats.
        values: As given.
        runs: The settings that were tried, each with its score.
    """

    def __init__(
        self,
        train: Callable[[Settings], Score],
        start: Settings,
        values: Mapping[str, Sequence[float]],
        learning_rates: Sequence[float] | None,
    ) -> None:
        self.values = values
        self.runs: list[tuple[Settings, Score]] = []

        def score(settings: Settings) -> Score:
            for tried, known in self.runs:
                if tried == settings:
                    return known
            result = train(settings)
            self.runs.append((settings, result))
            return result

        def score_of_rate(rate: float) -> Score:
            return score({LEARNING_RATE: rate, **start})

        if learning_rates is None:
            rate = _best_power_of_two(score_of_rate)
        else:
            rate = min(learning_rates, key=score_of_rate)
        axes = {**values, LEARNING_RATE: learning_rates or _RATES}
        self.best = _descend(score, {LEARNING_RATE: rate, **start}, axes)

    def along(self, name: str) -> dict[float, float]:
        """The score at each value of `name` that was tried with the others at their best."""
        scores = {
            settings[name]: score.final
            for settings, score in self.runs
            if {**settings, name: self.best[name]} == self.best
        }
        return dict(sorted(scores.items()))


def _best_power_of_two(score: Callable[[float], Score]) -> float:
    scores: dict[int, Score] = {}
    # A wide start keeps the search off the plateau of the rates that learn nothing.
    powers = [0, _STRIDE, -_STRIDE]
    while powers:
        scores |= {power: score(_RATES[power - _LOWEST]) for power in powers}
        powers = _next_powers(scores)
    return _RATES[_best_power(scores) - _LOWEST]


def _best_power(scores: Mapping[int, Score]) -> int:
    """Where runs tie exactly, all have diverged or none has moved."""
    least = min(scores.values())
    tied = [power for power, score in scores.items() if score == least]
    return min(tied) if least.training_loss == math.inf else max(tied)


def _next_powers(scores: Mapping[int, Score]) -> list[int]:
    powers = sorted(scores)
    least = min(scores.values())
    if scores[powers[0]] == least and powers[0] > _LOWEST:
        return [powers[0] - _STRIDE]
    if least.training_loss == math.inf:
        return []
    if scores[powers[-1]] == least and powers[-1] < _HIGHEST:
        return [powers[-1] + _STRIDE]
    best = _best_power(scores)
    place = powers.index(best)
    beside = sorted(powers[max(place - 1, 0) : place + 2], key=scores.__getitem__)
    furthest = max(beside, key=lambda power: abs(power - best))
    return [(best + furthest) // 2] if abs(furthest - best) > 1 else []


def _descend(
    score: Callable[[Settings], Score], start: Settings, axes: Mapping[str, Sequence[float]]
) -> Settings:
    """Follows each axis in turn for as long as that helps, until a whole round has not."""
    best = start
    for name, values in axes.items():
        before = best
        best = _follow(score, best, name, values, direction=-1)
        if best == before:
            best = _follow(score, best, name, values, direction=1)
    return best if best == start else _descend(score, best, axes)


def _follow(
    score: Callable[[Settings], Score],
    best: Settings,
    name: str,
    values: Sequence[float],
    direction: int,
) -> Settings:
    ordered = values[::direction]
    for value in ordered[ordered.index(best[name]) + 1 :]:
        neighbour = {**best, name: value}
        if score(neighbour) >= score(best):
            break
        best = neighbour
    return best
