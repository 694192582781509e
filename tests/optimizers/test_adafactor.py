"""Adafactor: its formula, and inputs that break Optax's."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests import references
from tests.helpers import (
    assert_follows,
    first_update,
    last_update,
    ramp,
)

BF16, RATE = jnp.bfloat16, ramp(0.02, 0.005, 30)
SQUARE = jnp.ones((128, 128))


def test_step_by_step_in_float64(x64):
    tx = ot.adafactor(RATE, 2, 0.8, 3, True, 0.7, 0.5, None, 0.01, 1e-3)
    assert_follows(tx, references.adafactor, RATE, 3, 0.7, 0.5, 0.01, 1e-3)


@pytest.mark.parametrize(
    ("options", "grads", "expected"),
    [
        ({}, (1e5 * SQUARE).at[0].set(0), -SQUARE.at[0].set(0)),
        ({}, 2e18 * SQUARE, -1),
        ({}, jnp.full((128, 4096), 1e30), -1),
        ({"eps": 0}, 0 * SQUARE, 0),
        ({"decay_offset": 5}, SQUARE, -1),
    ],
)
def test_adafactor_stays_finite(options, grads, expected):
    updates = first_update(ot.adafactor(**options), jnp.ones_like(grads), grads)
    np.testing.assert_allclose(updates, expected, atol=1e-5)


def test_adafactor_forgets_in_bfloat16():
    update = last_update(
        ot.adafactor(), jnp.ones(4, BF16), lambda t: jnp.where(t < 2000, 1, 0.1), 5000
    )
    np.testing.assert_allclose(update, -0.708, atol=4e-3)


def test_adafactor_factors_the_later_of_equal_axes():
    state = ot.adafactor(0.1, 2).init(jnp.ones((3, 3, 3, 2)))
    assert [optax.tree.get(state, name).shape for name in ("v_row", "v_col")] == [
        (3, 3, 1, 2),
        (3, 1, 3, 2),
    ]
