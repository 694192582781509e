"""The states of Optax that keep our quantities in another form."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import (
    FULL,
    normal,
    ramp,
    random_like,
    run,
)

RATE = ramp(0.02, 0.005, 30)


PARAMS = {
    "wide": normal(0, 3, 5),
    "tall": normal(1, 2, 5, 4),
    "square": normal(2, 4, 4),
    "b": normal(3, 1),
}
FACTORED = {"min_dim_size_to_factor": 3}


@FULL
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lion", {}),
        ("lamb", {"weight_decay": 0.1}),
        ("adafactor", FACTORED),
        ("adafactor", FACTORED | {"momentum": 0.9, "weight_decay_rate": 0.01}),
        ("schedule_free_adamw", {"warmup_steps": 8, "weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("frozen", [(), "tall"], ids=["whole", "in groups"])
def test_an_optax_run_resumes(standard_promotion, name, options, frozen):
    rate = 0.02 if "free" in name else RATE
    old, new = (
        getattr(m, name)(rate, **options) for m in (optax.contrib if "free" in name else optax, ot)
    )
    old, new = (ot.grouped(tx, frozen=frozen) if frozen else tx for tx in (old, new))
    params, state, _ = run(old, PARAMS, random_like(1, PARAMS), 5)
    moved = ot.transfer_state(state, new, params)
    expected, actual = (run(tx, params, PARAMS, 5, s)[0] for tx, s in ((old, state), (new, moved)))
    chex.assert_trees_all_close(actual, expected, atol=5e-6)
    chex.assert_trees_all_close(ot.transfer_state(moved, new, params), moved, rtol=1e-6)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (ot.lion(0.1), ot.make_optimizer(0.1, ot.first_moment(0.9))),
        (optax.lion(0.1), ot.make_optimizer(0.1, ot.first_moment(0.9))),
        (ot.make_optimizer(0.1, ot.first_moment(0.9)), ot.lion(0.1)),
        (ot.soap(0.1, matrices={"tall": None}), ot.adam(0.1)),
        (ot.adam(0.1), ot.soap(0.1, matrices={"tall": None})),
        (optax.adafactor(0.1, 3), ot.adafactor(0.1)),
    ],
)
def test_buffers_do_not_move_into_another_method(standard_promotion, old, new):
    with pytest.raises(ValueError, match=r"another kind|not for|dropped"):
        ot.transfer_state(old.init(PARAMS), new, PARAMS)


@FULL
@pytest.mark.parametrize(
    "build",
    [
        ot.muon,
        ot.soap,
        lambda rate: ot.muon(rate, fallback=ot.adam(rate)),
        lambda rate: ot.heavy_ball(rate, 0.0),
        lambda rate: ot.langevin(rate, 0.0, seed=0),
        ot.adam,
    ],
)
def test_setting_the_count_moves_the_applied_rate_with_the_logged_one(standard_promotion, build):
    params = {"w": jnp.ones((2, 2)), "bias": jnp.ones(2)}
    tx = build(lambda step: 1.0 + step)
    state = run(tx, params, params, 3)[1]
    for old, count in ((state, 0), (state, 3), (tx.init(params), 7)):
        updates, new = tx.update(params, optax.tree.set(old, count=jnp.int32(count)), params)
        assert new.last_rate == 1 + count
        np.testing.assert_allclose(updates["bias"], -new.last_rate, rtol=1e-5)
