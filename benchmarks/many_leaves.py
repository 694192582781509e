"""What Python spends on a tree of many small leaves, for AdamW, beside Optax."""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optim_transforms as ot
from benchmarks import report
from benchmarks.runners import alternate


def jobs(tx: Any, params: Any) -> dict[str, Any]:
    """The calls to time."""
    state = tx.init(params)

    def lower() -> None:
        # A new function each time, or JAX would answer from its cache.
        jax.jit(lambda *arguments: tx.update(*arguments)).lower(params, state, params)

    return {
        "init": lambda: jax.block_until_ready(tx.init(params)),
        "trace and lower": lower,
        "step outside jit": lambda: jax.block_until_ready(tx.update(params, state, params)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("many_leaves.json"))
    args = parser.parse_args()

    layer = {"kernel": (8, 16), "bias": (16,), "scale": (8,)}
    params = {
        f"layer_{index}": {name: jnp.ones(shape) for name, shape in layer.items()}
        for index in range(args.leaves // len(layer))
    }
    theirs, ours = (jobs(library.adamw(1e-3), params) for library in (optax, ot))
    records = []
    for job in ours:
        seconds = alternate([theirs[job], ours[job]], args.rounds)
        optax_s, ours_s = np.median(seconds, 0).tolist()
        ratio = float(np.median(seconds[:, 1] / seconds[:, 0]))
        records.append({"job": job, "optax.adamw s": optax_s, "adamw s": ours_s, "ratio": ratio})
    report.show(f"{args.leaves} leaves", records)
    report.save(args.json, {"jobs": records})


if __name__ == "__main__":
    main()
