"""Inputs on which half precision, or a decay near 1, makes optimizers go wrong."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from optim_transforms._engine import half_params
from tests.catalog import BLOCKS, OPTIMIZERS, WRAPPERS, each, tree_for
from tests.helpers import FULL, constant, first_update, ramp, scan

BF16 = jnp.bfloat16
ONES = jnp.ones(4096, BF16)
ADAMS = [ot.adam, ot.nadam, lambda *a, **k: ot.adamw(*a, weight_decay=0.0, **k)]


def last_update(tx, grad, steps):
    def body(t, carry):
        # From a parameter of 0, rounding changes a step by no more than its own last bit.
        return tx.update(grad(t) * ONES, carry[1], 0 * ONES)

    return np.float64(jax.lax.fori_loop(0, steps, body, (ONES, tx.init(ONES)))[0])


@FULL
@each(lacking="curvature noisy")
def test_a_long_bfloat16_run_is_the_float32_run_rounded_once(row):
    def last(dtype):
        tx = row.build()
        params, grads = (optax.tree.cast(tree_for(row, i, BF16), dtype) for i in (0, 1))

        def step(t, carry):
            # Under a constant gradient, a centered variance would be nothing but rounding.
            scaled = optax.tree.scale((1 + t % 2).astype(dtype), grads)
            return tx.update(scaled, carry[1], params)

        return jax.lax.fori_loop(0, 1000, step, (grads, tx.init(params)))[0]

    updates = last(BF16)
    for name, step in last(jnp.float32).items():
        param = tree_for(row, 0, BF16)[name]
        rounded = half_params.stochastic_step(name, param, step, jnp.int32(999)).astype(BF16)
        np.testing.assert_array_equal(updates[name], rounded)


@pytest.mark.parametrize("adam", [*ADAMS, lambda lr: ot.pytorch.adam(lr)])
def test_bfloat16_adam_keeps_a_unit_step(adam):
    np.testing.assert_array_equal(last_update(adam(1.0), lambda t: 1, 5000), -1)


@FULL
@pytest.mark.parametrize("adam", ADAMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0.005), (BF16, 0.03)])
def test_bfloat16_adam_forgets_large_gradients(adam, dtype, tolerance):
    tx = adam(1.0, mu_dtype=dtype, nu_dtype=dtype)
    update = last_update(tx, lambda t: jnp.where(t < 100, 1, 0.01).astype(BF16), 5000)
    assert update.mean() == pytest.approx(-0.351, rel=tolerance)


@pytest.mark.parametrize("adagrad", [ot.adagrad, ot.pytorch.adagrad])
def test_bfloat16_adagrad_keeps_summing(adagrad):
    assert last_update(adagrad(1.0), lambda t: 1, 5000).mean() == pytest.approx(
        -(5000**-0.5), rel=1e-3
    )


@FULL
@pytest.mark.parametrize(
    "tx",
    [
        *(adam(1.0, b1=0.99, mu_dtype=BF16) for adam in ADAMS),
        ot.sgd(0.01, 0.99, accumulator_dtype=BF16),
        ot.sgd(0.01, 0.99, True, accumulator_dtype=BF16),
    ],
)
def test_a_bfloat16_momentum_is_right_on_average(tx):
    assert last_update(tx, lambda t: 1, 2000).mean() == pytest.approx(-1, rel=3e-3)


@each(OPTIMIZERS, BLOCKS, WRAPPERS, lacking="users", quick={"soap", "normuon", "natural_gradient"})
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_every_float32_product_states_its_precision(row, platform):
    # A CPU ignores it. On an accelerator, the default would round the operands.
    tx = row.build()
    params = tree_for(row)
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params, batch=None)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*: \(tensor<\S*f32>.*", program)
    assert [product for product in products if "HIGH" not in product] == []


@each()
def test_float16_gradients_of_float32_parameters(row):
    params = tree_for(row)
    grads = jax.tree.map(lambda p: jnp.where(p > 0, 1e-3, 300).astype(jnp.float16), params)
    chex.assert_trees_all_close(
        first_update(row.build(), params, grads),
        first_update(row.build(), params, optax.tree.cast(grads, jnp.float32)),
        rtol=1e-5,
    )


def test_adam_takes_unit_steps_on_float16_gradients():
    updates = first_update(ot.adam(1.0), jnp.zeros(2), jnp.array([1e-3, 300], jnp.float16))
    np.testing.assert_allclose(updates, -1, rtol=2e-5)


@each(lacking="noisy")
def test_float16_zeros_give_zero(row):
    zeros = optax.tree.zeros_like(tree_for(row, dtype=jnp.float16))
    chex.assert_trees_all_equal(first_update(row.build(), zeros, zeros), zeros)


@pytest.mark.parametrize("wrapper", [ot.compensated, ot.stochastically_rounded])
@pytest.mark.parametrize("adamw", [ot.adamw, ot.pytorch.adamw, optax.adamw])
@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_weight_decay_survives_under_a_wrapper(standard_promotion, wrapper, adamw, dtype):
    tx, ones = adamw(1e-3, weight_decay=0.1), ONES.astype(dtype)
    # Under jit, the unused stack of updates is dropped. In bfloat16, a CPU copies it at each step.
    params = jax.jit(lambda p: constant(wrapper(tx), p, 0 * p, 1000)[0])(ones)
    assert np.float64(params).mean() == pytest.approx(0.905, abs=2e-3)
    assert bool(ot.explain(tx, ones).warnings) == (adamw is optax.adamw)


@pytest.mark.parametrize(
    "tx",
    [
        ot.adam(1.0, b2=0.999999),
        ot.adam(1.0, b2=np.float32(0.999999)),
        ot.adam(1.0, b2=lambda step: jnp.float32(0.999999)),
        ot.rmsprop(1.0, 0.999999, bias_correction=True),
        ot.pytorch.adam(1.0, (0.9, 0.999999)),
    ],
)
def test_a_decay_near_one(tx):
    np.testing.assert_allclose(first_update(tx, jnp.zeros(1), jnp.ones(1)), -1, atol=1e-6, rtol=0)


def test_a_decay_near_one_stays_right():
    _, _, updates = constant(ot.adam(1.0, b2=0.999999), jnp.zeros(1), jnp.full(1, 3.0), 100_000)
    np.testing.assert_allclose(updates, -1, rtol=1e-3)


def test_a_decay_of_zero_forgets_a_spike_at_once():
    tx = ot.rmsprop(1.0, decay=0.0)
    _, _, updates = scan(tx, jnp.zeros(()), lambda p, t: jnp.where(t == 0, 1e15, 1.0), 2)
    np.testing.assert_allclose(updates, -1, rtol=1e-6)


@pytest.mark.parametrize("name", ["b1", "b2"])
def test_a_ramped_decay_keeps_a_unit_step(name):
    tx = ot.adam(1.0, **{name: ramp(0.5, 0.95, 20)})
    np.testing.assert_allclose(constant(tx, jnp.zeros(1), jnp.ones(1), 40)[2], -1, rtol=1e-6)
