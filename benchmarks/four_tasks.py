"""Steps and seconds to AdamW's final score, on four small tasks.

1. `compare` gives each optimizer the same search for its learning rate, and tunes nothing else.
   The matrices are traced. The best of four AdamWs sets the target.
2. For each other optimizer, a search finds the shortest run whose mean score on seeds 1 to 3
   reaches that target. Each length has its own schedule. `compare` then searches the learning rate
   again at the length that was found, since a short run wants a higher one, and the length is
   searched once more.
3. Those runs are timed, taking turns.
"""

import argparse
import functools
import itertools
import json
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import optim_transforms as ot
from benchmarks import report, search
from benchmarks.tasks import TASKS, Task
from optim_transforms._compare.trainer import Run
from optim_transforms._core import paths
from optim_transforms.demo.contenders import recommended
from optim_transforms.demo.training import Contender

SEEDS, TURNS = (1, 2, 3), 40
ADAMWS = {
    f"adamw, betas {betas}, decay {decay}": partial(
        ot.adamw, b1=betas[0], b2=betas[1], weight_decay=decay
    )
    for betas, decay in itertools.product([(0.9, 0.999), (0.8, 0.95)], [1e-4, 0.1])
}


def rivals(task: Task) -> dict[str, Any]:
    matrices = task.matrices()

    def for_optax(tree: Any) -> Any:
        numbers = optax.contrib.MuonDimensionNumbers
        axes = {name: m and numbers(m.inputs, m.outputs) for name, m in matrices.items()}
        return paths.replace_leaves(tree, axes)

    # Optax's Muon gets the routing, the scaling and the fallback that ours has.
    alike = {"muon_weight_dimension_numbers": for_optax, "consistent_rms": 0.2, "adam_b2": 0.95}
    return {
        "optax.contrib.muon": partial(optax.contrib.muon, weight_decay=0.1, **alike),
        "muon": partial(ot.muon, weight_decay=0.1, matrices=matrices),
        "soap": partial(ot.soap, weight_decay=0.1, matrices=matrices),
        "transformer recipe": partial(recommended, momentum=0.8, matrices=matrices),
        "general recipe": partial(general_recipe, matrices=matrices),
    }


def general_recipe(schedule: Any, matrices: Any) -> Any:
    """The one that docs/training.md recommends for networks of any kind."""
    tx = ot.adamuon(
        schedule,
        momentum=0.85,
        weight_decay=0.1,
        sign=False,
        coefficients=ot.zolotarev(1),
        matrices=matrices,
        fallback=ot.adam(schedule, b1=0.6, b2=0.99),
    )
    return ot.averaged(tx, 0.9)


def start(task: Task, recipe: Any, rate: float, steps: int, seed: int) -> Run:
    params, contender = task.init(jax.random.key(seed)), Contender("", recipe, {"rate": rate})
    return contender.start(task.loss, params, task.batches(seed), steps)


def mean_score(task: Task, recipe: Any, rate: float, steps: int) -> float:
    runs = (start(task, recipe, rate, steps, seed) for seed in SEEDS)
    return float(np.mean([next(run.curve([steps], task.evaluate)).loss for run in runs]))


def shortest(task: Task, recipe: Any, rate: float, target: float) -> tuple[int | None, float]:
    """Stage 2: the steps that reach the target, if any do, and their learning rate."""

    def steps_at(rate: float) -> int | None:
        score = functools.cache(partial(mean_score, task, recipe, rate))
        return search.shortest_run(score, target, task.steps, task.steps // TURNS)

    if (steps := steps_at(rate)) is None:
        return None, rate
    again = task._replace(steps=steps).compare({"": recipe}, seeds=1).rows[""].learning_rate
    fewer = steps if again == rate else steps_at(again)
    return (fewer, again) if fewer and fewer < steps else (steps, rate)


def lengths(task: Task, optimizers: dict[str, Any]) -> list[report.Record]:
    """Stages 1 and 2. The first record is the baseline's."""
    result = task.compare(optimizers, seeds=len(SEEDS))
    print(result, flush=True)
    baseline = min(ADAMWS, key=lambda name: result.rows[name].loss)
    records = []
    for name in [baseline, *(name for name in optimizers if name not in ADAMWS)]:
        row, target = result.rows[name], result.rows[baseline].loss
        steps, rate = task.steps, row.learning_rate
        if name != baseline:
            steps, rate = shortest(task, optimizers[name], rate, target)
        records.append({"optimizer": name, "score": row.loss, "spread": float(np.ptp(row.losses))})
        records[-1] |= {"rate": rate, "steps": steps}
    untuned = min(result.rows[name].loss for name in ADAMWS if name.endswith("0.0001"))
    last = records[-1]["optimizer"]
    easier = shortest(task, optimizers[last], result.rows[last].learning_rate, untuned)
    records[-1]["steps to AdamW at its default decay"] = easier[0]
    return records


def timed(task: Task, optimizers: dict[str, Any], records: list[report.Record]) -> None:
    """Stage 3. It adds to the records of the optimizers that reach the target."""
    reaching, unit = [record for record in records if record["steps"]], task.steps // TURNS
    seconds = np.zeros(len(reaching))
    for seed in SEEDS:
        runs = [
            start(task, optimizers[r["optimizer"]], r["rate"], r["steps"], seed) for r in reaching
        ]
        for _, (run, record) in itertools.product(range(TURNS), zip(runs, reaching, strict=True)):
            if run.steps < record["steps"]:
                run.advance(unit)
        seconds += [run.seconds / len(SEEDS) for run in runs]
    for record, run, own in zip(reaching, runs, seconds.tolist(), strict=True):
        record |= {"seconds": own, "compile, s": run.trainer.compile_seconds}
        record["% of steps"] = round(100 * record["steps"] / task.steps)
        record["% of seconds"] = round(100 * own / seconds[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--json", type=Path, default=Path("four_tasks.json"))
    parser.add_argument("--resume", action="store_true", help="only time what the JSON has found")
    args = parser.parse_args()
    results = json.loads(args.json.read_text()) if args.resume else {}
    results.pop("machine", None)
    for name in args.tasks:
        task = TASKS[name]()
        optimizers = ADAMWS | rivals(task)
        results[name] = results.get(name) or lengths(task, optimizers)
        timed(task, optimizers, results[name])
        report.show(name, results[name])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
