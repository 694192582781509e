"""Compiles steps with the real compilers for an H100 or a TPU v5e, with no device. Nothing is run.

Each compiler needs Python 3.13 and an environment of its own, with Optax:

    h100: pip install jax==0.12.1 jaxlib==0.12.1 jax-cuda12-plugin==0.12.1 \\
              jax-cuda12-pjrt==0.12.1 nvidia-cuda-nvcc-cu12
    tpu:  pip install "jax[tpu]==0.12.2"

Run one TPU process at a time, since it takes a lock file. Nothing is autotuned, so a real device
may differ. `gathered` is the largest result of an all-gather, over the size of the largest leaf.
"""

import argparse
import importlib.util
import os
from pathlib import Path
from typing import Any

# Without these, importing JAX makes libtpu look for a cloud's metadata server.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-8",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_LOG_DIR="disabled",
)

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import AxisType

import optim_transforms as ot
from benchmarks import report
from benchmarks.layouts import LAYOUTS, Model, compile_step, only_on, optax_muon
from benchmarks.workloads import HIDDEN

PACKAGES = {"h100": "jax_cuda12_plugin", "tpu": "libtpu"}
H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 85000000000
}"""
# Both have 0.8B values. The TPU's compiler is slow, so they are smaller than in benchmarks.memory.
DENSE = Model(layers=16, width=2048, keys=2048, hidden=5632)
EXPERTS = Model(layers=1, width=1024, keys=0, hidden=4096, experts=64)
ROWS = {
    "muon": (ot.muon(1e-3, matrices=HIDDEN), optax_muon(1e-3)),
    "zolotarev": (
        ot.muon(1e-3, matrices=HIDDEN, coefficients=ot.zolotarev()),
        optax_muon(1e-3),
    ),
    "adamw": (ot.adamw(1e-3), optax.adamw(1e-3)),
}


def devices(target: str) -> list[Any]:
    """Eight devices of that kind, which can be compiled for and cannot run."""
    if target == "tpu":
        return topologies.get_topology_desc("v5e:2x4", "tpu").devices
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology="1x1x8"
    ).devices


def _record(steps: dict[str, Any], params: dict[str, Any], **extra: Any) -> dict[str, Any]:
    record = {}
    largest = max(leaf.size for leaf in params.values())
    for prefix, tx in steps.items():
        compiled = compile_step(tx, params, **extra)
        record[f"{prefix}GB"] = round(compiled.temporary_bytes / 1e9, 2)
        record[f"{prefix}collectives"] = compiled.collectives
        record[f"{prefix}gathered"] = round(compiled.largest_gather / largest, 2)
        record[f"{prefix}compile s"] = round(compiled.seconds, 1)
    return record


def first_order(optimizer: str, layout_name: str, devices: list[Any]) -> dict[str, Any]:
    """Ours beside Optax's, on one layout."""
    layout = LAYOUTS[layout_name]
    ours, theirs = ROWS[optimizer]
    params = layout.params(EXPERTS if layout.kind == "experts" else DENSE, devices, AxisType.Auto)
    return _record({"": ours, "Optax ": theirs}, params)


def natural_gradient(devices: list[Any]) -> dict[str, Any]:
    """A network of 0.8M parameters with batches of 512, by conjugate gradients. Optax has none."""

    def model(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return jnp.tanh(x @ params["hidden"]) @ params["head"]

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "float32", sharding=only_on(devices[0]))

    tx = ot.natural_gradient(1.0, model, "categorical", solver="cg")
    params = {"hidden": array(784, 1024), "head": array(1024, 10)}
    return _record({"": tx}, params, batch=array(512, 784))


def main() -> None:
    installed = [name for name, package in PACKAGES.items() if importlib.util.find_spec(package)]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--json", type=Path, default=Path("accelerators.json"))
    args = parser.parse_args()
    if not installed:
        parser.error("neither compiler is installed. --help says how to get them.")

    results = {}
    for target in installed:
        available = devices(target)
        records = []
        cases = [("muon", layout) for layout in args.layouts]
        cases += [(name, "stacked, on the layer axis") for name in ("zolotarev", "adamw")]
        for name, layout in cases:
            records.append({"step": f"{name}: {layout}"} | first_order(name, layout, available))
            report.save(args.json, results | {target: records})
        results[target] = [*records, {"step": "natural_gradient"} | natural_gradient(available)]
        report.show(f"{target}: compiled, and not run", results[target])
    report.save(args.json, results)


if __name__ == "__main__":
    main()
