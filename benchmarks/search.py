"""Two searches that spend few training runs: for the best settings, and for the shortest run."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

Point = dict[str, Any]
Axes = Mapping[str, Sequence[Any]]


def best_settings(
    loss: Callable[[Point], float], axes: Axes, start: Point, trials: int
) -> list[tuple[Point, float]]:
    """The trials of a walk over a grid, with their losses. It needs no judgement after its start.

    It repeats a move that has just helped. Otherwise it takes the next move in turn from the best
    point, so that each axis has its share. Along floats it moves two places, and one place once
    those moves are all tried. When none is left, it goes on from the next best point.
    """
    tried, turn = [(start, loss(start))], 0
    moves = [(name, move) for name, values in axes.items() for move in _moves(values)]

    def untried() -> Iterator[tuple[int, Point]]:
        for (origin, _), stride in product(sorted(tried, key=lambda trial: trial[1]), (2, 1)):
            for index in [*range(turn, len(moves)), *range(turn)]:
                name, move = moves[index]
                point = origin | {name: move(origin[name], stride)}
                if all(point != other for other, _ in tried):
                    yield index, point

    while len(tried) < trials and (found := next(untried(), None)):
        least = min(value for _, value in tried)
        turn, point = found
        tried.append((point, loss(point)))
        turn += tried[-1][1] >= least
    return tried


def _moves(values: Sequence[Any]) -> list[Callable[[Any, int], Any]]:
    """Down and up a ladder of floats, or to each of any other values."""
    if not all(isinstance(value, float) for value in values):
        return [lambda _, __, value=value: value for value in values]

    def along(sign: int) -> Callable[[Any, int], Any]:
        return lambda x, by: values[min(max(values.index(x) + sign * by, 0), len(values) - 1)]

    return [along(-1), along(1)]


def shortest_run(
    loss: Callable[[int], float], target: float, longest: int, unit: int
) -> int | None:
    """A multiple of `unit` steps that reaches `target` where one unit fewer does not, or None."""
    misses, reaches = 0, longest
    if loss(longest) > target:
        return None
    while reaches - misses > unit:
        # The loss is nearly a straight line in the logarithm of the length.
        if misses and math.isfinite(loss(misses)):
            share = (loss(misses) - target) / (loss(misses) - loss(reaches))
            guess = misses * (reaches / misses) ** share
        else:
            guess = reaches * math.exp(-3.3 * (target - loss(reaches)))
        steps = min(max(unit * round(guess / unit), misses + unit), reaches - unit)
        misses, reaches = (steps, reaches) if loss(steps) > target else (misses, steps)
    return reaches
