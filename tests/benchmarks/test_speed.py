"""How `benchmarks.speed` keeps within its time. Here only the steps move the clock."""

import types

import pytest

import optim_transforms as ot
from benchmarks import speed


@pytest.mark.parametrize("first_step", [1e-4, 0.03, 0.7, 15.0, 100.0])
def test_any_device_ends_in_time_with_every_row(monkeypatch, first_step):
    now = 0.0

    def run(shapes, is_timed):
        def step():
            nonlocal now
            now += first_step * (shapes["0.out"][0] / 512) ** 3

        return speed.Figures(speed.median_seconds(step) if is_timed else None, 1)

    clock = types.SimpleNamespace(monotonic=lambda: now, perf_counter=lambda: now)
    monkeypatch.setattr(speed, "time", clock)
    monkeypatch.setattr(speed, "workload", lambda width: speed.Workload(layers=1, width=width))
    monkeypatch.setattr(speed, "OPTIMIZERS", dict.fromkeys("abc", run))
    records = list(speed.measure())
    assert now < 60 * speed.MINUTES
    assert len(records) == 15
    assert records[0]["step ms"] == pytest.approx(1e3 * first_step)
    assert all(("step ms" in record) != ("lacks" in record) for record in records)
    assert ("step ms" in records[-1]) == (first_step == 1e-4)


def test_the_peak_is_known_without_a_run():
    figures = speed.in_jax(ot.adamw(0.1), {"w": (2**16, 2**16)}, is_timed=False)
    assert figures.seconds is None
    assert figures.peak_bytes == pytest.approx(4 * 4 * 2**32, rel=1e-3)
