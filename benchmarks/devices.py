"""Muon's step on several devices, beside one device and beside Optax.

On a CPU the devices are simulated and share the cores, so the figure to read is the total CPU time.
`difference` is from the same optimizer's first step on one device.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optim_transforms as ot
from benchmarks import report, workloads
from benchmarks.runners import alternate, jax_runner
from benchmarks.workloads import HIDDEN


def _layouts() -> dict[str, Any]:
    count = jax.device_count()
    layouts = {"one device": jax.devices()[0]}
    for kind in (AxisType.Auto, AxisType.Explicit):
        line = jax.make_mesh((count,), ("x",), axis_types=(kind,))
        layouts[f"replicated, {kind.name}"] = NamedSharding(line, PartitionSpec())
        layouts[f"by rows, {kind.name}"] = NamedSharding(line, PartitionSpec("x"))
        if count % 2 == 0:
            grid = jax.make_mesh((count // 2, 2), ("x", "y"), axis_types=(kind, kind))
            layouts[f"two axes, {kind.name}"] = NamedSharding(grid, PartitionSpec("x", "y"))
    return layouts


def measure(tx: Any, rounds: int) -> list[Any]:
    """A record for each layout."""
    grads = workloads.SHARDED.random(0)
    runners = {}
    refused = []
    for layout, sharding in _layouts().items():
        try:
            runners[layout] = jax_runner(tx, grads, partial(jax.device_put, device=sharding))
        except Exception as error:
            refused.append({"layout": layout, "step ms": type(error).__name__})
    firsts = []
    for runner in runners.values():
        runner.step()
        firsts.append(np.concatenate([runner.read(name).ravel() for name in grads]))
    steps = [runner.step for runner in runners.values()]
    wall = alternate(steps, rounds)
    cpu = alternate(steps, rounds, time.process_time)
    return [
        {
            "layout": layout,
            "step ms": 1e3 * float(np.median(wall[:, column])),
            "CPU ms": 1e3 * float(np.median(cpu[:, column])),
            "CPU over one device": float(np.median(cpu[:, column] / cpu[:, 0])),
            "collectives": runner.collectives,
            "difference": float(
                np.linalg.norm(firsts[column] - firsts[0]) / np.linalg.norm(firsts[0])
            ),
        }
        for column, (layout, runner) in enumerate(runners.items())
    ] + refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", type=int, default=8, help="the number of devices on a CPU")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, default=Path("devices.json"))
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.simulate)

    results = {}
    for name, tx in {
        "muon": ot.muon(1e-3, matrices=HIDDEN),
        "optax.contrib.muon": optax.contrib.muon(1e-3),
    }.items():
        results[name] = measure(tx, args.rounds)
        report.show(name, results[name])
    report.save(args.json, results)


if __name__ == "__main__":
    main()
