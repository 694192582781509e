"""States that `transfer_state` could misread: each is carried rightly, or refused."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests import user_optimizers as users
from tests.helpers import constant

pytestmark = pytest.mark.usefixtures("standard_promotion")

ONE = jnp.ones(1)
PAIR = {"a": ONE, "b": ONE}


def after(tx, params, steps, state=None):
    tx = optax.with_extra_args_support(tx)
    return jax.lax.fori_loop(
        0,
        steps,
        lambda _, state: tx.update(params, state, params)[1],
        tx.init(params) if state is None else state,
    )


def moved(old, new, params, steps, **options):
    """The next update, with gradients equal to `params`."""
    state = ot.transfer_state(after(old, params, steps), new, params, **options)
    return new.update(params, state, params)[0]


def with_jitted_init(tx):
    return tx._replace(init=jax.jit(tx.init))


def test_a_jitted_init_gets_its_bias_corrections():
    tx = with_jitted_init(ot.adam(1.0))
    tx.init(ONE)
    assert moved(optax.adam(1.0), tx, ONE, 1000) == pytest.approx(-1, rel=1e-4)


def test_an_init_that_hides_its_blocks_is_refused():
    tx = ot.adam(1.0)
    fresh = tx.init(ONE)
    with pytest.raises(ValueError, match="does not call that block's init"):
        moved(optax.adam(1.0), tx._replace(init=lambda _: fresh), ONE, 3)


def test_a_strangers_buffer_is_carried_whatever_its_class_is_called():
    class Trace(NamedTuple):
        total: Any

    def update(g, state, params=None):
        return state.total + g, Trace(state.total + g)

    own = optax.GradientTransformation(lambda p: Trace(jnp.zeros_like(p)), update)
    tx = optax.chain(own, ot.sgd(1.0))
    assert moved(tx, tx, ONE, 5) == -6
    with pytest.raises(ValueError, match=r"'total'.*would be dropped"):
        moved(tx, ot.sgd(1.0), ONE, 5)


def test_an_array_that_belongs_to_no_parameter_is_carried_or_named():
    class Scaler(NamedTuple):
        factor: Any

    own = optax.GradientTransformation(
        lambda _: Scaler(jnp.ones(())),
        lambda g, s, params=None: (optax.tree.scale(s.factor, g), Scaler(2 * s.factor)),
    )
    tx = optax.chain(own, ot.sgd(1.0))
    assert moved(tx, tx, PAIR, 3)["a"] == -8
    with pytest.raises(ValueError, match="'factor', in Scaler, would be dropped"):
        moved(tx, ot.sgd(1.0), PAIR, 3)
    assert moved(tx, ot.sgd(1.0), PAIR, 3, discard="factor")["a"] == -1


def test_a_partition_beside_an_accumulator_keeps_counting_calls():
    sides = {"a": ot.accumulate(ot.adam(1.0), 4), "b": ot.sgd(lambda t: 1.0 + t)}
    tx = optax.partition(sides, {"a": "a", "b": "b"})
    assert moved(tx, tx, PAIR, 8)["b"] == -9


def test_a_partition_under_an_accumulator_keeps_counting_real_steps():
    sides = {"a": ot.adam(1.0), "b": ot.accumulate(ot.sgd(lambda t: 1.0 + t), 4)}
    tx = optax.partition(sides, {"a": "a", "b": "b"})
    state = after(tx, PAIR, 3, ot.transfer_state(after(tx, PAIR, 8), tx, PAIR))
    assert tx.update(PAIR, state, PAIR)[0]["b"] == -3


def test_a_new_schedule_takes_the_count_on_its_side_of_an_accumulator():
    schedule = optax.scale_by_schedule(lambda t: 1.0 + t)
    old = optax.chain(schedule, ot.accumulate(ot.sgd(1.0), 4))
    new = optax.chain(schedule, ot.accumulate(optax.chain(schedule, ot.sgd(1.0)), 4))
    outside, accumulator = ot.transfer_state(after(old, ONE, 8), new, ONE)
    assert (outside.count, accumulator.inner_state[0].count) == (8, 2)


def test_discarding_a_parameter_spares_the_buffers_of_its_name():
    tx = ot.sgd(1.0, 0.9)
    old = after(tx, {"trace": ONE, "w": ONE}, 10)
    state = ot.transfer_state(old, tx, {"w": ONE}, discard=["trace"])
    assert tx.update({"w": ONE}, state)[0]["w"] == pytest.approx(-6.86, abs=5e-3)


def test_an_exact_path_matches_itself():
    old = after(ot.adam(1.0), {"out[0]": ONE, "out0": ONE}, 3)
    state = ot.transfer_state(old, ot.adam(1.0), {"out0": ONE}, discard=["out[0]"])
    assert optax.tree.get(state, "mu")["out0"] == optax.tree.get(old, "mu")["out0"]


def test_the_two_kinds_of_amsgrad_are_not_exchanged():
    with pytest.raises(ValueError, match=r"'nu_max'.*after the bias correction"):
        moved(optax.amsgrad(1.0), ot.pytorch.adam(1.0, amsgrad=True), ONE, 10)
    m_hat = optax.chain(ot.first_moment(0.9), ot.bias_correction(0.9))
    v_hat = optax.chain(ot.second_moment(0.999), ot.bias_correction(0.999), ot.running_max())
    alike = ot.make_optimizer(1.0, ot.divide_by_root(m_hat, v_hat))
    assert moved(optax.amsgrad(1.0), alike, ONE, 10) == pytest.approx(-1, rel=1e-4)


def test_parameters_in_a_named_tuple_with_a_field_called_value():
    class Attention(NamedTuple):
        value: Any
        bias: Any

    params, tx = Attention(jnp.eye(2), ONE), ot.muon(1.0)
    old = after(tx, params, 3)
    chex.assert_trees_all_equal(ot.transfer_state(old, tx, params), old)


def test_a_users_buffers_move_only_into_a_block_with_the_same_names():
    for old, new in [(users.adabelief, ot.adam), (ot.adam, users.adabelief)]:
        with pytest.raises(ValueError, match="another kind"):
            moved(old(1.0), new(1.0), PAIR, 3)
    narrow = users.cautious_adamw(1.0, dtype=jnp.bfloat16)
    assert moved(users.cautious_adamw(1.0), narrow, PAIR, 50)["a"] == pytest.approx(-1, rel=2e-2)


def test_a_momentum_after_the_rate_is_a_velocity():
    late = ot.make_optimizer(0.5, then=[ot.momentum(0.5)])
    expected = constant(late, ONE, ONE, 4)[2][-1]
    np.testing.assert_allclose(moved(ot.heavy_ball(0.5, 0.5), late, ONE, 3), expected)
    with pytest.raises(ValueError, match="includes the learning rate"):
        moved(ot.sgd(0.5, 0.5), late, ONE, 3)


SUM = ot.leafwise(lambda g, m: (0.5 * m + g, {"m": 0.5 * m + g}), {"m": ot.Buffer()})


def test_a_users_block_between_an_average_and_its_correction():
    log = ot.leafwise(lambda g: (g, {"last": g}), {"last": ot.Buffer()})
    mean, correction = ot.first_moment(0.9), ot.bias_correction(0.9)
    new = ot.make_optimizer(1.0, mean, log, correction)
    assert moved(ot.make_optimizer(1.0, mean, correction), new, ONE, 5) == pytest.approx(-1)
    v_hat = optax.chain(ot.second_moment(0.999), log, ot.bias_correction(0.999))
    adam = ot.make_optimizer(1.0, ot.divide_by_root(optax.chain(mean, correction), v_hat))
    assert moved(optax.adam(1.0), adam, ONE, 50) == pytest.approx(-1, rel=1e-4)
    # Here the correction is new, and so belongs to the new block.
    later = ot.make_optimizer(1.0, mean, SUM, ot.bias_correction(0.5))
    assert moved(ot.make_optimizer(1.0, mean), later, ONE, 200) == pytest.approx(-2)


@pytest.mark.parametrize(("block", "expected"), [(SUM, -0.2), (optax.ema(0.5), -0.1)])
def test_a_block_keeps_its_side_of_the_rate(block, expected):
    chained, late = optax.chain(ot.sgd(0.1), block), ot.make_optimizer(0.1, then=[block])
    assert moved(chained, late, ONE, 50) == pytest.approx(expected)
    assert moved(late, chained, ONE, 50) == pytest.approx(expected)
    with pytest.raises(ValueError, match="includes the learning rate"):
        moved(chained if block is SUM else late, ot.make_optimizer(0.1, block), ONE, 3)
