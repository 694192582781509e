"""Trains the demo's transformer under `guarded`: in float16, and on a few corrupt batches."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import optim_transforms as ot
from benchmarks import report
from optim_transforms.demo import text, training, transformer
from optim_transforms.demo.contenders import CONTENDERS

SEEDS = range(1, 6)
STEPS = training.STEPS
TUNED = CONTENDERS["adamw"]
CORPUS = text.split(text.python_manual())
# At these steps the batch's loss is multiplied by a factor.
HUGE = {100: 1e6, 101: 1e3, 250: 1e12}
NAN = {150: np.nan, 300: np.nan}


def weighted_loss(params: Any, batch: Any, dtype: Any) -> Any:
    return batch[1] * transformer.loss(params, batch[0], dtype)


def batches(seed: int, faults: dict[int, float]) -> Iterator[Any]:
    for step, windows in enumerate(training.batches(CORPUS, seed)):
        yield windows, np.float32(faults.get(step, 1))


def measure(name: str, guard: Any, faults: dict[int, float], dtype: Any) -> report.Record:
    def recipe(schedule: Any, **settings: Any) -> Any:
        tx = TUNED.recipe(schedule, **settings)
        return tx if guard is None else ot.guarded(tx, **guard)

    contender = TUNED._replace(recipe=recipe)
    loss = partial(weighted_loss, dtype=dtype)
    ends = []
    skips = []
    for seed in SEEDS:
        run = contender.start(loss, transformer.init(seed), batches(seed, faults), STEPS)
        run.advance(STEPS)
        ends.append(float(training.validation_loss(CORPUS, run.params())))
        skips.append(0 if guard is None else int(ot.metrics(run.state)["skipped_steps"]))
    figures = {"mean": float(np.mean(ends)), "lowest": min(ends), "highest": max(ends)}
    return {"run": name, **figures, "skipped": float(np.mean(skips))}


RUNS = {
    "float32": (None, {}, jnp.float32),
    "float16, loss_scale=2**15": ({"loss_scale": 2**15}, {}, jnp.float16),
    "float16, no guard": (None, {}, jnp.float16),
    "huge and NaN batches, spikes=6": ({"spikes": 6}, HUGE | NAN, jnp.float32),
    "huge and NaN batches, no guard": (None, HUGE | NAN, jnp.float32),
    "huge batches, no guard": (None, HUGE, jnp.float32),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("guard.json"))
    args = parser.parse_args()
    title = f"validation loss after {STEPS} batches, on five seeds"
    records = [measure(name, *run) for name, run in RUNS.items()]
    report.show(title, records)
    report.save(args.json, {title: records})


if __name__ == "__main__":
    main()
