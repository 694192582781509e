"""The temporaries of a Muon step for models of billions of parameters, from shapes alone.

Each step is compiled for simulated CPU devices and never run. `share` is of Optax's temporaries on
Auto axes, since Optax refuses sharded matrices on Explicit ones.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AxisType

import optim_transforms as ot
from benchmarks import report
from benchmarks.layouts import EXPERTS_3B, LAYOUTS, LLAMA_8B, compile_step, optax_muon
from benchmarks.workloads import HIDDEN

OPTIMIZERS = {
    "muon": ot.muon,
    "zolotarev": partial(ot.muon, coefficients=ot.zolotarev()),
    "adamuon": ot.adamuon,
    "normuon": ot.normuon,
}


def measure(layout_name: str, optimizers: list[str], explicit: bool) -> list[Any]:
    """A record for each type of axis."""
    layout = LAYOUTS[layout_name]
    model = EXPERTS_3B if layout.kind == "experts" else LLAMA_8B
    peer = compile_step(optax_muon(1e-3), layout.params(model, jax.devices(), AxisType.Auto))
    records = []
    for kind in [AxisType.Auto, *[AxisType.Explicit] * (explicit and layout.grid != (1,))]:
        record = {"layout": layout_name, "axes": kind.name, "Optax GB": peer.temporary_bytes / 1e9}
        for name in optimizers:
            tx = OPTIMIZERS[name](1e-3, matrices=HIDDEN)
            ours = compile_step(tx, layout.params(model, jax.devices(), kind))
            record[f"{name} share"] = round(ours.temporary_bytes / peer.temporary_bytes, 2)
        records.append(record)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--no-explicit", action="store_true", help="leave out Explicit axes")
    parser.add_argument("--json", type=Path, default=Path("memory.json"))
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    # Nothing is run, and this spares only the optimization of the machine code.
    jax.config.update("jax_disable_most_optimizations", True)

    records = []
    for layout in args.layouts:
        records += measure(layout, args.optimizers, not args.no_explicit)
        report.save(args.json, {"temporaries": records})
    report.show("Temporaries on each device", records)


if __name__ == "__main__":
    main()
