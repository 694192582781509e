"""The memory of a whole training step, gradient included, beside Optax's. Nothing is run.

Each figure is the most that a donated step holds, over the bytes of the parameters. The floor is 3
for AdamW and 2 for Muon. Clipping adds 1, and so does a sum of gradients. The activations are
small, so that they hide nothing.

It compiles for a CPU, and for an H100 if that compiler is installed. `python -m
benchmarks.accelerators --help` says how to get it.
"""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import accelerators  # isort: skip  # It sets JAX's platforms.

import jax
import jax.numpy as jnp
import optax

import optim_transforms as ot
from benchmarks import report
from benchmarks.layouts import only_on

RATE = 1e-3
TOKENS = 8


class Model(NamedTuple):
    """The shapes of the parameters, and a loss of them and of `width` features for each token."""

    shapes: Any
    width: int
    loss: Callable[[Any, jax.Array], jax.Array]


def matrices(count: int, width: int = 4096) -> Model:
    """Square layers in a Python loop."""

    def loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
        for weight in params:
            x = jnp.tanh(x @ weight)
        return jnp.mean(x**2)

    return Model([jax.ShapeDtypeStruct((width, width), jnp.float32)] * count, width, loss)


def transformer(*, scanned: bool, layers: int = 8, width: int = 2048) -> Model:
    """Layers of attention and an MLP, in a Python loop or stacked for `scan`."""
    sides = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    sides |= {"up": (width, 4 * width), "down": (4 * width, width), "gain": (width,)}
    stack = (layers,) if scanned else ()
    layer = {name: jax.ShapeDtypeStruct((*stack, *s), jnp.float32) for name, s in sides.items()}

    def block(x: jax.Array, layer: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        h = layer["gain"] * jax.nn.standardize(x)
        scores = jax.nn.softmax((h @ layer["query"]) @ (h @ layer["key"]).T)
        x += scores @ (h @ layer["value"]) @ layer["out"]
        return x + jax.nn.gelu(x @ layer["up"]) @ layer["down"], None

    def loss(params: Any, x: jax.Array) -> jax.Array:
        if scanned:
            return jnp.mean(jax.lax.scan(block, x, params)[0] ** 2)
        for each in params:
            x, _ = block(x, each)
        return jnp.mean(x**2)

    return Model(layer if scanned else [layer] * layers, width, loss)


MODELS = {
    "24 matrices": matrices(24),
    "48 matrices": matrices(48),
    "separate layers": transformer(scanned=False),
    "scanned layers": transformer(scanned=True),
}


def optimizers(model: Model) -> dict[str, tuple[Any, Any]]:
    """Ours and Optax's, for each row. Optax's is only clipped where ours is guarded."""
    ranks = ot.find_matrices(model.shapes, {"*": None})
    table = {name: None if name.endswith("gain") else ot.Matrix((-2,), (-1,)) for name in ranks}

    def axes(path: Any, _: Any) -> Any:
        is_gain = jax.tree_util.keystr(path, simple=True).endswith("gain")
        return None if is_gain else optax.contrib.MuonDimensionNumbers(-2, -1)

    numbers = jax.tree.map_with_path(axes, model.shapes)
    adamw = ot.adamw(RATE)
    muon = ot.muon(RATE, matrices=table)
    their_muon = optax.contrib.muon(RATE, muon_weight_dimension_numbers=numbers)
    clip = optax.clip_by_global_norm(1.0)
    clipped_adamw = optax.chain(clip, optax.adamw(RATE))
    return {
        "AdamW": (adamw, optax.adamw(RATE)),
        "guarded AdamW": (ot.guarded(adamw, max_norm=1.0), clipped_adamw),
        "guarded AdamW, with metrics": (ot.guarded(ot.monitored(adamw), max_norm=1.0), None),
        "Muon": (muon, their_muon),
        "guarded Muon": (ot.guarded(muon, max_norm=1.0), optax.chain(clip, their_muon)),
        "accumulated Muon": (ot.accumulate(muon, 4), optax.MultiSteps(their_muon, 4)),
    }


def copies(tx: Any, model: Model, device: Any) -> float:
    """The memory of one step, over that of the parameters."""

    def step(params: Any, state: Any, x: jax.Array) -> Any:
        updates, state = tx.update(jax.grad(model.loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    batch = jax.ShapeDtypeStruct((TOKENS, model.width), jnp.float32)
    arguments = model.shapes, jax.eval_shape(tx.init, model.shapes), batch
    arguments = jax.tree.map(lambda x: x.update(sharding=only_on(device)), arguments)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model.shapes))
    return round(report.peak_bytes(compiled) / size, 2)


def main() -> None:
    targets = {"CPU": lambda: jax.devices("cpu")[0]}
    if importlib.util.find_spec(accelerators.PACKAGES["h100"]):
        targets["H100"] = lambda: accelerators.devices("h100")[0]
    rows = list(optimizers(MODELS["24 matrices"]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--targets", nargs="+", choices=targets, default=list(targets))
    parser.add_argument("--json", type=Path, default=Path("whole_step.json"))
    args = parser.parse_args()

    results = {}
    for name in args.models:
        model = MODELS[name]
        results[name] = []
        for row in args.rows:
            ours, theirs = optimizers(model)[row]
            record: report.Record = {"step": row}
            for target in args.targets:
                record[target] = copies(ours, model, targets[target]())
                record[f"Optax, {target}"] = theirs and copies(theirs, model, targets[target]())
            results[name].append(record)
        report.show(name, results[name])
        report.save(args.json, results)


if __name__ == "__main__":
    main()
