"""Trains the demo's transformer in bfloat16, at a small rate and at its tuned one.

The model computes in float32 in every run, so that only the optimizer's precision differs.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import optim_transforms as ot
from benchmarks import report
from optim_transforms.demo import text, training, transformer
from optim_transforms.demo.contenders import CONTENDERS

SEEDS = (1, 2, 3)
BF16 = jnp.bfloat16
TUNED = CONTENDERS["adamw"]
_half_adamw = partial(TUNED.recipe, mu_dtype=BF16, nu_dtype=BF16)
_optax_adamw = partial(optax.adamw, **TUNED.recipe.keywords)


def _wrapped(wrapper: Any, recipe: Any) -> Any:
    return lambda schedule, **settings: wrapper(recipe(schedule, **settings))


RUNS = {
    "float32 adamw": (jnp.float32, TUNED.recipe),
    "adamw": (BF16, TUNED.recipe),
    "adamw, bfloat16 moments": (BF16, _half_adamw),
    "compensated, bfloat16 moments": (BF16, _wrapped(ot.compensated, _half_adamw)),
    "optax.adamw": (BF16, _optax_adamw),
    "optax.adamw, compensated": (BF16, _wrapped(ot.compensated, _optax_adamw)),
}


def measure(rate: float, steps: int) -> list[report.Record]:
    corpus = text.split(text.python_manual())
    losses = {}
    records = []
    for name, (dtype, recipe) in RUNS.items():
        # A traced float32 b1 would turn Optax's bfloat16 moment into float32.
        fixed = partial(recipe, b1=TUNED.settings["b1"])
        contender = TUNED._replace(recipe=fixed, settings={"rate": rate})
        losses[name] = []
        for seed in SEEDS:
            params = optax.tree.cast(transformer.init(seed), dtype)
            (last,) = training.train(contender, params, corpus, seed, steps)
            losses[name].append(last.loss)
        gaps = 100 * (np.array(losses[name]) / losses["float32 adamw"] - 1)
        record = {"run": name, "loss": float(np.mean(losses[name])), "% off": float(gaps.mean())}
        record |= {"lowest": min(losses[name]), "highest": max(losses[name])}
        records.append(record | {"worst seed, % off": float(max(gaps, key=abs))})
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, nargs="+", default=[1e-4, TUNED.settings["rate"]])
    parser.add_argument("--steps", type=int, default=training.STEPS)
    parser.add_argument("--json", type=Path, default=Path("half_precision.json"))
    args = parser.parse_args()
    results = {}
    for rate in args.rate:
        title = f"{args.steps} steps at a peak rate of {rate}, seeds {SEEDS}"
        results[title] = measure(rate, args.steps)
        report.show(title, results[title])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
