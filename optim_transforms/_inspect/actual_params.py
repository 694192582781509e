"""Recovers Nesterov's parameters from the look-ahead point that a training loop holds."""

import jax
import jax.numpy as jnp

from optim_transforms._core import dtypes, paths
from optim_transforms._core.states import GapState, LookAheadMomentumState, LookAheadVelocityState
from optim_transforms._core.types import PyTree
from optim_transforms._engine import leaves, sharding, storage
from optim_transforms._inspect import state_tree
from optim_transforms._numerics import elementwise

LOOK_AHEAD = (GapState, LookAheadMomentumState, LookAheadVelocityState)


def actual_params(state: PyTree, params: PyTree) -> PyTree:
    """The parameters to evaluate, where `params` is only the point at which gradients are taken.

    Evaluate or save these; go on training with `params`. They are Nesterov's θ for `nesterov` and
    both `sgd(nesterov=True)`s, and the mean x for `schedule_free_adamw`. That holds inside a chain,
    a partition or a wrapper too, provided that no later stage but `grouped` changes the update.
    Leaves that another optimizer trains are returned as they are.

    Args:
        state: The optimizer's state.
        params: The parameters that go with it.

    Raises:
        ValueError: The state holds no look-ahead.

    Examples:
        >>> tx, w = ot.nesterov(0.5, 0.5), jnp.zeros(1)
        >>> updates, state = tx.update(jnp.array([4.0]), tx.init(w))
        >>> print(w + updates, ot.actual_params(state, w + updates))
        [-3.] [-2.]
    """
    nodes = [
        node
        for node in state_tree.parse_state(state, params).walk()
        if isinstance(node.value, LOOK_AHEAD)
    ]
    if not nodes:
        raise ValueError(
            "state holds no look-ahead point. actual_params serves nesterov, sgd(nesterov=True) "
            "and schedule_free_adamw; under other optimizers params are the actual parameters."
        )
    actual = paths.named_leaves(params)
    for node in nodes:
        (reach,) = jax.tree.leaves(node.value.reach)
        factors = [paths.named_leaves(group.value.factors) for group in node.groups]
        for name, stored in next(iter(node.buffers.values()), {}).items():
            leaves.check_trains(name, stored, actual)
            trace = storage.values(stored)
            working = dtypes.working_dtype(actual[name], trace)
            ahead = sharding.like(jnp.asarray(trace, working), actual[name])
            for factor in (reach, *(each[name] for each in factors)):
                factor = elementwise.for_each_member(factor, jnp.ndim(reach), ahead.ndim)
                ahead = leaves.apply(elementwise.broadcast_product, ahead, by=factor)
            moved = jnp.asarray(actual[name], working) + ahead
            actual[name] = moved.astype(dtypes.dtype_of(actual[name]))
    return paths.replace_leaves(params, actual)
