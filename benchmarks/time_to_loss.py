"""The steps and seconds that Muon needs to reach the score of a tuned AdamW.

1. `compare` searches each one's learning rate, momentum and weight decay over the same lists, and
   AdamW's b2 as well. AdamW's mean score on seeds 1 to 3 is the target.
2. A bisection finds the shortest run of Muon whose mean score on those seeds reaches the target.
   Each length has its own schedule.
3. A run of another length wants other settings, so `compare` searches Muon's again at that length,
   and the bisection is repeated. The shorter of the two runs counts.
4. Both optimizers are timed, taking turns.
"""

import argparse
import bisect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import optim_transforms as ot
from benchmarks import report
from benchmarks.tasks import TASKS, Task

OPTIMIZERS = {"AdamW": ot.adamw, "Muon": ot.muon}
MOMENTA = [0.4, 0.6, 0.8, 0.9, 0.95, 0.98]
DECAYS = [0.0, 0.01, 0.03, 0.1, 0.3, 1.0]
TRIED = {
    "AdamW": {"b1": MOMENTA, "weight_decay": DECAYS, "b2": [0.9, 0.95, 0.99, 0.999]},
    "Muon": {"momentum": MOMENTA, "weight_decay": DECAYS},
}
LENGTHS = 40  # that the bisection tells apart, up to AdamW's
TURNS = 5


def shortest_run(score: Callable[[int], float], target: float, baseline: int) -> int | None:
    """The fewest steps that reach `target`, or `None` if twice the baseline's do not."""
    unit = baseline // LENGTHS
    first = unit if score(baseline) <= target else baseline + unit
    lengths = range(first, first + baseline, unit)
    place = bisect.bisect(lengths, False, key=lambda steps: score(steps) <= target)
    return lengths[place] if place < len(lengths) else None


def tuned(task: Task, name: str) -> report.Record:
    """One optimizer's best settings, and its scores with them."""
    result = task.compare({name: OPTIMIZERS[name]}, hyperparameters=TRIED[name])
    print(f"{task.steps} steps\n{result}", flush=True)
    row = result.rows[name]
    return {
        "optimizer": name,
        "steps": task.steps,
        "learning rate": row.learning_rate,
        "hyperparameters": row.hyperparameters,
        "score": row.loss,
        "spread": float(np.ptp(row.losses)),
    }


def rerun(task: Task, record: report.Record, steps: int) -> ot.Comparison:
    """Runs of another length with the settings of `record`."""
    name = record["optimizer"]
    optimizer = partial(OPTIMIZERS[name], **record["hyperparameters"])
    shortened = task._replace(steps=steps)
    return shortened.compare({name: optimizer}, learning_rates=[record["learning rate"]])


def race(task: Task) -> list[report.Record]:
    """Stages 1 to 3: both at AdamW's length, and then Muon at the target, if it gets there."""
    adamw = tuned(task, "AdamW")
    muon = tuned(task, "Muon")

    def steps_with(record: report.Record) -> int | None:
        def score(steps: int) -> float:
            return rerun(task, record, steps).rows["Muon"].loss

        return shortest_run(score, adamw["score"], task.steps)

    steps = steps_with(muon)
    if steps is None:
        return [adamw, muon]
    best = muon
    again = tuned(task._replace(steps=steps), "Muon")
    fewer = steps_with(again)
    if fewer is not None and fewer < steps:
        best = again
        steps = fewer
    row = rerun(task, best, steps).rows["Muon"]
    found = {"steps": steps, "score": row.loss, "spread": float(np.ptp(row.losses))}
    return [adamw, muon, best | found | {"% of steps": round(100 * steps / task.steps)}]


def add_times(task: Task, adamw: report.Record, muon: report.Record) -> None:
    """Stage 4. Each figure is the median over the turns."""

    def timed(record: report.Record) -> tuple[float, float]:
        row = rerun(task, record, record["steps"]).rows[record["optimizer"]]
        return row.step_seconds * record["steps"], row.compile_seconds

    turns = [[timed(adamw), timed(muon)] for _ in range(TURNS)]
    for record, (seconds, compiling) in zip((adamw, muon), np.median(turns, 0), strict=True):
        record |= {"seconds": seconds, "compile, s": compiling}
    muon["% of seconds"] = round(100 * muon["seconds"] / adamw["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--json", type=Path, default=Path("time_to_loss.json"))
    parser.add_argument("--resume", action="store_true", help="keep what the JSON has found")
    parser.add_argument("--no-times", action="store_true", help="leave out stage 4")
    args = parser.parse_args()
    results = json.loads(args.json.read_text()) if args.resume else {}
    results.pop("machine", None)
    for name in args.tasks:
        task = TASKS[name]()
        results[name] = results.get(name) or race(task)
        adamw, _, *reaching = results[name]
        if reaching and not args.no_times:
            add_times(task, adamw, *reaching)
        report.show(name, results[name])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
