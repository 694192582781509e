"""Steps and seconds to tuned AdamW's validation loss, on the demo's transformer.

1. Each optimizer gets the same number of trials over its rate and its momentum, on seed 0.
2. AdamW, our Muon and Optax's each get the same number of further trials, over more settings.
3. The target is AdamW's mean loss after 400 steps on fresh seeds. For each other optimizer, a
   search finds the shortest run whose mean loss on those seeds reaches it. Each length has its own
   schedule. The leaders also race to the refined AdamW's loss.
4. The runs to the first target are made again and timed, taking turns every 10 steps.
5. The leaders go through 1, 3 and 4 again at twice the width, from their best settings.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import entrants, report, search
from benchmarks.entrants import FIELD, REFINEMENTS
from benchmarks.trials import Trials
from optim_transforms.demo.training import STEPS, Contender
from optim_transforms.demo.transformer import WIDTH

TRIALS, FURTHER_TRIALS, LARGE_TRIALS = 12, 40, 8
SEEDS, UNIT = (1, 2, 3), 10
LEADERS = ("adamw", "adamw, refined", "muon", "muon, refined", "optax.contrib.muon, refined")
Tuned = dict[str, tuple[Contender, int]]  # with the number of trials that each took


def tune(trials: Trials, names: list[str]) -> Tuned:
    """Stages 1 and 2."""
    tuned: Tuned = {}
    for name in names:
        parent = REFINEMENTS[name].parent if name in REFINEMENTS else name
        best, count = trials.tune(parent, FIELD[parent], STEPS, TRIALS)
        if refinement := REFINEMENTS.get(name):
            entrant = refinement.entrant(best)
            best, further = trials.tune(name, entrant, refinement.steps, FURTHER_TRIALS)
            count += further
        tuned[name] = best, count
    return tuned


def tune_again(trials: Trials, tuned: Tuned) -> Tuned:
    """The rate and the momentum for another width, at the length of each one's last search."""
    return {
        name: trials.tune(
            name,
            entrants.by_rate_and_momentum(best),
            REFINEMENTS[name].steps if name in REFINEMENTS else STEPS,
            LARGE_TRIALS,
        )
        for name, (best, _) in tuned.items()
    }


def mean_loss(trials: Trials, name: str, contender: Contender, steps: int) -> float:
    return float(np.mean([trials.loss(name, contender, steps, seed) for seed in SEEDS]))


def lengths(trials: Trials, tuned: Tuned, target_name: str) -> dict[str, int]:
    """Stage 3. It leaves out the optimizers that do not reach the target in 400 steps."""
    losses: dict[str, Callable[[int], float]] = {
        name: partial(mean_loss, trials, name, contender) for name, (contender, _) in tuned.items()
    }
    target, found = losses.pop(target_name)(STEPS), {target_name: STEPS}
    for name, loss in losses.items():
        if steps := search.shortest_run(loss, target, STEPS, UNIT):
            found[name] = steps
    return found


def seconds(trials: Trials, tuned: Tuned, found: dict[str, int]) -> dict[str, list[float]]:
    """Stage 4, for each seed. Taking turns spreads the machine's drift over all of the runs."""
    times: dict[str, list[float]] = {name: [] for name in found}
    for seed in SEEDS:
        runs = [trials.run(tuned[name][0], steps, seed, UNIT) for name, steps in found.items()]
        for name, *reports in zip(found, *itertools.zip_longest(*runs), strict=True):
            times[name].append(max(each.seconds for each in reports if each))
    return times


def race(trials: Trials, tuned: Tuned) -> list[report.Record]:
    found, leaders = lengths(trials, tuned, "adamw"), _leaders(tuned)
    harder = lengths(trials, leaders, "adamw, refined") if "adamw, refined" in tuned else {}
    times, records = seconds(trials, tuned, found), []
    for name, (contender, count) in tuned.items():
        record = {"optimizer": name, "trials": count, "rate": contender.settings["rate"]}
        record[f"loss after {STEPS}"] = mean_loss(trials, name, contender, STEPS)
        if name in found:
            record |= {
                "steps": found[name],
                "loss then": mean_loss(trials, name, contender, found[name]),
                "step ms": 1e3 * float(np.mean(times[name])) / found[name],
                "seconds": float(np.mean(times[name])),
                "% of steps": round(100 * found[name] / STEPS),
                "% of seconds": round(100 * sum(times[name]) / sum(times["adamw"])),
            }
        records.append(record | {"steps to the refined AdamW": harder.get(name)})
    return records


def _leaders(tuned: Tuned) -> Tuned:
    return {name: tuned[name] for name in LEADERS if name in tuned}


def main() -> None:
    everyone = [*FIELD, *REFINEMENTS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--optimizers", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--widths", nargs="+", type=int, default=[WIDTH, 2 * WIDTH])
    parser.add_argument("--log", type=Path, default=Path("trials.jsonl"), help="every trial")
    parser.add_argument("--resume", action="store_true", help="reuse the trials in the log")
    parser.add_argument("--json", type=Path, default=Path("time_to_loss.json"))
    args = parser.parse_args()
    if args.log.exists() and not args.resume:
        parser.error(f"{args.log} exists. Pass --resume to go on from it, or another --log.")

    tuned = tune(Trials(WIDTH, args.log), list(dict.fromkeys(["adamw", *args.optimizers])))
    results = {}
    for width in args.widths:
        trials = Trials(width, args.log)
        field = tuned if width == WIDTH else tune_again(trials, _leaders(tuned))
        results[f"settings at width {width}"] = {n: c.settings for n, (c, _) in field.items()}
        results[title := f"width {width}, means over seeds {SEEDS}"] = race(trials, field)
        report.show(title, results[title])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
