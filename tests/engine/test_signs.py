"""A step with no minus sign, or with two, would ascend."""

import jax.numpy as jnp
import optax
import pytest

import optim_transforms as ot
from tests.helpers import first_update

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = {"w": jnp.ones((2, 2)), "bias": jnp.ones(2)}
WARM_UP = optax.linear_schedule(0.0, 1.0, 10)


@pytest.mark.parametrize("build", [ot.muon, ot.soap])
@pytest.mark.parametrize(
    "block",
    [
        ot.scale_by_adam(),
        optax.scale_by_adam(),
        optax.identity(),
        optax.chain(optax.scale_by_lion(), optax.add_decayed_weights(0.1), optax.scale(1e-3)),
    ],
)
def test_a_fallback_with_no_minus_sign_is_refused(build, block):
    with pytest.raises(ValueError, match="fallback must be a complete optimizer"):
        first_update(build(1e-3, fallback=block), PARAMS, PARAMS)


@pytest.mark.parametrize(
    "fallback",
    [optax.adam(WARM_UP), optax.set_to_zero(), optax.chain(ot.scale_by_adam(), optax.scale(-1.0))],
)
def test_any_complete_fallback_is_taken(fallback):
    assert first_update(ot.muon(1e-3, fallback=fallback), PARAMS, PARAMS)["bias"][0] <= 0


@pytest.mark.parametrize(
    "nested",
    [
        optax.chain(optax.clip(1.0), ot.adam(1.0)),
        optax.chain(ot.sgd(WARM_UP), optax.clip(1.0)),
        optax.masked(ot.sgd(1.0), {"w": True, "bias": True}),
        ot.guarded(ot.sgd(1.0)),
    ],
)
def test_an_optimizer_among_the_blocks_is_refused_unless_its_sign_is_undone(nested):
    for tx in (ot.make_optimizer(1.0, nested), ot.make_optimizer(1.0, then=[nested])):
        with pytest.raises(ValueError, match="second minus sign"):
            first_update(tx, PARAMS, PARAMS)
    grafted = ot.parallel(lambda g, u: g * jnp.abs(u), optax.identity(), nested)
    for right in (grafted, optax.chain(nested, optax.scale(-1.0))):
        assert first_update(ot.make_optimizer(1.0, right), PARAMS, PARAMS)["bias"][0] <= 0
