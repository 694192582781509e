"""Records what a release promises. Run as a module, it adds to the fixtures and changes none."""

import inspect
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

import optim_transforms as ot
from optim_transforms._compare.comparison import Row
from optim_transforms._compare.trainer import Point
from optim_transforms._core import states
from tests.catalog import BLOCKS, EXPORTS, OPTIMIZERS, WRAPPERS
from tests.helpers import apply

FIXTURES = Path(__file__).parent / "fixtures"
SIGNATURES = FIXTURES / "signatures.json"
# The contract's trees are too small to be quantized, so this row has a problem of its own.
INT8 = OPTIMIZERS["adamw"]._replace(fixed={"mu_dtype": jnp.int8, "nu_dtype": jnp.int8})
ROWS = OPTIMIZERS | BLOCKS | WRAPPERS | {"adamw-int8": INT8}


def signatures():
    """For each public name, the [name, kind, default] of each parameter.

    The state classes are listed too. A pickle holds their module and name, and a checkpoint of
    bare leaves, such as Equinox's, depends on the order of their fields.
    """
    classes = [value for value in vars(states).values() if hasattr(value, "_fields")]
    public = EXPORTS | {f"{kind.__module__}.{kind.__name__}": kind for kind in classes}
    public["Explanation.rows[0]"] = type(ot.explain(ot.sgd(0.1), jnp.ones(1)).rows[0])
    public["Comparison.rows[name]"], public["Comparison.rows[name].curve[0]"] = Row, Point
    public["pytorch.one_cycle()"] = type(ot.pytorch.one_cycle(0.1, 10))
    return {
        name: [
            [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(value).parameters.values()
            if not p.name.startswith("_")
        ]
        for name, value in public.items()
    }


def problem(name):
    """Parameters and gradients that no random generator's change can alter."""
    rows, columns = (41, 100) if ROWS[name] is INT8 else (3, 4)
    values = np.sin(np.arange(1, rows * columns + 1, dtype=np.float32) ** 2)
    values = values.round(2).reshape(rows, columns)
    other = values.T if "matrices" in ROWS[name].traits else values[0]
    params = {"w": jnp.asarray(values), "v": jnp.asarray(other, jnp.bfloat16), "n": jnp.arange(2)}
    return params, {"w": jnp.asarray(values[::-1]), "v": params["v"], "n": None}


def step(name, params, state):
    return jax.jit(ROWS[name].build().update)(problem(name)[1], state, params, batch=None)


def checkpoint(name):
    """The parameters and the state after three steps, and the update of the fourth."""
    params = problem(name)[0]
    state = ROWS[name].build().init(params)
    for _ in range(3):
        updates, state = step(name, params, state)
        params = params if name in BLOCKS else apply(params, updates)
    return {"params": params, "state": state, "updates": step(name, params, state)[0]}


if __name__ == "__main__":
    (FIXTURES / "states").mkdir(parents=True, exist_ok=True)
    recorded = json.loads(SIGNATURES.read_text()) if SIGNATURES.exists() else {}
    for name, parameters in signatures().items():
        known = recorded.setdefault(name, [])
        known += [p for p in parameters if p[0] not in [old[0] for old in known]]
    lines = [f" {json.dumps(name)}: {json.dumps(recorded[name])}" for name in sorted(recorded)]
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name in ROWS:
        if not (path := FIXTURES / "states" / f"{name}.msgpack").exists():
            path.write_bytes(serialization.to_bytes(checkpoint(name)))
