"""A small byte-level transformer in plain JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core.types import DType, PyTree

BYTES = 256
CONTEXT = 32
WIDTH = 96
HEAD_SIZE = 32
LAYERS = 2


def init(seed: int, width: int = WIDTH, layers: int = LAYERS) -> PyTree:
    """Random parameters. Their names are all that Muon needs to find the hidden matrices."""
    rng = np.random.default_rng(seed)

    def normal(rows: int, columns: int, scale: float) -> np.ndarray:
        return scale * rng.standard_normal((rows, columns), np.float32)

    def dense(inputs: int, outputs: int) -> np.ndarray:
        return normal(inputs, outputs, 0.5 * inputs**-0.5)

    def layer() -> PyTree:
        return {
            "attention_norm": np.ones(width, np.float32),
            **{name: dense(width, width) for name in ("query", "key", "value", "out")},
            "mlp_norm": np.ones(width, np.float32),
            "up": dense(width, 4 * width),
            "down": dense(4 * width, width),
        }

    params = {
        "embedding": normal(BYTES, width, 0.1),
        "pos_embedding": normal(CONTEXT, width, 0.1),
        "layers": [layer() for _ in range(layers)],
        "final_norm": np.ones(width, np.float32),
        "head": dense(width, BYTES),
    }
    return jax.tree.map(jnp.array, params)


def loss(params: PyTree, windows: jax.Array, dtype: DType = jnp.float32) -> jax.Array:
    """The cross-entropy of each next byte, in nats. The layers compute in `dtype`."""
    params = optax.tree.cast(params, dtype)
    x = params["embedding"][windows[:, :-1]] + params["pos_embedding"][None]
    x = x.reshape(-1, x.shape[-1])
    for layer in params["layers"]:
        x += _attend(layer, _norm(x, layer["attention_norm"]))
        x += jax.nn.relu(_norm(x, layer["mlp_norm"]) @ layer["up"]) @ layer["down"]
    logits = (_norm(x, params["final_norm"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:].ravel()).mean()


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return unit.astype(x.dtype) * gain[None]


def _attend(layer: PyTree, x: jax.Array) -> jax.Array:
    size = math.gcd(x.shape[-1], HEAD_SIZE)  # a narrow model has smaller heads
    query, key, value = (
        (x @ layer[name]).reshape(-1, CONTEXT, x.shape[-1] // size, size).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = query @ key.mT * size**-0.5
    is_past = jnp.tri(CONTEXT, dtype=bool)[None, None]
    weights = jax.nn.softmax(jnp.where(is_past, scores, -jnp.inf))
    return (weights @ value).swapaxes(1, 2).reshape(x.shape) @ layer["out"]
