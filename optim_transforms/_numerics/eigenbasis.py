"""The bases in which SOAP runs Adam. A side that is not rotated has `None` for its basis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._numerics import elementwise

Basis = jax.Array | None


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """A matrix product in full precision on every platform."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def into(x: jax.Array, left: Basis, right: Basis) -> jax.Array:
    """AᴴXB."""
    x = x if left is None else product(left.conj().T, x)
    return x if right is None else product(x, right)


def out_of(x: jax.Array, left: Basis, right: Basis) -> jax.Array:
    """AXBᴴ."""
    x = x if left is None else product(left, x)
    return x if right is None else product(x, right.conj().T)


def eigenvectors(gram: jax.Array) -> jax.Array:
    """The eigenvectors of a Gram matrix, largest first. For zeros they are the identity."""
    unit, is_zero = _normalized(gram)
    return jnp.where(is_zero, unit, _factor(lambda x: jnp.linalg.eigh(x)[1], unit)[:, ::-1])


def refreshed(gram: jax.Array, basis: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The basis after one step of power iteration, and the old place of each of its columns."""
    pushed = product(_normalized(gram)[0], basis := jax.lax.stop_gradient(basis))
    order = jnp.argsort(-jnp.sum(basis.conj() * pushed, 0).real)
    return _factor(lambda x: jnp.linalg.qr(x)[0], pushed[:, order]), order


def _normalized(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    unit, peak = elementwise.unit_peak(jax.lax.stop_gradient(gram), (0, 1))
    return jnp.where(peak == 0, jnp.eye(len(gram), dtype=gram.dtype), unit), peak == 0


def _factor(function: Callable[[jax.Array], jax.Array], matrix: jax.Array) -> Any:
    # On a CPU, a batched call of LAPACK waits for XLA's own threads. Two at once can hang for good.
    one_at_a_time = jax.custom_batching.sequential_vmap(function)
    return jax.lax.platform_dependent(matrix, cpu=one_at_a_time, default=function)
