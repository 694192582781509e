"""LAMB: its formula, and inputs that break Optax's."""

import jax.numpy as jnp
import numpy as np
import pytest

import optim_transforms as ot
from tests import references
from tests.helpers import (
    assert_follows,
    first_update,
    ramp,
)

RATE = ramp(0.02, 0.005, 30)


def test_step_by_step_in_float64(x64):
    tx = ot.lamb(RATE, 0.8, 0.9, 1e-3, 0, 0.1)
    assert_follows(tx, references.lamb, RATE, 0.8, 0.9, 1e-3, 0.1)


@pytest.mark.parametrize(
    ("param", "gradient", "expected"),
    [(1e-25, 1, -1e-25), (1e20, 1, -1e20), (1, 1e21, -1), (0, 1, -1)],
)
def test_lamb_at_any_scale(param, gradient, expected):
    updates = first_update(ot.lamb(1.0), jnp.full(3, param, float), jnp.full(3, gradient, float))
    np.testing.assert_allclose(updates, expected, rtol=2e-6)
