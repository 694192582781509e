"""A saved state of each transformation, and the classes that states are made of.

Run as a module, it records those that have no fixture yet, and changes none.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from optim_transforms._core import states
from tests.catalog import BLOCKS, OPTIMIZERS, WRAPPERS
from tests.helpers import apply

FIXTURES = Path(__file__).parent / "fixtures"
STATE_CLASSES = FIXTURES / "state_classes.json"
# The contract's trees are too small to be quantized, so this row has a problem of its own.
INT8 = OPTIMIZERS["adamw"]._replace(fixed={"mu_dtype": jnp.int8, "nu_dtype": jnp.int8})
ROWS = OPTIMIZERS | BLOCKS | WRAPPERS | {"adamw-int8": INT8}


def state_classes():
    """The fields of each state class, under its module and name.

    A pickle holds the module and the name. A checkpoint of bare leaves, such as Equinox's, depends
    on the order of the fields.
    """
    classes = [value for value in vars(states).values() if hasattr(value, "_fields")]
    return {f"{kind.__module__}.{kind.__name__}": list(kind._fields) for kind in classes}


def problem(name):
    """Parameters and gradients that no random generator's change can alter."""
    rows, columns = (41, 100) if ROWS[name] is INT8 else (3, 4)
    values = np.sin(np.arange(1, rows * columns + 1, dtype=np.float32) ** 2)
    values = values.round(2).reshape(rows, columns)
    other = values.T if "matrices" in ROWS[name].traits else values[0]
    params = {"w": jnp.asarray(values), "v": jnp.asarray(other, jnp.bfloat16), "n": jnp.arange(2)}
    grads = {"w": jnp.asarray(values[::-1]), "v": params["v"], "n": None}
    return params, grads


def step(name, params, state):
    _, grads = problem(name)
    update = jax.jit(ROWS[name].build().update)
    return update(grads, state, params, batch=None)


def checkpoint(name):
    """The parameters and the state after three steps, and the update of the fourth."""
    params, _ = problem(name)
    state = ROWS[name].build().init(params)
    for _ in range(3):
        updates, state = step(name, params, state)
        if name not in BLOCKS:
            params = apply(params, updates)
    updates, _ = step(name, params, state)
    return {"params": params, "state": state, "updates": updates}


def record_new_classes():
    classes = state_classes() | json.loads(STATE_CLASSES.read_text())
    lines = [f" {json.dumps(name)}: {json.dumps(classes[name])}" for name in sorted(classes)]
    STATE_CLASSES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_new_states():
    for name in ROWS:
        path = FIXTURES / "states" / f"{name}.msgpack"
        if not path.exists():
            path.write_bytes(serialization.to_bytes(checkpoint(name)))


if __name__ == "__main__":
    record_new_classes()
    record_new_states()
