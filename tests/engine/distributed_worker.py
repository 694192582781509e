"""Trains on a mesh of four devices as one of several processes, and saves the parameters."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optim_transforms as ot


def main(address, processes, index, path):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 // processes)
    if processes > 1:
        jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    rng, rows = np.random.default_rng(0), NamedSharding(mesh, PartitionSpec("x"))

    def sharded(*shape):
        values = rng.standard_normal(shape, np.float32) / 4
        return jax.make_array_from_callback(shape, rows, lambda part: values[part])

    params = {"layers": [sharded(16, 16) for _ in range(5)], "bias": sharded(16)}
    x, y, tx = (
        sharded(32, 16),
        sharded(32, 16),
        ot.muon(0.02, weight_decay=0.1, matrices=ot.find_matrices(params)),
    )

    def loss(params, x, y):
        for layer in params["layers"]:
            x = jnp.tanh(x @ layer)
        return jnp.mean((x + params["bias"] - y) ** 2)

    @jax.jit
    def step(params, state, x, y):
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = tx.init(params), []
    for _ in range(10):
        params, state, value = step(params, state, x, y)
        losses.append(float(value))
    layers = multihost_utils.process_allgather(params["layers"], tiled=True)
    np.savez(path, layers=layers, losses=losses)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
