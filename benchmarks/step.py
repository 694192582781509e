"""The cost of one optimizer step, beside Optax, PyTorch and the machine's limits.

It runs unchanged on a CPU or a GPU. In each table the first row is the peer that `speed-up` refers
to. `error` is that of the first step against float64, for the worst of the first layer's matrices.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optim_transforms as ot
from benchmarks import report, workloads
from benchmarks.runners import Runner, alternate, jax_runner, torch_runner
from benchmarks.workloads import HIDDEN, Arrays, Workload
from tests import references

RATE = 1e-3
BF16 = jnp.bfloat16
# A step of more seconds is timed once. PyTorch's Muon takes minutes on a CPU without bfloat16.
TOO_SLOW = 60


class Entry(NamedTuple):
    """How to build a runner from gradients, and the float64 loop that it should follow."""

    build: Callable[[Arrays], Runner]
    reference: Callable[..., Any] | None


def _jax(tx: Any, reference: Callable[..., Any] | None) -> Entry:
    return Entry(partial(jax_runner, tx), reference)


def _half(tx: Any) -> Entry:
    """With bfloat16 parameters and gradients."""
    return Entry(partial(jax_runner, tx, place=partial(jnp.asarray, dtype=BF16)), None)


def _without_params(tx: Any) -> Any:
    return tx._replace(update=lambda grads, state, params: tx.update(grads, state))


def _rollfast(grads: Arrays) -> Runner:
    import rollfast

    return jax_runner(rollfast.adamw8(RATE, weight_decay=1e-4), grads)


def _suites() -> dict[str, tuple[Workload, int, dict[str, Entry]]]:
    """For each suite: its workload, the steps that make one timing, and its entries."""
    adamw = partial(references.adam, rate=RATE, weight_decay=1e-4)
    sgd = partial(references.sgd, rate=RATE, momentum=0.9)
    rmsprop = references.rmsprop
    muon = partial(references.muon, rate=RATE)
    optax_muon = optax.contrib.muon(RATE, consistent_rms=0.2)
    torch_muon = {"lr": RATE, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"}
    torch_adamw = {"lr": RATE, "weight_decay": 1e-4, "fused": True}
    muons = {
        "optax.contrib.muon": _jax(optax_muon, muon),
        "muon": _jax(ot.muon(RATE, matrices=HIDDEN), muon),
    }
    for poles in (2, 1):
        muons[f"muon, zolotarev({poles})"] = _jax(
            ot.muon(RATE, matrices=HIDDEN, coefficients=ot.zolotarev(poles)),
            partial(muon, table=references.zolotarev(poles)),
        )
    by_dtype = {
        f"muon, {name}": _jax(ot.muon(RATE, matrices=HIDDEN, matmul_dtype=name), muon)
        for name in ("float32", "float16", "bfloat16")
    }
    in_pytorch = {"torch.optim.Muon": Entry(partial(torch_runner, "Muon", torch_muon), muon)}
    return {
        "muon": (
            workloads.MATRICES,
            1,
            muons
            | {
                "adamuon": _jax(
                    ot.adamuon(RATE, matrices=HIDDEN), partial(references.adamuon, rate=RATE)
                ),
                "normuon": _jax(
                    ot.normuon(RATE, matrices=HIDDEN), partial(references.normuon, rate=RATE)
                ),
            }
            | in_pytorch,
        ),
        "matmul_dtype": (workloads.MATRICES, 1, in_pytorch | by_dtype),
        "deep": (workloads.DEEP, 8, muons),
        "adamw": (
            workloads.MODEL,
            4,
            {
                "optax.adamw": _jax(optax.adamw(RATE), adamw),
                "adamw": _jax(ot.adamw(RATE), adamw),
                "torch.optim.AdamW, fused": Entry(
                    partial(torch_runner, "AdamW", torch_adamw), adamw
                ),
            },
        ),
        "wrappers": (
            workloads.MODEL,
            4,
            {
                "adamw": _jax(inner := ot.adamw(RATE), adamw),
                "grouped, rates": _jax(ot.grouped(inner, rates={"0.*": 1.0, "*": 0.5}), adamw),
                "grouped, starts": _jax(ot.grouped(inner, starts={"[1-7].*": 1}), adamw),
                "grouped, max_norm": _jax(ot.grouped(inner, max_norm=1e3), adamw),
                "optax.clip_by_global_norm, adamw": _jax(
                    optax.chain(optax.clip_by_global_norm(1e3), inner), adamw
                ),
                "guarded, max_norm": _jax(ot.guarded(inner, max_norm=1e3), adamw),
                "optax.apply_if_finite, clip, adamw": _jax(
                    optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1e3), inner), 5),
                    adamw,
                ),
                "averaged": _jax(ot.averaged(inner, 0.99), adamw),
                "monitored": _jax(ot.monitored(inner), adamw),
                "monitored, per_leaf": _jax(ot.monitored(inner, per_leaf=True), adamw),
            },
        ),
        "bfloat16": (
            workloads.MODEL,
            4,
            {
                "optax.adamw, bfloat16 mu": _jax(optax.adamw(RATE, mu_dtype=BF16), adamw),
                "adamw, bfloat16 mu and nu": _jax(
                    ot.adamw(RATE, mu_dtype=BF16, nu_dtype=BF16), adamw
                ),
            },
        ),
        "rounding": (
            workloads.MODEL,
            4,
            {
                "adam, without rounding": _half(_without_params(ot.adam(RATE))),
                "adam": _half(ot.adam(RATE)),
                "compensated": _half(ot.compensated(ot.adam(RATE))),
            },
        ),
        "idle": (
            workloads.MATRICES,
            1,
            {
                "muon, hold_idle=False": _jax(
                    ot.muon(RATE, matrices=HIDDEN, hold_idle=False), muon
                ),
                "muon": _jax(ot.muon(RATE, matrices=HIDDEN), muon),
            },
        ),
        "int8": (
            workloads.MODEL,
            4,
            {
                "adamw": _jax(ot.adamw(RATE), adamw),
                "adamw, int8": _jax(ot.adamw(RATE, mu_dtype=jnp.int8, nu_dtype=jnp.int8), adamw),
                "rollfast.adamw8": Entry(_rollfast, adamw),
            },
        ),
        **{
            name: (
                workloads.MODEL,
                4,
                {
                    f"optax's {name}": _jax(getattr(module, name)(RATE), None),
                    name: _jax(getattr(ot, name)(RATE), None),
                },
            )
            for module, name in (
                *((optax, n) for n in ("lion", "lamb", "adafactor")),
                (optax.contrib, "schedule_free_adamw"),
            )
        },
        "soap": (
            Workload(layers=1, width=512),
            10,
            {
                "adamw": _jax(ot.adamw(RATE), adamw),
                "muon": _jax(ot.muon(RATE, matrices=HIDDEN), muon),
                "soap": _jax(ot.soap(RATE, matrices=HIDDEN), None),
                "soap, never refreshed": _jax(ot.soap(RATE, matrices=HIDDEN, every=10**9), None),
            },
        ),
        "sgd": (
            workloads.MODEL,
            4,
            {"optax.sgd": _jax(optax.sgd(RATE, 0.9), sgd), "sgd": _jax(ot.sgd(RATE, 0.9), sgd)},
        ),
        "rmsprop": (
            workloads.MODEL,
            4,
            {
                "optax.rmsprop": _jax(optax.rmsprop(RATE), partial(rmsprop, rate=RATE)),
                "rmsprop": _jax(ot.rmsprop(RATE), partial(rmsprop, rate=RATE)),
            },
        ),
        "accumulate": (
            workloads.MATRICES,
            8,
            {
                "optax.MultiSteps(muon, 8)": _jax(
                    optax.MultiSteps(ot.muon(RATE, matrices=HIDDEN), 8), muon
                ),
                "accumulate(muon, 8)": _jax(ot.accumulate(ot.muon(RATE, matrices=HIDDEN), 8), muon),
            },
        ),
    }


def _first_move(runner: Runner, entry: Entry, grads: Arrays) -> tuple[float | None, float]:
    """Steps until the parameters move. Returns that step's error and seconds."""
    names = [name for name in grads if name.startswith("0.") and grads[name].ndim == 2]
    while not runner.read(names[0]).any():
        start = time.perf_counter()
        runner.step()
        seconds = time.perf_counter() - start
    errors = []
    for name in names if entry.reference else ():
        g = grads[name].astype(np.float64)
        expected = next(entry.reference(np.zeros_like(g), lambda _, g=g: g))
        errors.append(np.linalg.norm(runner.read(name) - expected) / np.linalg.norm(expected))
    return float(max(errors)) if errors else None, seconds


def measure(workload: Workload, repeats: int, entries: dict[str, Entry], rounds: int) -> list[Any]:
    """A record for each entry."""
    grads = workload.random(0)
    runners = {}
    records = {}
    for name, entry in entries.items():
        jax.clear_caches()  # so that no entry's compile time gains from another's
        try:
            runners[name] = entry.build(grads)
        except ImportError:
            records[name] = {"optimizer": name, "step ms": "not installed"}
    errors = {}
    seconds = {}
    for name, runner in runners.items():
        errors[name], first = _first_move(runner, entries[name], grads)
        if first > TOO_SLOW:
            seconds[name] = np.array(first)
    quick = [name for name in runners if name not in seconds]
    steps = [lambda r=runners[name]: [r.step() for _ in range(repeats)] for name in quick]
    seconds |= dict(zip(quick, alternate(steps, rounds).T / repeats, strict=True))
    peer = seconds[next(iter(runners))]
    for name, runner in runners.items():
        temporary = runner.temporary_bytes
        records[name] = {
            "optimizer": name,
            "step ms": 1e3 * float(np.median(seconds[name])),
            "speed-up": float(np.median(peer / seconds[name])),
            "compile s": runner.compile_seconds,
            "state MB": runner.state_bytes / 1e6,
            "temporary MB": None if temporary is None else round(temporary / 1e6, 1),
            "error": errors[name],
        }
    return [records[name] for name in entries]


def limits(rounds: int) -> list[Any]:
    """The rates that bound elementwise steps and Muon."""
    held = [jnp.ones(2**26)]
    rewrite = jax.jit(lambda x: x + 1, donate_argnums=0)

    def copy() -> None:
        held[0] = rewrite(held[0]).block_until_ready()

    seconds = np.median(alternate([copy], rounds))
    records = [{"limit": "copy in place, GB/s read and written", "rate": 2 * 2**28 / seconds / 1e9}]
    side = 2048 if jax.default_backend() == "cpu" else 8192
    for dtype, precision in ((jnp.float32, "highest"), (BF16, "default")):
        x = jax.random.normal(jax.random.key(0), (side, side), dtype)
        product = jax.jit(
            partial(jnp.matmul, precision=precision, preferred_element_type="float32")
        )
        seconds = np.median(alternate([lambda f=product, x=x: f(x, x).block_until_ready()], rounds))
        name = f"{x.dtype} matrix product, GFLOP/s"
        records.append({"limit": name, "rate": 2 * side**3 / seconds / 1e9})
    return records


def main() -> None:
    # On a GPU, leave memory for PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    suites = _suites()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--scale", type=int, nargs="+", default=[1], help="times the layers, to 10")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--without", nargs="+", default=[], help="entries whose names hold these")
    parser.add_argument("--json", type=Path, default=Path("step.json"))
    args = parser.parse_args()

    results = {"limits": limits(args.rounds)}
    report.show(str(report.machine()), results["limits"])
    for suite in args.suites:
        workload, repeats, entries = suites[suite]
        entries = {n: e for n, e in entries.items() if not any(word in n for word in args.without)}
        for scale in args.scale:
            title = f"{suite}: {workload.times(scale).layers} layers of width {workload.width}"
            results[title] = measure(workload.times(scale), repeats, entries, args.rounds)
            report.show(title, results[title])
            report.save(args.json, results)


if __name__ == "__main__":
    main()
