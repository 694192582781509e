"""Runs of 0.3.0 on a model that is now read differently.

Run as a module with 0.3.0 on the path, it records those that have no fixture yet.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import optim_transforms as ot

FOLDER = Path(__file__).parents[2] / "fixtures" / "traced"
TOKENS = np.arange(12) % 5
SHAPES = {
    "table": (5, 4),
    "block": {"fused": (6, 4), "down": (3, 4), "summed": (2, 4, 4), "gain": (4,)},
    "experts": {"wi": (2, 4, 3), "wo": (2, 3, 4)},
}
OPTIMIZERS = {
    "muon": lambda matrices: ot.muon(0.02, weight_decay=0.1, matrices=matrices),
    "soap": lambda matrices: ot.guarded(ot.soap(0.02, matrices=matrices)),
}


def init():
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda shape: jnp.float32(rng.normal(0, 0.5, shape)),
        SHAPES,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def loss(params, inputs):
    block, experts = params["block"], params["experts"]
    x = inputs @ params["table"]
    gate, up = jnp.split((x * block["gain"][None]) @ block["fused"].T, 2, 1)
    x += (jax.nn.silu(gate) * up) @ block["down"]
    x += jnp.tanh(x @ block["summed"].sum(0))
    hidden = jnp.tanh(jnp.einsum("td,edh->teh", x, experts["wi"]))
    x += jnp.einsum("teh,ehd->ted", hidden, experts["wo"]).mean(1)
    return optax.softmax_cross_entropy(x @ params["table"].T, jnp.roll(inputs, 1, 0)).mean()


def trace():
    return ot.trace_matrices(loss, init(), jax.nn.one_hot(TOKENS, 5))


def train(tx, params, state):
    def step(carry, _):
        params, state = carry
        grads = jax.grad(loss)(params, jax.nn.one_hot(TOKENS, 5))
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, state), length=3)[0]


def record(name):
    table = trace()
    tx = OPTIMIZERS[name](table)
    params, state = train(tx, init(), tx.init(init()))
    run = {"params": params, "state": state, "later": train(tx, params, state)[0]}
    run["table"] = json.dumps(table, default=vars)
    (FOLDER / f"{name}.msgpack").write_bytes(serialization.to_bytes(run))


if __name__ == "__main__":
    for name in OPTIMIZERS:
        if not (FOLDER / f"{name}.msgpack").exists():
            record(name)
