"""Keeps buffers, updates and counters on the devices of their parameters."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from optim_transforms import _xla
from optim_transforms._core.types import DType, PyTree, Scalar

# Outside jit, `jnp.full` is several dispatches. They would be most of a large tree's `init`.
_full = jax.jit(jnp.full, static_argnums=(0, 2), inline=True)


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh that the arrays of `tree` live on, if the compiler still has axes of it to use."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array):
            mesh = jax.typeof(leaf).sharding.mesh
            if mesh.auto_axes or mesh.explicit_axes:
                return mesh
    return None


def summed(tree: PyTree) -> PyTree:
    """`tree` in plain shardings: an `unreduced` gradient, a part on each device, is added up."""

    def is_marked(leaf: object) -> bool:
        spec = jax.typeof(leaf).sharding.spec if isinstance(leaf, jax.Array) else None
        return spec is not None and bool(spec.unreduced or spec.reduced)

    def add_up(leaf: jax.Array) -> jax.Array:
        given: Any = (jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf).sharding
        axes = _xla.partitions(given.spec)
        return jax.sharding.reshard(leaf, NamedSharding(given.mesh, PartitionSpec(*axes)))

    if not any(map(is_marked, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: add_up(leaf) if is_marked(leaf) else leaf, tree)


def on_device(tree: PyTree) -> PyTree:
    """`tree`, with its traced arrays out of host memory, where nothing can be computed."""

    def is_on_host(leaf: object) -> bool:
        is_traced = isinstance(leaf, jax.core.Tracer)
        return is_traced and jax.typeof(leaf).memory_space == jax.memory.Space.Host

    if not any(map(is_on_host, jax.tree.leaves(tree))):
        return tree
    device = jax.memory.Space.Device
    return jax.tree.map(lambda x: jax.device_put(x, device) if is_on_host(x) else x, tree)


def fetched(tree: PyTree) -> PyTree:
    """`on_device`, for arrays that are not traced too: a tool's way to read an offloaded buffer."""

    def fetch(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if is_concrete and leaf.sharding.memory_kind == "pinned_host":
            return jax.device_put(_xla.from_host(leaf), leaf.sharding.with_memory_kind("device"))
        return leaf

    return jax.tree.map(fetch, on_device(tree))


def like(array: jax.Array, reference: Any) -> jax.Array:
    """`array`, sharded as `reference`, which has the same shape."""
    mesh = mesh_of(reference)
    if mesh is None:
        return array
    if not isinstance(array, jax.core.Tracer) and not isinstance(reference, jax.core.Tracer):
        return jax.device_put(array, reference.sharding)
    if mesh.explicit_axes:
        array = jax.sharding.reshard(array, jax.typeof(reference).sharding)
    if mesh.auto_axes:
        array = _xla.tied_to(array, reference if jnp.iscomplexobj(array) else jnp.real(reference))
    return array


def put(array: jax.Array, target: Sharding) -> jax.Array:
    """`jax.device_put`, which under `jit` would ignore the Auto axes of `target`."""
    if not isinstance(array, jax.core.Tracer):
        is_there = isinstance(array, jax.Array) and array.sharding.is_equivalent_to(
            target, array.ndim
        )
        return jax.device_put(array if is_there else fetched(array), target)
    to_host = target.memory_kind == "pinned_host"
    array = on_device(array)
    if isinstance(target, NamedSharding):
        mesh = target.mesh
        spec = target.spec
        if mesh.explicit_axes:
            array = _xla.reshard(array, NamedSharding(mesh, along(spec, mesh.explicit_axes)))
        if mesh.auto_axes:
            auto = NamedSharding(mesh, along(spec, mesh.auto_axes))
            array = jax.lax.with_sharding_constraint(array, auto)
    return jax.device_put(array, jax.memory.Space.Host) if to_host else array


def axes_of_each(spec: PartitionSpec, rank: int = 0) -> list[tuple[str, ...]]:
    """The mesh axes of each of at least `rank` dimensions."""

    def as_tuple(part: str | tuple[str, ...] | None) -> tuple[str, ...]:
        if part is None:
            return ()
        return part if isinstance(part, tuple) else (part,)

    named = [as_tuple(part) for part in _xla.partitions(spec)]
    return named + [()] * (rank - len(spec))


def along(spec: PartitionSpec, axes: Collection[str]) -> PartitionSpec:
    """The part of `spec` that is about some mesh axes."""
    return PartitionSpec(*(tuple(n for n in names if n in axes) for names in axes_of_each(spec)))


def replicated(array: jax.Array, peers: PyTree = None) -> jax.Array:
    """`array`, whole on every device of its mesh or its `peers`', so that it can take any shape."""
    mesh = mesh_of((array, peers))
    if mesh is None:
        return array
    whole = NamedSharding(mesh, PartitionSpec())
    if mesh.explicit_axes:
        return jax.sharding.reshard(array, whole)
    is_traced = isinstance(array, jax.core.Tracer)
    return jax.lax.with_sharding_constraint(array, whole) if is_traced else array


def full_like(reference: Any, value: Scalar, dtype: DType) -> jax.Array:
    """A new array of `value` with the shape and the sharding of `reference`."""
    is_concrete = isinstance(reference, jax.Array) and not isinstance(reference, jax.core.Tracer)
    if is_concrete and not reference.committed:
        return like(_full(reference.shape, value, dtype), reference)
    return like(jnp.full_like(reference, value, dtype), reference)


def full_along(
    param: Any, shared: Mapping[int, int], shape: tuple[int, ...], value: Scalar, dtype: DType
) -> jax.Array:
    """A new array of `shape`, sharded along the axes in `shared` as `param` is along theirs."""
    array = jnp.full(shape, value, dtype)
    if isinstance(param, jax.core.Tracer) and jax.typeof(param).sharding.mesh.manual_axes:
        # Inside a user's shard_map, a buffer varies among the devices as its parameter does.
        array = _xla.tied_to(array, jnp.any(param == 0))
    if mesh_of(param) is None:
        return array
    reduced = jnp.sum(param, [axis for axis in range(param.ndim) if axis not in shared.values()])
    spread = jnp.expand_dims(reduced, [axis for axis in range(len(shape)) if axis not in shared])
    return like(array, jnp.broadcast_to(spread, shape))


def only_along(array: jax.Array, axes: Collection[int]) -> jax.Array:
    """Keeps the compiler from sharding `array` along any axis but `axes`."""
    mesh = mesh_of(array)
    whole = [axis for axis in range(array.ndim) if axis not in axes and array.shape[axis] > 1]
    if mesh is None or not whole or not isinstance(array, jax.core.Tracer):
        return array
    spec = (None if axis in whole else PartitionSpec.UNCONSTRAINED for axis in range(array.ndim))
    return _xla.constrain(array, mesh, PartitionSpec(*spec))


def place(state: PyTree, params: PyTree) -> PyTree:
    """Puts a new state's counters where a step will put them, so that it compiles only once."""
    arrays = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return _place_traced(state, arrays)
    shardings = [array.sharding for array in arrays if array.committed]
    if not shardings or len({frozenset(sharding.device_set) for sharding in shardings}) > 1:
        return state
    target = shardings[0]
    if isinstance(target, NamedSharding):
        target = NamedSharding(target.mesh, PartitionSpec())
    elif len(target.device_set) > 1:
        return state

    def put(leaf: Any) -> Any:
        loose = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return jax.device_put(leaf, target) if loose and not leaf.committed else leaf

    return jax.tree.map(put, state)


def _place_traced(state: PyTree, arrays: list[jax.Array]) -> PyTree:
    # A jitted init that uses none of its arguments forgets their devices.
    anchors = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
    if mesh_of(anchors) is None:
        return state
    anchor = min(anchors, key=jnp.size)

    def tie(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.ndim or leaf.dtype != jnp.int32:
            return leaf
        return _xla.tied_to(leaf, jnp.any(anchor == 0))

    return jax.tree.map(tie, state)


def with_free_layout(
    function: Callable[..., Sequence[jax.Array]], references: Sequence[jax.Array]
) -> Callable[..., list[jax.Array]]:
    """Lets `function` reshape and stack sharded arrays; its results are sharded as `references`.

    Explicit axes refuse most reshapes of a sharded array, so they become Auto for the call.
    """
    mesh = mesh_of(references)

    @functools.wraps(function)
    def call(*arguments: Any) -> list[jax.Array]:
        if mesh is None or not mesh.explicit_axes:
            results = function(*arguments)
        else:
            with jax.sharding.use_abstract_mesh(mesh):
                results = jax.sharding.auto_axes(
                    lambda *inner: list(function(*inner)),
                    axes=mesh.explicit_axes,
                    out_sharding=[jax.typeof(array).sharding.spec for array in references],
                )(*arguments)
        return [like(*pair) for pair in zip(results, references, strict=True)]

    return call
