"""Half-precision parameters, under a plain optimizer and under the rounding wrappers."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import (
    FULL,
    all_finite,
    apply,
    constant,
    first_update,
    normal,
    scan,
    stepper,
    types,
)

BF16 = jnp.bfloat16
HALVES = pytest.mark.parametrize("dtype", [BF16, jnp.float16])
WRAPPERS = pytest.mark.parametrize("wrapper", [ot.compensated, ot.stochastically_rounded])


@WRAPPERS
@HALVES
def test_the_update_lands_on_a_representable_value(wrapper, dtype):
    params = (normal(0, 5000) * 10 ** (2 * normal(1, 5000)).clip(-7, 3)).astype(dtype)
    for grads in (params, jnp.float32(params)):
        updates = first_update(wrapper(ot.sgd(1e-3)), params, grads)
        assert updates.dtype == grads.dtype
        landed = np.float32(apply(params, updates))
        np.testing.assert_array_equal(landed, np.float32(params) + np.float32(updates))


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
@pytest.mark.parametrize("inside", [False, True])
def test_apply_if_finite_goes_inside_or_outside(wrapper, inside):
    sgd, x = ot.sgd(0.25), jnp.ones(2, BF16)
    tx = (
        wrapper(optax.apply_if_finite(sgd, 3)) if inside else optax.apply_if_finite(wrapper(sgd), 3)
    )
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


@WRAPPERS
@pytest.mark.parametrize("inner", [ot.adam(0.1), optax.adam(0.1)])
def test_equinox_keeps_the_dtype(standard_promotion, wrapper, inner):
    w = jnp.ones(2, BF16)
    assert eqx.apply_updates(w, first_update(wrapper(inner), w, w)).dtype == BF16


@HALVES
def test_compensated_keeps_what_a_narrow_update_loses(dtype):
    """A step much larger than its parameter has a difference that does not fit the dtype."""
    w, grads = (1e-3 * normal(0, 1000)).astype(dtype), normal(1, 1000, dtype=dtype)
    tx = ot.compensated(ot.sgd(0.3))
    moved, state = jax.jit(stepper(tx))(w, tx.init(w), grads)
    exact = np.float64(w) - 0.3 * np.float64(grads)
    np.testing.assert_allclose(np.float64(moved) + np.float64(state.compensation), exact, atol=2e-7)


ONES = jnp.ones(4096, BF16)
ADAMW = ot.adamw(1e-3, weight_decay=0.0)
ROUNDED_ONCE = {
    "guarded": ot.guarded(ADAMW),
    "monitored": ot.monitored(optax.chain(optax.clip(9.0), ADAMW)),
    "averaged": ot.averaged(ADAMW, 0.9),
    "accumulate": ot.accumulate(ADAMW, 1),
    "stochastically_rounded": ot.stochastically_rounded(ADAMW),
    "a factor": ot.grouped(ot.adam(1e-3 / 64), rates={"*": 64.0}),
    "two factors": ot.grouped(ot.grouped(ot.adam(1e-3 / 64), rates={"*": 8.0}), rates={"*": 8.0}),
    "a factor on a chain": ot.grouped(
        optax.chain(optax.trace(0.0), ot.adam(64e-3)), rates={"*": 1 / 64}
    ),
    "a plain transformation": ot.grouped(
        optax.GradientTransformation(*ot.adam(4e-3)), rates={"*": 0.25}
    ),
    "a later stage in a wrapper": ot.guarded(optax.chain(ot.adam(4e-3), optax.scale(0.25))),
    "a later stage beside a half-precision buffer": ot.guarded(
        optax.chain(optax.trace(0.0), ot.adam(4e-3), optax.scale(0.25))
    ),
    "a fallback": ot.muon(1.0, fallback=ADAMW),
}


@HALVES
def test_a_plain_optimizer_trains(dtype):
    ones = ONES.astype(dtype)
    moved = np.float64(constant(ot.adamw(1e-3), ones, ones, 100)[0])
    assert moved.mean() == pytest.approx(0.9, abs=1e-3)


@FULL
@pytest.mark.parametrize("name", ROUNDED_ONCE)
def test_a_step_is_rounded_once_with_the_plain_optimizers_bits(standard_promotion, name):
    tx = ROUNDED_ONCE[name]
    moved, state, updates = constant(tx, ONES, ONES, 20)
    np.testing.assert_array_equal(moved, constant(ADAMW, ONES, ONES, 20)[0])
    assert updates.dtype == BF16
    assert types(state) == types(tx.init(ONES))


def test_the_bits_move_on_beside_an_optimizer_that_waits(standard_promotion):
    params = {"a": ONES, "b": ONES}
    inner = optax.partition({"a": ot.accumulate(ADAMW, 99), "b": ADAMW}, {"a": "a", "b": "b"})
    pair = (constant(tx, params, params, 20)[0] for tx in (inner, ot.guarded(inner)))
    chex.assert_trees_all_equal(*pair)


def test_a_float16_buffer_of_optax_does_not_narrow_the_step(standard_promotion):
    zeros = jnp.zeros(1, jnp.float16)
    tx = ot.grouped(optax.sgd(2e-5, momentum=0.9), rates={"*": 5e3})
    _, state, updates = constant(tx, zeros, zeros + 1e-3, 1)
    np.testing.assert_allclose(np.float32(updates), -1e-4, rtol=2e-3)
    assert types(state) == types(tx.init(zeros))


def test_each_leaf_has_its_own_bits_and_a_derivative_passes_through():
    params = {"a": ONES, "b": ONES}
    updates = first_update(ot.sgd(1e-3), params, params)
    assert not np.array_equal(updates["a"], updates["b"])
    slope = jax.grad(lambda rate: first_update(ot.sgd(rate), ONES, jnp.float32(ONES)).mean())
    assert slope(1e-3) == -1


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_rounding_takes_no_array_sized_temporaries(dtype):
    w, tx = jnp.ones((512, 1024), dtype), ot.adamw(0.1)
    compiled = jax.jit(stepper(tx), donate_argnums=(0, 1)).lower(w, tx.init(w), w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 100


@pytest.mark.parametrize("of_gradient", [jnp.float8_e4m3fn, jnp.float32])
@pytest.mark.parametrize("tx", [ot.adamw(0.1), ot.muon(0.1), ot.guarded(optax.sgd(0.1))])
def test_a_float8_parameter_that_trains_is_refused(standard_promotion, tx, of_gradient):
    w = jnp.ones((2, 2), jnp.float8_e4m3fn)
    with pytest.raises(ValueError, match="fewer than 16 bits"):
        first_update(tx, w, w.astype(of_gradient))


def test_a_float8_parameter_with_no_gradient_stays():
    w = jnp.ones(2, jnp.float8_e4m3fn)
    chex.assert_trees_all_equal(first_update(ot.adamw(0.1), w, None), 0 * w, strict=True)


@pytest.mark.parametrize("wrap", [lambda tx: tx, ot.stochastically_rounded, ot.guarded])
def test_langevin_needs_compensated(wrap):
    tx = ot.langevin(1e-6, 1.0, seed=0)
    with pytest.raises(ValueError, match="compensated"):
        first_update(wrap(tx), ONES, ONES)
    moved, state, _ = constant(ot.compensated(wrap(tx)), ONES, 0 * ONES, 50)
    exact = np.float64(moved) + optax.tree.get(state, "compensation")
    assert exact.var() == pytest.approx(2 * 50 * 1e-6, rel=0.1)
