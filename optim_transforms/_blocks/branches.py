"""Blocks that feed one input to several branches and join the outputs."""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.settings import Time, setting
from optim_transforms._core.states import DivideByRootState
from optim_transforms._core.types import (
    AnyTransformation,
    DType,
    Extra,
    PyTree,
    Scalar,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._engine import (
    int8_storage,
    introspection,
    leaves,
    optimizer,
    protocol,
    storage,
)
from optim_transforms._engine.storage import is_coded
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
        updates: PyTree, state: PyTree, params: PyTree, extra: Extra
    ) -> tuple[PyTree, PyTree]:
        shared = leaves.broadcast_nones(leaves.align(updates, params))
        outputs, states = _update(branches, [shared] * len(branches), state, params, extra)
        return _merge(merge, outputs), states

    return protocol.transformation(functools.partial(_init, branches), update)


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
    eps = setting("eps", eps)
    eps_root = setting("eps_root", eps_root)
    branches = (numerator, denominator)

    def init(params: PyTree) -> DivideByRootState:
        above, below = _init(branches, params)
        state = DivideByRootState(step=protocol.new_counter(), numerator=above, denominator=below)
        return introspection.attach(state, settings={"eps": eps, "eps_root": eps_root})

    def update(
        updates: PyTree, state: DivideByRootState, params: PyTree, extra: Extra
    ) -> tuple[PyTree, DivideByRootState]:
        checks.state(state, DivideByRootState)
        time = Time.of(state.step, extra)
        values = {"eps": eps(time), "eps_root": eps_root(time)}
        aligned = leaves.align(updates, params)
        above = _narrow_buffers(state.numerator, aligned)
        below = _narrow_buffers(state.denominator, aligned)
        inputs = _clipped(aligned, above.keys() | below.keys())
        old = (state.numerator, state.denominator)
        (means, squares), new = _update(branches, inputs, old, params, extra)
        coded = [name for name in above if is_coded(above[name]) and not is_coded(below.get(name))]
        if coded:
            squares = _floored(squares, coded)
        return _merge(_quotient, [means, squares], **values), DivideByRootState(
            step=optax.safe_increment(state.step), numerator=new[0], denominator=new[1]
        )

    return protocol.transformation(init, update, [eps, eps_root])


def _floored(squares: PyTree, names: Collection[str]) -> PyTree:
    """`squares`, where those of `names` are safe to divide an int8 buffer by."""
    named = paths.named_leaves(squares)
    floored = {name: int8_storage.floored(jnp.real(named[name])) for name in names if name in named}
    return paths.replace_leaves(squares, floored)


def _narrow_buffers(state: PyTree, aligned: leaves.Aligned) -> dict[str, list[PyTree]]:
    """A branch's buffers for each leaf that has one in int8, or in less than its float64."""
    wide = {x.name for x in aligned.leaves if x.update is not None and dtypes.is_double(x.update)}
    if not wide and not is_coded(state):
        return {}
    return {
        name: held
        for name, held in storage.by_leaf(state, [leaf.name for leaf in aligned.leaves]).items()
        if is_coded(held)
        or (name in wide and not all(map(dtypes.is_double, jax.tree.leaves(held))))
    }


def _clipped(aligned: leaves.Aligned, narrow: Collection[str]) -> list[PyTree]:
    """The inputs of both branches, in float32's range where a buffer has no more."""
    numerators = []
    denominators = []
    for leaf in aligned.leaves:
        like = leaf.update if leaf.param is None else leaf.param
        dtype = np.dtype(np.float32) if leaf.name in narrow else dtypes.working_dtype(like)
        above, below = (None, None) if leaf.update is None else _clip(leaf.update, dtype)
        numerators.append(above)
        denominators.append(below)
    return [leaves.broadcast_nones(aligned, each) for each in (numerators, denominators)]


@functools.partial(jax.jit, static_argnums=1)
def _clip(update: jax.Array, dtype: DType) -> tuple[jax.Array, jax.Array]:
    # One branch is enough to carry an infinity through. With both, XLA would keep their shared
    # input in memory.
    clipped = elementwise.saturate(update, dtype)
    return clipped, elementwise.keep_non_finite(clipped, update)


@functools.partial(jax.jit, inline=True)
def _quotient(n: jax.Array, d: jax.Array, eps: Scalar, eps_root: Scalar) -> jax.Array:
    return elementwise.divide(n, elementwise.root(jnp.real(d) + eps_root) + eps)


def _init(branches: Sequence[AnyTransformation], params: PyTree) -> tuple[PyTree, ...]:
    return optimizer.chain_in_float32(*branches).init(params)


def _update(
    branches: Sequence[AnyTransformation],
    inputs: Sequence[PyTree],
    states: Sequence[PyTree],
    params: PyTree,
    extra: Extra,
) -> tuple[list[PyTree], tuple[PyTree, ...]]:
    results = [
        optimizer.in_float32(branch).update(updates, state, params, **extra)
        for branch, updates, state in zip(branches, inputs, states, strict=True)
    ]
    return [output for output, _ in results], tuple(state for _, state in results)


def _merge(merge: Callable[..., jax.Array], outputs: Sequence[PyTree], **values: Scalar) -> PyTree:
    def merge_leaf(*arrays: jax.Array) -> jax.Array:
        precision = dtypes.scalar_dtype(arrays)
        wide = (dtypes.as_array(x, dtypes.wider(x.dtype, precision)) for x in arrays)
        return leaves.apply(merge, *wide, **values)

    merged = leaves.traced_once_per_shape(merge_leaf)
    return jax.tree.map(
        lambda *arrays: merged(*arrays) if all(map(dtypes.is_floating, arrays)) else None,
        *outputs,
        is_leaf=lambda node: node is None,
    )
