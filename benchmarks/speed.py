"""Times Muon and a guarded AdamW on this machine's device, beside Optax's and PyTorch's.

Each size is a stack of transformer layers of that width. A step is a jitted `update` and
`apply_updates` with donation, or PyTorch's `step`. The peak counts the parameters, the gradients,
the state and the temporaries. PyTorch's rows need a PyTorch that can use JAX's device.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optim_transforms as ot
from benchmarks import report
from benchmarks.workloads import HIDDEN, Workload

Shapes = dict[str, tuple[int, ...]]

RATE = 1e-3
# A CPU would take minutes for each step of the wider layers.
ACCELERATOR_WIDTHS, CPU_WIDTHS = (512, 1024, 2048, 4096, 8192), (512, 1024)
LEAST_STEPS, LEAST_SECONDS = 3, 0.5


class Figures(NamedTuple):
    """The median time of a step, and the most memory that it holds."""

    seconds: float
    peak_bytes: int | None


def median_seconds(step: Callable[[], object]) -> float:
    """The median time of `step`, after one call to warm up."""
    step()
    seconds: list[float] = []
    while len(seconds) < LEAST_STEPS or sum(seconds) < LEAST_SECONDS:
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def in_jax(tx: optax.GradientTransformation, shapes: Shapes) -> Figures:
    """The figures of a transformation."""
    keys = jax.random.split(jax.random.key(0), len(shapes))
    grads = {
        name: jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys, strict=True)
    }
    params = jax.tree.map(jnp.zeros_like, grads)
    state = tx.init(params)

    def pure_step(
        params: optax.Params, state: optax.OptState, grads: optax.Updates
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(pure_step, donate_argnums=(0, 1)).lower(params, state, grads).compile()

    def step() -> None:
        nonlocal params, state
        params, state = jax.block_until_ready(compiled(params, state, grads))

    return Figures(median_seconds(step), report.peak_bytes(compiled))


def in_pytorch(shapes: Shapes) -> Figures:
    """The figures of `torch.optim.Muon`. It reports its memory only on a GPU."""
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        raise ImportError("PyTorch cannot use this device")
    params = [torch.zeros(shape[::-1], device=device) for shape in shapes.values()]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = torch.optim.Muon(params, RATE, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    if device == "cpu":
        return Figures(median_seconds(optimizer.step), None)

    def step() -> None:
        optimizer.step()
        torch.cuda.synchronize()

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return Figures(median_seconds(step), torch.cuda.max_memory_allocated())


MUON = ot.muon(RATE, matrices=HIDDEN)
ZOLOTAREV = ot.muon(RATE, matrices=HIDDEN, coefficients=ot.zolotarev(1))
OPTAX_CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
OPTIMIZERS: dict[str, Callable[[Shapes], Figures]] = {
    "muon": partial(in_jax, MUON),
    "muon, zolotarev(1)": partial(in_jax, ZOLOTAREV),
    "Optax's Muon": partial(in_jax, optax.contrib.muon(RATE, consistent_rms=0.2)),
    "PyTorch's Muon": in_pytorch,
    "guarded adamw": partial(in_jax, ot.guarded(ot.adamw(RATE), max_norm=1.0)),
    "Optax's guarded AdamW": partial(in_jax, optax.apply_if_finite(OPTAX_CLIPPED, 100)),
}


def workload(width: int) -> Workload:
    """On an accelerator, a narrow model gets more layers, so that it has work to share."""
    if jax.default_backend() == "cpu":
        return Workload(layers=1, width=width)
    return Workload(layers=max(8192 // width, 1), width=width)


def measure(widths: Sequence[int] | None = None) -> Iterator[report.Record]:
    """A record for each width and optimizer. One that cannot run here gives the reason."""
    if widths is None:
        widths = CPU_WIDTHS if jax.default_backend() == "cpu" else ACCELERATOR_WIDTHS
    for width in widths:
        model = workload(width)
        for name, run in OPTIMIZERS.items():
            record = {"width": width, "layers": model.layers, "optimizer": name}
            try:
                seconds, peak = run(model.shapes())
            except (ImportError, RuntimeError) as error:  # RuntimeError: the memory ran out.
                yield record | {"not run": str(error).splitlines()[0][:60]}
            else:
                yield record | {"step ms": 1e3 * seconds, "peak GB": peak and peak / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", help="by default, 512 to 8192")
    parser.add_argument("--json", type=Path, default=Path("speed.json"))
    args = parser.parse_args()
    # JAX would take three quarters of the card at once, and leave PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    records = []
    for record in measure(args.widths):
        print(*record.values(), flush=True)
        records.append(record)
    report.show(f"One step on {report.machine()['device']}", records)
    report.save(args.json, {"steps": records})


if __name__ == "__main__":
    main()
