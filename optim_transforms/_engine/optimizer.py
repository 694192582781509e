"""What makes a chain of blocks an optimizer: the rate, one last cast, and `OptimizerState`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, paths
from optim_transforms._core.settings import Setting, Time, setting
from optim_transforms._core.states import AfterRateState, OptimizerState
from optim_transforms._core.types import AnyTransformation, PyTree, ScalarOrSchedule, Transformation
from optim_transforms._engine import float32_chain, introspection, leaves, protocol, sharding


def make_optimizer(
    learning_rate: ScalarOrSchedule,
    *blocks: AnyTransformation,
    then: Sequence[AnyTransformation] = (),
) -> Transformation:
    """Chains `blocks`, multiplies by minus the learning rate, and finishes the update.

    The blocks, Optax's included, work in at least float32. The update is cast once, to the wider
    of the gradient's and the parameter's dtype. A leaf that is not floating point, or whose
    gradient is `None`, gets zeros. The state is an `OptimizerState`.

    Args:
        learning_rate: A number, a traced scalar or a schedule.
        *blocks: The transformations to apply, in order.
        then: The blocks that follow the rate, such as `decoupled_weight_decay`. They come before
            the cast, and a leaf whose gradient is `None` stays still.

    Examples:
        Signum, the sign of a moving average:

        >>> tx = ot.make_optimizer(0.5, ot.first_moment(0.9), optax.scale_by_sign())
        >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(jnp.zeros(2)))
        >>> print(updates, state.count, state.last_rate)
        [-0.5  0.5] 1 0.5
    """
    # A transformation is a tuple itself.
    is_sequence = isinstance(then, Sequence) and not hasattr(then, "update")
    later = tuple(then) if is_sequence else (then,)
    for argument, stages in (("blocks", blocks), ("then", later)):
        for index, stage in enumerate(stages):
            checks.transformation(f"{argument}[{index}]", stage)
    return _optimizer(setting("learning_rate", learning_rate), blocks, later, applies_rate=True)


def optimizer_with_rate_inside(rate: Setting, *blocks: AnyTransformation) -> Transformation:
    """`make_optimizer` for blocks that apply the rate themselves."""
    return _optimizer(rate, blocks, (), applies_rate=False)


def _optimizer(
    learning_rate: Setting,
    blocks: Sequence[AnyTransformation],
    later: Sequence[AnyTransformation],
    *,
    applies_rate: bool,
) -> Transformation:
    before = float32_chain.chain_in_float32(*blocks)
    after = float32_chain.chain_in_float32(*later)

    def scalars_after(time: Time) -> dict[str, Any]:
        return {"last_rate": learning_rate(time.last_step) if time.taken else 0.0}

    def init(params: PyTree) -> OptimizerState:
        states = before.init(params)
        if applies_rate:
            _refuse_optimizers("blocks", states)
        if later:
            states += (AfterRateState(after.init(params)),)
            _refuse_optimizers("then", states[-1].after_rate)
        no_rate = jnp.zeros((), dtypes.scalar_dtype(params))
        state = OptimizerState(protocol.new_counter(), no_rate, states)
        return introspection.attach(
            state,
            scalars_after=scalars_after,
            applies_rate=applies_rate,
            trains=lambda: paths.named_leaves(params).keys(),
        )

    def update(
        updates: PyTree, state: OptimizerState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, OptimizerState]:
        checks.state(state, OptimizerState)
        rate, given = learning_rate(Time.of(state.count, extra)), leaves.align(updates, params)
        states = state.inner_state[:-1] if later else state.inner_state
        directions, states = before.update(leaves.broadcast_nones(given), states, params, **extra)
        if applies_rate:
            descend = leaves.traced_once_per_shape(
                lambda direction: leaves.apply(lambda u, rate: -rate * u, direction, rate=rate)
            )
            directions = leaves.map_floating(descend, directions)
        if later:
            checks.state(last := state.inner_state[-1], AfterRateState)
            directions, later_states = after.update(directions, last.after_rate, params, **extra)
            states += (AfterRateState(later_states),)
        finished = given.tree(map(_cast, given.leaves, given.structure.flatten_up_to(directions)))
        count = optax.safe_increment(state.count)
        return finished, OptimizerState(count, protocol.typed_like(rate, state.last_rate), states)

    return protocol.transformation(init, update, [learning_rate])


def _refuse_optimizers(argument: str, states: tuple[Any, ...]) -> None:
    for index, state in enumerate(states):
        if isinstance(state, OptimizerState):
            raise ValueError(
                f"{argument}[{index}] is a complete optimizer, and a second minus sign would make "
                "it ascend. Pass its blocks, such as scale_by_adam(), or use optax.chain."
            )


def _cast(leaf: leaves.Leaf, direction: Any) -> PyTree:
    if leaf.gradient is None or not dtypes.is_floating(direction):
        return leaves.zero_update(leaf)
    dtype = leaves.output_dtype(leaf, direction.dtype)
    return sharding.like(dtypes.as_array(direction, dtype), leaf.param)
