"""Lion: its formula, and inputs that break Optax's."""

import jax.numpy as jnp
import numpy as np

import optim_transforms as ot
from tests import references
from tests.helpers import (
    assert_follows,
    first_update,
    last_update,
    ramp,
)

BF16, RATE = jnp.bfloat16, ramp(0.02, 0.005, 30)


def test_step_by_step_in_float64(x64):
    tx = ot.lion(RATE, ramp(0.5, 0.9), 0.95, None, 0.1)
    assert_follows(tx, references.lion, RATE, ramp(0.5, 0.9), 0.95, 0.1)


def test_lion_turns_round_in_bfloat16():
    tx = ot.lion(1.0, b2=0.999, weight_decay=0)
    assert last_update(tx, jnp.ones((), BF16), lambda t: jnp.where(t < 3000, 1, -0.1), 6000) == 1


def test_lions_decay_is_outside_the_sign():
    updates = first_update(ot.lion(0.1, weight_decay=0.5), jnp.ones(2), jnp.array([-0.01, 0]))
    np.testing.assert_allclose(updates, [0.05, -0.05])
