"""Lion, LAMB, Adafactor and schedule-free AdamW: their formulas, and inputs that break Optax's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests import references
from tests.helpers import (
    constant,
    first_update,
    normal,
    ramp,
    random_like,
    run,
    scan,
    take,
    wavy_gradient,
)

BF16, RATE = jnp.bfloat16, ramp(0.02, 0.005, 30)
SQUARE = jnp.ones((128, 128))


@pytest.mark.parametrize(
    ("tx", "reference", "settings"),
    [
        (
            ot.lion(RATE, ramp(0.5, 0.9), 0.95, None, 0.1),
            references.lion,
            (ramp(0.5, 0.9), 0.95, 0.1),
        ),
        (ot.lamb(RATE, 0.8, 0.9, 1e-3, 0, 0.1), references.lamb, (0.8, 0.9, 1e-3, 0.1)),
        (
            ot.adafactor(RATE, 2, 0.8, 3, True, 0.7, 0.5, None, 0.01, 1e-3),
            references.adafactor,
            (3, 0.7, 0.5, 0.01, 1e-3),
        ),
    ],
    ids=["lion", "lamb", "adafactor"],
)
def test_step_by_step_in_float64(x64, tx, reference, settings):
    x = normal(0, 3, 4, dtype=float)
    updates = scan(tx, x, lambda p, t: wavy_gradient(p, jnp), 50)[2]
    expected = take(reference(np.asarray(x), wavy_gradient, RATE, *settings), 50)
    np.testing.assert_allclose(
        np.asarray(x) + np.cumsum(np.asarray(updates), 0), expected, atol=1e-12
    )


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


def last_update(tx, params, grad, steps):
    """With the parameters held."""

    def body(t, carry):
        return tx.update(jnp.full_like(params, grad(t)), carry[1], params)

    return np.float64(jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0])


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


def test_lion_turns_round_in_bfloat16():
    tx = ot.lion(1.0, b2=0.999, weight_decay=0)
    assert last_update(tx, jnp.ones((), BF16), lambda t: jnp.where(t < 3000, 1, -0.1), 6000) == 1


def test_lions_decay_is_outside_the_sign():
    updates = first_update(ot.lion(0.1, weight_decay=0.5), jnp.ones(2), jnp.array([-0.01, 0]))
    np.testing.assert_allclose(updates, [0.05, -0.05])


@pytest.mark.parametrize(
    ("param", "gradient", "expected"),
    [(1e-25, 1, -1e-25), (1e20, 1, -1e20), (1, 1e21, -1), (0, 1, -1)],
)
def test_lamb_at_any_scale(param, gradient, expected):
    updates = first_update(ot.lamb(1.0), jnp.full(3, param, float), jnp.full(3, gradient, float))
    np.testing.assert_allclose(updates, expected, rtol=2e-6)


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


PARAMS = {
    "wide": normal(0, 3, 5),
    "tall": normal(1, 2, 5, 4),
    "square": normal(2, 4, 4),
    "b": normal(3, 1),
}
FACTORED = {"min_dim_size_to_factor": 3}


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
