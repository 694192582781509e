"""Runs a rule on many matrices at once, dealing whole matrices out to the devices."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import Scalar
from optim_transforms._engine import sharding
from optim_transforms._engine.leaves import Leaf
from optim_transforms._routing import axes as layouts

Values = dict[str, jax.Array]

# A stack is padded to at most this many times its size. Beyond that, moving and holding the
# padding would cost more than the work that it spreads.
_MOST_PADDING = 8


def map_stacks(
    rule: Callable[..., jax.Array],
    leaves: Sequence[Leaf],
    routing: Mapping[str, Any],
    values: Mapping[str, Scalar],
) -> list[jax.Array]:
    """`rule(stack, **values)` on every matrix of every leaf. A result is sharded as its leaf."""
    scalars = {name: jnp.asarray(value, float) for name, value in values.items()}
    matrices = tuple(routing[leaf.name] for leaf in leaves)
    return _map_stacks([leaf.update for leaf in leaves], scalars, matrices, rule)


@functools.partial(jax.jit, static_argnames=("matrices", "rule"))
def _map_stacks(
    arrays: Sequence[jax.Array], values: Values, matrices: tuple[Matrix, ...], rule: Any
) -> list[jax.Array]:
    def by_shape(arrays: Sequence[jax.Array], values: Values) -> list[jax.Array]:
        groups = collections.defaultdict(list)
        for index, (array, matrix) in enumerate(zip(arrays, matrices, strict=True)):
            if array.size:
                groups[layouts.sides(matrix, array.shape), array.dtype].append(index)
        results = list(arrays)
        for indices in groups.values():
            stacks = [layouts.to_stack(arrays[index], matrices[index]) for index in indices]
            done = _spread(stacks, values, rule)
            for index, stack in zip(indices, done, strict=True):
                results[index] = layouts.from_stack(stack, matrices[index], arrays[index].shape)
        return results

    return sharding.with_free_layout(by_shape, arrays)(arrays, values)


def _spread(stacks: list[jax.Array], values: Values, rule: Any) -> Sequence[jax.Array]:
    """Joins stacks of one shape, so that there is one exchange in and one out for all of them."""
    sizes = [len(stack) for stack in stacks]

    def iterate(stack: jax.Array, values: Values) -> jax.Array:
        return rule(stack, **values)

    mesh = sharding.mesh_of(stacks)
    if mesh is None:
        return jax.lax.split(iterate(jnp.concatenate(stacks), values), sizes)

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
    done = _shard_stack_axis(
        on_devices(_shard_stack_axis(joined, mesh, stages), values), mesh, stages[::-1]
    )
    return jax.lax.split(done, [*sizes, padding])[:-1]


def _shard_stack_axis(
    stack: jax.Array, mesh: AbstractMesh, stages: list[tuple[str, ...]]
) -> jax.Array:
    """Shards the stack's first axis over each of `stages` in turn, and leaves the others free."""
    for axes in stages:
        spec = PartitionSpec(axes or None, *[PartitionSpec.UNCONSTRAINED] * 2)
        stack = sharding.constrain(stack, mesh, spec)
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
