"""The figures that `monitored` records of a step."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_transforms import _xla
from optim_transforms._core import dtypes, freezing, paths
from optim_transforms._core.settings import Setting
from optim_transforms._core.states import MonitoredLeavesState, MonitoredState
from optim_transforms._core.types import Arrays, Init, PyTree
from optim_transforms._engine import protocol, sharding
from optim_transforms._inspect.metrics import FIGURES, LEAF_FIGURES
from optim_transforms._numerics import elementwise, rounding
from optim_transforms._routing import axes, tables
from optim_transforms._routing.tables import Routing
from optim_transforms._wrappers.guard import Norm, global_norm, shifts, squares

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
        stacked = self._stack_axes(model)
        sums = {}
        for name, param in params.items():
            arrays = {"update": steps.get(name)}
            if self.per_leaf:
                arrays |= {"param": param, "gradient": gradients.get(name)}
            sums[name] = _sums(arrays, param, updates.get(name), stacked.get(name, []), dtype)

        def total(quantity: str, length: int) -> jax.Array:
            parts = (own[quantity].reshape(length, -1) for own in sums.values() if quantity in own)
            return sum((jnp.sum(part, 1) for part in parts), jnp.zeros(length, dtype))

        def rms(quantity: str, name: str, old: jax.Array) -> jax.Array:
            if quantity not in sums.get(name, ()):
                return jnp.zeros_like(old)
            norm = Norm.of_sums(sums[name][quantity])
            count = max(jnp.size(params[name]) / max(old.size, 1), 1)
            return sharding.replicated(norm.shifted / math.sqrt(count) / norm.shift)

        param_norm = (
            Norm.of_sums(total("param", 3)) if self.per_leaf else global_norm(params, dtype)
        )
        figures = {
            "gradient_norm": gradient_norm.astype(dtype),
            "update_norm": Norm.of_sums(total("update", 3)).value,
            "param_norm": param_norm.value,
            "lost_fraction": elementwise.divide(*total("lost", 2)),
        }

        def recorded(state: State) -> State:
            fields = LEAF_FIGURES if self.per_leaf else ()
            trees = {}
            for field in fields:
                old = paths.named_leaves(getattr(state, field))
                new = {name: rms(field.removesuffix("_rms"), name, x) for name, x in old.items()}
                trees[field] = paths.replace_leaves(getattr(state, field), new)
            return state._replace(step=optax.safe_increment(state.step), **figures, **trees)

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


def _sums(
    arrays: dict[str, jax.Array | None],
    param: jax.Array,
    update: jax.Array | None,
    kept: list[int],
    dtype: np.dtype,
) -> Arrays:
    """One leaf's sums along all but the `kept` axes, from one pass over it.

    Each of `arrays` has the sums of its squares at three shifts. Under "lost" are the numbers of
    the entries of `update` that rounding erases, and of those that are not 0.
    """
    terms = {}
    for quantity, array in arrays.items():
        if array is not None:
            terms[quantity] = [squares(array, dtype, by) for by in shifts(dtype)]
    if update is not None:
        moves = update != 0
        terms["lost"] = [moves & rounding.is_absorbed(jnp.asarray(param), update), moves]
    flat, structure = jax.tree.flatten(jax.lax.stop_gradient(terms))
    if not flat:
        return {}
    along = [axis for axis in range(flat[0].ndim) if axis not in kept]
    totals = _xla.fused_sums(flat, along, dtype)
    return {name: jnp.stack(each) for name, each in jax.tree.unflatten(structure, totals).items()}
