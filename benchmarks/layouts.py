"""Large models, as shapes on a mesh, and what compiling a step for them reports."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from benchmarks.runners import count_collectives


def only_on(device: Any) -> Any:
    """The sharding for one device and no mesh. The first CPU is the default, and needs none."""
    return None if device.platform == "cpu" else jax.sharding.make_single_device_sharding(device)


class Model(NamedTuple):
    """The matrices of a Llama, or with `experts` the MLPs of that many experts in each layer."""

    layers: int
    width: int
    keys: int
    hidden: int
    experts: int = 0

    def matrices(self) -> dict[str, tuple[int, ...]]:
        d = self.width
        each = (self.experts,) * bool(self.experts)
        wide = (*each, d, self.hidden)
        tall = (*each, self.hidden, d)
        mlp = {"gate": wide, "up": wide, "down": tall}
        attention = {"q": (d, d), "k": (d, self.keys), "v": (d, self.keys), "o": (d, d)}
        return mlp if self.experts else attention | mlp


LLAMA_8B = Model(layers=32, width=4096, keys=1024, hidden=14336)
EXPERTS_3B = Model(layers=4, width=1024, keys=0, hidden=4096, experts=64)


class Layout(NamedTuple):
    """A model's place on a mesh with the axes x and y.

    `spec` is that of a leaf that widens. With `opposite`, `o` and `down` swap its last two axes, as
    tensor parallelism does.
    """

    kind: str
    grid: tuple[int, ...]
    spec: tuple[str | None, ...] = ()
    opposite: bool = False

    def params(self, model: Model, devices: Sequence[Any], axis_type: AxisType) -> dict[str, Any]:
        grid = np.reshape(devices[: math.prod(self.grid)], self.grid)
        mesh = Mesh(grid, ("x", "y")[: grid.ndim], axis_types=(axis_type,) * grid.ndim)

        def leaf(name: str, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            spec = self.spec
            if self.opposite and name in ("o", "down"):
                spec = (*spec[:-2], spec[-1], spec[-2])
            place = NamedSharding(mesh, PartitionSpec(*spec))
            place = place if grid.size > 1 else only_on(devices[0])
            return jax.ShapeDtypeStruct(shape, "float32", sharding=place)

        shapes = model.matrices().items()
        if self.kind == "stacked":
            return {name: leaf(name, (model.layers, *shape)) for name, shape in shapes}
        return {f"{i}.{n}": leaf(n, shape) for i in range(model.layers) for n, shape in shapes}


LAYOUTS = {
    "separate layers, one device": Layout("separate", (1,)),
    "stacked layers, one device": Layout("stacked", (1,)),
    "stacked, on the layer axis": Layout("stacked", (8,), ("x",)),
    "experts, on the expert axis": Layout("experts", (8,), ("x",)),
    "experts, tensor parallel": Layout("experts", (4, 2), ("x", None, "y"), opposite=True),
    "separate layers, replicated": Layout("separate", (8,)),
    "stacked, replicated": Layout("stacked", (8,)),
    "separate layers, by rows": Layout("separate", (8,), ("x",)),
    "stacked, by rows": Layout("stacked", (8,), (None, "x")),
    "separate, on two axes": Layout("separate", (4, 2), ("x", "y"), opposite=True),
    "stacked, on two axes": Layout("stacked", (4, 2), (None, "x", "y"), opposite=True),
}


class Compiled(NamedTuple):
    """What one device needs for a step."""

    temporary_bytes: int
    collectives: int
    largest_gather: int
    seconds: float


def optax_muon(rate: float) -> Any:
    """Optax's Muon, told that any leading axes are a batch."""

    def axes(params: Any) -> Any:
        numbers = optax.contrib.MuonDimensionNumbers
        return jax.tree.map(lambda p: numbers(p.ndim - 2, p.ndim - 1), params)

    return optax.contrib.muon(rate, muon_weight_dimension_numbers=axes)


def compile_step(tx: Any, params: dict[str, Any], **extra: Any) -> Compiled:
    """Compiles a donated `update` and `apply_updates`. Nothing is allocated."""
    some = next(iter(params.values())).sharding
    whole = NamedSharding(some.mesh, PartitionSpec()) if isinstance(some, NamedSharding) else some

    def placed(path: Any, buffer: Any) -> jax.ShapeDtypeStruct:
        param = params.get(getattr(path[-1], "key", None))
        place = whole
        if param is not None and isinstance(some, NamedSharding):
            pairs = zip(param.sharding.spec, buffer.shape, strict=False)
            place = NamedSharding(
                some.mesh, PartitionSpec(*(a if n > 1 else None for a, n in pairs))
            )
        return jax.ShapeDtypeStruct(buffer.shape, buffer.dtype, sharding=place)

    def step(params: Any, state: Any, grads: Any, extra: Any) -> Any:
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = jax.tree.map_with_path(placed, jax.eval_shape(tx.init, params))
    places = jax.tree.map(lambda leaf: leaf.sharding, (params, state)) if some else None
    start = time.perf_counter()
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=places)
    compiled = jitted.lower(params, state, params, extra).compile()
    seconds = time.perf_counter() - start
    text = compiled.as_text()
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return Compiled(temporary, count_collectives(text), _largest_gather(text), seconds)


def _largest_gather(text: str) -> int:
    """The most values in the result of one all-gather."""
    results = re.findall(r"= (.*?) all-gather(?:-start)?\(", text)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)
