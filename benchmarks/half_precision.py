"""Trains the demo's transformer in bfloat16, at a rate small enough for rounding to matter.

The model computes in float32 in every run, so that only the optimizer's precision differs.
"""

import argparse
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import optim_transforms as ot
from benchmarks import report
from optim_transforms.demo import text, training, transformer

SEEDS, BF16 = (1, 2, 3), jnp.bfloat16
_half_adamw = partial(ot.adamw, mu_dtype=BF16, nu_dtype=BF16)
RUNS = {
    "float32 adamw": (jnp.float32, ot.adamw),
    "compensated": (BF16, lambda rate: ot.compensated(_half_adamw(rate))),
    "stochastically_rounded": (BF16, lambda rate: ot.stochastically_rounded(_half_adamw(rate))),
    "no wrapper": (BF16, _half_adamw),
    "optax.adamw": (BF16, optax.adamw),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--steps", type=int, default=training.STEPS)
    parser.add_argument("--json", type=Path, default=Path("half_precision.json"))
    args = parser.parse_args()

    corpus, losses = text.split(text.python_manual()), {}
    for name, (dtype, recipe) in RUNS.items():
        trainer, losses[name] = training.Trainer(recipe, corpus, args.steps), []
        for seed in SEEDS:
            params = optax.tree.cast(transformer.init(seed), dtype)
            (last,) = trainer.run(params, args.rate, seed, every=args.steps)
            losses[name].append(last.validation_loss)
    records = []
    for name, values in losses.items():
        gaps = 100 * (np.array(values) / losses["float32 adamw"] - 1)
        worst = float(gaps[np.argmax(np.abs(gaps))])
        records.append({"run": name, "loss": float(np.mean(values)), "worst seed, % off": worst})
    report.show(f"{args.steps} steps at a peak rate of {args.rate}, seeds {SEEDS}", records)
    report.save(args.json, {"summary": records, "losses": losses})


if __name__ == "__main__":
    main()
