"""Blocks that feed one input to several branches and join the outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, init_context, leaves, protocol
from optim_transforms._core.settings import setting
from optim_transforms._core.states import DivideByRootState
from optim_transforms._core.types import (
    AnyTransformation,
    PyTree,
    Scalar,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._numerics import elementwise


def parallel(merge: Callable[..., jax.Array], *branches: AnyTransformation) -> Transformation:
    """Gives each branch the same input, and joins their outputs leaf by leaf.

    The state is the tuple of the branches' states.

    Args:
        merge: Takes one array from each branch and returns one array.
        *branches: The transformations to run side by side.

    Examples:
        Quasi-hyperbolic momentum, a blend of the gradient and its average:

        >>> tx = ot.parallel(lambda g, m: (g + m) / 2, optax.identity(), ot.first_moment(0.5))
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [3.]
    """
    checks.function("merge", merge, "of one array from each branch")
    if not branches:
        raise ValueError("branches must hold at least one transformation, got none")
    for index, branch in enumerate(branches):
        checks.transformation(f"branches[{index}]", branch)

    def update(
        updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, Any]:
        shared = leaves.hand_on(lambda leaf: leaf.update, updates, params)
        outputs, states = _update(branches, [shared] * len(branches), state, params, extra)
        return _merge(merge, outputs), states

    return protocol.transformation(lambda params: _init(branches, params), update)


def divide_by_root(
    numerator: AnyTransformation,
    denominator: AnyTransformation,
    *,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
) -> Transformation:
    """Outputs n / (√(d + eps_root) + eps), where both branches get the same input.

    This is the shape of every adaptive method. The quotient is 0 where the divisor is 0. In
    float32 both branches see gradients clipped to ±2⁶⁰, so a spike whose square would overflow
    gives a step of the usual size.

    Args:
        numerator: Gives n. `optax.identity()` gives the gradient itself.
        denominator: Gives d, a mean or a sum of squares.
        eps: Added outside the root.
        eps_root: Added inside the root.

    Examples:
        >>> tx = ot.divide_by_root(optax.identity(), ot.sum_of_squares(initial=9.0), eps=0.0)
        >>> print(tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0])
        [0.8]
    """
    checks.transformation("numerator", numerator)
    checks.transformation("denominator", denominator)
    eps, eps_root = setting("eps", eps), setting("eps_root", eps_root)
    branches = (numerator, denominator)

    def quotient(n: jax.Array, d: jax.Array, eps: Scalar, eps_root: Scalar) -> jax.Array:
        return elementwise.divide(n, elementwise.root(jnp.real(d) + eps_root) + eps)

    def init(params: PyTree) -> DivideByRootState:
        return DivideByRootState(init_context.first_step(), *_init(branches, params))

    def update(
        updates: PyTree, state: DivideByRootState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, DivideByRootState]:
        checks.state(state, DivideByRootState)
        values = {"eps": eps(state.step), "eps_root": eps_root(state.step)}
        # One branch is enough to carry an infinity through. With both, XLA would keep their
        # shared input in memory.
        inputs = [leaves.hand_on(rule, updates, params) for rule in (_clipped, _clipped_if_finite)]
        outputs, states = _update(branches, inputs, state[1:], params, extra)
        quotients = _merge(lambda n, d: leaves.apply(quotient, n, d, **values), outputs)
        return quotients, DivideByRootState(optax.safe_increment(state.step), *states)

    return protocol.transformation(init, update, [eps, eps_root])


def _clipped(leaf: leaves.Leaf) -> jax.Array:
    like = leaf.update if leaf.param is None else leaf.param
    return elementwise.saturate(leaf.update, dtypes.working_dtype(like))


def _clipped_if_finite(leaf: leaves.Leaf) -> jax.Array:
    return elementwise.keep_non_finite(_clipped(leaf), leaf.update)


def _init(branches: Sequence[AnyTransformation], params: PyTree) -> tuple[Any, ...]:
    working = leaves.working_params(params)
    return tuple(branch.init(working) for branch in branches)


def _update(
    branches: Sequence[AnyTransformation],
    inputs: Sequence[PyTree],
    states: Sequence[Any],
    params: PyTree,
    extra: dict[str, Any],
) -> tuple[list[PyTree], tuple[Any, ...]]:
    results = [
        optax.with_extra_args_support(branch).update(updates, state, params, **extra)
        for branch, updates, state in zip(branches, inputs, states, strict=True)
    ]
    return [output for output, _ in results], tuple(state for _, state in results)


def _merge(merge: Callable[..., jax.Array], outputs: Sequence[PyTree]) -> PyTree:
    def merge_leaf(*arrays: Any) -> jax.Array | None:
        if not all(map(dtypes.is_floating, arrays)):
            return None
        precision = dtypes.scalar_dtype(arrays)
        return leaves.apply(merge, *(x.astype(dtypes.wider(x.dtype, precision)) for x in arrays))

    return jax.tree.map(merge_leaf, *outputs, is_leaf=lambda node: node is None)
