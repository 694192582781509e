"""How well a small model's learning rate suits a wider or deeper one, with `transfer_rates`.

`compare` tunes the small model's learning rate and momentum on seed 0, with a weight decay of 0.1.
Each size then trains at that learning rate times powers of 2, out to where the loss rises again on
both sides. Each loss is a mean over seeds 1 to 3.
"""

import argparse
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from matplotlib import pyplot, ticker

import optim_transforms as ot
from benchmarks import report, tasks
from benchmarks.time_to_loss import MOMENTA, OPTIMIZERS
from optim_transforms._compare import task as runs

STEPS = 200
SEEDS = (1, 2, 3)
WEIGHT_DECAY = 0.1
MOMENTUM = {"AdamW": "b1", "Muon": "momentum"}
# The task for a width and a depth, and the small model's width.
MODELS = {"transformer": (tasks.language_model, 32), "residual network": (tasks.residual, 8)}
# Multiples of the small model's width and depth.
SIZES = {"small": (1, 1), "wide": (6, 1), "deep": (1, 8), "both": (3, 4)}
PLAIN = "no factors"
FACTORS = "factors"
CONSTANT_DECAY = "factors, constant decay"

Optimizer = Callable[..., optax.GradientTransformation]


def variants(name: str, tuned: Optimizer, small: tasks.Task, large: tasks.Task) -> dict[str, Any]:
    """The optimizer for `large`, in each way of carrying it over."""
    shapes = [task.init(jax.random.key(0)) for task in (small, large)]
    batch = next(iter(small.batches(0)))
    rates = ot.transfer_rates(tuned, (small.loss, large.loss), *shapes, batch)
    mask = None
    if name == "Muon":
        matrices = ot.trace_matrices(large.loss, shapes[1], batch)
        tuned = functools.partial(tuned, matrices=matrices)
        mask = ot.matching([path for path, matrix in matrices.items() if matrix])

    def with_factors(schedule: optax.Schedule) -> optax.GradientTransformation:
        return ot.grouped(tuned(schedule), rates=rates)

    def with_constant_decay(schedule: optax.Schedule) -> optax.GradientTransformation:
        decay = ot.decoupled_weight_decay(lambda step: WEIGHT_DECAY * schedule(step), mask)
        return optax.chain(ot.grouped(tuned(schedule, weight_decay=0.0), rates=rates), decay)

    return {PLAIN: tuned, FACTORS: with_factors, CONSTANT_DECAY: with_constant_decay}


def sweep(task: tasks.Task, optimizer: Optimizer, centre: float) -> list[tuple[float, list[float]]]:
    """Learning rates around `centre`, each with the loss of each seed."""
    fixed = runs.Task(*task, lambda peak, steps: ot.warmup_stable_decay(peak, steps, steps // 10))
    trainer = runs.trainer_for(optimizer, fixed)

    def losses(power: int) -> list[float]:
        settings = {"learning_rate": centre * 2.0**power}
        started = (fixed.start(trainer, settings, seed) for seed in SEEDS)
        return [next(run.curve([task.steps], task.evaluate)).loss for run in started]

    found = {power: losses(power) for power in (-1, 0, 1)}
    while True:
        best = min(sorted(found), key=lambda power: np.mean(found[power]))
        missing = {best - 1, best + 1} - found.keys()
        if not missing:
            return [(centre * 2.0**power, found[power]) for power in sorted(found)]
        found |= {power: losses(power) for power in missing}


def measure(model: str, name: str) -> report.Record:
    make, width = MODELS[model]
    sized = {
        size: make(wider * width, deeper)._replace(steps=STEPS)
        for size, (wider, deeper) in SIZES.items()
    }
    optimizer = functools.partial(OPTIMIZERS[name], weight_decay=WEIGHT_DECAY)
    tried = {MOMENTUM[name]: MOMENTA}
    row = sized["small"].compare({name: optimizer}, hyperparameters=tried, seeds=1).rows[name]
    tuned = functools.partial(optimizer, **row.hyperparameters)
    sweeps: dict[str, Any] = {}
    for size, task in sized.items():
        ways = variants(name, tuned, sized["small"], task)
        wanted = [PLAIN] if size == "small" else ways
        sweeps[size] = {way: sweep(task, ways[way], row.learning_rate) for way in wanted}
        print(model, name, size, sweeps[size], flush=True)
    return {"learning rate": row.learning_rate, **row.hyperparameters, "sweeps": sweeps}


def means(found: list[tuple[float, list[float]]]) -> dict[float, float]:
    return {rate: float(np.mean(losses)) for rate, losses in found}


def summary(result: report.Record) -> list[report.Record]:
    """The loss at the small model's learning rate, and the least at any learning rate."""
    records = []
    for size, ways in result["sweeps"].items():
        if size == "small":
            continue
        losses = {way: means(found) for way, found in ways.items()}
        record = {way: each[result["learning rate"]] for way, each in losses.items()}
        own_best = min(*losses[PLAIN].values(), *losses[FACTORS].values())
        record["best with no factors"] = min(losses[PLAIN].values())
        record["own best"] = own_best
        record["gap"] = record[FACTORS] - own_best
        records.append({"size": size, **record})
    return records


def plot(results: Mapping[str, report.Record], path: Path) -> None:
    figure, grid = pyplot.subplots(
        2, len(results), figsize=(3 * len(results), 5.4), sharex="col", sharey="col",
        squeeze=False, layout="constrained",
    )  # fmt: skip
    colours = dict(zip(SIZES, ["#000000", "#0072B2", "#D55E00", "#009E73"], strict=True))
    for column, (title, result) in zip(grid.T, results.items(), strict=True):
        small = means(result["sweeps"]["small"][PLAIN])
        highest = max(small.values()) + 0.5
        for axes, way in zip(column, (PLAIN, FACTORS), strict=True):
            for size, ways in result["sweeps"].items():
                losses = means(ways.get(way, ways[PLAIN]))
                label = "{} × width, {} × depth".format(*SIZES[size])
                axes.plot(list(losses), list(losses.values()), ".-", c=colours[size], label=label)
                best = min(losses, key=losses.__getitem__)
                axes.scatter(best, losses[best], s=70, facecolors="none", edgecolors=colours[size])
            axes.axvline(result["learning rate"], color="grey", linestyle=":")
            axes.set_xscale("log")
            axes.set_xticks(result["learning rate"] * 4.0 ** np.arange(-1, 1))
            axes.xaxis.set(major_formatter="{x:g}", minor_locator=ticker.NullLocator())
            axes.set_title(f"{title}\n{way}", fontsize="medium")
            axes.spines[["top", "right"]].set_visible(False)
        # A run that blows up must not flatten the others.
        column[0].set_ylim(top=min(column[0].get_ylim()[1], highest))
    figure.supylabel("Held-out loss", fontsize="medium")
    for axes in grid[-1]:
        axes.set_xlabel("Peak learning rate")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(SIZES), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--json", type=Path, default=Path("scale_up.json"))
    parser.add_argument("--plot", type=Path, default=Path("scale_up.png"))
    parser.add_argument("--resume", action="store_true", help="keep what the JSON has found")
    args = parser.parse_args()
    results = json.loads(args.json.read_text()) if args.resume else {}
    results.pop("machine", None)
    for model in args.models:
        for name in OPTIMIZERS:
            title = f"{name}, {model}"
            results[title] = results.get(title) or measure(model, name)
            report.show(title, summary(results[title]))
            report.save(args.json, results)
    plot(results, args.plot)


if __name__ == "__main__":
    main()
