"""Times Muon and a guarded AdamW on this machine's device, beside Optax's and PyTorch's.

Each size is a stack of transformer layers of that width. A step is a jitted `update` and
`apply_updates` with donation, or PyTorch's `step`. The peak counts the parameters, the gradients,
the state and the temporaries: as compiled in JAX, and as allocated in PyTorch. PyTorch's rows need
a PyTorch that can use JAX's device. A step that is too slow for the time left is not timed.
"""

import argparse
import contextlib
import gc
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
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
WIDTHS = (512, 1024, 2048, 4096, 8192)
# This leaves over a minute of the eight for the imports and for a last compilation.
MINUTES = 6.5
# A step is repeated this often and for this long, unless that has taken too long.
LEAST_CALLS = 4
LEAST_SECONDS = 0.5
MOST_SECONDS = 20
# An accelerator raises an error when its memory runs out, but a host may end the process.
MOST_HOST_BYTES = 8e9


class Figures(NamedTuple):
    """The median time of a step, and the most memory that it holds."""

    seconds: float | None
    peak_bytes: int | None


def median_seconds(
    step: Callable[[], object], around_first: AbstractContextManager[object] | None = None
) -> float:
    """The median time of `step`. The first call warms up, unless there is time for no other."""

    def timed() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    with around_first or contextlib.nullcontext():
        seconds = [timed()]
    while len(seconds) < LEAST_CALLS or sum(seconds[1:]) < LEAST_SECONDS:
        if sum(seconds) > MOST_SECONDS:
            break
        seconds.append(timed())
    return float(np.median(seconds[1:] or seconds))


def in_jax(tx: optax.GradientTransformation, shapes: Shapes, is_timed: bool) -> Figures:
    """The figures of a transformation. Its memory is known without a run."""

    def start() -> tuple[optax.Params, optax.OptState, optax.Updates]:
        keys = dict(zip(shapes, jax.random.split(jax.random.key(0), len(shapes)), strict=True))
        grads = {name: jax.random.normal(keys[name], shape) for name, shape in shapes.items()}
        params = jax.tree.map(jnp.zeros_like, grads)
        return params, tx.init(params), grads

    def pure_step(
        params: optax.Params, state: optax.OptState, grads: optax.Updates
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(pure_step, donate_argnums=(0, 1)).lower(*jax.eval_shape(start)).compile()
    peak = report.peak_bytes(compiled)
    if not is_timed or (jax.default_backend() == "cpu" and peak > MOST_HOST_BYTES):
        return Figures(seconds=None, peak_bytes=peak)
    params, state, grads = jax.block_until_ready(start())

    def step() -> None:
        nonlocal params, state
        params, state = jax.block_until_ready(compiled(params, state, grads))

    return Figures(seconds=median_seconds(step), peak_bytes=peak)


def in_pytorch(shapes: Shapes, is_timed: bool) -> Figures:
    """The figures of `torch.optim.Muon`."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Its profiler would log each start and stop.
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        raise ImportError("PyTorch cannot use this device")
    if not hasattr(torch.optim, "Muon"):
        raise ImportError("this PyTorch has no Muon")
    if not is_timed:
        return Figures(seconds=None, peak_bytes=None)
    params = [torch.zeros(shape[::-1], device=device) for shape in shapes.values()]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = torch.optim.Muon(params, RATE, weight_decay=0, adjust_lr_fn="match_rms_adamw")

    if device == "cpu":
        profile = torch.profiler.profile(profile_memory=True)
        seconds = median_seconds(optimizer.step, around_first=profile)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns())
        allocated = itertools.accumulate(x.nbytes() for x in events if x.name() == "[memory]")
        return Figures(seconds, 2 * sum(param.nbytes for param in params) + max(allocated))

    def step() -> None:
        optimizer.step()
        torch.cuda.synchronize()

    torch.cuda.reset_peak_memory_stats()
    return Figures(median_seconds(step), torch.cuda.max_memory_allocated())


def release_pytorchs_memory() -> None:
    """PyTorch keeps what it has freed, where JAX cannot use it."""
    if "torch" in sys.modules:
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()


MUON = ot.muon(RATE, matrices=HIDDEN)
ZOLOTAREV = ot.muon(RATE, matrices=HIDDEN, coefficients=ot.zolotarev(1))
OPTAX_CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
OPTIMIZERS: dict[str, Callable[[Shapes, bool], Figures]] = {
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


def measure(widths: Sequence[int] = WIDTHS, minutes: float = MINUTES) -> Iterator[report.Record]:
    """A record for each width and optimizer, with the reason for any figure that it lacks."""
    deadline = time.monotonic() + 60 * minutes
    # No step grows faster than the matrix products, so the last width bounds the next.
    seconds_per_work = dict.fromkeys(OPTIMIZERS, 0.0)
    for width, (name, run) in itertools.product(sorted(widths), OPTIMIZERS.items()):
        model = workload(width)
        work = model.layers * width**3
        record = {"width": width, "layers": model.layers, "optimizer": name}
        left = deadline - time.monotonic()
        if left <= 0:
            yield record | {"lacks": "the time is up"}
            continue
        expected = seconds_per_work[name] * work
        # Half of the time is kept for the rows to come, and for a wrong guess.
        is_timed = min(LEAST_CALLS * expected, MOST_SECONDS + expected) < left / 2
        release_pytorchs_memory()
        try:
            seconds, peak = run(model.shapes(), is_timed)
        except (ImportError, RuntimeError) as error:  # RuntimeError: the memory ran out.
            yield record | {"lacks": str(error).splitlines()[0][:60]}
            continue
        record["peak GB"] = peak and peak / 1e9
        if seconds is None:
            yield record | {"lacks": "too large to time here"}
        else:
            seconds_per_work[name] = seconds / work
            yield record | {"step ms": 1e3 * seconds}


def show(records: Sequence[report.Record]) -> None:
    """Prints a table of times and one of peaks, and why any cell is empty."""
    for figure in ("step ms", "peak GB"):
        rows = {name: {"width × layers": name} for name in OPTIMIZERS}
        for record in records:
            rows[record["optimizer"]][f"{record['width']} × {record['layers']}"] = record.get(
                figure
            )
        report.show(f"{figure} on {report.machine()['device']}", list(rows.values()))
    print()
    for record in records:
        if "lacks" in record:
            print(f"{record['optimizer']} at {record['width']}: {record['lacks']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the time to spend")
    parser.add_argument("--json", type=Path, default=Path("speed.json"))
    args = parser.parse_args()
    # JAX would take three quarters of the card at once, and leave PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    records = []
    for record in measure(args.widths, args.minutes):
        print(record, flush=True)
        records.append(record)
    show(records)
    report.save(args.json, {"steps": records})


if __name__ == "__main__":
    main()
