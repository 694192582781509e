"""The trees of parameters that the benchmarks step."""

from typing import NamedTuple

import numpy as np

import optim_transforms as ot

Arrays = dict[str, np.ndarray]

# The table for a tree that has nothing but hidden matrices.
HIDDEN = {"*": ot.Matrix((-2,), (-1,))}


class Workload(NamedTuple):
    """Transformer layers of one width, with or without norms and an embedding."""

    layers: int
    width: int
    whole_model: bool = False

    def shapes(self) -> dict[str, tuple[int, ...]]:
        d = self.width
        layer = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
        if self.whole_model:
            layer |= {"attention_norm": (d,), "mlp_norm": (d,)}
        shapes = {f"{i}.{name}": s for i in range(self.layers) for name, s in layer.items()}
        return shapes | ({"embedding": (8192, d)} if self.whole_model else {})

    def random(self, seed: int) -> Arrays:
        rng = np.random.default_rng(seed)
        return {name: rng.standard_normal(s, np.float32) for name, s in self.shapes().items()}

    def times(self, scale: int) -> "Workload":
        """This workload with `scale` times the layers."""
        return self._replace(layers=scale * self.layers)


MATRICES = Workload(layers=6, width=512)
MODEL = Workload(layers=8, width=512, whole_model=True)
DEEP = Workload(layers=48, width=64)
SHARDED = Workload(layers=8, width=256)
