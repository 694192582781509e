import itertools
import math

import numpy as np
import pytest

from optim_transforms._compare.search import Score, Search

SHAPES = {
    "a bowl": lambda x: x**2,
    "a cliff": lambda x: -x if x < 1 else math.inf,
    "a plateau above": lambda x: min(x**2, 9) if x > 0 else x**2,
    "a plateau on each side": lambda x: min(x**2, 16),
}


def search(score, start=(), values=(), learning_rates=None):
    calls = []

    def train(settings):
        calls.append(settings)
        return Score(final=score(**settings), training_loss=score(**settings))

    result = Search(train, dict(start), dict(values), learning_rates)
    assert calls == [settings for settings, _ in result.runs]
    assert all(calls.count(settings) == 1 for settings in calls)
    return result


@pytest.mark.parametrize("shape", SHAPES)
def test_it_finds_a_best_rate_from_1e_minus_6_to_10_in_12_runs(shape):
    grid = 1e-3 * 2.0 ** np.arange(-20, 20)
    for best in np.geomspace(1e-6, 10, 60):

        def score(learning_rate, best=best):
            return SHAPES[shape](math.log2(learning_rate / best))

        result = search(score)
        trials = result.along("learning_rate")
        found = result.best["learning_rate"]
        assert len(trials) <= 12
        assert found == min(grid, key=score)
        assert trials[found / 2] > trials[found] < trials[found * 2]


@pytest.mark.parametrize("score", [lambda r: r, lambda r: -r, lambda r: 1.0, lambda r: math.inf])
def test_it_ends_where_there_is_no_best(score):
    result = search(lambda learning_rate: score(learning_rate))
    trials = result.along("learning_rate")
    assert len(trials) <= 12
    assert result.best["learning_rate"] in (min(trials), max(trials))


@pytest.mark.parametrize("learning_rates", [None, [1e-3, 3e-3, 1e-2, 3e-2, 0.1]])
def test_no_neighbour_beats_the_best_of_a_rough_surface(learning_rates):
    values = {"a": [0, 1, 2, 3, 4], "b": [0, 1, 2, 3]}
    rates = learning_rates or [1e-3 * 2.0**power for power in range(-12, 17)]
    for seed in range(20):
        rng = np.random.default_rng(seed)
        noise = {point: rng.normal() for point in itertools.product(rates, *values.values())}

        def score(learning_rate, a, b, noise=noise):
            valley = (math.log2(learning_rate / 4e-3) - a) ** 2
            return valley + (a - 3) ** 2 + (b - a / 2) ** 2 + noise[learning_rate, a, b]

        result = search(score, {"a": 0, "b": 3}, values, learning_rates)
        for name, axis in {"learning_rate": rates, **values}.items():
            place = axis.index(result.best[name])
            tried = result.along(name)
            for value in axis[max(place - 1, 0) : place + 2]:
                assert tried[value] == score(**result.best | {name: value})
                assert tried[value] >= score(**result.best)
