import math

import pytest

from benchmarks.time_to_loss import shortest_run


@pytest.mark.parametrize("target", [1.2, 1.4, 1.5, 1.51, 1.7, 2.0, 3.0, 50.0])
@pytest.mark.parametrize("diverges_under", [0, 150])
def test_the_shortest_run_is_the_one_that_trying_every_length_finds(target, diverges_under):
    def score(steps):
        return math.inf if steps < diverges_under else 1 + 10 / math.sqrt(steps)

    expected = next((steps for steps in range(10, 801, 10) if score(steps) <= target), None)
    assert shortest_run(score, target, 400) == expected
