"""The block that orthogonalizes each matrix."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from optim_transforms._core.settings import Setting
from optim_transforms._core.types import PyTree, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Declaration, Unit
from optim_transforms._numerics.coefficients import Coefficients, checked
from optim_transforms._numerics.polar import polar_factors
from optim_transforms._routing.find import Routing, finder


def orthogonalize(
    *, coefficients: Any = None, matrices: Routing | None = None, layout: str | None = None
) -> Transformation:
    """Moves the singular values of each matrix close to 1.

    The Newton-Schulz iteration starts from X = N/‖N‖, and each row (a, b, c) sets A = XXᵀ and
    X ← aX + (bA + cA²)X. The result ignores the scale of N, and 0 gives 0. Leaves that are not
    matrices pass through. On a mesh, each device takes a share of whole matrices.

    Args:
        coefficients: One row (a, b, c) for each iteration, such as `polar_express()`. The default
            is five rows of (3.4445, -4.7750, 2.0315), which send [0.01, 1] to [0.68, 1.14].
            `zolotarev()` replaces the iteration with a rational function.
        matrices: Overrides for `find_matrices`.
        layout: As for `find_matrices`.

    Examples:
        >>> tx, grads = ot.orthogonalize(), jnp.diag(jnp.array([100.0, 1.0]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads))[0]).round(1))
        [0.7 0.7]
    """
    return orthogonalize_routed(finder(matrices, layout), checked("coefficients", coefficients))


def orthogonalize_routed(
    find: Callable[[PyTree], Routing], coefficients: Coefficients, **least_norm: Setting
) -> Transformation:
    """`orthogonalize` for the matrices that `find` gives. `least_norm=` is a floor for ‖N‖."""
    rule = _Rule(coefficients)
    return build(Declaration(rule, settings=least_norm, unit=Unit.STACK, routing=find))


@dataclasses.dataclass(frozen=True)
class _Rule:
    """Equal coefficients give equal rules, so a step outside `jit` is compiled only once."""

    coefficients: Coefficients

    def __call__(self, stack: jax.Array, least_norm: jax.Array | None = None) -> jax.Array:
        return polar_factors(stack, least_norm, self.coefficients)
