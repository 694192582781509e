"""Keeps a matrix that gets no gradient from going on in the direction of its momentum."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms import _xla
from optim_transforms._core import paths
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation
from optim_transforms._engine import leaves, sharding
from optim_transforms._optimizers.muon.scaling import mean_of_each_matrix
from optim_transforms._routing.tables import Routing


def chain_holding_idle(
    found: Routing, direction: Sequence[AnyTransformation], rest: Sequence[AnyTransformation]
) -> Transformation:
    """`optax.chain(*direction, *rest)`, where an idle matrix enters `rest` as zeros."""
    first, second, cut = optax.chain(*direction), optax.chain(*rest), len(direction)

    def update(gradients: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        steps, before = first.update(gradients, state[:cut], params, **extra)
        hold = leaves.traced_once_per_shape(_held, static_argnums=2)
        own, given = paths.named_leaves(steps), paths.named_leaves(gradients)
        held = {name: hold(own[name], gradient, found[name]) for name, gradient in given.items()}
        steps = paths.replace_leaves(steps, held)
        steps, after = second.update(steps, state[cut:], params, **extra)
        return steps, before + after

    return optax.chain(*direction, *rest)._replace(update=update)


def _held(step: jax.Array, gradient: jax.Array, matrix: Matrix) -> jax.Array:
    # Blocks cut the outputs, so those are reduced later.
    whole = matrix.inputs + matrix.outputs if matrix.blocks == 1 else matrix.inputs
    along = sorted(axis % gradient.ndim for axis in whole)
    # The compiler joins the collectives of plain reductions, and of no others.
    reduce = jnp.any if sharding.mesh_of(gradient) else _xla.fused_any
    is_busy = jnp.expand_dims(reduce(gradient != 0, along), along)
    moves = mean_of_each_matrix(is_busy.astype(jnp.float32), matrix) > 0
    # A product with 1 keeps a busy matrix's bits. A selection changes how XLA rounds the step.
    return step * sharding.like(jnp.broadcast_to(moves.astype(step.dtype), step.shape), step)
