"""Orthogonalizes many arrays at once, dealing whole matrices out to the devices."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from optim_transforms._core import matrix as layouts
from optim_transforms._core import sharding
from optim_transforms._core.matrix import Matrix
from optim_transforms._numerics.coefficients import Table
from optim_transforms._numerics.newton_schulz import newton_schulz

# A stack is padded to at most this many times its size. Beyond that, moving and holding the
# padding would cost more than the work that it spreads.
_MOST_PADDING = 8


@functools.partial(jax.jit, static_argnames=("matrices", "table"))
def orthogonalize_all(
    arrays: Sequence[jax.Array],
    least_norm: jax.Array | None,
    matrices: tuple[Matrix, ...],
    table: Table,
) -> list[jax.Array]:
    """Newton-Schulz on every matrix of every array. Each result has its array's sharding."""

    def by_shape(arrays: Sequence[jax.Array], least_norm: jax.Array | None) -> list[jax.Array]:
        groups = collections.defaultdict(list)
        for index, (array, matrix) in enumerate(zip(arrays, matrices, strict=True)):
            if array.size:
                groups[layouts.sides(matrix, array.shape), array.dtype].append(index)
        results = list(arrays)
        for indices in groups.values():
            stacks = [layouts.to_stack(arrays[index], matrices[index]) for index in indices]
            done = _spread(stacks, least_norm, table)
            for index, stack in zip(indices, done, strict=True):
                results[index] = layouts.from_stack(stack, matrices[index], arrays[index].shape)
        return results

    return sharding.with_free_layout(by_shape, arrays)(arrays, least_norm)


def _spread(
    stacks: list[jax.Array], least_norm: jax.Array | None, table: Table
) -> Sequence[jax.Array]:
    """Joins stacks of one shape, so that there is one exchange in and one out for all of them."""
    sizes = [len(stack) for stack in stacks]
    iterate = functools.partial(newton_schulz, table=table)
    mesh = sharding.mesh_of(stacks)
    if mesh is None:
        return jax.lax.split(iterate(jnp.concatenate(stacks), least_norm), sizes)

    axes = _axes_to_use(mesh, sum(sizes))
    padding = -sum(sizes) % math.prod(mesh.shape[axis] for axis in axes)
    spec = PartitionSpec(axes or None)
    on_devices = jax.shard_map(
        iterate,
        mesh=mesh,
        in_specs=(spec, PartitionSpec()),
        out_specs=spec,
        axis_names=frozenset(mesh.auto_axes),
    )
    joined = jnp.pad(jnp.concatenate(stacks), ((0, padding), (0, 0), (0, 0)))
    # The stack is joined and cut while its first axis is whole, or each array would cost a
    # collective. It is dealt out one mesh axis at a time, or XLA would gather all of it.
    stages = [axes[:length] for length in range(max(len(axes), 1))]
    done = _through(on_devices(_through(joined, mesh, stages), least_norm), mesh, stages[::-1])
    return jax.lax.split(done, [*sizes, padding])[:-1]


def _through(stack: jax.Array, mesh: AbstractMesh, stages: list[tuple[str, ...]]) -> jax.Array:
    """Shards the stack's first axis over each of `stages` in turn, and leaves the others free."""
    if mesh.manual_axes and jax.__version_info__ < (0, 8):
        return stack  # that JAX refuses these constraints inside a user's shard_map
    for axes in stages:
        spec = PartitionSpec(axes or None, *[PartitionSpec.UNCONSTRAINED] * 2)
        stack = jax.lax.with_sharding_constraint(stack, NamedSharding(mesh, spec))
    return stack


def _axes_to_use(mesh: AbstractMesh, count: int) -> tuple[str, ...]:
    """The mesh axes that give a device the fewest of `count` matrices, with the least padding."""

    def devices(axes: tuple[str, ...]) -> int:
        return math.prod(mesh.shape[axis] for axis in axes)

    # Last axis first: of two axes that shard the same dimension, only the later can leave alone.
    options = [
        axes
        for length in range(len(mesh.auto_axes) + 1)
        for axes in itertools.combinations(mesh.auto_axes[::-1], length)
        if devices(axes) <= _MOST_PADDING * count
    ]
    return min(options, key=lambda axes: (math.ceil(count / devices(axes)), devices(axes)))
