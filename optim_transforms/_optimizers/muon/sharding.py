"""Runs a rule on whole matrices: dealt out to the devices, and in rounds that bound the memory.

A device must hold a whole matrix to work on it, so each leaf is copied into a stack, exchanged,
and copied back. Doing that for all leaves at once takes more memory than the model. Instead:

1. Leaves of one shape are joined, so that they share one exchange, but only up to the size of a
   round: an eighth of the model, and at least 64 MB a device. Each round is one more copy of the
   rule to compile, which is why they are no smaller. A lone accelerator has nothing to exchange,
   and its rounds are always 64 MB.
2. A large stack of layers or experts goes alone. If it is sharded by its batch axis already, it
   does not move.
3. Each round waits for the one before it, so that XLA reuses the memory. The blocks before and
   after the rule fuse into the rounds.
4. Results travel back in as few bits as the rule allows. The way in keeps them all: rounding a
   matrix of low rank would give it noise that the rule lifts to full size.

Auto axes have no sharding to read while tracing, so all of this is planned from shapes.
"""

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from optim_transforms import _xla
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import Scalar
from optim_transforms._engine import sharding
from optim_transforms._engine.leaves import Leaf
from optim_transforms._optimizers.muon.polar_factor import Polar
from optim_transforms._routing import axes as layouts

Values = dict[str, jax.Array]
Iterate = Callable[[jax.Array, Values], jax.Array]

LEAST_ROUND_BYTES = 64 * 2**20
_ROUNDS = 8
# A stack is padded to at most this many times its size. Beyond that, moving and holding the
# padding would cost more than the work that it spreads.
_MOST_PADDING = 8
_FREE = PartitionSpec.UNCONSTRAINED


class _Part(NamedTuple):
    """Some pieces of leaves, by index, that go through the rule together."""

    indices: tuple[int, ...]
    is_alone: bool


_Rounds = tuple[tuple[_Part, ...], ...]


def map_stacks(
    rule: Callable[[str], Polar],
    leaves: Sequence[Leaf],
    routing: Mapping[str, Any],
    values: Mapping[str, Scalar],
) -> list[jax.Array]:
    """`rule(platform)(stack, **values)` on every matrix. A result is sharded as its leaf."""
    scalars = {name: jnp.asarray(value, float) for name, value in values.items()}
    matrices = tuple(routing[leaf.name] for leaf in leaves)
    arrays = [leaf.update for leaf in leaves]
    plans = tuple((rule(name), _plan(leaves, matrices, name)) for name in ("cpu", "gpu", "tpu"))
    return _run(arrays, scalars, matrices, plans)


def _plan(leaves: Sequence[Leaf], matrices: Sequence[Matrix], platform: str) -> _Rounds:
    """The rounds, and the parts of each."""
    mesh = sharding.mesh_of([leaf.update for leaf in leaves])
    lengths = [mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes)] if mesh else []
    pieces = [
        (leaf, matrix, *piece)
        for leaf, matrix in zip(leaves, matrices, strict=True)
        for piece in layouts.pieces(matrix, leaf.update.shape)
    ]
    devices = math.prod(lengths)
    sizes = [math.prod(shape) * leaf.update.dtype.itemsize for leaf, *_, shape in pieces]
    limit = LEAST_ROUND_BYTES * devices
    if platform == "cpu" or devices > 1:
        limit = max(limit, sum(sizes) // _ROUNDS)
    # On two mesh axes, a query and an output of one shape are often sharded in opposite ways, and
    # joining them would gather both. A path without its digits tells such leaves apart.
    by_role = sum(sizes) > limit and sum(length > 1 for length in lengths) > 1

    parts = []
    groups = collections.defaultdict(list)
    for index, (leaf, matrix, own, shape) in enumerate(pieces):
        if sizes[index] and _goes_alone(leaf.update, matrix, sizes[index]):
            parts.append(_Part((index,), is_alone=True))
        elif sizes[index]:
            role = re.sub(r"\d", "", leaf.name) if by_role else None
            groups[layouts.sides(own, shape), leaf.update.dtype, role].append(index)
    for members in groups.values():
        # A multiple of the devices, so that only the last part needs padding.
        count = math.ceil(sum(sizes[index] for index in members) / limit)
        length = devices * math.ceil(len(members) / count / devices)
        starts = range(0, len(members), length)
        parts += [_Part(tuple(members[at : at + length]), is_alone=False) for at in starts]
    return tuple((part,) for part in parts) if sum(sizes) > limit else (tuple(parts),)


def _goes_alone(array: jax.Array, matrix: Matrix, size: int) -> bool:
    batch = [axis for axis in layouts.batch_axes(matrix, array.ndim) if array.shape[axis] > 1]
    explicit = dict(enumerate(jax.typeof(array).sharding.spec))
    return bool(batch) and (size >= LEAST_ROUND_BYTES or any(map(explicit.get, batch)))


@functools.partial(jax.jit, static_argnames=("matrices", "plans"))
def _run(
    arrays: Sequence[jax.Array],
    values: Values,
    matrices: tuple[Matrix, ...],
    plans: tuple[tuple[Polar, _Rounds], ...],
) -> list[jax.Array]:
    cpu, gpu, tpu = (functools.partial(_on_platform, *plan, matrices) for plan in plans)
    return jax.lax.platform_dependent(arrays, values, cpu=cpu, tpu=tpu, default=gpu)


def _on_platform(
    rule: Polar,
    rounds: _Rounds,
    matrices: Sequence[Matrix],
    arrays: Sequence[jax.Array],
    values: Values,
) -> list[jax.Array]:
    def run(arrays: Sequence[jax.Array], values: Values, narrows: bool = False) -> list[jax.Array]:
        # Rounds of one shape share their tracing and lowering.
        @jax.jit
        def iterate(stack: jax.Array, values: Values) -> jax.Array:
            result = rule(stack, **values)
            return result.astype(rule.result_dtype(stack.dtype)) if narrows else result

        in_rounds = functools.partial(_in_rounds, iterate, rule.platform, rounds, matrices)
        results = sharding.with_free_layout(in_rounds, arrays)(arrays, values)
        return [result.astype(x.dtype) for result, x in zip(results, arrays, strict=True)]

    if not sharding.mesh_of(arrays) or all(rule.result_dtype(x.dtype) == x.dtype for x in arrays):
        return run(arrays, values)
    # Derivatives travel as they are, since they may lie outside float16's range.
    narrowed = jax.custom_jvp(lambda arrays, values: run(arrays, values, narrows=True))
    narrowed.defjvp(functools.partial(jax.jvp, run))
    return narrowed(arrays, values)


# Leaves of one shape share their tracing, on all platforms.
_to_stack = jax.jit(layouts.to_stack, static_argnums=1, inline=True)
_from_stack = jax.jit(layouts.from_stack, static_argnums=(1, 2), inline=True)


def _in_rounds(
    iterate: Iterate,
    platform: str,
    rounds: _Rounds,
    matrices: Sequence[Matrix],
    arrays: Sequence[jax.Array],
    values: Values,
) -> list[jax.Array]:
    cuts = list(map(layouts.cut, arrays, matrices))
    pieces = [p for x, m in zip(arrays, matrices, strict=True) for p in layouts.pieces(m, x.shape)]
    results = list(itertools.chain(*cuts))
    never = None
    for parts in rounds:
        for indices, is_alone in parts:
            stacks = [_to_stack(_xla.after(never, results[i]), pieces[i][0]) for i in indices]
            run = _alone if is_alone else _joined
            joined = run(stacks, values, iterate)
            if parts is not rounds[-1] and platform != "cpu" and sharding.mesh_of(joined):
                joined, never = _xla.false_once_exchanged(joined)
            sizes = list(map(len, stacks))
            done = jax.lax.split(joined, [*sizes, len(joined) - sum(sizes)])[:-1]
            for i, stack in zip(indices, done, strict=True):
                results[i] = _from_stack(stack, *pieces[i])
        if parts is not rounds[-1] and platform == "cpu":
            never = _xla.false_once_ready(done[-1])
    rest = iter(results)
    return [
        layouts.join([next(rest) for _ in cut], matrix, array.shape)
        for cut, matrix, array in zip(cuts, matrices, arrays, strict=True)
    ]


def _joined(stacks: list[jax.Array], values: Values, iterate: Iterate) -> jax.Array:
    """Joins stacks of one shape, so that they share their exchanges. The result is padded."""
    sizes = [len(stack) for stack in stacks]
    mesh = sharding.mesh_of(stacks)
    if mesh is None:
        return iterate(jnp.concatenate(stacks), values)

    axes = _axes_to_use(mesh, sum(sizes))
    padding = -sum(sizes) % math.prod(mesh.shape[axis] for axis in axes)
    joined = jnp.pad(jnp.concatenate(stacks), ((0, padding), (0, 0), (0, 0)))
    # The stack is joined and cut while its first axis is whole, or each array would cost a
    # collective. It is dealt out one mesh axis at a time, or XLA would gather all of it.
    stages = [PartitionSpec(axes[:n] or None, _FREE, _FREE) for n in range(max(len(axes), 1))]
    for stage in stages:
        joined = _xla.constrain(joined, mesh, stage)
    done = _on_devices(iterate, mesh, PartitionSpec(axes or None))(joined, values)
    for stage in stages[::-1]:
        done = _xla.constrain(done, mesh, stage)
    return done


def _alone(stacks: list[jax.Array], values: Values, iterate: Iterate) -> jax.Array:
    """Gives the stack an axis for each mesh axis, so that a share that is in place stays there."""
    (stack,) = stacks
    mesh = sharding.mesh_of(stacks)
    if mesh is None:
        return iterate(stack, values)

    count, *sides = stack.shape
    axes = _axes_to_use(mesh, count)[::-1]
    grid = [mesh.shape[axis] for axis in axes]
    # Each run of matrices that a device may hold already is padded on its own.
    runs = math.gcd(count, math.prod(grid))
    padding = -count % math.prod(grid) // runs
    padded = jnp.pad(stack.reshape(runs, -1, *sides), ((0, 0), (0, padding), (0, 0), (0, 0)))
    dealt = padded.reshape(*grid, -1, *sides)

    def on_share(share: jax.Array, values: Values) -> jax.Array:
        return iterate(share.reshape(-1, *sides), values).reshape(share.shape)

    # One mesh axis moves at a time, the last first.
    stages = [
        PartitionSpec(*[_FREE] * n, *axes[n:], _FREE, _FREE, _FREE) for n in range(len(axes), 0, -1)
    ]
    for stage in stages:
        dealt = _xla.sharding_barrier(_xla.constrain(dealt, mesh, stage))
    done = _on_devices(on_share, mesh, PartitionSpec(*axes))(dealt, values)
    for stage in stages[::-1]:
        done = _xla.constrain(_xla.sharding_barrier(done), mesh, stage)
    return done.reshape(padded.shape)[:, : count // runs].reshape(stack.shape)


def _on_devices(iterate: Iterate, mesh: AbstractMesh, spec: PartitionSpec) -> Iterate:
    return jax.shard_map(
        iterate,
        mesh=mesh,
        in_specs=(spec, PartitionSpec()),
        out_specs=spec,
        axis_names=frozenset(mesh.auto_axes),
    )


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
