"""Carries a running optimizer's state into another optimizer."""

import itertools
from collections.abc import Sequence
from typing import Any

from optim_transforms._core import checks, patterns
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._inspect import state_tree
from optim_transforms._inspect.state_tree import Stage
from optim_transforms._transfer import quantities
from optim_transforms._transfer.fill import fill_state
from optim_transforms._transfer.from_optax import convert_stages
from optim_transforms._transfer.match import SavedBuffer
from optim_transforms._transfer.read import SavedRun, parse_users_state, read_run
from optim_transforms._transfer.step_counts import counts


def transfer_state(
    old_state: Any,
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
    for pattern in patterns.as_tuple(
        "discard", discard if isinstance(discard, str) else [*discard]
    ):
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
    saved, unknown = run.saved, run.unknown
    if names := set(patterns.select(pattern, {*run.idle, *(s.name for s in saved)})):
        kept = [source for source in saved if source.name not in names]
        # A stage that loses all its buffers starts fresh as a whole.
        emptied = {source.node for source in saved} - {source.node for source in kept}
        unknown = [(node, field) for node, field in unknown if node not in emptied]
        return run._replace(saved=kept, idle=set(run.idle) - names, unknown=unknown)
    if fields := patterns.select(pattern, {*(s.field for s in saved), *(f for _, f in unknown)}):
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
