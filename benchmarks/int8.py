"""The loss with int8 buffers beside float32's: on the demo, and in fine-tuning a pretrained model.

The model and the data of the second part are those of notebooks/7_fine_tuning.ipynb, whose first
cells it runs. It downloads DistilGPT2.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optim_transforms as ot
from benchmarks import report
from optim_transforms.demo import text, training, transformer
from optim_transforms.demo.contenders import CONTENDERS

SEEDS = (1, 2, 3)
NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "7_fine_tuning.ipynb"


def demo() -> list[report.Record]:
    corpus = text.split(text.python_manual())
    records = []
    for name in ("adamw", "adamw8", "muon", "muon8"):
        losses = {}
        for seed in SEEDS:
            (last,) = training.train(CONTENDERS[name], transformer.init(seed), corpus, seed)
            losses[f"seed {seed}"] = last.loss
        records.append({"optimizer": name, **losses, "mean": float(np.mean([*losses.values()]))})
    return records


def fine_tuning() -> list[report.Record]:
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    book: dict[str, Any] = {}
    for cell in [cell for cell in cells if cell["cell_type"] == "code"][1:3]:
        exec("".join(cell["source"]), book)

    @partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def step(tx: Any, params: Any, state: Any, batch: jax.Array) -> Any:
        updates, state = tx.update(jax.grad(book["loss"])(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    records = []
    for dtype in (jnp.float32, jnp.int8):
        rate = optax.linear_schedule(1e-4, 1e-5, len(book["batches"]))
        adamw = ot.adamw(rate, mu_dtype=dtype, nu_dtype=dtype)
        tx = ot.grouped(adamw, frozen=["wte.*", "wpe.*"], max_norm=1.0)
        params = {name: jnp.asarray(x, jnp.float32) for name, x in book["pretrained"].items()}
        state = tx.init(params)
        size = ot.explain(tx, params).total_bytes
        for batch in book["batches"]:
            params, state = step(tx, params, state, batch)
        loss = float(book["evaluate"](params))
        records.append({"moments": dtype.dtype.name, "held-out loss": loss, "state MB": size / 1e6})
    return records


def main() -> None:
    parts = {"demo": demo, "fine_tuning": fine_tuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--json", type=Path, default=Path("int8.json"))
    args = parser.parse_args()
    results = {}
    for part in args.parts:
        results[part] = parts[part]()
        report.show(part, results[part])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
