"""What 16-bit products cost Muon: in the error of one step, and in the loss of the demo.

A CPU rounds the operands as an accelerator does, so neither figure needs one. PyTorch's column
needs PyTorch.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optim_transforms as ot
from benchmarks import report
from benchmarks.runners import torch_runner
from optim_transforms.demo import text, training, transformer
from optim_transforms.demo.contenders import CONTENDERS
from tests import references, spectra
from tests.helpers import relative_error

SHAPES = [(64, 64), (96, 384), (512, 512), (256, 1024)]
SCALES = (1e-20, 1.0, 1e12)
SEEDS = (1, 2, 3, 4, 5)
DTYPES = {"float32": jnp.float32, "float16": jnp.float16, "bfloat16": jnp.bfloat16}
FORMS = {
    "default": (None, references.JORDAN),
    "polar_express()": (ot.polar_express(), ot.polar_express()),
    "zolotarev(1)": (ot.zolotarev(1), references.zolotarev(1)),
    "zolotarev(2)": (ot.zolotarev(2), references.zolotarev(2)),
}


def _inputs(shape: tuple[int, int]) -> dict[str, np.ndarray]:
    tails = np.random.default_rng(0).standard_t(2, sum(shape))
    return {name: spectra.matrix(shape, name) for name in spectra.SPECTRA} | {
        "rank 1, heavy tails": np.outer(tails[: shape[0]], tails[shape[0] :]),
        "ones": np.ones(shape),
    }


def _worst_errors(lift: Any, function: Any, scales: tuple[float, ...]) -> dict[str, float]:
    worst: dict[str, float] = {}
    for shape in SHAPES:
        for name, g in _inputs(shape).items():
            right = references.newton_schulz(g, function)
            errors = [relative_error(lift(np.float32(scale * g)), right) for scale in scales]
            worst[name] = max(worst.get(name, 0), *errors)
    return {name: round(100 * float(error), 2) for name, error in worst.items()}


def _in_pytorch(g: np.ndarray) -> np.ndarray:
    runner = torch_runner("Muon", {"lr": 1, "weight_decay": 0, "momentum": 0}, {"g": g})
    runner.step()
    return -runner.read("g")


def errors() -> list[report.Record]:
    """The worst error over the shapes and the scales, in percent."""
    records = []
    for (form, (ours, function)), dtype in itertools.product(FORMS.items(), DTYPES):
        tx = ot.orthogonalize(coefficients=ours, matmul_dtype=DTYPES[dtype])
        lift = jax.jit(lambda g, tx=tx: tx.update(g, tx.init(g))[0])
        records.append({"form": form, "dtype": dtype} | _worst_errors(lift, function, SCALES))
    # At the smallest scale, PyTorch's eps would stop its step on purpose.
    theirs = _worst_errors(_in_pytorch, references.JORDAN, SCALES[1:])
    return [*records, {"form": "torch.optim.Muon", "dtype": "bfloat16"} | theirs]


def losses() -> list[report.Record]:
    """The demo's last validation loss, over the seeds."""
    corpus = text.split(text.python_manual())
    records = []
    for name, dtype in itertools.product(("muon", "zolotarev"), DTYPES):
        tuned = CONTENDERS[name]
        contender = tuned._replace(recipe=partial(tuned.recipe, matmul_dtype=DTYPES[dtype]))
        runs = (training.train(contender, transformer.init(seed), corpus, seed) for seed in SEEDS)
        ends = [last.loss for (last,) in runs]
        figures = {"mean": float(np.mean(ends)), "lowest": min(ends), "highest": max(ends)}
        records.append({"optimizer": name, "dtype": dtype} | figures)
    return records


def main() -> None:
    tables = {"errors": errors, "losses": losses}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--json", type=Path, default=Path("matmul_dtype.json"))
    args = parser.parse_args()
    results = {}
    for name in args.tables:
        results[name] = tables[name]()
        report.show(name, results[name])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
