"""What a buffer holds. A transfer moves it only into a buffer that holds the same."""

from collections.abc import Iterator
from typing import NamedTuple

from optim_transforms._core import states
from optim_transforms._inspect import optax_states, state_tree
from optim_transforms._inspect.state_tree import Stage

GRADIENT = "the gradient"
NORMALIZED = "a normalized step"
_VELOCITIES = (states.VelocityState, states.LookAheadVelocityState)
_SUMS = (states.MomentumState, states.LookAheadMomentumState, *_VELOCITIES)
# The classes whose buffers other optimizers have too. Those of any other class are its own.
_COMMON = (
    *_SUMS,
    states.FirstMomentState,
    states.SecondMomentState,
    states.SumOfSquaresState,
    states.RunningMaxState,
)
STATISTICS = {
    "mu": "a mean",
    "nu": "a mean square",
    "trace": "a decaying sum",
    "sum_of_squares": "a sum of squares",
    "nu_max": "the largest mean square",
}
_NORMALIZERS = (
    states.DivideByRootState,
    states.LionState,
    states.FactoredMomentState,
    states.SoapState,
)


class Quantity(NamedTuple):
    """A statistic of something."""

    statistic: str
    of: str = GRADIENT

    def __str__(self) -> str:
        return f"{self.statistic} of {self.of}"


def held(node: Stage, field: str) -> Quantity:
    """What one of a stage's buffers holds."""
    is_common = isinstance(node.value, _COMMON) or node.kind in optax_states.ALIKE
    names = user_buffers(node)
    if names:
        statistic = f"a rule's {field!r}, one of {', '.join(names)},"
    elif is_common and field in STATISTICS:
        statistic = STATISTICS[field]
    else:
        statistic = f"{node.kind}'s own {field!r}"
    if field == "nu_max" and _is_corrected(node):
        statistic += ", after the bias correction as in optax.amsgrad,"
    # The moments of an optimizer of Optax come before its rate, whatever its empty stages are.
    may_follow_rate = field in ("trace", "ema") or names or _is_after_rate(node)
    if may_follow_rate and _includes_rate(node):
        return Quantity(statistic, "a step that includes the learning rate")
    return Quantity(statistic, _input(node) if is_common else GRADIENT)


def user_buffers(node: Stage | None) -> tuple[str, ...] | None:
    """The buffer names of a user's block, which exchanges buffers only with its like."""
    if node is None or not isinstance(node.value, states.BlockState):
        return None
    return tuple(sorted(node.value.buffers))


def _input(node: Stage) -> str:
    """What the stages before this one have made of the gradient."""
    # The branches of a quotient lie side by side, and get what it gets.
    quotients = [x for x in node.lineage() if isinstance(x.value, states.DivideByRootState)]
    earlier = list(_earlier(quotients[-1] if quotients else node))
    if any(map(_normalizes, earlier)):
        return NORMALIZED
    if not quotients and not _normalizes(node):
        return GRADIENT
    for place, stage in enumerate(earlier):
        # `orthogonalize` has no buffer, and only its place after a momentum tells of it.
        is_followed = any(isinstance(x.value, states.StepState) for x in earlier[place + 1 :])
        if is_followed and isinstance(stage.value, (states.FirstMomentState, *_SUMS)):
            return "an orthogonalized step"
    return "a momentum" if any("trace" in stage.buffers for stage in earlier) else GRADIENT


def _earlier(node: Stage) -> Iterator[Stage]:
    """The stages whose output reaches this one, in order."""
    for stage in reversed(list(node.lineage())):
        chain = stage.parent
        if chain is not None and chain.is_chain and type(chain.value) is tuple:
            for sibling in chain.children[: chain.children.index(stage)]:
                yield from sibling.walk()


def _normalizes(node: Stage) -> bool:
    if node.is_ours:
        return isinstance(node.value, _NORMALIZERS)
    return node.kind == "MuonState" or not node.buffers.keys().isdisjoint({"nu", "sum_of_squares"})


def _is_after_rate(node: Stage) -> bool:
    return any(isinstance(above.value, states.AfterRateState) for above in node.lineage())


def _is_corrected(maximum: Stage) -> bool:
    """Whether a running maximum comes after the bias correction of the average before it."""
    if not maximum.is_ours:
        return maximum.kind in optax_states.CORRECTED_MAXIMUM
    *_, root = maximum.lineage()
    nodes = list(root.walk())
    corrections = state_tree.corrected_averages(root)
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
