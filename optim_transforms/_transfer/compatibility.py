"""Whether two buffers of one name hold the same quantity."""

from optim_transforms._core import states
from optim_transforms._inspect import optax_states, state_tree
from optim_transforms._inspect.state_tree import Stage

_VELOCITIES = (states.VelocityState, states.LookAheadVelocityState)


def user_buffers(node: Stage | None) -> tuple[str, ...] | None:
    """The buffer names of a user's block, which exchanges buffers only with its like."""
    is_users = node is not None and isinstance(node.value, states.BlockState)
    return tuple(sorted(node.value.buffers)) if node and is_users else None


def check(new: Stage, old: Stage | None, field: str) -> None:
    """Refuses to fill `new` from `old`, or from a PyTorch optimizer if that is `None`."""
    is_lions = [
        side is not None and isinstance(side.value, states.LionState) for side in (new, old)
    ]
    if is_lions[0] != is_lions[1]:
        raise ValueError(
            f"Lion's {field!r} is another quantity than this one, with another decay and no bias "
            "correction: the old state is that of another kind of optimizer."
        )
    if old is not None and old.kind != new.kind:
        for side in (old, new):
            if not side.is_ours and side.kind not in optax_states.ALIKE:
                raise ValueError(
                    f"{field!r} of {old.kind} and of {new.kind} are different quantities: the "
                    "old state is that of another kind of optimizer."
                )
    if field == "trace" and _includes_rate(new) != (old is not None and _includes_rate(old)):
        inside = "new" if _includes_rate(new) else "old"
        raise ValueError(
            f"The {inside} optimizer's momentum ('trace') includes the learning rate, as in "
            "heavy_ball and rmsprop, and the other's does not, as in sgd. They cannot be "
            "exchanged: continue with an optimizer of the same kind."
        )
    # The moments of a known optimizer come before its rate. These blocks may be on either side.
    may_follow_rate = any(
        side and (user_buffers(side) or _is_after_rate(side)) for side in (new, old)
    )
    if may_follow_rate and _includes_rate(new) != (old is not None and _includes_rate(old)):
        raise ValueError(
            f"{field!r} comes after the learning rate in one optimizer, and before it in "
            "the other. Keep the block in its place, or put its buffer's name in discard=."
        )
    if field == "nu_max" and _is_corrected(new) != (old is not None and _is_corrected(old)):
        raise ValueError(
            "One optimizer takes the maximum 'nu_max' after the bias correction, as optax.amsgrad "
            "does, and the other before it, as PyTorch does. They cannot be exchanged. For Optax's "
            "form, chain second_moment, bias_correction and running_max in that order."
        )


def check_against_pytorch(node: Stage, field: str) -> None:
    """Refuses to fill a PyTorch optimizer's buffer from `node`."""
    if not node.is_ours and node.kind not in optax_states.ALIKE:
        raise ValueError(
            f"{field!r} of {node.kind} is another quantity than PyTorch's: the state is that of "
            "another kind of optimizer."
        )
    check(node, None, field)


def _is_after_rate(node: Stage) -> bool:
    return any(isinstance(above.value, states.AfterRateState) for above in node.lineage())


def _is_corrected(maximum: Stage) -> bool:
    """Whether a running maximum comes after the bias correction of the average before it."""
    if not maximum.is_ours:
        return maximum.kind in optax_states.CORRECTED_MAXIMUM
    *_, root = maximum.lineage()
    nodes, corrections = list(root.walk()), state_tree.corrected_averages(root)
    earlier = (n for n in nodes[: nodes.index(maximum)][::-1] if n.buffers or n in corrections)
    return next(earlier, None) in corrections


def _includes_rate(node: Stage) -> bool:
    """Whether a buffer comes after the learning rate."""
    if isinstance(node.value, _VELOCITIES) or _is_after_rate(node):
        return True
    if any(isinstance(above.value, states.OptimizerState) for above in node.lineage()):
        return False
    # In a chain of Optax's only the place tells.
    rates = (optax_states.POSSIBLE_RATE, optax_states.SCHEDULED_RATE)
    for stage in node.lineage():
        if stage.parent is None or type(stage.parent.value) is not tuple:
            break
        siblings = stage.parent.children
        index = siblings.index(stage)
        before = [n.value for sibling in siblings[:index] for n in sibling.walk()]
        after = [n.value for sibling in siblings[index + 1 :] for n in sibling.walk()]
        if any(isinstance(value, optax_states.SCHEDULED_RATE) for value in before):
            return not any(isinstance(value, optax_states.SCHEDULED_RATE) for value in after)
        if any(isinstance(value, rates) for value in after):
            return False
        if any(isinstance(value, (*rates, states.OptimizerState)) for value in before):
            return True
    return False
