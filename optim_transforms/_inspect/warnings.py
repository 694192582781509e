"""What `explain` warns of: waste, and faults around our stages that they cannot see in a step."""

from collections.abc import Iterator, Mapping
from typing import Any

import optax

from optim_transforms._core import dtypes, nesting, paths
from optim_transforms._core.paths import some
from optim_transforms._core.states import GuardedState, OptimizerState
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._routing import tables


def find(root: Stage, params: Mapping[str, Any], reasons: Mapping[str, str]) -> Iterator[str]:
    """A line for each likely mistake in a traced state. `params` lacks the frozen leaves."""
    nodes = list(root.walk())
    yield from _of_precision(nodes, params)
    yield from _of_waste(nodes, params)
    if unused := [name for name, reason in reasons.items() if reason == tables.UNUSED.reason]:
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


def _is_sharded_variable(box: Any) -> bool:
    """Whether an NNX variable has a sharding, under the name that any version of Flax gives it."""
    metadata = box.get_metadata() if hasattr(box, "get_metadata") else {}
    return any(metadata.get(name) for name in ("out_sharding", "sharding_names", "sharding"))


def _of_precision(nodes: list[Stage], params: Mapping[str, Any]) -> Iterator[str]:
    rounds = (OptimizerState, *nesting.ROUNDERS)
    rounders = [node for node in nodes if isinstance(node.value, rounds)]
    rounded = {name for node in rounders for name in node.info.trains()}
    final = {name for node in rounders if not _is_followed(node) for name in node.info.trains()}
    narrow = [name for name, x in params.items() if dtypes.is_half(x) or dtypes.is_tiny(x)]
    if exposed := [name for name in narrow if name not in rounded]:
        yield (
            f"Warning: its dtype will round away small updates of {some(exposed)}, which no "
            "optimizer of ours trains. Wrap the optimizer in compensated or stochastically_rounded."
        )
    if followed := [name for name in narrow if name in rounded - final]:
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
            if frozen := [name for name in named if name not in trained]:
                yield (
                    f"Warning: a wrapper keeps {field!r} for {some(frozen)}, though frozen: a "
                    "stage between it and grouped hides that. Put that stage inside grouped."
                )
            for partition in filter(_has_stateless_side, node.walk()):
                busy = {name for inner in partition.walk() for name in _names_in(inner)}
                if idle := [name for name in named if name not in busy]:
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
    return [*node.info.trains(), *(name for named in node.buffers.values() for name in named)]
