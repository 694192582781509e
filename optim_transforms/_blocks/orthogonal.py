"""The block that orthogonalizes each matrix."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._blocks import rules
from optim_transforms._core import init_context, leaves, paths
from optim_transforms._core.routing.find import Routing, check_overrides, find_matrices
from optim_transforms._core.settings import Setting
from optim_transforms._core.types import PyTree, Transformation
from optim_transforms._numerics.coefficients import Table, as_table
from optim_transforms._numerics.distribution import orthogonalize_all


def orthogonalize(*, coefficients: Any = None, matrices: Routing | None = None) -> Transformation:
    """Moves the singular values of each matrix close to 1, by the Newton-Schulz iteration.

    From X = N/‖N‖, each row (a, b, c) sets A = XXᵀ and X ← aX + (bA + cA²)X. The result ignores
    the scale of N, and 0 gives 0. Leaves that are not matrices pass through. On a mesh, each
    device takes a share of whole matrices.

    Args:
        coefficients: One row (a, b, c) for each iteration, such as `polar_express()`. The default
            is five rows of (3.4445, -4.7750, 2.0315), which send [0.01, 1] to [0.68, 1.14].
        matrices: Overrides for `find_matrices`.

    Examples:
        >>> tx, grads = ot.orthogonalize(), jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [0.7 0.7]
    """
    check_overrides(matrices)
    block = orthogonalize_routed(
        lambda tree: find_matrices(tree, matrices), as_table("coefficients", coefficients)
    )

    def init(params: PyTree) -> Any:
        init_context.announce("routing", find_matrices(params, matrices))
        return block.init(params)

    return block._replace(init=init)


def orthogonalize_routed(
    route: Callable[[PyTree], Routing], table: Table, least_norm: Setting | None = None
) -> Transformation:
    """`orthogonalize` for the matrices that `route` finds in the parameters."""

    def on_trees(updates: PyTree, params: PyTree, step: jax.Array) -> PyTree:
        routing = route(updates if params is None else params)
        working = leaves.map_leaves(lambda leaf: leaf.update, updates, params)
        arrays = {name: x for name, x in paths.named_leaves(working).items() if routing.get(name)}
        results = orthogonalize_all(
            list(arrays.values()),
            None if least_norm is None else jnp.asarray(least_norm(step), float),
            tuple(routing[name] for name in arrays),
            table,
        )
        return paths.replace_leaves(working, dict(zip(arrays, results, strict=True)))

    return rules.stepped(on_trees, *filter(None, [least_norm]))
