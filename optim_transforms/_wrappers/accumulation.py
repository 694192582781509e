"""The sums of `accumulate`, and the branch that runs a step on their mean."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import dtypes, freezing, paths
from optim_transforms._core.settings import Setting, Time, number
from optim_transforms._core.states import AccumulateState, WeightedAccumulateState
from optim_transforms._core.types import Arrays, Init, PyTree
from optim_transforms._engine import leaves, protocol, sharding
from optim_transforms._numerics import elementwise
from optim_transforms._wrappers.guard import Loss

State = AccumulateState | WeightedAccumulateState
Others = TypeVar("Others")


class Batch(NamedTuple):
    """The micro-batches since the last real step, with the present one.

    Attributes:
        sums: Their gradients, or their weighted gradients, by path.
        size: Their number.
        weight: The sum of their weights, if they have any.
        loss: That of the last one, which is bad if that of any was.
        absent: The leaves that have no gradient in the last one.
    """

    sums: Arrays
    size: jax.Array
    weight: jax.Array | None
    loss: Loss | None
    absent: set[str]

    def means(self) -> Arrays:
        """The gradients of the whole batch."""
        if self.weight is None:
            return {name: x / self.size.astype(x.dtype) for name, x in self.sums.items()}
        return {
            name: leaves.apply(elementwise.divide, x, divisor=self.weight)
            for name, x in self.sums.items()
        }


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """The arguments of `accumulate`."""

    every: Setting
    weighted: bool

    @property
    def state_class(self) -> type[State]:
        return WeightedAccumulateState if self.weighted else AccumulateState

    @property
    def settings(self) -> list[Setting]:
        return [self.every]

    @property
    def _field(self) -> str:
        return "weighted_sum" if self.weighted else "gradient_sum"

    def init(self, inner_init: Init, params: PyTree) -> State:
        inner_state = inner_init(params)
        fields = {self._field: leaves.zero_buffers(freezing.without_frozen(params, inner_state))}
        if self.weighted:
            fields["total_weight"] = jnp.zeros((), dtypes.scalar_dtype(params))
        return self.state_class(
            step=protocol.new_counter(),
            mini_step=protocol.new_counter(),
            inner_state=inner_state,
            **fields,
        )

    def add(
        self, state: State, gradients: Arrays, loss: Loss | None, extra: Mapping[str, Any]
    ) -> Batch:
        """The batch so far. A leaf that has no gradient adds zeros."""
        weight = None
        total = None
        if isinstance(state, WeightedAccumulateState):
            weight = jnp.asarray(_weight(extra), state.total_weight.dtype)
            total = state.total_weight + weight
        old = paths.named_leaves(getattr(state, self._field))
        sums = dict(old)
        for name, gradient in gradients.items():
            leaves.check_stored(name, self._field, old.get(name), gradient.shape)
            sums[name] = _added(old[name], gradient, weight)
        if loss is not None:
            loss = loss if weight is None else loss.left_out(weight == 0)
            loss = loss._replace(is_bad=loss.is_bad | (state.mini_step < 0))
        return Batch(
            sums=sums,
            size=jnp.abs(state.mini_step) + 1,
            weight=total,
            loss=loss,
            absent=old.keys() - gradients.keys(),
        )

    def when_due(
        self,
        batch: Batch,
        time: Time,
        real_step: Callable[[], tuple[Arrays, Others]],
        others: Others,
        integers: Arrays,
    ) -> tuple[jax.Array, Arrays, Arrays, Others]:
        """Whether a step is due, the updates, the sums to keep, and the `others` states.

        This is a true branch, since Muon must not run in between. Its results are written out, so
        it returns the updates in the place of the sums, and they are told apart afterwards. The
        `integers` are gradients that have no sum.
        """
        places = batch.sums | integers

        def step() -> tuple[Arrays, Others]:
            updates, new = real_step()
            return {name: _in_place_of(x, updates.get(name)) for name, x in places.items()}, new

        is_due = batch.size >= jnp.round(self.every(time)).astype(jnp.int32)
        results, others = protocol.cond(is_due, step, lambda: (places, others))
        updates = {name: jnp.where(is_due, x, 0) for name, x in results.items()}
        sums = {name: jnp.where(is_due, 0, results[name]) for name in batch.sums}
        return is_due, updates, sums, others

    def stored(self, state: State, batch: Batch, is_due: jax.Array, counts: jax.Array) -> State:
        """The state that holds `batch` until it is due. `counts` adds one to the real steps."""
        size = batch.size
        if batch.loss is not None:
            size = jnp.where(batch.loss.is_bad, -size, size)
        fields = {self._field: paths.replace_leaves(getattr(state, self._field), batch.sums)}
        if batch.weight is not None:
            fields["total_weight"] = jnp.where(is_due, 0, batch.weight)
        return state._replace(
            step=jnp.where(counts, optax.safe_increment(state.step), state.step),
            mini_step=jnp.where(is_due, 0, size),
            **fields,
        )


def _weight(extra: Mapping[str, Any]) -> Any:
    if extra.get("weight") is None:
        raise ValueError(
            "accumulate(weighted=True) needs each micro-batch's weight, such as its number of "
            "tokens: call update(grads, state, params, weight=tokens)."
        )
    return number("weight", dtypes.widen_half(extra["weight"]))


def _added(total: jax.Array, gradient: jax.Array, weight: jax.Array | None) -> jax.Array:
    addend = gradient.astype(total.dtype)
    if weight is not None:
        addend = leaves.apply(
            lambda g, w: w * jnp.where((w == 0) & ~jnp.isfinite(g), 0, g), addend, w=weight
        )
    return sharding.like(total + addend, total)


def _in_place_of(total: jax.Array, update: jax.Array | None) -> jax.Array:
    if update is None:
        return sharding.full_like(total, 0, total.dtype)
    return sharding.like(dtypes.as_array(update, total.dtype), total)
