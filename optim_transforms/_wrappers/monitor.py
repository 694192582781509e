"""The figures that `monitored` records of a step."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms import _xla
from optim_transforms._core import dtypes, freezing, paths
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import MonitoredLeavesState, MonitoredState
from optim_transforms._core.types import Arrays, DType, Init, PyTree
from optim_transforms._engine import protocol, sharding
from optim_transforms._inspect.metrics import FIGURES, LEAF_FIGURES
from optim_transforms._numerics import elementwise, rounding
from optim_transforms._routing import axes, tables
from optim_transforms._routing.tables import Routing
from optim_transforms._wrappers.global_norm import global_norm

State = MonitoredState | MonitoredLeavesState


@dataclasses.dataclass(frozen=True)
class Monitor:
    """The arguments of `monitored`."""

    per_leaf: bool
    matrices: Routing | None

    @property
    def state_class(self) -> type[State]:
        return MonitoredLeavesState if self.per_leaf else MonitoredState

    @property
    def settings(self) -> list[Setting]:
        return []

    def init(self, inner_init: Init, params: PyTree) -> State:
        inner_state = inner_init(params)
        dtype = dtypes.scalar_dtype(params)
        figures = {name: jnp.zeros((), dtype) for name in FIGURES}
        if self.per_leaf:
            unfrozen = paths.named_leaves(freezing.without_frozen(params, inner_state))
            stacked = self._stack_axes(params)
            shapes = {
                name: [jnp.shape(param)[axis] for axis in stacked.get(name, ())]
                for name, param in unfrozen.items()
                if dtypes.is_floating(param)
            }
            for field in LEAF_FIGURES:
                zeros = {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}
                figures[field] = paths.figures_like(params, zeros)
        return self.state_class(step=protocol.new_counter(), inner_state=inner_state, **figures)

    def record(
        self,
        states: list[State],
        model: PyTree,
        *,
        params: Arrays,
        gradients: Arrays,
        gradient_norm: jax.Array,
        steps: Arrays,
        updates: Arrays,
    ) -> list[State]:
        """The states with this step's figures. `updates` are the `steps` once they are rounded."""
        dtype = states[0].gradient_norm.dtype
        figures = {
            "gradient_norm": gradient_norm.astype(dtype),
            "update_norm": global_norm(steps, dtype).value,
            "param_norm": global_norm(params, dtype).value,
            "lost_fraction": _lost_fraction(updates, params, dtype),
        }
        stacked = self._stack_axes(model)
        arrays = dict(zip(LEAF_FIGURES, (gradients, steps, params), strict=True))

        def recorded(state: State) -> State:
            fields = LEAF_FIGURES if self.per_leaf else ()
            by_leaf = {f: _rms_of_each(arrays[f], stacked, getattr(state, f)) for f in fields}
            return state._replace(step=optax.safe_increment(state.step), **figures, **by_leaf)

        return list(map(recorded, states))

    def _stack_axes(self, params: PyTree) -> dict[str, list[int]]:
        """For each matrix, the axes along which it has a figure for each layer or expert."""
        if self.matrices is None:
            return {}
        named = paths.named_leaves(params)
        return {
            name: axes.batch_axes(reading.matrix, jnp.ndim(named[name]))
            for name, reading in tables.given("matrices", self.matrices, params).items()
            if reading.matrix
        }


def _rms_of_each(arrays: Arrays, kept: dict[str, list[int]], previous: PyTree) -> PyTree:
    """The tree `previous` with new figures, and with 0 for a leaf that `arrays` lacks."""
    figures = {
        name: _rms(arrays[name], kept.get(name, [])).astype(old.dtype)
        if name in arrays
        else jnp.zeros_like(old)
        for name, old in paths.named_leaves(previous).items()
    }
    return paths.replace_leaves(previous, figures)


def _rms(array: Any, kept: list[int]) -> jax.Array:
    sizes = jnp.abs(dtypes.as_array(array, dtypes.working_dtype(array)))
    along = [at for at in range(sizes.ndim) if at not in kept]
    largest = jnp.finfo(sizes.dtype).max
    # In these units no square can leave the range of the dtype.
    peak = jnp.max(sizes, along, initial=0, keepdims=True)
    unit = jax.lax.stop_gradient(jnp.clip(peak, largest**-0.9, largest**0.9))
    count = max(math.prod(sizes.shape[at] for at in along), 1)
    rms = jnp.squeeze(unit, along) * elementwise.root(jnp.sum((sizes / unit) ** 2, along) / count)
    return sharding.replicated(rms)


def _lost_fraction(updates: Arrays, params: Arrays, dtype: DType) -> jax.Array:
    totals = jnp.zeros(2, dtype)
    for name, update in updates.items():
        moves = update != 0
        erased = moves & rounding.is_absorbed(jnp.asarray(params[name]), update)
        flags = erased.astype(jnp.uint32), moves.astype(jnp.uint32)
        counts = _xla.fused_reduce(flags, jnp.add, _countable_axes(update.shape))
        totals += jnp.stack([jnp.sum(count.astype(dtype)) for count in counts])
    return elementwise.divide(*totals)


def _countable_axes(shape: tuple[int, ...]) -> range:
    """The last axes, as many as have fewer entries than a uint32 can count."""
    first = next(at for at in range(len(shape) + 1) if math.prod(shape[at:]) < 2**32)
    return range(first, len(shape))
