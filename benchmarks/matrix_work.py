"""The matrix work of a Muon step for a GPU and a TPU, counted from the lowered program.

Work is the operations of the matrix products, each weighted by what the device pays for its format.
Nothing is compiled or run. The layer has four 4096 x 4096 matrices and three of 4096 x 14336.
"""

import argparse
import json
import math
import operator
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optim_transforms as ot
from benchmarks import report
from benchmarks.layouts import Model
from benchmarks.workloads import HIDDEN

LAYER = Model(layers=1, width=4096, keys=4096, hidden=14336)
# The cost of float32 operands, over that of 16-bit ones. A GPU uses TF32 unless it is told
# HIGHEST, and a TPU takes one, three or six passes in bfloat16.
FLOAT32_COST = {
    "cuda": {"DEFAULT": 2, "HIGH": 2, "HIGHEST": 12},
    "tpu": {"DEFAULT": 1, "HIGH": 3, "HIGHEST": 6},
}
OPTIMIZERS = {
    "muon": ot.muon(1e-3, matrices=HIDDEN),
    "muon, polar_express()": ot.muon(1e-3, matrices=HIDDEN, coefficients=ot.polar_express()),
    "muon, zolotarev(1)": ot.muon(1e-3, matrices=HIDDEN, coefficients=ot.zolotarev(1)),
    "muon, zolotarev(2)": ot.muon(1e-3, matrices=HIDDEN, coefficients=ot.zolotarev(2)),
    "muon, float32": ot.muon(1e-3, matrices=HIDDEN, matmul_dtype=jnp.float32),
}
# All that the counters of loops and branches need.
_ON_INTEGERS = {
    "add": operator.add,
    "subtract": operator.sub,
    "convert": int,
    "clamp": lambda low, x, high: min(max(x, low), high),
    "select": lambda flag, if_true, if_false: if_true if flag else if_false,
    "dynamic_slice": operator.getitem,
    "reshape": int,
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
}


def count(function: Any, platform: str, *arguments: Any) -> int:
    """The work of `function(*arguments)`, lowered for "cuda" or "tpu"."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))
    counter = _Counter(lowered.compiler_ir(), platform)
    counter.call("main", [])
    return counter.work


def of_step(tx: Any, platform: str) -> int:
    """The work of one update of the layer."""
    params = {name: jax.ShapeDtypeStruct(s, "float32") for name, s in LAYER.matrices().items()}
    return count(tx.update, platform, params, jax.eval_shape(tx.init, params), params)


class _Counter:
    """Follows a program through its loops and branches. Values other than counters are `None`."""

    def __init__(self, module: Any, platform: str) -> None:
        self.functions = {op.attributes["sym_name"].value: op for op in module.body.operations}
        self.platform = platform
        self.work = 0

    def call(self, name: str, arguments: list[Any]) -> list[Any]:
        return self._region(self.functions[name].regions[0], arguments, {})

    def _region(self, region: Any, arguments: list[Any], outer: dict[Any, Any]) -> list[Any]:
        (block,) = region.blocks
        known = outer | dict(zip(block.arguments, arguments, strict=False))
        for op in block.operations:
            inputs = [known.get(operand) for operand in op.operands]
            known |= zip(op.results, self._operation(op.operation, inputs, known), strict=False)
        return inputs  # those of the closing `return`

    def _operation(self, op: Any, inputs: list[Any], known: dict[Any, Any]) -> list[Any]:
        name = op.name.partition(".")[2]
        if name == "call":
            return self.call(op.attributes["callee"].value, inputs)
        if name == "while":
            while _decided(*self._region(op.regions[0], inputs, known)):
                inputs = self._region(op.regions[1], inputs, known)
            return inputs
        if name == "case":
            taken = _decided(*inputs) if len(op.regions) > 1 else 0
            return self._region(op.regions[taken], [], known)
        if name == "constant":
            whole = re.fullmatch(
                r"dense<([-\d\[\], ]+)> : \S+[<x]i\d+>", str(op.attributes["value"])
            )
            return [whole and json.loads(whole[1])]
        if name == "dot_general":
            self.work += self._product(op)
        if name in ("cholesky", "triangular_solve"):
            shape = op.result.type.shape
            operations = math.prod(shape) * shape[-1] // (3 if name == "cholesky" else 1)
            self.work += operations * FLOAT32_COST[self.platform]["HIGHEST"]
        if name == "compare":
            name = str(op.attributes["comparison_direction"])[-3:-1]
        return [_ON_INTEGERS[name](*inputs)] if name in _ON_INTEGERS and None not in inputs else []

    def _product(self, op: Any) -> int:
        left = op.operands[0].type
        attributes = op.get_asm(print_generic_op_form=True)
        summed = re.search(r"lhs_contracting_dimensions = \[(.*?)\]", attributes)[1]
        length = math.prod(left.shape[int(axis)] for axis in summed.split(","))
        precision = [*re.findall(r"HIGHEST|HIGH", attributes), "DEFAULT"][0]
        is_native = str(left.element_type) == "bf16" or (
            str(left.element_type) == "f16" and self.platform == "cuda"
        )
        cost = 1 if is_native else FLOAT32_COST[self.platform][precision]
        return 2 * length * math.prod(op.result.type.shape) * cost


def _decided(value: Any) -> Any:
    if value is None:
        raise ValueError("A loop or a branch depends on the data, so its work cannot be counted.")
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("matrix_work.json"))
    args = parser.parse_args()
    peer = {platform: of_step(optax.contrib.muon(1e-3), platform) for platform in FLOAT32_COST}
    records = [
        {"optimizer": name} | {on: round(of_step(tx, on) / peer[on], 3) for on in FLOAT32_COST}
        for name, tx in OPTIMIZERS.items()
    ]
    report.show("Work over that of optax.contrib.muon", records)
    report.save(args.json, {"Optax": peer, "shares": records})


if __name__ == "__main__":
    main()
