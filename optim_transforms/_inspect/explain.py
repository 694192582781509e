"""Finds what a transformation keeps for each parameter, from shapes alone."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.states import OptimizerState
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._inspect import state_tree
from optim_transforms._inspect.explanation import Explanation, Note, Row
from optim_transforms._inspect.metrics import LEAF_FIGURES
from optim_transforms._inspect.warnings import find
from optim_transforms._routing.tables import Found


def explain(tx: AnyTransformation, params: PyTree) -> Explanation:
    """Lists each parameter's buffers and their size, its group and decay, and Muon's routing.

    It allocates nothing, so it works on the shapes of a model that does not fit in memory. It
    warns of buffers for frozen leaves, and of what our stages cannot see in a step: half-precision
    parameters that Optax's stages leave unrounded, and a guard that covers a part of a chain.

    Args:
        tx: Any transformation.
        params: The parameters, or a tree of `jax.ShapeDtypeStruct`.

    Examples:
        >>> print(ot.explain(ot.adam(1e-3), {"w": jax.ShapeDtypeStruct((1000, 500), "float32")}))
        parameter  shape        dtype    buffers                  state
        w          (1000, 500)  float32  mu float32, nu float32  4.0 MB
        Shared: 36 B in count, last_rate, step (5), weight (2).
        Total: 4.0 MB of state for 500,000 parameters.
    """
    checks.transformation("tx", tx)
    return state_tree.trace_init(tx, params, lambda root: _explanation(root, params))


def _explanation(root: state_tree.Stage, params: PyTree) -> Explanation:
    arrays = state_tree.named_arrays(params)
    buffers, shared = collections.defaultdict(list), []
    routing: dict[str, Any] = {}
    reasons: dict[str, str] = {}
    for node in root.walk():
        # A block inside `route` sees only the matrices, so the outermost routing is the true one.
        if isinstance(found := node.info.routing, Found) and found.keys() - routing.keys():
            reasons = found.reasons | reasons
        routing = {**(found or {}), **routing}
        fields = ["factors"] if node is node.group else node.shared.keys() & LEAF_FIGURES
        by_leaf = {
            field: paths.named_leaves(getattr(node.value, field)) for field in sorted(fields)
        }
        shared += [(field, _bytes(x)) for field, x in node.shared.items() if field not in by_leaf]
        for field, named in (node.buffers | by_leaf).items():
            for name, buffer in named.items():
                if (owner := paths.enclosing(name, arrays)) is None:
                    shared.append((f"{field}/{name}", _bytes(buffer)))
                else:
                    buffers[owner].append((field, buffer))
    rows = tuple(
        Row(
            path=name,
            shape=jnp.shape(param),
            dtype=str(dtypes.dtype_of(param)),
            buffers=tuple(
                (field, str(jnp.asarray(jax.tree.leaves(buffer)[0]).dtype))
                for field, buffer in buffers[name]
                if jax.tree.leaves(buffer)
            ),
            bytes=_bytes([buffer for _, buffer in buffers[name]]),
            routing=(routing[name] or "fallback") if name in routing else None,
        )
        for name, param in arrays.items()
    )
    notes = _notes(root, arrays, reasons)
    trained = {name: param for name, param in arrays.items() if not notes[name].frozen}
    warnings = dict.fromkeys(find(root, trained, reasons))
    return Explanation(rows, tuple(shared), _bytes(root.value), tuple(warnings), notes)


def _notes(
    root: state_tree.Stage, params: dict[str, Any], reasons: dict[str, str]
) -> dict[str, Note]:
    notes = {name: Note(reason=reasons.get(name)) for name in params}

    def note(names: Iterable[str], **facts: Any) -> None:
        notes.update({name: notes[name]._replace(**facts) for name in names if name in notes})

    nodes = list(root.walk())
    for node in nodes:
        if isinstance(node.value, OptimizerState):
            note(node.info.trains(), decayed=False)
    for node in nodes:
        # An optimizer of Optax, such as Muon's fallback, does not say whether it decays.
        note(
            () if node.is_ours else (n for named in node.buffers.values() for n in named),
            decayed=None,
        )
        note(node.info.frozen, frozen=True, decayed=False)
        for name, factor in (node.info.factors or {}).items():
            old = notes[name]
            note([name], factor=_product(old.factor, factor), start=max(old.start, node.info.start))
    for node in nodes:
        note(node.info.decayed() if node.info.decayed else (), decayed=True)
    return notes


def _product(outer: Any, inner: Any) -> Any:
    """The factor of a leaf under two `grouped`s."""
    if isinstance(outer, float) and outer == 1:
        return inner
    if callable(outer) or callable(inner):
        return lambda step: math.prod(x(step) if callable(x) else x for x in (outer, inner))
    return np.asarray(outer) * np.asarray(inner)


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in map(jnp.asarray, jax.tree.leaves(tree)))
