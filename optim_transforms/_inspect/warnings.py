"""What `explain` warns of: chains that run, and silently do the wrong thing."""

from collections.abc import Iterator, Mapping
from typing import Any

import optax

from optim_transforms._core import dtypes, freezing, nesting, paths
from optim_transforms._core.paths import some
from optim_transforms._core.states import OptimizerState
from optim_transforms._inspect import optax_states
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._routing import tables

# What goes wrong when the first wrapper is around the second.
_MISPLACED = {
    ("averaged", "accumulate"): "the average moves at every call, not at every real step",
    ("monitored", "accumulate"): "the metrics are those of a micro-batch",
    ("grouped", "accumulate"): "max_norm, starts and schedules in rates act on micro-batches",
    ("grouped", "monitored"): "the metrics leave out the factors, the clip and the other groups",
    ("guarded", "accumulate"): "it clips and judges micro-batches, not their mean",
    ("monitored", "guarded"): "the metrics count skipped steps",
    ("averaged", "guarded"): "the average moves at skipped steps too",
    ("grouped", "guarded"): "each group skips by itself, and starts and rates count skipped steps",
    ("grouped", "averaged"): "the average of a late leaf begins only at its start",
}


def find(root: Stage, params: Mapping[str, Any], reasons: Mapping[str, str]) -> Iterator[str]:
    """A line for each likely mistake in a traced state. `params` lacks the frozen leaves."""
    nodes = list(root.walk())
    yield from _of_precision(nodes, params)
    yield from _of_order(nodes)
    if unused := [name for name, reason in reasons.items() if reason == tables.UNUSED.reason]:
        yield (
            f"Warning: the function that trace_matrices read does not use {some(unused, 3)}, "
            "so the fallback takes it. Trace the whole model, or give it an entry in overrides=."
        )
    yield from _of_waste(nodes, params)
    if any(n.kind in optax_states.SCHEDULED and n.group and n.group.info.start for n in nodes):
        yield (
            "Warning: a schedule of Optax counts its own steps, so for a leaf in starts= it begins "
            "only at that start. The optimizers of this library give it the run's step."
        )
    for node in nodes:
        yield from node.info.warnings()
        skips = isinstance(node.value, optax.ApplyIfFiniteState)
        if skips and any(len(group.grouped.value.groups) > 1 for group in node.groups):
            yield (
                "Warning: optax.apply_if_finite is inside a grouped with starts=, so each group "
                "skips by itself, and their schedules drift apart. Put it around grouped."
            )
        if _wrapper(node) == "guarded" and any(map(_has_several_stages, node.lineage())):
            yield (
                "Warning: guarded is one of several stages of a chain or a partition. The others "
                "see scaled or bad gradients, and still run in a skipped step. Put it around them."
            )
        if frozen := sorted(_frozen_unseen(node)):
            yield (
                f"Warning: guarded counts the gradient of {some(frozen)}, though it does not move: "
                "a stage between it and grouped hides that. Put that stage inside grouped."
            )
    if any(map(_is_sharded_variable, paths.find(paths.is_empty_box, root.value))):
        yield (
            "Warning: NNX cannot shard this state, since it has placeholders inside variables that "
            "have a sharding. Put for_nnx around the whole optimizer."
        )
    if any(map(_is_nested_optimizer, nodes)):
        yield (
            "Warning: a complete optimizer is nested in make_optimizer, so the update gets two "
            "minus signs, and ascends unless a third undoes one. Pass its blocks, such as "
            "scale_by_adam(), or use optax.chain."
        )


def _has_several_stages(node: Stage) -> bool:
    return (node.is_chain and len(node.children) > 1) or isinstance(node.value, optax.MaskedState)


def _frozen_unseen(node: Stage) -> set[str]:
    """The frozen and late leaves under a guard that cannot see their `grouped`."""
    if _wrapper(node) != "guarded" or freezing.outermost_grouped(node.value):
        return set()
    late = (group.members for group in node.walk() if group.info.start)
    return set().union(*late, *(inner.info.frozen for inner in node.walk()))


def _is_sharded_variable(box: Any) -> bool:
    """Whether an NNX variable has a sharding, under the name that any version of Flax gives it."""
    metadata = box.get_metadata() if hasattr(box, "get_metadata") else {}
    return any(metadata.get(name) for name in ("out_sharding", "sharding_names", "sharding"))


def _of_precision(nodes: list[Stage], params: Mapping[str, Any]) -> Iterator[str]:
    rounded = {name for node in nodes for name in node.info.rounded}
    if exposed := [n for n, p in params.items() if dtypes.is_half(p) and n not in rounded]:
        yield (
            f"Warning: half precision will round away small updates of {some(exposed)}. Wrap the "
            "optimizer in compensated or stochastically_rounded."
        )
    if tiny := [name for name, param in params.items() if dtypes.is_tiny(param)]:
        yield (
            f"Warning: float8 will round away most updates of {some(tiny)}. Keep what you train "
            "in bfloat16 or float32, and cast it inside the model."
        )
    followed = [name for node in nodes for name in node.info.rounded if _is_followed(node, name)]
    if followed := [name for name in followed if name in params]:
        yield (
            f"Warning: a stage follows the rounding wrapper. If it changes the update of "
            f"{some(followed)}, that is rounded away again. Wrap the whole chain."
        )


def _of_order(nodes: list[Stage]) -> Iterator[str]:
    for node in nodes:
        for above in node.lineage() if _wrapper(node) else ():
            pair = _wrapper(above), _wrapper(node)
            if pair in _MISPLACED and not above.info.only_freezes:
                yield (
                    f"Warning: {pair[0]} is around {pair[1]}, so {_MISPLACED[pair]}. Nest the "
                    f"wrappers as {nesting.ORDER}."
                )


def _of_waste(nodes: list[Stage], trained: Mapping[str, Any]) -> Iterator[str]:
    for node in filter(_wrapper, nodes):
        held = dict.fromkeys(name for named in node.buffers.values() for name in named)
        if not node.is_ours:
            continue
        if frozen := [name for name in held if name not in trained]:
            yield (
                f"Warning: {_wrapper(node)} keeps buffers for {some(frozen)}, though frozen: a "
                "stage between it and grouped hides that. Put that stage inside grouped."
            )
        for partition in filter(_has_stateless_side, node.walk()):
            busy = {name for inner in partition.walk() for name in _names_in(inner)}
            if idle := [name for name in held if name not in busy]:
                yield (
                    f"Warning: {_wrapper(node)} keeps buffers for {some(idle)}, which an "
                    "optax.partition seems to freeze. Under grouped(tx, frozen=..) it keeps none."
                )


def _wrapper(node: Stage) -> str:
    return "accumulate" if nesting.accumulates(node.value) else nesting.wrapper(node.value)


def _has_stateless_side(node: Stage) -> bool:
    """Whether this is a user's partition with a side like `optax.set_to_zero()`."""
    if not isinstance(node.value, optax.PartitionState) or node.info.routing is not None:
        return False
    sides = node.value.inner_states.values()
    return any(isinstance(side.inner_state, optax.EmptyState) for side in sides)


def _names_in(node: Stage) -> list[str]:
    return [*node.info.trains(), *(name for named in node.buffers.values() for name in named)]


def _is_followed(node: Stage, name: str) -> bool:
    """Whether a later stage of some chain, or a factor of `grouped`, gets this leaf's output."""
    for stage in node.lineage():
        factor = (stage.info.factors or {}).get(name, 1.0)
        if not isinstance(factor, float) or factor != 1:
            return True
        chain = stage.parent
        if chain is not None and chain.is_chain:
            # A dict's children are sorted, but it keeps the order in which they run.
            is_named = isinstance(chain.value, dict)
            if stage.key != (str([*chain.value][-1]) if is_named else chain.children[-1].key):
                return True
    return False


def _is_nested_optimizer(node: Stage) -> bool:
    if not isinstance(node.value, OptimizerState):
        return False
    for stage in node.lineage():
        if stage is not node and stage.info.applies_rate:
            return True
        if stage.info.is_branch:
            break
    return False
