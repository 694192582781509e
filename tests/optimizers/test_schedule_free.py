"""Schedule-free AdamW: its formula, and inputs that break Optax's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests import references
from tests.helpers import (
    constant,
    normal,
    ramp,
    run,
    scan,
    take,
    wavy_gradient,
)

BF16, RATE = jnp.bfloat16, ramp(0.02, 0.005, 30)


def test_schedule_free_step_by_step_with_a_warm_up_of_a_schedule_and_a_changing_b1(x64):
    y, b1 = normal(0, 3, 4, dtype=float), ramp(0.0, 1.0, 40)
    tx = ot.schedule_free_adamw(RATE, 5, b1, 0.9, 1e-3, 0.1, 1.5)
    last, state, updates = scan(tx, y, lambda p, t: wavy_gradient(p, jnp), 50)
    loop = references.schedule_free(
        np.asarray(y), wavy_gradient, lambda t: RATE(t) * min(t / 5, 1), b1, 0.9, 1e-3, 0.1, 1.5
    )
    expected = take(loop, 50)
    np.testing.assert_allclose(
        np.asarray(y) + np.cumsum(np.asarray(updates), 0), expected[:, 0], atol=1e-12
    )
    np.testing.assert_allclose(ot.actual_params(state, last), expected[-1, 1], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "gradient", "y"),
    [({"b1": 0}, 1, -3), ({"warmup_steps": 0}, 1, -2.1), ({}, 1e21, -2.1)],
)
def test_three_schedule_free_steps(options, gradient, y):
    moved, state, _ = run(
        ot.schedule_free_adamw(1.0, **options), jnp.zeros(()), jnp.float32(gradient), 3
    )
    np.testing.assert_allclose([moved, ot.actual_params(state, moved)], [y, -2], rtol=1e-6)


def test_schedule_frees_weights_ignore_a_bfloat16_leaf():
    params = {"x": jnp.zeros(()), "other": jnp.zeros((), BF16)}
    moved, state, _ = constant(
        ot.schedule_free_adamw(0.01), params, optax.tree.ones_like(params), 2000
    )
    assert float(ot.actual_params(state, moved)["x"]) == pytest.approx(-10.005, abs=1e-3)


def test_schedule_free_at_a_rate_of_zero():
    def moved(rate):
        return run(ot.schedule_free_adamw(rate), jnp.zeros(()), jnp.ones(()), 3)[0]

    value, slope = jax.value_and_grad(moved)(0.0)
    assert value == 0
    assert np.isfinite(slope)
