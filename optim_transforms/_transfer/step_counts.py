"""Finds how many steps lie behind each stage of a new state.

Stages may disagree: a partition that started late has a count of its own, and one under an
accumulator counts real steps while the others count calls.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping

from optim_transforms._core import nesting
from optim_transforms._core.states import GroupedState, OptimizerState, Role, StepState
from optim_transforms._inspect import optax_states, state_tree
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._transfer import quantities
from optim_transforms._transfer.match import Sources, accumulators
from optim_transforms._transfer.read import counts


@dataclasses.dataclass
class StepCounts:
    """Dates the nodes of a new state.

    Attributes:
        sources: The buffers that each new node takes. The first key is the root.
        pairs: The old node for each new one that has one.
        old: The old state, if it is one of JAX.
        trained: The parameters that the old state speaks of, less those that were discarded.
        taken: The steps of each parameter under an old `grouped`.
        overall: The step of a stage that nothing else dates.
        is_stated: Whether the user gave `overall`.
    """

    sources: Sources
    pairs: dict[Stage, Stage]
    old: Stage | None
    trained: Collection[str]
    taken: Mapping[str, int]
    overall: int
    is_stated: bool

    def infer_step(self, node: Stage) -> int | None:
        """The steps behind a node, or `None` if it starts fresh."""
        if self.sources[node]:
            return max(source.step for source in self.sources[node])
        optimizer = _routed_under(node)
        if optimizer is not None:
            # One side of Muon's routing may start afresh, but its schedules go on.
            steps = self.infer_step(optimizer)
            if steps is not None and self._starts_fresh(node):
                return steps
        # The run goes on, though every leaf that it has trained so far may now be frozen.
        is_run = isinstance(node.value, GroupedState) and not node.labels
        if not is_run and self._starts_fresh(node):
            return None
        if (
            node in self.pairs
            and not _changes_pace(node, self.pairs[node])
            and (own := counts([self.pairs[node]]))
        ):
            return max(own)
        if is_run and self.old is None:
            return self.overall
        steps_of_members = self._as_before(node)
        if steps_of_members is not None:
            return steps_of_members
        depth = accumulators(node)
        scopes = list(node.lineage())
        for scope in (scope for scope in scopes if scope.labels == node.labels):
            peers = [other for other in scope.walk() if accumulators(other) == depth]
            if not is_run and not node.groups:
                # Outside `grouped`, a stage has seen the steps before any leaf's start too.
                for run in (n for n in peers if isinstance(n.value, GroupedState) and not n.labels):
                    return self.infer_step(run)
            carried = self._steps(peers)
            if carried:
                return max(carried)
        alike = self._under_same_labels(node)
        at_depth = counts(other for other in alike if accumulators(other) == depth)
        carried = at_depth or counts(alike if node.labels else [])
        if carried:
            return max(carried)
        if self._is_ambiguous(node):
            return self._stated(node)
        return max(next(filter(None, (self._steps(s.walk()) for s in scopes)), [self.overall]))

    def _as_before(self, node: Stage) -> int | None:
        """The old steps of the leaves of this node's group, where no buffer tells them."""
        if node.group is None or self._steps(node.group.walk()):
            return None
        steps = max((self.taken[n] for n in node.group.members if n in self.taken), default=None)
        olds = [] if self.old is None else [n for n in self.old.walk() if n is n.group]
        before = (old for old in olds if old.members & node.group.members)
        return None if steps and any(_changes_pace(node.group, old) for old in before) else steps

    def _starts_fresh(self, node: Stage) -> bool:
        if self._as_before(node) == 0:
            return True
        # Such a stage may correct the bias of what it holds by its own count.
        holds_something = (node.buffers and not node.fields(Role.TALLY)) or (
            node.fields(Role.UNKNOWN) and node not in self.pairs
        )
        if holds_something and (not node.is_ours or quantities.user_buffers(node)):
            return True
        if node in self._corrections and not self._corrects_a_carried_average(node):
            return True
        for scope in node.lineage():
            nodes = list(scope.walk())
            if self._steps(nodes):
                return False
            names = {name for n in nodes for arrays in n.buffers.values() for name in arrays}
            if names:
                if any(not n.buffers.keys().isdisjoint(n.statistics) for n in nodes):
                    return True
                if self.trained and names.isdisjoint(self.trained):
                    return not self._ran_without_buffers(scope)
        return False

    def _corrects_a_carried_average(self, correction: Stage) -> bool:
        *earlier, last = self._corrections[correction]
        olds = {} if self.old is None else state_tree.corrected_averages(self.old)
        # If a new block of a user's lies between, the old state tells whose correction this is.
        return bool(self.sources[last]) or any(
            origin is None or not origin.is_ours or any(origin in each for each in olds.values())
            for origin in (source.node for average in earlier for source in self.sources[average])
        )

    def _ran_without_buffers(self, scope: Stage) -> bool:
        """Whether the old state has this partition, with a count and nothing else."""
        alike = self._under_same_labels(scope) if scope.labels else []
        return bool(counts(alike)) and not any(other.buffers for other in alike)

    def _is_ambiguous(self, node: Stage) -> bool:
        olds = [] if self.old is None else list(self.old.walk())
        has_slow_partition = any(other.labels and accumulators(other) for other in olds)
        return bool(node.labels) and has_slow_partition and len(set(counts(olds))) > 1

    def _stated(self, node: Stage) -> int:
        if self.is_stated:
            return self.overall
        raise ValueError(
            f"The partition {'/'.join(node.labels)!r} is not in the old state, whose own "
            "partitions differ in their steps. Keep its old label, or pass its count as step=."
        )

    def _under_same_labels(self, node: Stage) -> list[Stage]:
        olds = [] if self.old is None else self.old.walk()
        return [other for other in olds if other.labels == node.labels]

    def _steps(self, nodes: Iterable[Stage]) -> list[int]:
        return [source.step for node in nodes for source in self.sources[node]]

    @functools.cached_property
    def _corrections(self) -> dict[Stage, list[Stage]]:
        return state_tree.corrected_averages(next(iter(self.sources)))


def _changes_pace(new: Stage, old: Stage) -> bool:
    """Whether a wrapper counted calls and now counts real steps, or the other way round."""
    is_wrapper = isinstance(new.value, nesting.WRAPPERS) or new is new.group
    return is_wrapper and not new.fields(Role.TALLY) and accumulators(new) != accumulators(old)


def _routed_under(node: Stage) -> Stage | None:
    """For a stage on one side of a `route` that counts only for its schedules, the optimizer."""
    above = list(node.lineage())[1:]
    routes = [at for at, stage in enumerate(above) if stage.info.routing is not None]
    # PyTorch's bias correction is a `StepState` too.
    is_schedule = isinstance(node.value, StepState) and not any(x.info.imitates for x in above)
    is_schedule |= isinstance(node.value, OptimizerState) or node.kind in optax_states.SCHEDULED
    if not routes or not is_schedule:
        return None
    return next((x for x in above[routes[0] :] if isinstance(x.value, OptimizerState)), None)
