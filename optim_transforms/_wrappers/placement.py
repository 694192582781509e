"""Says where a state lives, split over a mesh axis or in host memory, and tells Flax."""

import dataclasses
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optim_transforms._core import checks, paths
from optim_transforms._core.types import Extra, PyTree, Transformation
from optim_transforms._engine import protocol, sharding
from optim_transforms._inspect.abstract_state import compile_init
from optim_transforms._inspect.state_tree import named_arrays


@dataclasses.dataclass(frozen=True)
class Placement:
    """The arguments of `placed`, with shapes for the parameters."""

    params: PyTree
    shard_over: str | None
    memory_kind: str | None

    def around(self, inner: Transformation) -> Transformation:
        """`inner`, with its state in place."""
        return _placed(inner, self.params, self.shard_over, self.memory_kind)


def shapes_of(params: PyTree) -> PyTree:
    """`params` with a shape for each array, so that a wrapper does not keep the arrays alive."""

    def shape(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
            return leaf
        where = leaf.sharding if leaf.committed else None
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    return jax.tree.map(shape, protocol.read_refs(params))


def _placed(
    inner: Transformation, params: PyTree, shard_over: str | None, memory_kind: str | None
) -> Transformation:
    usual = compile_init(inner, params)
    mesh = next((s.mesh for s in usual.params.values() if isinstance(s, NamedSharding)), None)
    if shard_over is not None and mesh is None:
        raise ValueError(
            "shard_over needs a mesh, but params have none. Give them a NamedSharding."
        )
    checks.choice("shard_over", shard_over, (None, *(mesh.axis_names if mesh else ())))
    if memory_kind == "pinned_host" and mesh and mesh.auto_axes and mesh.explicit_axes:
        raise ValueError(
            "memory_kind needs a mesh whose axes are all Auto or all Explicit. On a mixed one, JAX "
            "leaves some results of a step on the device."
        )

    def target(array: jax.ShapeDtypeStruct, owner: str | None) -> Sharding:
        if owner is None:
            return array.sharding
        split = _split(array, shard_over) if shard_over else array.sharding
        return split.with_memory_kind(memory_kind) if memory_kind else split

    targets = list(map(target, usual.arrays, usual.owners))
    of_buffers = [
        None if owner is None else each for each, owner in zip(targets, usual.owners, strict=True)
    ]
    for_updates = {name: each.with_memory_kind("device") for name, each in usual.params.items()}

    def moved(state: PyTree, shardings: list[Sharding]) -> PyTree:
        arrays, structure = jax.tree.flatten(state)
        if list(map(jax.numpy.shape, arrays)) != [array.shape for array in usual.arrays]:
            raise ValueError(
                "The state is not that of the params that placed was given. Give placed the tree "
                "that init gets, and put it around any chain or partition."
            )
        return jax.tree.unflatten(structure, map(sharding.put, arrays, shardings))

    def init(params: PyTree) -> PyTree:
        params = protocol.read_refs(params)
        arrays = named_arrays(params)
        if not arrays:
            return inner.init(params)  # for `optax.tree_map_params`

        def new_state(arrays: dict[str, Any]) -> PyTree:
            return moved(inner.init(paths.replace_leaves(params, arrays)), targets)

        # Under jit no device ever holds a whole buffer.
        state = jax.jit(new_state, keep_unused=True)(arrays)
        state = moved(jax.tree.map(_movable, state), targets)
        return annotated(state, of_buffers)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        def step(
            updates: PyTree, state: PyTree, params: PyTree, extra: Extra
        ) -> tuple[PyTree, PyTree]:
            return inner.update(updates, state, params, **extra)

        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((updates, state)))
        updates = protocol.read_refs(updates)
        params = protocol.read_refs(params)
        is_explicit = mesh is not None and shard_over in mesh.explicit_axes
        # The types of Explicit axes must not change under a model that `tx` evaluates.
        runs_model = extra.get("batch") is not None or "value_fn" in extra
        gathers = not is_traced or (is_explicit and runs_model)
        layout = [array.sharding for array in usual.arrays] if gathers else targets
        state = moved(state, [each.with_memory_kind("device") for each in layout])
        structure = jax.tree.structure(state)
        state = boxed_like(state, usual.owners, updates)
        if is_explicit and not gathers:
            step = _on_auto_axes(step, mesh, for_updates, targets)
        outputs, state = step(updates, state, params, extra)
        steps = {n: sharding.put(x, for_updates[n]) for n, x in named_arrays(outputs).items()}
        state = jax.tree.unflatten(structure, jax.tree.leaves(moved(state, targets)))
        return paths.replace_leaves(outputs, steps), state

    return optax.GradientTransformationExtraArgs(init, update)


def _movable(array: jax.Array) -> jax.Array:
    """`array`, in a layout that a trainer's own `device_put` can take out of host memory."""
    if isinstance(array, jax.core.Tracer):
        return array
    return jax.device_put(sharding.fetched(array), array.sharding)


def _split(array: Any, name: str) -> Sharding:
    """The sharding of `array` with the mesh axis `name` added, on a whole axis if there is one."""
    mesh = array.sharding.mesh
    spec = sharding.axes_of_each(array.sharding.spec, array.ndim)

    def fits(at: int) -> bool:
        names = (*spec[at], name)
        is_one_type = len({each in mesh.auto_axes for each in names}) == 1
        return is_one_type and array.shape[at] % math.prod(mesh.shape[n] for n in names) == 0

    fitting = list(filter(fits, range(array.ndim)))
    if not fitting or any(name in names for names in spec):
        return array.sharding
    axis = min(fitting, key=lambda at: bool(spec[at]))
    spec[axis] += (name,)
    return array.sharding.update(spec=PartitionSpec(*spec))


def _on_auto_axes(
    step: Callable[..., Any], mesh: Any, of_updates: dict[str, Any], of_state: list[Any]
) -> Callable[..., Any]:
    """`step`, where the compiler may combine split buffers with gradients that are not."""

    def call(*arguments: Any) -> Any:
        given, structure = jax.tree.flatten(arguments)
        results = []

        def flat(arrays: dict[int, jax.Array]) -> Any:
            leaves = [arrays.get(at, leaf) for at, leaf in enumerate(given)]
            results.extend(step(*jax.tree.unflatten(structure, leaves)))
            outputs, state = results
            return dict.fromkeys(of_updates) | named_arrays(outputs), jax.tree.leaves(state)

        specs = jax.tree.map(
            lambda each: sharding.along(each.spec, mesh.explicit_axes), (of_updates, of_state)
        )
        arrays = {at: leaf for at, leaf in enumerate(given) if isinstance(leaf, jax.Array)}
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            free = jax.sharding.auto_axes(flat, axes=mesh.explicit_axes, out_sharding=specs)
            steps, buffers = free(arrays)
        outputs, state = results
        state = jax.tree.unflatten(jax.tree.structure(state), buffers)
        return paths.replace_leaves(outputs, steps), state

    return call


# What would overrule or translate the mesh axes that we write into an NNX variable.
_OVERRULING = ("optimizer_sharding", "sharding_rules")


def annotated(state: PyTree, shardings: Sequence[Sharding | None]) -> PyTree:
    """`state`, where the box of each array says which of `shardings` it has, if it has one."""

    def annotate(box: PyTree, sharding: Sharding | None) -> PyTree:
        if not isinstance(sharding, NamedSharding):
            return box
        if hasattr(box, "from_metadata"):
            return _nnx_variable(box, sharding)
        # Linen's box of logical names has `rules`, and would take a mesh axis for "replicated".
        if hasattr(box, "names") and not hasattr(box, "rules"):
            return box.replace(names=tuple(sharding.spec))
        return box

    return _map_boxes(annotate, state, shardings)


def boxed_like(state: PyTree, owners: Sequence[str | None], gradients: PyTree) -> PyTree:
    """Undoes `annotated`, since Optax maps over buffers and gradients only if their boxes agree."""
    nodes = jax.tree.leaves(gradients, is_leaf=paths.is_box)
    nodes = [node for node in nodes if jax.tree.leaves(node)]
    by_name = dict(zip(paths.named_leaves(gradients), nodes, strict=True))

    def rebox(box: PyTree, owner: str | None) -> PyTree:
        if owner not in by_name or not paths.is_box(by_name[owner]):
            return box
        return jax.tree.unflatten(jax.tree.structure(by_name[owner]), jax.tree.leaves(box))

    return _map_boxes(rebox, state, owners)


def _map_boxes(function: Callable[[Any, Any], Any], state: PyTree, values: Sequence[Any]) -> PyTree:
    """Calls `function` on each box that holds an array. `values` has an entry for each array."""
    remaining = iter(values)

    def visit(node: PyTree) -> PyTree:
        own = [next(remaining) for _ in jax.tree.leaves(node)]
        return function(node, *own) if own and paths.is_box(node) else node

    return jax.tree.map(visit, state, is_leaf=paths.is_box)


def _nnx_variable(variable: Any, sharding: NamedSharding) -> Any:
    metadata = {key: x for key, x in variable.get_metadata().items() if key not in _OVERRULING}
    version = tuple(map(int, re.findall(r"\d+", sys.modules["flax"].__version__)))
    metadata["out_sharding" if version >= (0, 12, 4) else "sharding_names"] = sharding.spec
    # The array is in place. Flax's own placing needs `set_mesh`, and would undo an offload.
    metadata["eager_sharding"] = False
    return variable.from_metadata(paths.unboxed(variable), metadata)
