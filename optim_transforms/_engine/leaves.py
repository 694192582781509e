"""Lines up gradients, parameters and buffers, so that a block can be written for one array."""

import contextlib
import contextvars
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from optim_transforms._core import dtypes, paths, settings
from optim_transforms._core.dtypes import is_complex
from optim_transforms._core.states import Quantized
from optim_transforms._core.types import DType, PyTree, Scalar
from optim_transforms._engine import int8_storage, sharding


class Leaf(NamedTuple):
    """One parameter's share of an update.

    `update` is the gradient in the working dtype, or `None` if the leaf sits this step out. The
    other fields are as the caller gave them, and `None` if it did not.
    """

    name: str
    update: Any
    gradient: Any
    param: Any
    buffers: dict[str, Any]


class _Slots(NamedTuple):
    """A flattened tree of buffers, and the position in it of each leaf of the gradients."""

    arrays: list[Any]
    structure: PyTreeDef
    positions: list[Any]


class Aligned(NamedTuple):
    """The leaves of an update, and the structures to put results back into."""

    leaves: list[Leaf]
    structure: PyTreeDef
    slots: dict[str, _Slots]
    has_params: bool

    def tree(self, values: Iterable[Any]) -> PyTree:
        """A tree like the gradients, from one value for each leaf."""
        return self.structure.unflatten(values)

    def refill(self, buffer: str, new: Mapping[int, Any]) -> PyTree:
        """The tree of one buffer, with new arrays for the leaves at some indices."""
        arrays, structure, positions = self.slots[buffer]
        placed = {positions[index]: array for index, array in new.items()}
        return structure.unflatten(placed.get(i, old) for i, old in enumerate(arrays))


@dataclasses.dataclass
class _Step:
    """An update in progress. Its first block names and checks the tree for all the others."""

    params: PyTree
    first: Aligned | None = None


_step: contextvars.ContextVar[_Step | None] = contextvars.ContextVar("step", default=None)


@contextlib.contextmanager
def one_step(params: PyTree) -> Iterator[None]:
    """Lets the blocks that run inside, and that get the same `params`, share one alignment."""
    token = _step.set(None if params is None else _Step(params))
    try:
        yield
    finally:
        _step.reset(token)


def is_in_step(params: PyTree) -> bool:
    """Whether `one_step` is in force for this very tree."""
    step = _step.get()
    return step is not None and step.params is params


def align(
    updates: PyTree,
    params: PyTree = None,
    buffers: Mapping[str, PyTree] | None = None,
    stand_in: str | None = None,
) -> Aligned:
    """Checks and lines up an update. Without `params`, the buffer `stand_in` speaks for them."""
    gradients, structure = jax.tree.flatten(updates, is_leaf=lambda node: node is None)
    step = _step.get() if is_in_step(params) else None
    if step and step.first and step.first.structure == structure:
        earlier = step.first.leaves
    else:
        earlier = _named_params(updates, params)
    names = [leaf.name for leaf in earlier]
    slots = {
        key: _slots(tree, names, gradients, structure) for key, tree in (buffers or {}).items()
    }
    leaves = []
    for index, gradient in enumerate(gradients):
        name, checked, _, param, _ = earlier[index]
        if gradient is None:
            leaves.append(Leaf(name, update=None, gradient=None, param=param, buffers={}))
            continue
        own = {key: each.arrays[each.positions[index]] for key, each in slots.items()}
        update = gradient
        if checked is None or getattr(gradient, "aval", None) != checked.aval:
            # Whether a leaf trains is decided by the best witness at hand.
            witness = param
            if params is None:
                witness = own[stand_in] if stand_in else gradient
            update = _working_update(name, gradient, param, witness)
        leaves.append(Leaf(name, update=update, gradient=gradient, param=param, buffers=own))
    aligned = Aligned(leaves, structure, slots, has_params=params is not None)
    if step and not step.first:
        step.first = aligned
    return aligned


def _named_params(updates: PyTree, params: PyTree) -> list[Leaf]:
    """A leaf for each gradient, with only its name and its parameter."""
    names, _, structure = paths.flatten_with_names(updates)
    paths.refuse_repeats(names)
    try:
        each = [None] * len(names) if params is None else structure.flatten_up_to(params)
    except (ValueError, TypeError) as error:
        other_names, _, _ = paths.flatten_with_names(params)
        raise _mismatch("params", set(names) ^ set(other_names)) from error
    return [
        Leaf(name, update=None, gradient=None, param=param, buffers={})
        for name, param in zip(names, each, strict=True)
    ]


def _working_update(name: str, gradient: Any, param: Any, witness: Any) -> jax.Array | None:
    if dtypes.dtype_of(gradient) == jax.dtypes.float0:
        return None
    if isinstance(witness, Quantized):
        witness = jax.eval_shape(int8_storage.read, witness)
    _check_gradient(name, gradient, param, witness)
    if not dtypes.is_floating(witness):
        return None
    return dtypes.as_array(gradient, dtypes.working_dtype(gradient, witness))


def shape_of(buffer: PyTree) -> Any:
    """The shape of a buffer, a list of them if it is in pieces, or `None` if there is none."""
    if isinstance(buffer, Quantized):
        codes, scales = map(jnp.shape, jax.tree.leaves(buffer))
        return codes if int8_storage.fits(buffer) else f"{codes}, with scales of shape {scales}"
    if isinstance(buffer, tuple):
        return list(map(shape_of, buffer))
    return None if buffer is None else np.shape(buffer)


def check_stored(name: str, field: str, stored: PyTree, expected: Any) -> None:
    """Refuses a state that was made for other parameters. `None` stands for no buffer."""
    found = shape_of(stored)
    if found == expected:
        return
    where = f"{field!r} for {paths.label(name)}"
    fault = f"has no buffer {where}" if found is None else f"has a buffer {where} of shape {found}"
    needed = "none" if expected is None else f"one of shape {expected}"
    raise ValueError(
        f"The state {fault}, where {needed} is needed. Call init with the parameters that update "
        "gets, or move a saved state to them with transfer_state."
    )


def apply(rule: Callable[..., Any], *arrays: jax.Array, **values: Scalar) -> Any:
    """Calls a function of arrays, with the settings' values in the first array's precision."""
    cast = {name: settings.cast(value, arrays[0].dtype) for name, value in values.items()}
    # Strict promotion has no way to scale a complex array by a real one.
    with jax.numpy_dtype_promotion("standard"):
        return rule(*arrays, **cast)


def traced_once_per_shape(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`function`, jitted if a program is being traced, so that leaves of one type share its code.

    Outside `jit` it is left alone, since each new closure would be compiled again.
    """
    is_tracing = isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)
    return jax.jit(function, **options) if is_tracing else function


def broadcast_nones(aligned: Aligned, updates: Sequence[Any] | None = None) -> PyTree:
    """The input for inner blocks: the working updates, with a `None` for each idle parameter.

    One `None` in the gradients may stand for a whole subtree, and Optax's masks need one for each
    leaf. `updates` replaces the leaves' own.
    """

    def of_leaf(leaf: Leaf, update: Any) -> PyTree:
        if update is not None:
            return update
        if not aligned.has_params:
            # An integer gradient may belong to a floating parameter: its buffer will tell.
            return leaf.gradient
        return jax.tree.map(lambda _: None, leaf.param)

    if updates is None:
        updates = [leaf.update for leaf in aligned.leaves]
    return aligned.tree(map(of_leaf, aligned.leaves, updates))


def map_floating(rule: Callable[[Any], Any], params: PyTree) -> PyTree:
    """`rule(param)` for each floating leaf, and `None` for the others."""
    return jax.tree.map(lambda param: rule(param) if dtypes.is_floating(param) else None, params)


def zero_buffers(params: PyTree) -> PyTree:
    """Zeros in the working dtype and the sharding of each floating leaf."""
    return map_floating(lambda p: sharding.full_like(p, 0, dtypes.working_dtype(p)), params)


def zero_update(leaf: Leaf) -> PyTree:
    """The update that leaves a parameter as it is."""

    def zeros(like: Any) -> jax.Array | None:
        if isinstance(like, numbers.Number) and leaf.gradient is not None:
            return jnp.zeros((), jnp.result_type(like))
        # Python values and random keys in an Equinox module must not be added to.
        if not isinstance(like, jax.Array | np.ndarray | np.generic):
            return None
        if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return None
        if like.dtype == jax.dtypes.float0:
            return jnp.zeros(jnp.shape(like), jnp.int32)
        return sharding.full_like(like, 0, dtypes.dtype_of(like))

    return jax.tree.map(zeros, leaf.gradient if leaf.param is None else leaf.param)


def output_dtype(leaf: Leaf, otherwise: DType = jnp.float32) -> np.dtype:
    """The wider of the gradient's and the parameter's dtype."""
    given = [dtypes.dtype_of(x) for x in (leaf.gradient, leaf.param) if dtypes.is_floating(x)]
    return dtypes.wider(*given) if given else jnp.dtype(otherwise)


def check_trains(name: str, buffer: PyTree, params: Mapping[str, Any]) -> None:
    """Refuses parameters that lack the leaf of a buffer, or have it in another shape."""
    if name not in params or jnp.shape(params[name]) != shape_of(buffer):
        raise ValueError(
            f"state has {paths.label(name)} with shape {shape_of(buffer)}, and params does not. "
            "Pass the parameters that this state trains. After vmap, pass those of every member."
        )


def require_params(params: PyTree, purpose: str) -> None:
    """Refuses `params=None`."""
    if params is None:
        raise ValueError(f"{purpose} needs the parameters: call update(grads, state, params).")


def _slots(tree: PyTree, names: list[str], gradients: list[Any], structure: PyTreeDef) -> _Slots:
    arrays, own_structure = jax.tree.flatten(tree, is_leaf=lambda node: node is None)
    if own_structure == structure:
        return _Slots(arrays, own_structure, list(range(len(arrays))))
    # A buffer may lack its leaf's Flax box, and a None may stand for a subtree, so go by name.
    trained = {
        name for name, gradient in zip(names, gradients, strict=True) if gradient is not None
    }
    own_names, arrays, own_structure = paths.flatten_to(tree, trained)
    positions = {name: position for position, name in enumerate(own_names)}
    idle = set(names) - trained
    on_one_side = positions.keys() ^ set(names)
    unmatched = {name for name in on_one_side if idle.isdisjoint(paths.prefixes(name))}
    if unmatched:
        raise _mismatch("the state", unmatched)
    return _Slots(arrays, own_structure, list(map(positions.get, names)))


def _mismatch(what: str, unmatched: set[str]) -> ValueError:
    detail = f"at {', '.join(sorted(unmatched)[:5])}" if unmatched else "in their containers"
    return ValueError(
        f"The gradients and {what} differ {detail}. Pass the same tree to init and update, and "
        "pass params if a gradient is None."
    )


def _check_gradient(name: str, gradient: Any, param: Any, like: Any) -> None:
    if like is None:
        return
    if not jax.tree_util.all_leaves([like]):
        raise ValueError(f"{paths.label(name)} is a tree, but its gradient is one array.")
    if jnp.shape(gradient) != jnp.shape(like):
        raise ValueError(
            f"{paths.label(name)} has shape {jnp.shape(like)}, but its gradient has shape "
            f"{jnp.shape(gradient)}. Give each gradient its parameter's shape."
        )
    if dtypes.is_complex(gradient) and dtypes.is_floating(param) and not dtypes.is_complex(param):
        raise ValueError(
            f"{paths.label(name)} is real, but its gradient is complex. Pass the real part."
        )


def split_complex(tree: PyTree) -> PyTree:
    """Gives each complex leaf a last axis that holds its real and its imaginary part."""
    return jax.tree.map(lambda x: jnp.stack([x.real, x.imag], -1) if is_complex(x) else x, tree)


def join_complex(pairs: PyTree, original: PyTree) -> PyTree:
    """Undoes `split_complex(original)`, keeping each `None` of `pairs`."""

    def join_leaf(pair: Any, like: Any) -> PyTree:
        if pair is None or not is_complex(like):
            return pair
        return jax.lax.complex(pair[..., 0], pair[..., 1])

    return jax.tree.map(join_leaf, pairs, original, is_leaf=lambda node: node is None)
