"""Steps and seconds to tuned AdamW's final validation loss, on the demo's transformer.

Every optimizer gets the same sweep on seed 0: six peak rates, a factor of 2 apart, on one shared
grid. The sweep starts with the two around a first guess and then extends on the side of the best.
The best rate is run on three other seeds, and each seed's target is AdamW's loss on that seed.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optax

from benchmarks import report
from optim_transforms.demo import text, training, transformer
from optim_transforms.demo.contenders import CONTENDERS, Contender

SWEEP_LENGTH, SEEDS, EVERY = 6, (1, 2, 3), 10
PEERS = {
    "optax.adamw": Contender("optax.adamw", partial(optax.adamw, b2=0.95, weight_decay=0.1), 0.004),
    "optax.contrib.muon": Contender("optax.contrib.muon", optax.contrib.muon, 0.032),
}


def sweep(trainer: training.Trainer, guess: float) -> dict[float, float]:
    """The final loss at each rate tried."""
    losses: dict[int, float] = {}
    power = round(math.log2(guess / 1e-3))
    for _ in range(SWEEP_LENGTH):
        *_, last = trainer.run(transformer.init(0), 1e-3 * 2**power, seed=0, every=10**9)
        losses[power] = last.validation_loss if math.isfinite(last.validation_loss) else math.inf
        best, low, high = min(losses, key=losses.get), min(losses), max(losses)
        power = low - 1 if best - low < high - best else high + 1
    return {1e-3 * 2**power: loss for power, loss in sorted(losses.items())}


def _summary(curves: list[list[training.Report]], targets: list[float]) -> dict[str, Any]:
    finals = [curve[-1] for curve in curves]
    reached = [
        next((point for point in curve if point.validation_loss <= target), None)
        for curve, target in zip(curves, targets, strict=True)
    ]
    summary = {
        "final loss": float(np.mean([point.validation_loss for point in finals])),
        "spread": float(np.ptp([point.validation_loss for point in finals])),
        "step ms": float(np.median([1e3 * point.seconds / point.step for point in finals])),
        "seeds at target": sum(point is not None for point in reached),
    }
    if all(reached):
        summary["steps"] = float(np.mean([point.step for point in reached]))
        summary["seconds"] = float(np.mean([point.seconds for point in reached]))
    return summary


def main() -> None:
    contenders = CONTENDERS | PEERS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=contenders, default=list(contenders))
    parser.add_argument("--steps", type=int, default=training.STEPS)
    parser.add_argument("--no-sweep", action="store_true", help="use the rates last found")
    parser.add_argument("--json", type=Path, default=Path("time_to_loss.json"))
    args = parser.parse_args()

    corpus, trainers, sweeps, rates = text.split(text.python_manual()), {}, {}, {}
    for name in dict.fromkeys(["adamw", *args.optimizers]):
        _, recipe, rates[name], is_schedule_free = contenders[name]
        trainers[name] = training.Trainer(recipe, corpus, args.steps, is_schedule_free)
        if not args.no_sweep:
            sweeps[name] = sweep(trainers[name], rates[name])
            rates[name] = min(sweeps[name], key=sweeps[name].get)
            print(name, {rate: round(loss, 3) for rate, loss in sweeps[name].items()}, flush=True)

    curves = {name: [] for name in trainers}
    for seed in SEEDS:  # outermost, so that the machine's drift falls on all optimizers
        for name, trainer in trainers.items():
            curves[name].append(list(trainer.run(transformer.init(seed), rates[name], seed, EVERY)))
    targets = [curve[-1].validation_loss for curve in curves["adamw"]]
    records = [{"optimizer": n, "rate": rates[n], **_summary(curves[n], targets)} for n in curves]
    report.show(f"{args.steps} steps, means over seeds {SEEDS}", records)
    report.save(args.json, {"summary": records, "sweeps": sweeps, "curves": curves})


if __name__ == "__main__":
    main()
