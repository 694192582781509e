import math

import pytest

from benchmarks import search

LADDER = [float(x) for x in range(20)]


@pytest.mark.parametrize("start", [(9.0, 9.0), (5.0, 12.0), (0.0, 19.0)])
def test_the_whole_budget_goes_to_different_points_and_finds_the_least(start):
    def loss(point):
        return (point["x"] - 5) ** 2 + (point["y"] - 12) ** 2 + (point["kind"] != "b")

    axes = {"x": LADDER, "y": LADDER, "kind": [None, "a", "b"]}
    tried = search.best_settings(loss, axes, {"x": start[0], "y": start[1], "kind": None}, 40)
    assert len({str(point) for point, _ in tried}) == len(tried) == 40
    assert min(tried, key=lambda trial: trial[1]) == ({"x": 5.0, "y": 12.0, "kind": "b"}, 0)


def test_a_small_grid_ends_the_search_and_divergence_does_not():
    tried = search.best_settings(lambda _: math.inf, {"x": LADDER[:3]}, {"x": 0.0}, 12)
    assert sorted(point["x"] for point, _ in tried) == LADDER[:3]


@pytest.mark.parametrize("target", [1.2, 1.5, 1.51, 1.7, 2.0, 3.0, 50.0])
@pytest.mark.parametrize("diverges_under", [0, 150])
def test_the_shortest_run_is_the_one_that_trying_every_length_finds(target, diverges_under):
    def loss(steps):
        return math.inf if steps < diverges_under else 1 + 10 / math.sqrt(steps)

    expected = next((steps for steps in range(10, 401, 10) if loss(steps) <= target), None)
    assert search.shortest_run(loss, target, 400, 10) == expected
