"""A state as shapes with shardings, found by compiling `init` and not by running it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef

from optim_transforms._core import checks, paths
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import protocol
from optim_transforms._engine.sharding import axes_of_each
from optim_transforms._inspect import state_tree


class CompiledInit(NamedTuple):
    """What compiling `init` shows.

    Attributes:
        arrays: The leaves of the state, as shapes with shardings.
        structure: That of the state.
        owners: For each leaf, the path of its parameter, if it is a buffer.
        params: The sharding of each parameter.
    """

    arrays: list[jax.ShapeDtypeStruct]
    structure: PyTreeDef
    owners: list[str | None]
    params: dict[str, Sharding]


def abstract_state(tx: AnyTransformation, params: PyTree) -> PyTree:
    """The state that `tx.init(params)` would give, as shapes with their shardings.

    It compiles `init` and allocates nothing. Use it as the target for restoring a checkpoint with
    Orbax, on any mesh.

    Args:
        tx: Any transformation.
        params: The parameters, or a `jax.ShapeDtypeStruct` with a sharding for each.

    Examples:
        >>> shapes = {"w": jax.ShapeDtypeStruct((10**5, 10**5), "bfloat16")}
        >>> mu = optax.tree.get(ot.abstract_state(ot.adam(1e-3), shapes), "mu")["w"]
        >>> print(mu.shape, mu.dtype)
        (100000, 100000) float32
    """
    checks.transformation("tx", tx)
    compiled = compile_init(tx, params)
    return compiled.structure.unflatten(compiled.arrays)


def compile_init(tx: AnyTransformation, params: PyTree) -> CompiledInit:
    """Compiles `tx.init` for the shardings of `params`."""
    params = protocol.read_refs(params)
    arrays = state_tree.named_arrays(params)
    if any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
        raise ValueError(
            "params must be arrays, or shapes with their shardings, but they are being traced. "
            "Call this outside jit, where their shardings can be read."
        )
    _require_devices(arrays.values())

    # The parameters come back too: JAX gives no input shardings if `tx` holds a traced number.
    def init(given: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], Any]:
        return given, tx.init(paths.replace_leaves(params, given))

    traced = jax.jit(init, keep_unused=True).trace(arrays)
    inputs, outputs = traced.lower().compile().output_shardings
    shapes, structure = jax.tree.flatten(traced.out_info[1])
    buffers = _buffers(jax.tree.unflatten(structure, shapes), params)

    def described(shape: jax.ShapeDtypeStruct, sharding: Sharding) -> jax.ShapeDtypeStruct:
        name, is_ours = buffers.get(id(shape), ("", True))
        # Optax's buffers follow their parameters only when `init` runs outside jit.
        if not is_ours and sharding.is_fully_replicated and isinstance(inputs[name], NamedSharding):
            extra = shape.ndim - jnp.ndim(arrays[name])  # L-BFGS keeps a history along one more
            if extra >= 0 and shape.shape[extra:] == jnp.shape(arrays[name]):
                spec = PartitionSpec(*[None] * extra, *axes_of_each(inputs[name].spec))
                sharding = NamedSharding(inputs[name].mesh, spec, memory_kind=sharding.memory_kind)
        return shape.update(sharding=sharding)

    leaves = list(map(described, shapes, jax.tree.leaves(outputs)))
    owners = [buffers[id(shape)][0] if id(shape) in buffers else None for shape in shapes]
    return CompiledInit(arrays=leaves, structure=structure, owners=owners, params=inputs)


def _require_devices(arrays: Iterable[Any]) -> None:
    shardings = [getattr(array, "sharding", None) for array in arrays]
    meshes = [each.mesh for each in shardings if isinstance(each, NamedSharding)]
    is_abstract = meshes and all(isinstance(mesh, AbstractMesh) for mesh in meshes)
    if is_abstract and jax.sharding.get_abstract_mesh().empty:
        raise ValueError(
            "The shardings of params have an abstract mesh, as those from eval_shape do, so they "
            "name no devices. Call this inside `with jax.set_mesh(mesh):`."
        )


def _buffers(state: PyTree, params: PyTree) -> dict[int, tuple[str, bool]]:
    """By the `id` of each buffer's array: its parameter, and whether a block of ours keeps it."""
    names = state_tree.named_arrays(params)
    found: dict[int, tuple[str, bool]] = {}
    for node in state_tree.parse_state(state, params).walk():
        for named in node.buffers.values():
            for name, buffer in named.items():
                owner = paths.enclosing(name, names)
                if owner is not None:
                    found |= {id(array): (owner, node.is_ours) for array in jax.tree.leaves(buffer)}
    return found
