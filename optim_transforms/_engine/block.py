"""Makes a transformation of a declaration: its state, and its step over a tree."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, paths, surroundings
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.settings import Setting, Time
from optim_transforms._core.states import BlockState
from optim_transforms._core.types import Extra, PyTree, Transformation
from optim_transforms._engine import introspection, leaves, masks, protocol, rule, storage
from optim_transforms._engine.declaration import Declaration
from optim_transforms._engine.leaves import Leaf

Result = tuple[jax.Array, dict[str, jax.Array]]
Scalars = dict[str, jax.Array]
GIVEN = ("param", "step", "key", "store")


def build(block: Declaration) -> Transformation:
    """The transformation that runs `block`."""
    named = rule.keywords(block.rule)
    own = {*block.buffers, *block.settings}
    # A user's rule may have arguments of its own, with defaults.
    wanted = named.keys() & {*own, *GIVEN} if block.user_defined else set(named)
    for name, parameter in named.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            wanted = wanted - {name} | own
    initials = [buffer.initial for buffer in block.buffers.values()]
    first_values = [initial for initial in initials if isinstance(initial, Setting)]
    return protocol.transformation(
        functools.partial(_init, block),
        functools.partial(_update, block, wanted),
        [*block.settings.values(), *first_values],
    )


def _first_scalars(block: Declaration, params: PyTree) -> dict[str, jax.Array]:
    dtype = dtypes.scalar_dtype(params) if block.scalars else None
    return {name: jnp.zeros((), dtype) for name in block.scalars}


def _advance(block: Declaration, old: Scalars, time: Time) -> tuple[Scalars, dict[str, Any]]:
    """The scalars after one step, and all the values that the block derives from them."""
    values = block.advance(time, **old)
    new = {name: protocol.typed_like(values[name], scalar) for name, scalar in old.items()}
    return new, values | new


def _replay(block: Declaration, types: dict[str, np.dtype], time: Time) -> Scalars:
    """The scalars, of these dtypes, that a run has at `time`."""
    first = {name: jnp.zeros((), dtype) for name, dtype in types.items()}

    def advance(step: jax.Array, old: Scalars) -> Scalars:
        new, _ = _advance(block, old, time._replace(taken=jnp.int32(step)))
        return new

    return jax.lax.fori_loop(0, time.taken, advance, first)


def _init(block: Declaration, params: PyTree) -> PyTree:
    routing = None if block.routing is None else block.routing.in_init(params)
    arrays, structure = jax.tree.flatten(params, is_leaf=lambda node: node is None)
    matrices: list[Matrix | None] = [None] * len(arrays)
    if routing is not None:
        names, _, _ = paths.flatten_with_names(params)
        matrices = [routing.get(name) for name in names]
    trees = {}
    for name in block.buffers:
        create = functools.partial(storage.create, block, name)
        tree = jax.tree.unflatten(structure, map(create, arrays, matrices))
        trees[name] = storage.drop_boxes(block, name, tree, params)
    scalars = _first_scalars(block, params)
    squares = [name for name, buffer in block.buffers.items() if buffer.squares]
    scalar_dtypes = {name: scalar.dtype for name, scalar in scalars.items()}
    return introspection.attach(
        _pack(block, protocol.new_counter(), trees, scalars),
        scalars_after=functools.partial(_replay, block, scalar_dtypes),
        statistics=(*block.statistics, *squares),
        routing=routing,
        scaling=block.scaling,
        settings=block.settings,
        decayed=masks.deferred(masks.picked, block.mask, params) if block.decays else None,
    )


def _update(
    block: Declaration,
    wanted: set[str],
    updates: PyTree,
    state: PyTree,
    params: PyTree,
    extra: Extra,
) -> tuple[PyTree, PyTree]:
    if "param" in wanted:
        leaves.require_params(params, block.title)
    aligned = leaves.align(updates, params, _unpack(block, state), _buffer_like_params(block))
    model = updates if params is None else params
    routing = {} if block.routing is None else block.routing.in_update(model)
    masks.refuse_function_of_a_path(block.mask, params)
    picks = masks.selector(block.mask, params, updates)
    chosen = {
        index: leaf
        for index, leaf in enumerate(aligned.leaves)
        if leaf.update is not None
        and picks(index)
        and (block.routing is None or routing.get(leaf.name))
    }
    for leaf in aligned.leaves:
        if leaf.update is not None:
            _check_buffers(block, leaf, routing.get(leaf.name))

    time = Time.of(state.step, extra)
    old = {name: jnp.asarray(getattr(state, name)) for name in block.scalars}
    scalars, values = _advance(block, old, time)
    values = {name: setting(time) for name, setting in block.settings.items()} | values

    around = surroundings.current(extra)
    on_leaf = rule.Rule(block, wanted, state.step, values, block.seed, around.taken).on_leaf
    on_leaf = leaves.traced_once_per_shape(on_leaf, static_argnums=1)
    outputs = [leaf.update for leaf in aligned.leaves]
    new: dict[str, dict[int, PyTree]] = {name: {} for name in block.buffers}
    for index, leaf in chosen.items():
        outputs[index], buffers = _run(block, on_leaf, wanted, leaf, routing.get(leaf.name))
        for name, buffer in buffers.items():
            new[name][index] = buffer
    if around.taken is not None:
        around.selected.extend(jax.tree.leaves(new))
    trees = {name: aligned.refill(name, new[name]) for name in block.buffers}
    return aligned.tree(outputs), _pack(block, optax.safe_increment(state.step), trees, scalars)


def _buffer_like_params(block: Declaration) -> str | None:
    """The name of a buffer that has every parameter's shape, if there is one."""
    if block.routing is not None:
        return None
    return next((name for name, buffer in block.buffers.items() if not buffer.shape), None)


def _check_buffers(block: Declaration, leaf: Leaf, matrix: Matrix | None) -> None:
    for name, buffer in block.buffers.items():
        shape = storage.stored_shape(block, name, leaf.update.shape, matrix)
        leaves.check_stored(leaf.name, name, leaf.buffers[name], shape)
        storage.check_dtype(buffer, leaf.buffers[name], name, leaf.name)


def _run(
    block: Declaration,
    on_leaf: Callable[..., Result],
    wanted: set[str],
    leaf: Leaf,
    matrix: Matrix | None,
) -> Result:
    rounded = [name for name, buffer in leaf.buffers.items() if storage.rounds(buffer)]
    streams = {name: f"{name}/{leaf.name}" for name in rounded}
    if "key" in wanted:
        streams["key"] = leaf.name
    inputs = rule.Inputs(
        update=leaf.update,
        buffers=leaf.buffers,
        param=leaf.param if "param" in wanted else None,
        seeds={name: np.uint32(paths.fingerprint(text)) for name, text in streams.items()},
        already_stored={},
    )
    try:
        return on_leaf(inputs, matrix)
    except rule.Fault as fault:
        raise ValueError(f"{block.title}, for {paths.label(leaf.name)}, {fault}.") from None
    except Exception as error:
        error.add_note(f"{block.title} raised this for {paths.label(leaf.name)}.")
        raise


def _pack(
    block: Declaration, step: jax.Array, trees: dict[str, PyTree], scalars: Scalars
) -> PyTree:
    if block.state_class is BlockState:
        return BlockState(step=step, buffers=trees)
    return block.state_class(step=step, **trees, **scalars)


def _unpack(block: Declaration, state: PyTree) -> dict[str, PyTree]:
    checks.state(state, block.state_class)
    if block.state_class is not BlockState:
        return {name: getattr(state, name) for name in block.buffers}
    if state.buffers.keys() != block.buffers.keys():
        raise ValueError(
            f"{block.title} has the buffers {sorted(block.buffers)}, but its state holds "
            f"{sorted(state.buffers)}. Use the state that this optimizer's init gave."
        )
    return state.buffers
