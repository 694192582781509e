"""Reads from a state what a run has built up: its buffers, and the steps behind each."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib

from optim_transforms._core import dtypes, paths, states
from optim_transforms._core.states import Role
from optim_transforms._core.types import Arrays, PyTree
from optim_transforms._inspect import optax_states, state_tree
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._optimizers.adafactor import factored_axes
from optim_transforms._transfer import quantities
from optim_transforms._transfer.quantities import Quantity


class SavedBuffer(NamedTuple):
    """One buffer of one parameter, with the steps behind it, what it holds, and its block."""

    field: str
    name: str
    array: Any
    step: int
    holds: Quantity
    node: Stage | None = None


class SavedRun(NamedTuple):
    """What is known of the run so far.

    Attributes:
        saved: The buffers to carry.
        step: The step of blocks that nothing else dates.
        is_stated: Whether the user gave `step`.
        old: The old state, if it is one of JAX.
        idle: The parameters of accumulators, and of waiting groups, that hold nothing just now.
        unknown: The old fields of unknown meaning, which must find their own stage again.
        discarded: The buffers that the user left behind by their field's name.
    """

    saved: list[SavedBuffer]
    step: int
    is_stated: bool = True
    old: Stage | None = None
    idle: Collection[str] = ()
    unknown: Collection[tuple[Stage, str]] = ()
    discarded: Collection[SavedBuffer] = ()


def parse_users_state(argument: str, state: PyTree, params: PyTree) -> Stage:
    """`parse_state` for a state that the user gave."""
    root = state_tree.parse_state(state, params)
    if not any(optax_states.is_named_tuple(node.value) for node in root.walk()):
        raise ValueError(
            f"{argument} holds no optimizer state, got a {type(state).__name__}. Restore a "
            "checkpoint with its optimizer's init(params) as the loader's target."
        )
    return root


def read_run(old: Stage, overall: int, *, is_stated: bool = False) -> SavedRun:
    """The run in a state of JAX. `overall` is the step of a stage that no counter dates."""
    saved: list[SavedBuffer] = []
    idle: set[str] = set()
    for node in old.walk():
        # A group that is still waiting for its start holds nothing.
        if node.group and node.group.integers(Role.COUNTER) == [0] and overall:
            idle |= node.group.members
            continue
        for field, named in node.buffers.items():
            # Between real steps an accumulator holds gradients. Right after one it holds nothing.
            if node.integers(Role.TALLY) == [0]:
                idle |= named.keys()
                continue
            # A stage with no count of its own has that of the nearest stages.
            nearest = (counts([scope]) or counts(scope.walk()) for scope in node.lineage())
            step = max(next(filter(None, nearest), [overall]))
            holds = quantities.held(node, field)
            saved += [SavedBuffer(field, name, x, step, holds, node) for name, x in named.items()]
    unknown = [(node, field) for node in old.walk() for field in node.fields(Role.UNKNOWN)]
    return SavedRun(saved, overall, is_stated=is_stated, old=old, idle=idle, unknown=unknown)


def counts(nodes: Iterable[Stage]) -> list[int]:
    """The values of the step counters of `nodes`."""
    return [count for node in nodes for count in node.integers(Role.COUNTER)]


def own_steps(old: Stage | None, params: Iterable[str]) -> dict[str, int]:
    """The steps of each leaf in the groups of `old`, and 0 for those that it has frozen."""
    groups = [node for node in old.walk() if node is node.group] if old else []
    # Inside a partition, a leaf that is in no group may be another optimizer's.
    steps = dict.fromkeys(params, 0) if any(not group.labels for group in groups) else {}
    for group in groups:
        steps |= dict.fromkeys(group.members, max(counts([group])))
    return steps


def convert_stages(state: PyTree, params: PyTree, kinds: Collection[str]) -> PyTree:
    """`state`, with our form of each stage for which the new state's classes, `kinds`, have it."""
    named = paths.named_leaves(params)
    wanted = {
        theirs: function
        for theirs, (ours, function) in _FORMS.items()
        if ours.__name__ in kinds and theirs.__name__ not in kinds
    }

    def is_adafactor(node: PyTree) -> bool:
        is_chain = optax.FactoredState in wanted and type(node) is tuple
        return is_chain and any(isinstance(stage, optax.FactoredState) for stage in node)

    def rewrite(node: PyTree) -> PyTree:
        if is_adafactor(node):
            return tuple(_momentum(x) if isinstance(x, optax.EmaState) else visit(x) for x in node)
        return wanted[type(node)](node, named) if type(node) in wanted else node

    def visit(tree: PyTree) -> PyTree:
        return jax.tree.map(rewrite, tree, is_leaf=lambda x: type(x) in wanted or is_adafactor(x))

    return visit(state) if wanted else state


def _lion(old: optax.ScaleByLionState, params: Arrays) -> states.LionState:
    return states.LionState(step=old.count, mu=old.mu)


def _factored(old: optax.FactoredState, params: Arrays) -> states.FactoredMomentState:
    """Optax drops the axis of each mean, and keeps one zero for a buffer that a leaf has not."""
    theirs = {field: paths.named_leaves(getattr(old, field)) for field in ("v_row", "v_col", "v")}
    ours = {field: dict(named) for field, named in theirs.items()}
    for name in theirs["v"]:
        shape = jnp.shape(params.get(name, theirs["v"][name]))
        is_whole = jnp.shape(theirs["v"][name]) == shape
        unused = ("v_row", "v_col") if is_whole else ("v",)
        for field in unused:
            ours[field][name] = None
        if is_whole or len(shape) < 2:
            continue
        # Its sort is not stable, so it may name two equal axes in the other order.
        fields = {axis: field for field, axis in factored_axes(shape, 0).items()}
        for field, axis in zip(("v_col", "v_row"), np.argsort(shape)[-2:], strict=True):
            if axis not in fields:
                raise ValueError(
                    f"Optax has factored {paths.label(name)}, of shape {shape}, along axis {axis}, "
                    "and adafactor takes the later of equal axes. Start afresh with tx.init."
                )
            ours[fields[axis]][name] = jnp.expand_dims(theirs[field][name], axis)
    trees = {field: paths.replace_leaves(getattr(old, field), ours[field]) for field in ours}
    return states.FactoredMomentState(step=old.count, **trees)


def _momentum(old: optax.EmaState) -> states.AfterRateState:
    """Optax averages Adafactor's steps before it gives them their minus sign."""
    steps = jax.tree.map(jnp.negative, old.ema)
    moment = states.FirstMomentState(step=old.count, mu=steps)
    return states.AfterRateState(after_rate=(moment,))


def _schedule_free(old: optax.contrib.ScheduleFreeState, params: Arrays) -> PyTree:
    """Optax keeps z, and counts from 1. With y = β₁x + (1-β₁) z, the gap z - x is (z - y)/β₁."""
    b1 = float(paths.unboxed(old.b1))
    count = np.asarray(paths.unboxed(old.step_count))

    def gap(name: str, z: jax.Array) -> jax.Array:
        if name not in params or jnp.shape(params[name]) != jnp.shape(z):
            return z  # The transfer refuses it by name, unless it is discarded.
        working = dtypes.working_dtype(z, params[name])
        return (jnp.asarray(z, working) - jnp.asarray(params[name], working)) / b1

    gaps = {name: gap(name, z) for name, z in paths.named_leaves(old.z).items()}
    ours = states.GapState(
        step=count - 1,
        gap=paths.replace_leaves(old.z, gaps),
        max_rate=old.max_lr,
        weight_sum=old.weight_sum,
        reach=jnp.asarray(b1 - 1),
    )
    return old.base_optimizer_state, states.AfterRateState(after_rate=(ours,))


_FORMS: dict[type, tuple[type, Callable[[Any, dict[str, Any]], Any]]] = {
    optax.ScaleByLionState: (states.LionState, _lion),
    optax.FactoredState: (states.FactoredMomentState, _factored),
    optax.contrib.ScheduleFreeState: (states.GapState, _schedule_free),
}
