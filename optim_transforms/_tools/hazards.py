"""What `explain` warns of: chains that run, and silently do the wrong thing."""

from collections.abc import Iterator, Mapping
from typing import Any

import optax

from optim_transforms._core import dtypes, paths
from optim_transforms._core.states import OptimizerState
from optim_transforms._tools.anatomy import Node


def find(root: Node, params: Mapping[str, Any]) -> Iterator[str]:
    """A line for each hazard in a state from `trace_init`."""
    nodes = list(root.walk())
    rounded = {name for node in nodes for name in node.notes.rounded}
    if exposed := [n for n, p in params.items() if dtypes.is_half(p) and n not in rounded]:
        yield (
            f"Warning: half precision will round away small updates of {_some(exposed)}. Wrap the "
            "optimizer in compensated or stochastically_rounded."
        )
    if tiny := [name for name, param in params.items() if dtypes.is_tiny(param)]:
        yield (
            f"Warning: float8 will round away most updates of {_some(tiny)}. Keep what you train "
            "in bfloat16 or float32, and cast it inside the model."
        )
    if followed := [name for node in nodes if _is_followed(node) for name in node.notes.rounded]:
        yield (
            f"Warning: a stage follows the rounding wrapper. If it changes the update of "
            f"{_some(followed)}, that is rounded away again. Wrap the whole chain."
        )
    if any(map(_is_nested_optimizer, nodes)):
        yield (
            "Warning: a complete optimizer is nested in make_optimizer, so the update gets two "
            "minus signs, and ascends unless a third undoes one. Pass its blocks, such as "
            "scale_by_adam(), or use optax.chain."
        )


def _some(names: list[str]) -> str:
    return paths.label(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _is_followed(node: Node) -> bool:
    """Whether a later stage of some chain gets the output of `node`."""
    for stage in node.lineage():
        chain = stage.parent
        if chain is None:
            break
        if type(chain.value) is tuple and stage is not chain.children[-1]:
            return True
        is_partition = chain.parent is not None and isinstance(
            chain.parent.value, optax.PartitionState
        )
        if (
            isinstance(chain.value, dict)
            and not is_partition
            and stage.key != str([*chain.value][-1])
        ):
            return True
    return False


def _is_nested_optimizer(node: Node) -> bool:
    if not isinstance(node.value, OptimizerState):
        return False
    for stage in node.lineage():
        if stage is not node and stage.notes.applies_rate:
            return True
        if stage.notes.is_branch:
            break
    return False
