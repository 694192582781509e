"""Carries a running optimizer's state into another optimizer."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._core import checks, dtypes, paths, patterns
from optim_transforms._core.settings import Time
from optim_transforms._core.states import GapState, LossScaleState, Quantized, Role
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import leaves, sharding, storage
from optim_transforms._inspect import state_tree
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._numerics import elementwise
from optim_transforms._transfer import match, quantities
from optim_transforms._transfer.match import Sources
from optim_transforms._transfer.read import (
    SavedBuffer,
    SavedRun,
    convert_stages,
    counts,
    own_steps,
    parse_users_state,
    read_run,
)
from optim_transforms._transfer.step_counts import StepCounts


def transfer_state(
    old_state: PyTree,
    tx: AnyTransformation,
    params: PyTree,
    *,
    step: int | None = None,
    discard: Sequence[str] = (),
) -> Any:
    """Builds a state for `tx` that continues from a state of Optax or of this library.

    A buffer moves into the one of its parameter that holds the same quantity, such as the mean
    square of the gradient. Every step counter is set, so schedules go on. Our bias corrections are
    carried. A state of Optax holds none, so they are rebuilt from the decays of `tx`, which should
    be the old ones. A block of `leafwise` or `matrixwise` takes buffers only from one with the same
    buffer names.

    A block none of whose parameters is in the old state starts fresh, as a new head or an unfrozen
    layer does with a start of its own in `grouped`, or in a partition of its own. So does an added
    stage with a buffer, unless that is a moment or a sum of squares. One with no buffer takes the
    run's step. The old state is not changed.

    Args:
        old_state: The state to continue from.
        tx: The new transformation.
        params: The parameters that `tx` will train.
        step: The number of steps taken, where the old state holds no count, or holds several and
            none is that of a new partition.
        discard: Glob patterns for what to leave behind on purpose. Each stands for the parameters
            whose paths it matches or, if there are none, for the buffers and fields of that name.
            A moment that only some of its parameters lose is kept for the others.

    Raises:
        ValueError: A buffer is missing or has the wrong shape; an array would be dropped; or a
            buffer means something else in the new optimizer.

    Examples:
        >>> params, old = jnp.ones(3), optax.adam(1e-3)
        >>> _, old_state = old.update(params, old.init(params))
        >>> tx = optax.chain(optax.clip_by_global_norm(1.0), ot.adam(1e-3))
        >>> print(optax.tree.get(ot.transfer_state(old_state, tx, params), "count"))
        1
    """
    checks.transformation("tx", tx)
    new = state_tree.new_state(tx, params)
    kinds = {node.kind for node in new.walk()}
    old = parse_users_state("old_state", convert_stages(old_state, params, kinds), params)
    run = read_run(old, _overall_step(old, step), is_stated=step is not None)
    for pattern in patterns.as_tuple("discard", discard):
        run = _without(pattern, run, new)
    remedy = "To leave it behind on purpose, put its name or its path in discard=."
    return fill_state(tx, new, params, run, remedy)


def _overall_step(old: Stage, step: int | None) -> int:
    taken = counts(old.walk())
    if step is None:
        if not taken:
            raise ValueError("The old state holds no step count. Pass the steps taken as step=.")
        return max(taken)
    checks.step("step", step, least=0, traceable=True)
    if taken and step not in taken:
        raise ValueError(f"step is {step}, but the old state has taken {max(taken)}. Omit step=.")
    return int(step)


def _without(pattern: str, run: SavedRun, new: Stage) -> SavedRun:
    saved = run.saved
    unknown = run.unknown
    names = set(patterns.select(pattern, {*run.idle, *(s.name for s in saved)}))
    if names:
        kept = [source for source in saved if source.name not in names]
        # A stage that loses all its buffers starts fresh as a whole.
        emptied = {source.node for source in saved} - {source.node for source in kept}
        unknown = [(node, field) for node, field in unknown if node not in emptied]
        return run._replace(saved=kept, idle=set(run.idle) - names, unknown=unknown)
    fields = patterns.select(pattern, {*(s.field for s in saved), *(f for _, f in unknown)})
    if fields:
        # If only some leaves lose a moment, as from AdamW to Muon, the others cannot do without it.
        needed = {
            (quantities.held(stage, field), name)
            for stage in new.walk()
            for field in stage.buffers.keys() & stage.statistics
            for name in stage.buffers[field]
        }
        lost = {source.field for source in saved if (source.holds, source.name) not in needed}

        def is_kept(source: SavedBuffer) -> bool:
            is_spared = source.field in lost and (source.holds, source.name) in needed
            return source.field not in fields or is_spared

        return run._replace(
            saved=list(filter(is_kept, saved)),
            unknown=[(node, field) for node, field in unknown if field not in fields],
            discarded=[*run.discarded, *itertools.filterfalse(is_kept, saved)],
        )
    raise ValueError(f"The pattern {pattern!r} in discard= matches nothing that is left.")


# After this many steps, Optax's default b2 of 0.999 leaves a bias of under 0.1%.
_BIAS_STEPS = 7000


def fill_state(
    tx: AnyTransformation,
    root: Stage,
    params: PyTree,
    run: SavedRun,
    remedy: str,
    also_required: Collection[str] = (),
) -> Any:
    """A state that continues `run`.

    Args:
        tx: The new transformation.
        root: Its `new_state`.
        params: Its parameters.
        run: What to carry.
        remedy: Ends the error for something that would be dropped.
        also_required: Buffers, besides the statistics, that may start fresh only for new leaves.
    """
    required = {node: {*node.statistics, *also_required} for node in root.walk()}
    taken = own_steps(run.old, state_tree.named_arrays(params))
    resting = {name for name, steps in taken.items() if steps == 0 and run.step}
    sources = match.assign_buffers(root, run.saved, required, resting, run.discarded, remedy)
    pairs = match.same_stages(root, run.old, sources)
    step_counts = StepCounts(run=run, sources=sources, pairs=pairs, taken=taken)
    steps = {node: step_counts.infer_step(node) for node in sources if node.shared}
    dated = {node: count for node, count in steps.items() if count is not None}

    _refuse_lost_time(root, run)
    _refuse_other_loss_scale(sources)
    _refuse_guessed_decays(sources)

    shared = {node: _carried(node, pairs.get(node), sources, run, n) for node, n in dated.items()}
    for node, weight in _carried_weights(root, run.old, sources).items():
        shared[node]["weight"] = weight
    _refuse_unplaced(run, {pairs[node] for node in dated if node in pairs}, remedy)
    times = _times_to_derive(dated, shared)
    places = {place: times[node] for place, node in enumerate(root.walk()) if node in times}
    derived = state_tree.derived_scalars(tx, params, places) if places else []
    for node, values in zip(times, derived, strict=True):
        shared[node] = values | shared[node]

    def changes(node: Stage) -> tuple[dict[str, Any], dict[str, Any]]:
        buffers: dict[str, Any] = {field: {} for field in node.buffers}
        for field, name, array, *_, origin in sources[node]:
            if isinstance(node.value, GapState) and origin is not None:
                array = _rescaled(array, _factor(origin, name, {}), _factor(node, name, shared))
            buffers[field][name] = _stored_like(array, node.buffers[field][name], f"{field}/{name}")
        values = shared.get(node, {})
        return buffers, {field: _tree_like(node, field, value) for field, value in values.items()}

    return root.rebuild(changes)


def _carried(
    node: Stage, old: Stage | None, sources: Sources, run: SavedRun, steps: int
) -> dict[str, Any]:
    """The counters of a node, and the values that it takes from the same stage of the old state."""
    values: dict[str, Any] = dict.fromkeys(node.fields(Role.COUNTER), steps)
    if old is None:
        return values
    roles = [Role.REPORT, Role.WINDOW]
    # A tally without the gradients that it counts would make the next mean too small.
    if sources[node]:
        roles.append(Role.TALLY)
    if sources[node] or not node.buffers:
        roles.append(Role.CARRIED)
    if len(values) > 1:
        roles.append(Role.COUNTER)
    unknown = [field for field in old.fields(Role.UNKNOWN) if (old, field) in run.unknown]
    fields = old.fields(*roles) + unknown
    return values | {field: old.shared[field] for field in fields if field in node.shared}


def _carried_weights(new: Stage, old: Stage | None, sources: Sources) -> dict[Stage, Any]:
    """The old weight for each bias correction of a carried average. It knows the old decays."""
    olds = {} if old is None else state_tree.corrected_averages(old)
    weights = {each: node.shared["weight"] for node, averages in olds.items() for each in averages}
    carried = {}
    for node, averages in state_tree.corrected_averages(new).items():
        for average in averages:
            origin = sources[average][0].node if sources[average] else None
            if origin in weights:
                carried[node] = weights[origin]
    return carried


def _refuse_lost_time(root: Stage, run: SavedRun) -> None:
    """Only `grouped` keeps the run's step apart from the count of a leaf that started late."""
    olds = [] if run.old is None else [n for n in run.old.walk() if n is n.group and n.members]
    if not olds or any(node.group for node in root.walk()):
        return
    steps = max(counts([olds[0].grouped]))
    late = [group for group in olds if 0 < max(counts([group])) < steps]
    for source in run.saved:
        if source.node is not None and source.node.group in late:
            raise ValueError(
                f"{paths.label(source.name)} has taken {source.step} of the run's {steps} steps, "
                "so its schedules would go back. Keep it under grouped, with its start."
            )


def _refuse_other_loss_scale(sources: Sources) -> None:
    def scales(node: Stage) -> list[float]:
        found = (n.shared["loss_scale"] for n in node.walk() if isinstance(n.value, LossScaleState))
        return [float(*jax.tree.leaves(scale)) for scale in found]

    for node, taken in sources.items():
        if not (taken and node.fields(Role.TALLY) and taken[0].node):
            continue
        old = scales(taken[0].node)
        new = scales(node)
        if len(old) != len(new) and math.prod(old) != math.prod(new):
            raise ValueError(
                "The accumulated gradients have another loss scale than the new optimizer expects. "
                "Turn loss_scale on or off right after a real step."
            )


def _refuse_guessed_decays(sources: Sources) -> None:
    """A state of Optax does not hold its decays, and a default fallback's are not Optax's."""
    for node, taken in sources.items():
        if not any(above.info.is_default_fallback for above in node.lineage()):
            continue
        for source in taken:
            if source.node and not source.node.is_ours and 0 < source.step < _BIAS_STEPS:
                raise ValueError(
                    f"The bias of {source.field!r} for {paths.label(source.name)} follows from the "
                    "old optimizer's b1 and b2, which its state does not hold. Pass a fallback "
                    "that has them, such as fallback=adam(learning_rate)."
                )


def _refuse_unplaced(run: SavedRun, continued: Collection[Stage], remedy: str) -> None:
    for node, field in run.unknown:
        if node not in continued:
            raise ValueError(
                f"The old state's {field!r}, in {node.kind}, would be dropped: it belongs to no "
                f"parameter, and the new optimizer has fewer such stages, or more. {remedy}"
            )


def _times_to_derive(
    dated: dict[Stage, int], known: dict[Stage, dict[str, Any]]
) -> dict[Stage, Time]:
    """The time of each block whose scalars follow from its settings, and are not carried."""
    wanted = {}
    for node in dated:
        if not node.is_ours or known[node].keys() >= set(node.fields(Role.DERIVED, Role.REPORT)):
            continue
        fields = node.fields(Role.DERIVED)
        if node.info.scalars_after is not None:
            wanted[node] = _time(node, dated)
        elif fields:
            raise ValueError(
                f"{fields[0]!r} of {node.kind} follows from its block's settings, but tx.init "
                "does not call that block's init. Pass the transformation itself."
            )
    return wanted


def _time(node: Stage, dated: dict[Stage, int]) -> Time:
    if not node.groups:
        return Time(dated[node])
    in_run = dated.get(node.groups[-1].grouped, 0)
    in_group = dated.get(node.groups[0], 0)
    return Time(dated[node], missed=in_run - in_group)


def _factor(node: Stage, name: str, changes: dict[Stage, dict[str, Any]]) -> Any:
    """The factor that the groups around `node` give to a leaf."""
    trees = (changes.get(group, {}).get("factors", group.value.factors) for group in node.groups)
    return math.prod(np.asarray(paths.named_leaves(tree)[name], float) for tree in trees)


def _rescaled(gap: PyTree, old: PyTree, new: PyTree) -> PyTree:
    """Schedule-free's gap is stored without its group's factor, and the mean x must stay put."""
    if np.all(old == new):
        return gap
    ratio: Any = np.where(new == 0, 1, old / np.where(new == 0, 1, new))
    return jax.tree.map(
        lambda x: leaves.apply(
            elementwise.broadcast_product, dtypes.widen_half(jnp.asarray(x)), by=ratio
        ),
        storage.values(gap),
    )


def _tree_like(node: Stage, field: str, value: PyTree) -> PyTree:
    arrays = jax.tree.leaves(value)
    targets, structure = jax.tree.flatten(node.shared[field])
    old = list(map(jnp.shape, arrays))
    new = list(map(jnp.shape, targets))
    if old != new:
        if node.roles[field] in (Role.REPORT, Role.WINDOW):
            return node.shared[field]
        raise ValueError(
            f"The old state's {field!r}, in {node.kind}, has shapes {old}, but the new one needs "
            f"{new}. To start it afresh, put its name in discard=."
        )
    return jax.tree.unflatten(structure, map(_like, arrays, targets))


def _stored_like(value: PyTree, target: PyTree, seed: str) -> PyTree:
    """A buffer in the storage of `target`."""
    if type(target) is tuple:
        return tuple(_stored_like(*pair, seed) for pair in zip(value, target, strict=True))
    arrays = jax.tree.leaves(value)
    targets, structure = jax.tree.flatten(target)
    if isinstance(value, Quantized) == isinstance(target, Quantized):
        return jax.tree.unflatten(structure, map(_like, arrays, targets))
    (array,) = jax.tree.leaves(storage.values(value))
    if not isinstance(target, Quantized):
        return jax.tree.unflatten(structure, [_like(array, *targets)])
    on_device = sharding.fetched(target)
    placed = _like(array, jnp.zeros_like(jax.tree.leaves(on_device)[0], jnp.float32))
    return jax.tree.map(_like, storage.write(placed, on_device, paths.fingerprint(seed)), target)


def _like(value: Any, target: PyTree) -> jax.Array:
    """`value`, typed and placed as `target`; a copy, so that either state may be donated."""
    value = sharding.fetched(value)
    dtype = dtypes.dtype_of(target) or jnp.result_type(target)
    if not getattr(target, "committed", False):
        return jnp.array(value, dtype)
    if not isinstance(value, jax.Array):
        return jax.device_put(np.array(value, dtype), target.sharding)
    # It is split first, so that a device copies only its share.
    split = jax.device_put(value, target.sharding.with_memory_kind("device"))
    return jax.device_put(jnp.array(split, dtype), target.sharding)
