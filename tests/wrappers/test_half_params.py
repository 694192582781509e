"""The wrappers for half-precision parameters."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import all_finite, apply, constant, first_update, normal, scan

BF16 = jnp.bfloat16
HALVES = pytest.mark.parametrize("dtype", [BF16, jnp.float16])
WRAPPERS = pytest.mark.parametrize("wrapper", [ot.compensated, ot.stochastically_rounded])


@WRAPPERS
@HALVES
def test_the_update_lands_on_a_representable_value(wrapper, dtype):
    params = (normal(0, 5000) * 10 ** (2 * normal(1, 5000)).clip(-7, 3)).astype(dtype)
    updates = first_update(wrapper(ot.sgd(1e-3)), params, params)
    assert updates.dtype == jnp.float32
    np.testing.assert_array_equal(np.float32(apply(params, updates)), np.float32(params) + updates)


@HALVES
@pytest.mark.parametrize(
    "inner", [ot.adamw(1e-4, weight_decay=1.0), optax.adamw(1e-4, weight_decay=1.0)]
)
def test_compensated_follows_float32_master_weights(standard_promotion, dtype, inner):
    start, grads = normal(0, 100, dtype=dtype), normal(1, 500, 100, dtype=dtype)
    x, state, _ = scan(ot.compensated(inner), start, lambda x, t: grads[t], 500)
    master, _, _ = scan(inner, jnp.float32(start), lambda x, t: jnp.float32(grads[t]), 500)
    np.testing.assert_allclose(np.float32(x) + state.compensation, master, atol=1e-5)


@WRAPPERS
def test_float32_leaves_pass_through_at_no_cost(wrapper):
    params, inner = {"half": normal(0, 4, dtype=BF16), "full": normal(1, 7)}, ot.sgd(1e-3)
    wrapped, plain = (first_update(tx, params, params) for tx in (wrapper(inner), inner))
    np.testing.assert_array_equal(wrapped["full"], plain["full"])
    assert ot.explain(wrapper(inner), params).rows[0].buffers == ()


@WRAPPERS
def test_apply_if_finite_goes_inside(wrapper):
    tx, x = wrapper(optax.apply_if_finite(ot.sgd(0.25), 3)), jnp.ones(2, BF16)
    x, state, _ = scan(tx, x, lambda x, t: jnp.where(t == 1, jnp.nan, jnp.ones_like(x)), 3)
    np.testing.assert_array_equal(x, 0.5)
    assert all_finite(state)


@WRAPPERS
@HALVES
def test_a_nan_is_seen_and_params_are_needed(wrapper, dtype):
    tx, x = wrapper(ot.sgd(1.0)), jnp.ones(3, dtype)
    updates = first_update(tx, x, jnp.array([np.nan, np.inf, -np.inf], dtype))
    assert not np.isfinite(updates).any()
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(x, tx.init(x))


def test_the_seed_picks_the_bits():
    x = jnp.ones(100, BF16)
    a, b, c = (
        first_update(ot.stochastically_rounded(ot.sgd(2e-3), seed=s), x, x) for s in (0, 0, 1)
    )
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)


@pytest.mark.parametrize("wrapper", [ot.compensated, ot.stochastically_rounded])
def test_a_float8_parameter_is_refused_unless_it_is_frozen(wrapper):
    params = {"w": jnp.ones(2, jnp.float8_e4m3fn), "v": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"params\['w'\] has fewer than 16 bits"):
        first_update(wrapper(ot.adam(0.01)), params, params)
    assert "float8" in ot.explain(wrapper(ot.adam(0.01)), params).warnings[0]
    frozen = optax.partition({0: optax.set_to_zero(), 1: ot.adam(1.0)}, {"w": 0, "v": 1})
    np.testing.assert_allclose(first_update(wrapper(frozen), params, params)["v"], -1, rtol=1e-6)


def test_a_frozen_float8_base_under_apply_if_finite(standard_promotion):
    params = {"base": jnp.ones(2, jnp.float8_e4m3fn), "w": jnp.ones(2, jnp.bfloat16)}
    tx = ot.compensated(optax.apply_if_finite(ot.grouped(ot.adam(0.5), frozen="base"), 5))
    np.testing.assert_array_equal(first_update(tx, params, params)["w"], -0.5)
    with pytest.raises(ValueError, match="mask has an entry for 'other'"):
        first_update(ot.compensated(ot.adamw(0.5, mask={"other": True})), params, params)


@pytest.mark.parametrize("wrap", [ot.compensated, ot.stochastically_rounded])
def test_an_infinite_parameter_stays_as_it_is(wrap):
    w = jnp.array([0, -np.inf], jnp.bfloat16)
    moved = constant(wrap(ot.sgd(1.0)), w, jnp.zeros_like(w), 2)[0]
    np.testing.assert_array_equal(np.float32(moved), [0, -np.inf])
