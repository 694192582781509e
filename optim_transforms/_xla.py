"""Every workaround for XLA, and every test of JAX's version.

tests/test_xla.py shows when one is no longer needed. For `false_once_exchanged`, only the H100's
compiler in benchmarks/accelerators.py can, and for `from_host`, the tests of `placed`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

# That XLA gives a CPU's float32 products to XNNPACK, where Zolotarev's race to wrong results.
HAS_XNNPACK_RACE = jax.__version_info__ < (0, 8, 2)
# Before this, a step's results may lose their memory kind, or not compile with one.
CAN_OFFLOAD = jax.__version_info__ >= (0, 10, 2)
# The lengths between which `fused_sums` takes a run of entries in its one pass.
_SHORTEST_RUN = 32
_LONGEST_RUN = 2**13


_by_platform = jax.extend.core.Primitive("by_platform")
_by_platform.def_abstract_eval(lambda first, *_, **__: first)
_by_platform.def_impl(lambda *arrays, cpu, default: default(*arrays))
_on_cpu = mlir.lower_fun(lambda *arrays, cpu, default: cpu(*arrays), multiple_results=False)
mlir.register_lowering(_by_platform, _on_cpu, platform="cpu")
mlir.register_lowering(_by_platform, mlir.lower_fun(_by_platform.impl, multiple_results=False))


def by_platform(
    *arguments: Any, cpu: Callable[..., jax.Array], default: Callable[..., jax.Array]
) -> jax.Array:
    """`lax.platform_dependent`, for two ways to one result of the type of the first argument.

    JAX 0.10 lowers its own to a conditional, on every platform. This one has no derivative.
    """
    arrays, structure = jax.tree.flatten(arguments)

    def flat(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda *arrays: function(*jax.tree.unflatten(structure, arrays))

    def batched(size: int, is_batched: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        return jax.vmap(flat(default), [0 if each else None for each in is_batched])(*arrays), True

    bound = functools.partial(_by_platform.bind, cpu=flat(cpu), default=flat(default))
    mappable = jax.custom_batching.custom_vmap(lambda *arrays: bound(*arrays))
    mappable.def_vmap(batched)
    return mappable(*arrays)


def false_once_ready(stack: jax.Array) -> jax.Array:
    """False, but only when `stack` has been computed.

    XLA cannot see through the loop. It would fold a comparison away, or fuse it into the next round
    and keep `stack` alive for that, and on a CPU it ignores `optimization_barrier`.
    """
    flag = jnp.isnan(jax.lax.stop_gradient(stack[0, 0, 0]))
    return jax.lax.while_loop(lambda flag: flag, jnp.logical_not, flag)


def after(never: jax.Array | None, array: jax.Array) -> jax.Array:
    """`array`, which cannot be computed before the flag `never`, or lifted out of its loop."""
    if never is None:
        return array
    waiting = jnp.where(never, 0, array)
    # Inside a user's shard_map, a leaf that all devices share must not come to vary among them.
    return waiting if jax.typeof(waiting) == jax.typeof(array) else array


def false_once_measured(norm: jax.Array) -> jax.Array:
    """False, but on a CPU only when `norm` has been computed.

    There XLA copies the parameters unless it knows that their norm is taken before they change.
    """
    return by_platform(norm < 0, cpu=lambda never: never, default=jnp.zeros_like)


def sharding_barrier(array: jax.Array) -> jax.Array:
    """`array`, through a reduction, which shardings cross last.

    So the free axes of a stage follow the parameter, not the stage after it. A sum over an axis of
    length 1 would do on a CPU, but the compilers for GPUs and TPUs remove it too early.
    """
    if jnp.iscomplexobj(array):
        return jax.lax.complex(sharding_barrier(array.real), sharding_barrier(array.imag))
    return jnp.broadcast_to(array, (2, *array.shape)).max(0)


def constrain(array: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    """`with_sharding_constraint`, for a `spec` that leaves some axes free."""
    if mesh.manual_axes and jax.__version_info__ < (0, 8):
        return array  # that JAX refuses these constraints inside a user's shard_map
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def fusion_barrier(buffers: Any, step: jax.Array) -> Any:
    """`buffers`, such that what reads them cannot fuse with what computes them.

    On a CPU, XLA would compute them again inside the step, and copy the old ones for that. Up to
    JAX 0.10 it ignores `optimization_barrier` there, but it cannot see through a loop.
    """
    if not isinstance(step, jax.core.Tracer):
        return buffers

    def through_loop() -> Any:
        def spoil(carry: Any) -> Any:
            return jnp.zeros_like(step), jax.tree.map(lambda x: x + x, carry[1])

        return jax.lax.while_loop(lambda carry: carry[0] < 0, spoil, (step, buffers))[1]

    return jax.lax.platform_dependent(cpu=through_loop, default=lambda: buffers)


def unbatched_on_cpu(function: Callable[[jax.Array], jax.Array], matrix: jax.Array) -> Any:
    """`function(matrix)`. On a CPU, two batched calls of LAPACK at once can hang for good."""
    one_at_a_time = jax.custom_batching.sequential_vmap(function)
    return jax.lax.platform_dependent(matrix, cpu=one_at_a_time, default=function)


def false_once_exchanged(stack: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`stack`, and `false_once_ready` for an accelerator, where it costs no collective.

    Left to itself, that scheduler would start the exchanges of all rounds at once.
    """
    return jax.lax.optimization_barrier((stack, jnp.array(False)))


def tied_to(array: jax.Array, reference: jax.Array) -> jax.Array:
    """`array`, on the devices of `reference` and sharded like it.

    Auto axes have no sharding to read while tracing. The compiler carries it through this selection
    first, and folds the selection away afterwards.
    """
    return jnp.where(False, reference.astype(array.dtype), array)


def fused_sums(arrays: Sequence[jax.Array], axes: Sequence[int], dtype: Any) -> list[jax.Array]:
    """Several sums or counts in one pass, where XLA on a CPU would write out each input.

    Such a pass adds one entry after another, so it takes only runs that float32 can sum well.
    """
    shape = arrays[0].shape
    suffixes = (axes[at:] for at in range(len(axes) + 1))
    inner = next(run for run in suffixes if math.prod(shape[axis] for axis in run) <= _LONGEST_RUN)
    is_worthwhile = inner == axes or math.prod(shape[axis] for axis in inner) >= _SHORTEST_RUN
    if is_worthwhile:
        terms = [x.astype(jnp.uint32) if x.dtype == bool else x for x in arrays]
        arrays = [jnp.expand_dims(x, inner) for x in fused_reduce(terms, jnp.add, inner)]
    return [jnp.sum(array.astype(dtype), axes) for array in arrays]


def fused_any(flags: jax.Array, axes: Sequence[int]) -> jax.Array:
    """`jnp.any`, whose input is not written out."""
    return jnp.logical_or(*fused_reduce((flags, flags), jnp.logical_or, axes))


def fused_reduce(
    arrays: Sequence[jax.Array], combine: Callable[..., jax.Array], axes: Sequence[int]
) -> tuple[jax.Array, ...]:
    """Two or more reductions from 0. On a CPU, XLA would write out the input of a single one."""
    zeros = tuple(array.dtype.type(0) for array in arrays)
    return jax.lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(combine, a, b)), axes)


def reshard(array: jax.Array, target: NamedSharding) -> jax.Array:
    """Along Explicit axes. Only `device_put` tells a jitted `init` which devices to run on."""
    move: Any = jax.device_put if CAN_OFFLOAD else jax.sharding.reshard
    return move(array, target)


@jax.jit
def from_host(array: jax.Array) -> jax.Array:
    """`array` in device memory. On a CPU, JAX 0.12 can only move a step's result back under jit."""
    return jax.device_put(array, jax.memory.Space.Device)


def partitions(spec: PartitionSpec) -> Any:
    """The mesh axes of each dimension. Newer JAX refuses to iterate over an `unreduced` spec."""
    return getattr(spec, "partitions", spec)
