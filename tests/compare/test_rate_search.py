import math

import numpy as np
import pytest

from optim_transforms._compare.rate_search import search

SHAPES = {
    "a bowl": lambda x: x**2,
    "a cliff": lambda x: -x if x < 1 else math.inf,
    "a plateau above": lambda x: min(x**2, 9) if x > 0 else x**2,
    "a plateau on each side": lambda x: min(x**2, 16),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_it_finds_a_best_rate_from_1e_minus_6_to_10_in_12_runs(shape):
    grid = 1e-3 * 2.0 ** np.arange(-20, 20)
    for best in np.geomspace(1e-6, 10, 60):
        calls = []

        def score(rate, best=best, calls=calls):
            calls.append(rate)
            return SHAPES[shape](math.log2(rate / best))

        trials = search(score)
        assert len(calls) == len(trials) <= 12
        found = min(trials, key=trials.get)
        assert found == min(grid, key=score)
        assert trials[found / 2] > trials[found] < trials[found * 2]


@pytest.mark.parametrize("score", [lambda r: r, lambda r: -r, lambda r: 1.0, lambda r: math.inf])
def test_it_ends_where_there_is_no_best(score):
    trials = search(score)
    assert len(trials) <= 12
    assert min(trials, key=trials.get) in (min(trials), max(trials))
