"""`explain`: what a transformation keeps for each parameter, and what looks wrong in it."""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, nesting, paths
from optim_transforms._core.paths import some
from optim_transforms._core.states import GuardedState, OptimizerState
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._inspect import state_tree
from optim_transforms._inspect.explanation import Explanation, Row
from optim_transforms._inspect.metrics import LEAF_FIGURES
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._routing import tables
from optim_transforms._routing.tables import Found, Routing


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


def _explanation(root: Stage, params: PyTree) -> Explanation:
    arrays = state_tree.named_arrays(params)
    buffers, shared = _contents(root, arrays)
    routing, reasons = _routing(root)
    training = _training(root)
    rows = tuple(
        Row(
            path=name,
            shape=jnp.shape(param),
            dtype=str(dtypes.dtype_of(param)),
            buffers=tuple((field, _dtype(buffer)) for field, buffer in buffers[name]),
            bytes=_bytes([buffer for _, buffer in buffers[name]]),
            routing=(routing[name] or "fallback") if name in routing else None,
            reason=reasons.get(name),
            **training[name],
        )
        for name, param in arrays.items()
    )
    trained = {row.path: arrays[row.path] for row in rows if not row.frozen}
    warnings = dict.fromkeys(_warnings(root, trained, reasons))
    return Explanation(
        rows=rows, shared=tuple(shared), total_bytes=_bytes(root.value), warnings=tuple(warnings)
    )


def _contents(
    root: Stage, params: Collection[str]
) -> tuple[dict[str, list[tuple[str, PyTree]]], list[tuple[str, int]]]:
    """The named buffers of each parameter, and the names and sizes of all other arrays."""
    buffers = collections.defaultdict(list)
    shared = []
    for node in root.walk():
        fields = ["factors"] if node is node.group else sorted(node.shared.keys() & LEAF_FIGURES)
        by_leaf = {field: paths.named_leaves(getattr(node.value, field)) for field in fields}
        shared += [(field, _bytes(x)) for field, x in node.shared.items() if field not in by_leaf]
        for field, named in (node.buffers | by_leaf).items():
            for name, buffer in named.items():
                owner = paths.enclosing(name, params)
                if owner is None:
                    shared.append((f"{field}/{name}", _bytes(buffer)))
                elif jax.tree.leaves(buffer):
                    buffers[owner].append((field, buffer))
    return buffers, shared


def _routing(root: Stage) -> tuple[Routing, dict[str, str]]:
    """Where each leaf goes, and why."""
    routing: Routing = {}
    reasons: dict[str, str] = {}
    for node in root.walk():
        # A block inside `route` sees only the matrices, so the outermost routing is the true one.
        found = node.info.routing or {}
        if isinstance(found, Found) and found.keys() - routing.keys():
            reasons = found.reasons | reasons
        routing = {**found, **routing}
    return routing, reasons


def _training(root: Stage) -> dict[str, dict[str, Any]]:
    """For each leaf, the fields of its `Row` that say how it is trained."""
    facts: dict[str, dict[str, Any]] = collections.defaultdict(dict)

    def record(names: Iterable[str], **values: object) -> None:
        for name in names:
            facts[name] |= values

    nodes = list(root.walk())
    for node in nodes:
        if isinstance(node.value, OptimizerState):
            record(node.info.trains(), decayed=False)
    for node in nodes:
        # An optimizer of Optax, such as Muon's fallback, does not say whether it decays.
        if not node.is_ours:
            record(node.owners, decayed=None)
        record(node.info.frozen, frozen=True, decayed=False)
        for name, factor in (node.info.factors or {}).items():
            own = facts[name]
            own["factor"] = _product(own.get("factor", 1.0), factor)
            own["start"] = max(own.get("start", 0), node.info.start)
    for node in nodes:
        if node.info.decayed:
            record(node.info.decayed(), decayed=True)
    return facts


def _dtype(buffer: PyTree) -> str:
    first, *_ = jax.tree.leaves(buffer)
    return str(jnp.asarray(first).dtype)


def _product(outer: Any, inner: Any) -> Any:
    """The factor of a leaf under two `grouped`s."""
    if isinstance(outer, float) and outer == 1:
        return inner
    if callable(outer) or callable(inner):
        return lambda step: math.prod(x(step) if callable(x) else x for x in (outer, inner))
    return np.asarray(outer) * np.asarray(inner)


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in map(jnp.asarray, jax.tree.leaves(tree)))


def _warnings(root: Stage, params: Mapping[str, Any], reasons: Mapping[str, str]) -> Iterator[str]:
    """A line for each likely mistake in a traced state. `params` lacks the frozen leaves."""
    nodes = list(root.walk())
    yield from _of_precision(nodes, params)
    yield from _of_waste(nodes, params)
    unused = [name for name, reason in reasons.items() if reason == tables.UNUSED.reason]
    if unused:
        yield (
            f"Warning: the function that trace_matrices read does not use {some(unused, 3)}, "
            "so the fallback takes it. Trace the whole model, or give it an entry in overrides=."
        )
    guards = (node for node in nodes if isinstance(node.value, GuardedState))
    if any(_has_several_stages(above) for guard in guards for above in guard.lineage()):
        yield (
            "Warning: guarded is one of several stages of a chain or a partition. The others "
            "see scaled or bad gradients, and still run in a skipped step. Put it around them."
        )
    if any(map(_is_sharded_variable, paths.find(paths.is_empty_box, root.value))):
        yield (
            "Warning: NNX cannot shard this state, since it has placeholders inside variables that "
            "have a sharding. Put for_nnx around the whole optimizer."
        )


def _has_several_stages(node: Stage) -> bool:
    return (node.is_chain and len(node.children) > 1) or isinstance(node.value, optax.MaskedState)


def _is_sharded_variable(box: PyTree) -> bool:
    """Whether an NNX variable has a sharding, under the name that any version of Flax gives it."""
    metadata = box.get_metadata() if hasattr(box, "get_metadata") else {}
    return any(metadata.get(name) for name in ("out_sharding", "sharding_names", "sharding"))


def _of_precision(nodes: list[Stage], params: Mapping[str, Any]) -> Iterator[str]:
    rounds = (OptimizerState, *nesting.ROUNDERS)
    rounders = [node for node in nodes if isinstance(node.value, rounds)]
    rounded = {name for node in rounders for name in node.info.trains()}
    final = {name for node in rounders if not _is_followed(node) for name in node.info.trains()}
    narrow = [name for name, x in params.items() if dtypes.is_half(x) or dtypes.is_tiny(x)]
    exposed = [name for name in narrow if name not in rounded]
    if exposed:
        yield (
            f"Warning: its dtype will round away small updates of {some(exposed)}, which no "
            "optimizer of ours trains. Wrap the optimizer in compensated or stochastically_rounded."
        )
    followed = [name for name in narrow if name in rounded - final]
    if followed:
        yield (
            f"Warning: a stage follows the rounding of {some(followed)}. If it changes the update, "
            "that is rounded away again. Wrap the whole chain in stochastically_rounded."
        )


def _is_followed(node: Stage) -> bool:
    """Whether a later stage of a chain gets the update that this stage has rounded."""
    for stage in node.lineage():
        if stage.parent is not None and stage.parent.is_chain and not _is_last(stage):
            is_wrapped = any(isinstance(x.value, nesting.WRAPPERS) for x in stage.parent.lineage())
            # A wrapper rounds in an optimizer's place, but not in that of a rounding wrapper.
            if not is_wrapped or not isinstance(node.value, OptimizerState):
                return True
    return False


def _is_last(stage: Stage) -> bool:
    assert stage.parent is not None
    chain = stage.parent
    # A dict's children are sorted, but it keeps the order in which they run.
    last = str([*chain.value][-1]) if isinstance(chain.value, dict) else chain.children[-1].key
    return stage.key == last


def _of_waste(nodes: list[Stage], trained: Mapping[str, Any]) -> Iterator[str]:
    for node in nodes:
        if not isinstance(node.value, nesting.WRAPPERS):
            continue
        for field, named in node.buffers.items():
            frozen = [name for name in named if name not in trained]
            if frozen:
                yield (
                    f"Warning: a wrapper keeps {field!r} for {some(frozen)}, though frozen: a "
                    "stage between it and grouped hides that. Put that stage inside grouped."
                )
            for partition in filter(_has_stateless_side, node.walk()):
                busy = {name for inner in partition.walk() for name in _names_in(inner)}
                idle = [name for name in named if name not in busy]
                if idle:
                    yield (
                        f"Warning: a wrapper keeps {field!r} for {some(idle)}, which a partition "
                        "seems to freeze. Under grouped(tx, frozen=..) it keeps none."
                    )


def _has_stateless_side(node: Stage) -> bool:
    """Whether this is a user's partition with a side like `optax.set_to_zero()`."""
    if not isinstance(node.value, optax.PartitionState) or node.info.routing is not None:
        return False
    sides = node.value.inner_states.values()
    return any(isinstance(side.inner_state, optax.EmptyState) for side in sides)


def _names_in(node: Stage) -> list[str]:
    return [*node.info.trains(), *node.owners]
