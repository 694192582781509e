"""The block that orthogonalizes each matrix."""

import functools
from typing import Any

import numpy as np
import optax

from optim_transforms._core import checks
from optim_transforms._core.settings import Setting, Time
from optim_transforms._core.states import StepState
from optim_transforms._core.types import DType, PyTree, Transformation
from optim_transforms._engine import introspection, leaves, protocol
from optim_transforms._optimizers.muon import sharding
from optim_transforms._optimizers.muon.coefficients import Coefficients, checked
from optim_transforms._optimizers.muon.polar_factor import Polar
from optim_transforms._routing.find_matrices import finder
from optim_transforms._routing.tables import Finder, Routing


def orthogonalize(
    *,
    coefficients: Any = None,
    matrices: Routing | None = None,
    layout: str | None = None,
    matmul_dtype: DType | None = None,
) -> Transformation:
    """Moves the singular values of each matrix close to 1.

    The Newton-Schulz iteration starts from X = N/‖N‖, and each row (a, b, c) sets A = XXᵀ and
    X ← aX + (bA + cA²)X. The result ignores the scale of N, and 0 gives 0. Leaves that are not
    matrices pass through. On a mesh, each device takes a share of whole matrices.

    Args:
        coefficients: One row (a, b, c) for each iteration, such as `polar_express()`. The default
            is five rows of (3.4445, -4.7750, 2.0315), which send [0.01, 1] to [0.68, 1.14].
            `zolotarev()` replaces the iteration with a rational function.
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`.
        layout: As for `find_matrices`.
        matmul_dtype: The format to which the operands of the large products are rounded: float32,
            float16 or bfloat16. Sums stay float32. The default is float32 on a CPU, float16 on a
            GPU and bfloat16 on a TPU. Float64 and complex matrices always get full precision.

    Examples:
        >>> tx, grads = ot.orthogonalize(), jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [0.7 0.7]
    """
    function, dtype = checked("coefficients", coefficients), checks.matmul_dtype(matmul_dtype)
    return orthogonalize_routed(finder(matrices, layout), function, dtype)


def orthogonalize_routed(
    find: Finder,
    coefficients: Coefficients,
    matmul_dtype: np.dtype | None = None,
    **least_norm: Setting,
) -> Transformation:
    """`orthogonalize` for the matrices that `find` gives. `least_norm=` is a floor for ‖N‖."""
    rule = functools.partial(Polar, coefficients, matmul_dtype)

    def init(params: PyTree) -> StepState:
        state = StepState(protocol.new_counter())
        return introspection.attach(state, routing=find.in_init(params))

    def update(
        updates: PyTree, state: StepState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, StepState]:
        checks.state(state, StepState)
        aligned = leaves.align(updates, params)
        routing = find.in_update(updates if params is None else params)
        matrices = [x for x in aligned.leaves if x.update is not None and routing.get(x.name)]
        values = {name: value(Time.of(state.step, extra)) for name, value in least_norm.items()}
        results = sharding.map_stacks(rule, matrices, routing, values)
        by_name = {leaf.name: result for leaf, result in zip(matrices, results, strict=True)}
        outputs = aligned.tree(by_name.get(leaf.name, leaf.update) for leaf in aligned.leaves)
        return outputs, StepState(optax.safe_increment(state.step))

    return protocol.transformation(init, update, least_norm.values())
