"""Finds how many steps lie behind each stage of a new state.

Stages may disagree: a partition that started late has a count of its own, and one under an
accumulator counts real steps while the others count calls. There are three cases:

1. A stage that takes buffers has their step.
2. A stage whose statistics start fresh has taken none.
3. Any other has the count of the nearest stages that run in step with it.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

from optim_transforms._core import nesting
from optim_transforms._core.states import GroupedState, OptimizerState, Role, StepState
from optim_transforms._inspect import optax_states, state_tree
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._transfer import quantities
from optim_transforms._transfer.match import Sources, accumulators
from optim_transforms._transfer.read import SavedRun, counts


@dataclasses.dataclass
class StepCounts:
    """Dates the stages of a new state.

    Attributes:
        run: What is known of the run so far.
        sources: The buffers that each new stage takes. The first key is the root.
        pairs: The old stage for each new one that has one.
        taken: The steps of each parameter under an old `grouped`.
    """

    run: SavedRun
    sources: Sources
    pairs: dict[Stage, Stage]
    taken: Mapping[str, int]

    def infer_step(self, node: Stage) -> int | None:
        """The steps behind a stage, or `None` if it starts fresh."""
        if self.sources[node]:
            return max(self._carried([node]))
        if self._starts_fresh(node):
            # One side of a `route` may start afresh, but its schedules go on.
            optimizer = _routed_under(node)
            return None if optimizer is None else self.infer_step(optimizer)
        return self._nearest_count(node)

    def _nearest_count(self, node: Stage) -> int:
        return max(next(filter(None, self._counts_by_distance(node))))

    def _counts_by_distance(self, node: Stage) -> Iterator[list[int]]:
        """The counts of the stages that run in step with `node`, from the nearest outwards."""
        # Its old self, or the old steps of its group's leaves.
        if node in self.pairs and not _changes_pace(node, self.pairs[node]):
            yield counts([self.pairs[node]])
        if _is_run(node) and self.run.old is None:
            yield [self.run.step]
        if node.group:
            yield self._steps_of_members(node.group)
        # Its neighbours in the new state.
        depth = accumulators(node)
        for scope in node.lineage():
            if scope.labels != node.labels:
                break
            peers = [other for other in scope.walk() if accumulators(other) == depth]
            if not _is_run(node) and not node.groups:
                # Outside `grouped`, a stage has seen the steps before any leaf's start too.
                yield [self._nearest_count(peer) for peer in peers if _is_run(peer)]
            yield self._carried(peers)
        # The same partition of the old state, and then the whole run.
        olds = self._old_under(node.labels)
        yield counts(other for other in olds if accumulators(other) == depth)
        if node.labels:
            yield counts(olds)
            if self._partitions_differ:
                yield [self._stated(node)]
        for scope in node.lineage():
            yield self._carried(scope.walk())
        yield [self.run.step]

    def _steps_of_members(self, group: Stage) -> list[int]:
        """The old steps of a group's leaves, where no buffer tells them."""
        if self._carried(group.walk()):
            return []
        steps = [self.taken[name] for name in group.members if name in self.taken]
        before = [old for old in self._olds if old is old.group and old.members & group.members]
        return [] if any(steps) and any(_changes_pace(group, old) for old in before) else steps

    def _starts_fresh(self, node: Stage) -> bool:
        # The run goes on, though every leaf that it has trained so far may now be frozen.
        if _is_run(node):
            return False
        if node.group and set(self._steps_of_members(node.group)) == {0}:
            return True
        if self._may_correct_by_its_count(node):
            return True
        if node in self._corrections and not self._corrects_a_carried_average(node):
            return True
        for scope in node.lineage():
            nodes = list(scope.walk())
            if self._carried(nodes):
                return False
            if any(other.buffers.keys() & other.statistics for other in nodes):
                return True
            owners = {name for other in nodes for name in other.owners}
            if owners and self._trained and owners.isdisjoint(self._trained):
                return not self._ran_without_buffers(scope)
        return False

    def _may_correct_by_its_count(self, node: Stage) -> bool:
        """Whether a stage that is not one of our blocks holds something new, which has a bias."""
        if node.is_ours and not quantities.user_buffers(node):
            return False
        has_buffers = node.buffers and not node.fields(Role.TALLY)
        has_new_array = node.fields(Role.UNKNOWN) and node not in self.pairs
        return bool(has_buffers or has_new_array)

    def _corrects_a_carried_average(self, correction: Stage) -> bool:
        *earlier, last = self._corrections[correction]
        if self.sources[last]:
            return True
        # If a new block of a user's lies between, the old state tells whose correction this is.
        olds = {} if self.run.old is None else state_tree.corrected_averages(self.run.old)
        corrected = {average for averages in olds.values() for average in averages}
        origins = [source.node for average in earlier for source in self.sources[average]]
        return any(each is None or not each.is_ours or each in corrected for each in origins)

    def _ran_without_buffers(self, scope: Stage) -> bool:
        """Whether the old state has this partition, with a count and nothing else."""
        olds = self._old_under(scope.labels) if scope.labels else []
        return bool(counts(olds)) and not any(other.buffers for other in olds)

    def _stated(self, node: Stage) -> int:
        if self.run.is_stated:
            return self.run.step
        raise ValueError(
            f"The partition {'/'.join(node.labels)!r} is not in the old state, whose own "
            "partitions differ in their steps. Keep its old label, or pass its count as step=."
        )

    def _old_under(self, labels: tuple[str, ...]) -> list[Stage]:
        return [old for old in self._olds if old.labels == labels]

    def _carried(self, nodes: Iterable[Stage]) -> list[int]:
        """The steps behind the buffers that `nodes` take."""
        return [source.step for node in nodes for source in self.sources[node]]

    @property
    def _partitions_differ(self) -> bool:
        has_slow_partition = any(old.labels and accumulators(old) for old in self._olds)
        return has_slow_partition and len(set(counts(self._olds))) > 1

    @functools.cached_property
    def _olds(self) -> list[Stage]:
        return [] if self.run.old is None else list(self.run.old.walk())

    @functools.cached_property
    def _trained(self) -> Collection[str]:
        """The parameters that the old state speaks of, less those that were discarded."""
        return {*self.run.idle, *(source.name for source in self.run.saved)}

    @functools.cached_property
    def _corrections(self) -> dict[Stage, list[Stage]]:
        root = next(iter(self.sources))
        return state_tree.corrected_averages(root)


def _is_run(node: Stage) -> bool:
    """Whether this is a `grouped` that counts the steps of the whole run."""
    return isinstance(node.value, GroupedState) and not node.labels


def _changes_pace(new: Stage, old: Stage) -> bool:
    """Whether a wrapper counted calls and now counts real steps, or the other way round."""
    is_wrapper = isinstance(new.value, nesting.WRAPPERS) or new is new.group
    return is_wrapper and not new.fields(Role.TALLY) and accumulators(new) != accumulators(old)


def _routed_under(node: Stage) -> Stage | None:
    """For a stage on one side of a `route` that counts only for its schedules, the optimizer."""
    _, *above = node.lineage()
    routes = [at for at, stage in enumerate(above) if stage.info.routing is not None]
    # PyTorch's bias correction is a `StepState` too.
    is_schedule = isinstance(node.value, StepState) and not any(x.info.imitates for x in above)
    is_schedule |= isinstance(node.value, OptimizerState) or node.kind in optax_states.SCHEDULED
    if not routes or not is_schedule:
        return None
    optimizers = (stage for stage in above[routes[0] :] if isinstance(stage.value, OptimizerState))
    return next(optimizers, None)
