"""The block that solves with the damping that the user gives."""

from typing import Any

import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes
from optim_transforms._core.settings import Setting, Time, cast
from optim_transforms._core.states import CurvatureState
from optim_transforms._core.types import PyTree, Transformation
from optim_transforms._engine import leaves, protocol
from optim_transforms._optimizers.curvature import operators, system
from optim_transforms._optimizers.curvature.system import Method, System


def scale_by_inverse_curvature(method: Method, **settings: Setting) -> Transformation:
    """Solves with a fixed `damping`. It may have a `momentum`, and a `max_kl` with its `rate`."""
    if method.solver == "sample_space" and settings["damping"].is_zero:
        raise ValueError(
            "solver='sample_space' divides by the damping, got damping=0. Raise it, or use "
            "solver='dense' or 'cg'."
        )

    def init(params: PyTree) -> CurvatureState:
        return CurvatureState(
            step=protocol.new_counter(),
            direction=leaves.zero_buffers(params) if "momentum" in settings else None,
            relative_residual=jnp.zeros((), dtypes.scalar_dtype(params)),
            iterations=jnp.zeros((), jnp.int32),
        )

    def update(
        updates: PyTree, state: CurvatureState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[PyTree, CurvatureState]:
        checks.state(state, CurvatureState)
        saved = {} if state.direction is None else {"direction": state.direction}
        here = System(method, updates, params, extra, saved)
        next_step = optax.safe_increment(state.step)
        space = here.space
        if not space.size:
            return here.updates, state._replace(step=next_step)

        time = Time.of(state.step, extra)
        g = here.gradient
        values = {name: cast(value(time), space.dtype) for name, value in settings.items()}
        if "momentum" in values:
            g = optax.tree.add_scale(
                g, values["damping"] * values["momentum"], space.take(state.direction)
            )
        solution = here.inverse(values["damping"])(g)
        v = solution.direction
        if "max_kl" in values:
            v = operators.within_trust_region(here.matrix, v, values["rate"], values["max_kl"])
        return space.put(v, here.updates), CurvatureState(
            step=next_step,
            direction=space.put(solution.direction, state.direction) if saved else None,
            relative_residual=protocol.typed_like(
                solution.relative_residual, state.relative_residual
            ),
            iterations=solution.iterations,
        )

    return system.transformation(method, init, update, settings.values())
