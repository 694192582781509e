"""Carries a running optimizer's state into another optimizer."""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from optim_transforms._core import checks
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._tools import anatomy
from optim_transforms._tools.anatomy import Node
from optim_transforms._tools.matching import STATISTICS, Saved
from optim_transforms._tools.refill import refill


def transfer_state(
    old_state: Any,
    tx: AnyTransformation,
    params: PyTree,
    *,
    step: int | None = None,
    discard: Sequence[str] = (),
) -> Any:
    """Builds a state for `tx` that continues from a state of Optax or of this library.

    Buffers move by their name and their parameter's path. Every step counter is set, so schedules
    go on. Our bias corrections are carried. A state of Optax holds none, so they are rebuilt from
    the decays of `tx`, which should be the old ones.

    A block none of whose parameters is in the old state starts fresh, as a new head does in an
    `optax.partition` of its own. So does an added stage, unless its buffer is a moment or a sum of
    squares. The old state is not changed.

    Args:
        old_state: The state to continue from.
        tx: The new transformation.
        params: The parameters that `tx` will train.
        step: The number of steps taken, where the old state holds no count.
        discard: Glob patterns for parameter paths or buffer names to leave behind on purpose.

    Raises:
        ValueError: A buffer is missing, has the wrong shape or would be dropped; or one momentum
            includes the learning rate and the other does not.

    Examples:
        >>> params, old = jnp.ones(3), optax.adam(1e-3)
        >>> _, old_state = old.update(params, old.init(params))
        >>> tx = optax.chain(optax.clip_by_global_norm(1.0), ot.adam(1e-3))
        >>> print(optax.tree.get(ot.transfer_state(old_state, tx, params), "count"))
        1
    """
    checks.transformation("tx", tx)
    old = anatomy.dissect(old_state, params)
    if not any(hasattr(node.value, "_fields") for node in old.walk()):
        raise ValueError(
            f"old_state holds no optimizer state, got a {type(old_state).__name__}. Restore a "
            "checkpoint with the old optimizer's init(params) as the loader's target."
        )
    step = _overall_step(old, step)
    saved = list(_saved(old, step))
    for pattern in [discard] if isinstance(discard, str) else discard:
        kept = [s for s in saved if not any(fnmatch.fnmatchcase(x, pattern) for x in s[:2])]
        if len(kept) == len(saved):
            raise ValueError(f"The pattern {pattern!r} in discard= matches nothing that is left.")
        saved = kept
    remedy = "To leave it behind on purpose, put its name or its path in discard=."
    return refill(tx, params, saved, step, required=STATISTICS, old=old, remedy=remedy)


def _overall_step(old: Node, step: int | None) -> int:
    counts = [count for node in old.walk() for count in node.counters()]
    if step is None:
        if not counts:
            raise ValueError("The old state holds no step count. Pass the steps taken as step=.")
        return max(counts)
    checks.integer("step", step, least=0, traceable=True)
    if counts and step not in counts:
        raise ValueError(f"step is {step}, but the old state has taken {max(counts)}. Omit step=.")
    return int(step)


def _saved(old: Node, overall: int) -> Iterator[Saved]:
    for node in old.walk():
        # Between real steps an accumulator holds gradients. Right after one it holds nothing.
        if "mini_step" in node.shared and jax.tree.leaves(node.shared["mini_step"])[0] == 0:
            continue
        for field, named in node.buffers.items():
            step = _step_of(node, overall)
            yield from (Saved(field, name, array, step, node) for name, array in named.items())


def _step_of(node: Node, overall: int) -> int:
    """The block's own count, or else that of the nearest blocks that have one."""
    for scope in node.lineage():
        if counts := scope.counters() or [c for inner in scope.walk() for c in inner.counters()]:
            return max(counts)
    return overall
