"""What makes a chain of blocks an optimizer: the rate, its sign, one last cast and the state."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, nesting, paths, states, surroundings
from optim_transforms._core.settings import Setting, Time, setting
from optim_transforms._core.states import AfterRateState, OptimizerState
from optim_transforms._core.types import (
    AnyTransformation,
    Extra,
    PyTree,
    Scalar,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._engine import half_params, introspection, leaves, masks, protocol, sharding

_ASCENDS = (
    "a complete optimizer, and a second minus sign would make it ascend. Pass its blocks, such as "
    "scale_by_adam(), or use optax.chain."
)
# A warm-up may begin with a rate of 0.
_STEPS = 2


class Trial:
    """Tells a block, which keeps the gradient's sign, from a complete optimizer, which flips it.

    No state says which a transformation is: Optax keeps a constant learning rate in an empty one.
    So it is tried, once, on a miniature of the parameters.
    """

    def __init__(self, tx: AnyTransformation) -> None:
        self._tx = tx
        self._sign: int | None = None

    def sign(self, params: PyTree) -> int:
        """1 if every output has its gradient's sign, -1 if every one has the other, or else 0."""
        if self._sign is None:
            self._sign = _sign(self._tx, params)
        return self._sign


def _sign(tx: AnyTransformation, params: PyTree) -> int:
    try:
        with jax.ensure_compile_time_eval(), jax.numpy_dtype_promotion("standard"):
            ones = leaves.map_floating(lambda param: jnp.ones((1,) * jnp.ndim(param)), params)
            state = tx.init(ones)
            for _ in range(_STEPS):
                outputs, state = tx.update(ones, state, ones)
            signs = {int(jnp.sign(x).item()) for x in paths.named_leaves(outputs).values()}
    except Exception:
        # It needs the true shapes or more arguments, or a hyperparameter is being traced.
        return 0
    return signs.pop() if len(signs) == 1 else 0


def make_optimizer(
    learning_rate: ScalarOrSchedule,
    *blocks: AnyTransformation,
    then: Sequence[AnyTransformation] = (),
) -> Transformation:
    """Chains `blocks`, multiplies by minus the learning rate, and finishes the update.

    The blocks, Optax's included, work in at least float32. The update is cast once, to the wider
    of the gradient's and the parameter's dtype. Given `params`, it takes a half-precision parameter
    to a stochastically rounded value. A leaf that is not floating point, or whose gradient is
    `None`, gets zeros. The state is an `OptimizerState`.

    Args:
        learning_rate: A number, a traced scalar or a schedule.
        *blocks: The transformations to apply, in order.
        then: A list of the blocks that follow the rate, such as `decoupled_weight_decay`. They come
            before the cast, and a leaf whose gradient is `None` stays still.

    Examples:
        Signum, the sign of a moving average:

        >>> tx = ot.make_optimizer(0.5, ot.first_moment(0.9), optax.scale_by_sign())
        >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(jnp.zeros(2)))
        >>> print(updates, state.count, state.last_rate)
        [-0.5  0.5] 1 0.5
    """
    # A transformation is a tuple itself.
    if not isinstance(then, Sequence) or hasattr(then, "update"):
        raise ValueError(
            f"then must be a list of blocks, such as then=[block], got a {type(then).__name__}"
        )
    later = tuple(then)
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
    before = chain_in_float32(*blocks)
    after = chain_in_float32(*later)
    trial = Trial(optax.chain(before, after))

    def scalars_after(time: Time) -> dict[str, Any]:
        return {"last_rate": learning_rate(time.last_step) if time.taken else 0.0}

    def init(params: PyTree) -> OptimizerState:
        states = before.init(params)
        if applies_rate:
            _refuse_optimizers("blocks", states)
        if later:
            states += (AfterRateState(after_rate=after.init(params)),)
            _refuse_optimizers("then", states[-1].after_rate)
        no_rate = jnp.zeros((), dtypes.scalar_dtype(params))
        state = OptimizerState(count=protocol.new_counter(), last_rate=no_rate, inner_state=states)
        return introspection.attach(
            state, scalars_after=scalars_after, trains=lambda: paths.named_leaves(params).keys()
        )

    def exact_steps(
        gradients: PyTree, states: PyTree, params: PyTree, rate: Scalar, extra: Extra
    ) -> tuple[PyTree, PyTree]:
        earlier_states = states[:-1] if later else states
        steps, new_states = before.update(gradients, earlier_states, params, **extra)
        if applies_rate:
            descend = leaves.traced_once_per_shape(
                lambda direction: leaves.apply(lambda u, rate: -rate * u, direction, rate=rate)
            )
            steps = leaves.map_floating(descend, steps)
        if later:
            checks.state(states[-1], AfterRateState)
            steps, later_states = after.update(steps, states[-1].after_rate, params, **extra)
            new_states += (AfterRateState(after_rate=later_states),)
        return steps, new_states

    def update(
        updates: PyTree, state: OptimizerState, params: PyTree, extra: Extra
    ) -> tuple[PyTree, OptimizerState]:
        checks.state(state, OptimizerState)
        rate = learning_rate(Time.of(state.count, extra))
        if applies_rate:
            _refuse_second_minus_sign(trial, state, updates)
        elif callable(learning_rate.source):
            extra = _on_the_optimizers_count(state, extra)
        given = leaves.align(updates, params)
        gradients = leaves.broadcast_nones(given)
        steps, states = exact_steps(gradients, state.inner_state, params, rate, extra)

        def steps_with(replaced: dict[str, Any]) -> PyTree:
            others = paths.replace_leaves(gradients, replaced)
            return exact_steps(others, state.inner_state, params, rate, extra)[0]

        trained = (leaf for leaf in given.leaves if leaf.update is not None)
        tiny = {leaf.name: leaf.update for leaf in trained if dtypes.is_tiny(leaf.param)}
        half_params.refuse_float8(steps_with, tiny)
        finish = functools.partial(_finished, count=state.count)
        outputs = given.tree(map(finish, given.leaves, given.structure.flatten_up_to(steps)))
        return outputs, OptimizerState(
            count=optax.safe_increment(state.count),
            last_rate=protocol.typed_like(rate, state.last_rate),
            inner_state=states,
        )

    return protocol.transformation(init, update, [learning_rate])


def _on_the_optimizers_count(state: OptimizerState, extra: Extra) -> dict[str, Any]:
    """Makes the blocks' schedules follow `count`, which a user may set to restart them."""
    counters = _counters(state.inner_state)
    if not counters:
        return extra
    # A block may have restarted, but the one that applies the rate has seen every step.
    missed = Time.of(state.count, extra).in_run - functools.reduce(jnp.maximum, counters)
    return dataclasses.replace(surroundings.current(extra), missed=missed).added_to(extra)


def _counters(state: PyTree) -> list[jax.Array]:
    """Those of the blocks that run at each step, without any of an empty side of a partition."""
    counters = []
    for node in paths.find(lambda x: states.roles_of(x) or isinstance(x, optax.MaskedState), state):
        if isinstance(node, optax.MaskedState):
            if any(map(_holds_buffers, nesting.stages(node))):
                counters += _counters(node.inner_state)
        elif hasattr(node, "step") and not isinstance(node, nesting.WRAPPERS):
            counters.append(node.step)
    return counters


def _holds_buffers(stage: PyTree) -> bool:
    fields = [
        field for field, role in states.roles_of(stage).items() if role is states.Role.BUFFERS
    ]
    return any(jax.tree.leaves(getattr(stage, field)) for field in fields)


def _refuse_second_minus_sign(trial: Trial, state: OptimizerState, tree: PyTree) -> None:
    """Refuses an optimizer deeper among the blocks, unless they undo its minus sign."""
    is_nested = any(isinstance(x, OptimizerState) for x in nesting.stages(state.inner_state))
    if is_nested and trial.sign(tree) < 0:
        raise ValueError(f"One of the blocks holds {_ASCENDS}")


def _refuse_optimizers(argument: str, states: tuple[PyTree, ...]) -> None:
    for index, state in enumerate(states):
        if isinstance(state, OptimizerState):
            raise ValueError(f"{argument}[{index}] is {_ASCENDS}")


def _finished(leaf: leaves.Leaf, step: Any, count: jax.Array) -> PyTree:
    """A leaf's update: rounded if its parameter needs that, and cast once."""
    if leaf.gradient is None or not dtypes.is_floating(step) or dtypes.is_tiny(leaf.param):
        return leaves.zero_update(leaf)
    dtype = leaves.output_dtype(leaf, step.dtype)
    if dtypes.is_half(leaf.param):
        step = half_params.stochastic_step(leaf.name, leaf.param, step, count)
    return sharding.like(dtypes.as_array(step, dtype), leaf.param)


def chain_in_float32(*stages: AnyTransformation) -> Transformation:
    """A chain of `stages`, whose buffers stay float32 though the parameters are narrower.

    Optax's blocks give their buffers the dtypes of the parameters, some of them at every step.
    """
    widened = [_with_wide_params(stage) for stage in stages or [optax.identity()]]
    return _with_wide_init(optax.chain(*widened))


def in_float32(stage: AnyTransformation) -> Transformation:
    """`chain_in_float32` for one stage, whose state is not put in a tuple."""
    return _with_wide_init(_with_wide_params(stage))


def _with_wide_init(stage: Transformation) -> Transformation:
    def init(params: PyTree) -> PyTree:
        with masks.with_dtypes_of(params).in_force():
            return stage.init(leaves.map_floating(_widen, params))

    return stage._replace(init=init)


def _with_wide_params(stage: AnyTransformation) -> Transformation:
    stage = optax.with_extra_args_support(stage)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if not _reads_dtypes(state):
            return stage.update(updates, state, params, **extra)
        wide = jax.tree.map(lambda p: _widen(p) if dtypes.is_floating(p) else p, params)
        with masks.with_dtypes_of(params).in_force():
            return stage.update(updates, state, wide, **extra)

    return stage._replace(update=update)


def _widen(param: Any) -> jax.Array:
    convert = jnp.zeros_like if isinstance(param, jax.ShapeDtypeStruct) else dtypes.as_array
    return convert(param, dtypes.working_dtype(param))


def _reads_dtypes(state: PyTree) -> bool:
    """Whether half-precision parameters would narrow a buffer, or make an optimizer round its step.

    A rounding wrapper needs the true parameters, and widens them itself.
    """
    if any(isinstance(stage, OptimizerState) for stage in nesting.stages(state, nesting.ROUNDERS)):
        return True
    return next(nesting.foreign_arrays(state, nesting.ROUNDERS), None) is not None
