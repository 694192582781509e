"""What makes a chain of blocks an optimizer: the rate, one last cast, and `OptimizerState`."""

from typing import Any

import optax

from optim_transforms._core import checks, dtypes, init_context, leaves, protocol, sharding
from optim_transforms._core.settings import Setting, setting
from optim_transforms._core.states import OptimizerState
from optim_transforms._core.types import (
    AnyTransformation,
    PyTree,
    Scalar,
    ScalarOrSchedule,
    Transformation,
)


def make_optimizer(learning_rate: ScalarOrSchedule, *blocks: AnyTransformation) -> Transformation:
    """Chains `blocks`, multiplies by minus the learning rate, and finishes the update.

    The blocks, Optax's included, work in at least float32. The update is cast once, to the wider
    of the gradient's and the parameter's dtype. A leaf that is not floating point, or whose
    gradient is `None`, gets zeros. The state is an `OptimizerState`.

    Args:
        learning_rate: A number, a traced scalar or a schedule.
        *blocks: The transformations to apply, in order.

    Examples:
        Signum, the sign of a moving average:

        >>> tx = ot.make_optimizer(0.5, ot.first_moment(0.9), optax.scale_by_sign())
        >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(jnp.zeros(2)))
        >>> print(updates, state.count, state.last_rate)
        [-0.5  0.5] 1 0.5
    """
    for index, block in enumerate(blocks):
        checks.transformation(f"blocks[{index}]", block)
    return _optimizer(setting("learning_rate", learning_rate), blocks, apply_rate=True)


def finish(learning_rate: Setting, *blocks: AnyTransformation) -> Transformation:
    """`make_optimizer` for blocks that apply the rate themselves."""
    return _optimizer(learning_rate, blocks, apply_rate=False)


def _optimizer(
    learning_rate: Setting, blocks: tuple[AnyTransformation, ...], *, apply_rate: bool
) -> Transformation:
    inner = optax.chain(*blocks or (optax.identity(),))

    def init(params: PyTree) -> OptimizerState:
        inner_state = inner.init(leaves.working_params(params))
        if apply_rate:
            _refuse_optimizers(inner_state)
        last_rate = protocol.first_record(learning_rate, params)
        return OptimizerState(init_context.first_step(), last_rate, inner_state)

    def update(
        updates: PyTree, state: OptimizerState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, OptimizerState]:
        checks.state(state, OptimizerState)
        rate = learning_rate(state.count)
        working = leaves.hand_on(lambda leaf: leaf.update, updates, params)
        directions, inner_state = inner.update(working, state.inner_state, params, **extra)
        given, structure = leaves.align(updates, params)
        finished = structure.unflatten(
            _finish_leaf(leaf, direction, rate if apply_rate else None)
            for leaf, direction in zip(given, structure.flatten_up_to(directions), strict=True)
        )
        last_rate = protocol.next_record(rate, state.last_rate)
        return finished, OptimizerState(optax.safe_increment(state.count), last_rate, inner_state)

    return protocol.transformation(init, update, [learning_rate])


def _refuse_optimizers(block_states: tuple[Any, ...]) -> None:
    for index, state in enumerate(block_states):
        if isinstance(state, OptimizerState):
            raise ValueError(
                f"blocks[{index}] is a complete optimizer, and a second minus sign would make it "
                "ascend. Pass its blocks, such as scale_by_adam(), or use optax.chain."
            )


def _finish_leaf(leaf: leaves.Leaf, direction: Any, rate: Scalar | None) -> PyTree:
    if leaf.gradient is None or not dtypes.is_floating(direction):
        return leaves.zero_update(leaf)
    if rate is not None:
        direction = leaves.apply(lambda direction, rate: -rate * direction, direction, rate=rate)
    given = [dtypes.dtype_of(x) for x in (leaf.gradient, leaf.param) if dtypes.is_floating(x)]
    return sharding.like(direction.astype(dtypes.wider(*given or [direction.dtype])), leaf.param)
