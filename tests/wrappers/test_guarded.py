import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests import references
from tests.helpers import apply, grid, normal, rows_of, run, stepper, types

W = jnp.zeros(1)


def feed(tx, params, grads, values=None):
    """A step for each row of `grads`. Returns the parameters, the state and each step's metrics."""

    def body(carry, given):
        updates, state = tx.update(given[0], carry[1], carry[0], value=given[1])
        return (apply(carry[0], updates), state), ot.metrics(state)

    (params, state), metrics = jax.lax.scan(body, (params, tx.init(params)), (grads, values))
    return params, state, metrics


def skips(tx, norms, values=None):
    metrics = feed(tx, W, jnp.float32(norms)[:, None], values)[2]
    return (metrics["consecutive_skips"] > 0).tolist()


def rate(step):
    return 0.1 / (1 + step)


INNER = {
    "every wrapper": ot.monitored(
        ot.compensated(
            ot.averaged(ot.grouped(ot.muon(rate), starts={"b": 3}, rates={"w": rate}), 0.9)
        ),
        per_leaf=True,
    ),
    "noise": ot.compensated(ot.langevin(rate, 0.01, seed=0)),
    "Optax": optax.adamw(rate),
    "soap": ot.soap(rate, every=2),
    "int8 beside float32": ot.adam(rate, mu_dtype=jnp.int8),
    "behind a plain transformation": optax.GradientTransformation(*ot.adamw(rate)),
}


@pytest.mark.parametrize(
    "inner", rows_of(INNER, "every wrapper", "noise", "Optax", "int8 beside float32")
)
def test_a_run_with_skips_is_the_run_without_them(standard_promotion, inner):
    tx = ot.guarded(inner, max_norm=lambda step: 1.0 + step, spikes=20, window=8)
    params = {"w": normal(0, 64, 64, dtype=jnp.bfloat16), "b": normal(1, 4)}
    step = jax.jit(lambda g, s, p, loss: tx.update(g, s, p, value=loss))

    def train(faults):
        now, state = params, tx.init(params)
        for t in range(8):
            grads = jax.tree.map(lambda x, t=t: normal(t, *x.shape, dtype=x.dtype), params)
            for factor, loss in [*faults.get(t, []), (1, 1.0)]:
                updates, state = step(grads | {"w": factor * grads["w"]}, state, now, loss)
                now = apply(now, updates)
        return now, state

    faults = {0: [(np.nan, 1.0)], 2: [(np.inf, 1.0), (1, np.nan)], 6: [(1e30, 1.0), (1, 1e9)]}
    (actual, state), (expected, clean) = train(faults), train({})
    assert (state.step, state.skipped_steps, clean.skipped_steps) == (8, 5, 0)
    chex.assert_trees_all_equal((actual, state.inner_state), (expected, clean.inner_state))


def test_the_norm_leaves_out_what_does_not_move():
    params = dict.fromkeys(["a", "late", "frozen", "idle"], W)
    inner = ot.averaged(ot.grouped(ot.sgd(1.0), frozen="frozen", starts={"late": 2}), 0.5)
    late = jnp.array([[jnp.nan], [9], [4]])
    grads = {"a": jnp.full((3, 1), 3.0), "late": late, "frozen": jnp.nan * late, "idle": None}
    moved, _, metrics = feed(ot.guarded(inner, max_norm=1.0), params, grads)
    np.testing.assert_allclose(metrics["gradient_norm"], [3, 3, 5])
    np.testing.assert_allclose([moved[name][0] for name in params], [-2.6, -0.8, 0, 0], rtol=1e-6)


@pytest.mark.parametrize(("scale", "limit"), [(1e-30, 1e-31), (3e37, 1.0)])
def test_clipping_at_any_scale(scale, limit):
    tx, w = ot.guarded(ot.sgd(1.0), max_norm=limit), jnp.zeros(400)
    np.testing.assert_allclose(run(tx, w, w + scale, 1)[2], -limit / 20, rtol=1e-5)


def test_clipped_float16_gradients_are_not_rounded_again():
    tx, w = ot.guarded(ot.adam(0.01, eps=1e-12), max_norm=1), jnp.zeros(2, jnp.float16)
    np.testing.assert_allclose(run(tx, w, jnp.float16([6e4, 1e-3]), 1)[2], -0.01, rtol=1e-3)


@pytest.mark.parametrize(
    "inner", [ot.adam(0.1), optax.adam(0.1), ot.compensated(optax.sgd(1, 0.9))]
)
@pytest.mark.parametrize("of_params", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("of_grads", [jnp.float32, jnp.bfloat16])
def test_the_dtypes_are_those_without_the_guard(standard_promotion, inner, of_params, of_grads):
    tx, w = ot.guarded(inner, max_norm=1.0, loss_scale=4), jnp.ones(2, of_params)
    expected = types(inner.update(w.astype(of_grads), inner.init(w), w))
    for update in (tx.update, jax.jit(tx.update)):
        for gradient in (1, jnp.nan):
            updates, state = update(jnp.full(2, gradient, of_grads), tx.init(w), w)
            assert types((updates, state.inner_state)) == expected


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_spikes_follow_a_float64_loop(scale):
    series = 1 + 0.05 * np.random.default_rng(0).standard_normal(120)
    series[[2, 30, 31, 33, 40]] = 1.5, 1e9, np.nan, 3, np.inf
    series[70:] += 5
    series = np.float32(scale * series)
    expected = [*references.spike_flags(np.float64(series), 4, 16)] | ~np.isfinite(series)
    assert np.flatnonzero(expected)[:5].tolist() == [30, 31, 33, 40, 70]
    assert not expected[90:].any()
    tx = ot.guarded(ot.sgd(0.0), spikes=4, window=16)
    assert skips(tx, series) == skips(tx, np.ones(120), series) == expected.tolist()


def test_a_flat_window():
    tx = ot.guarded(ot.sgd(0.0), spikes=6, window=8)
    assert skips(tx, [1] * 4 + [1.05]) == skips(tx, [0] * 4 + [1]) == [False] * 5
    assert skips(tx, [1] * 4 + [1.07])[-1]
    assert skips(tx, [1] * 5, jnp.float32([-1] * 4 + [-0.93]))[-1]


def test_max_skips_lets_a_spike_through_and_never_a_nan():
    tx = ot.guarded(ot.sgd(1.0), spikes=1, window=8, max_skips=2)
    assert skips(tx, [1] * 8 + [1e3, 1e6, 1e9]) == [False] * 8 + [True, True, False]
    w, _, metrics = feed(ot.guarded(ot.adamw(1.0)), W, jnp.ones((103, 1)).at[:101].set(jnp.nan))
    assert (metrics["skipped_steps"][-1], metrics["step"][-1]) == (101, 2)
    np.testing.assert_allclose(w, -2, rtol=1e-3)


def test_the_loss_scale_halves_to_its_floor_and_doubles_after_2000_steps():
    grads = jnp.ones((4018, 1)).at[:17].set(jnp.inf)
    scales = feed(ot.guarded(ot.sgd(0.0), loss_scale=4), W, grads)[2]["loss_scale"]
    exponents = [*range(1, -14, -1), *[-14] * 2001, *[-13] * 2000, *[-12] * 2]
    assert scales.tolist() == [2.0**exponent for exponent in exponents]


def test_a_bad_loss_does_not_lower_the_scale():
    values = jnp.ones(400).at[::80].set(jnp.nan)
    metrics = feed(ot.guarded(ot.sgd(0.0), loss_scale=2**15), W, values[:, None], values)[2]
    assert (metrics["loss_scale"].min(), metrics["skipped_steps"][-1]) == (2**15, 5)


def test_a_float16_gradient_that_overflows_at_a_scale_of_1_trains():
    tx, w = ot.guarded(ot.sgd(1e-5), loss_scale=1), W
    state = tx.init(w)
    for _ in range(4):
        grads = (2e5 * ot.metrics(state)["loss_scale"])[None].astype(jnp.float16)
        updates, state = tx.update(grads, state, w, value=1.0)
    assert ot.metrics(state)["loss_scale"] == 0.25
    np.testing.assert_allclose(updates, -2, rtol=1e-3)


def test_an_unscaled_step_of_optax_does_not_underflow(standard_promotion):
    tx = ot.guarded(optax.sgd(1e-3), loss_scale=2**15)
    updates, _ = tx.update(jnp.float16([1e-5 * 2**15]), tx.init(W), W)
    np.testing.assert_allclose(updates, -1e-8, rtol=1e-3)


@pytest.mark.parametrize(
    ("extra", "skipped"),
    [
        ({"loss": jnp.nan}, 1),
        ({"loss": jnp.nan, "value": 1.0}, 0),
        ({"loss": jnp.full(2, jnp.nan)}, 0),
        ({"loss": jnp.sum}, 0),
    ],
)
def test_a_scalar_loss_stands_for_a_value(extra, skipped):
    tx = ot.guarded(ot.sgd(1.0), spikes=6)
    assert tx.update(W, tx.init(W), W, **extra)[1].skipped_steps == skipped


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize(
    ("values", "weights", "step"),
    [([np.nan, 1], [1, 1], 0), ([np.nan, 1], [0, 1], -1), ([1, np.inf], [1, 0], -1)],
)
def test_one_bad_loss_skips_the_real_step_unless_its_weight_is_0(hidden, values, weights, step):
    guard = ot.guarded(ot.sgd(1.0), spikes=6, loss_scale=4)
    tx = ot.accumulate(optax.chain(guard) if hidden else guard, 2, weighted=True)
    state, steps = tx.init(W), []
    for value, weight in [*zip(values, weights, strict=True), (1, 1), (1, 1)]:
        updates, state = tx.update(W + 4, state, W, value=value, weight=weight)
        steps.append(updates[0])
    assert steps == [0, step, 0, -1]
    assert ot.metrics(state)["loss_scale"] == 4


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        ({"spikes": 6}, {}, "with spikes=, and this one has none"),
        ({}, {"loss_scale": 8}, "without loss_scale=, and this one has it"),
        ({"spikes": 6}, {"spikes": 6, "window": 8}, "window=128, and this one has window=8"),
    ],
)
def test_the_state_of_another_guard_is_refused_in_the_users_words(saved, now, message):
    state, tx = ot.guarded(ot.sgd(0.1), **saved).init(W), ot.guarded(ot.sgd(0.1), **now)
    with pytest.raises(ValueError, match=f"{message}.*transfer_state"):
        tx.update(W, state, W)
    assert tx.update(W, ot.transfer_state(state, tx, W), W)[1].step == 1


def test_a_window_that_a_trainer_has_sharded():
    mesh = grid(jax.sharding.AxisType.Explicit)
    tx, w = ot.guarded(ot.sgd(1.0), spikes=6, window=8), jnp.ones(8)

    def split(x):
        spec = jax.P(*[None] * (x.ndim - 1), "x") if x.ndim else jax.P()
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    w, first = jax.tree.map(split, (w, tx.init(w)))
    state, update = first, jax.jit(tx.update)
    for factor in [1.0] * 5 + [9.0]:
        _, state = update(factor * w, state, w, value=1.0)
    assert state.skipped_steps == 1
    assert state.spikes.recent_norms.sharding == first.spikes.recent_norms.sharding


def test_gradients_are_unscaled_before_all_else():
    def echo(updates, state, params, *, grad, value):
        return jnp.stack([updates[0], grad[0], value]), state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), echo)
    tx, w = ot.guarded(inner, max_norm=1e-9, loss_scale=2**20), jnp.zeros(3)
    grads = jnp.float32([2**-8, 0, 0])
    outputs, state = tx.update(grads, tx.init(w), w, grad=grads, value=7.0)
    np.testing.assert_allclose(outputs, [1e-9, 2**-28, 7], rtol=1e-6)
    assert ot.metrics(state)["gradient_norm"] == 2**-28


def test_the_guards_norm_wins_in_the_metrics():
    tx = ot.guarded(ot.monitored(ot.sgd(0.5)), max_norm=1.0)
    metrics = feed(tx, W, jnp.array([[3.0], [jnp.inf]]))[2]
    assert metrics["gradient_norm"].tolist() == [3, np.inf]
    assert (metrics["update_norm"].tolist(), metrics["step"].tolist()) == ([0.5] * 2, [1] * 2)


def test_a_transfer_keeps_the_scale_and_the_counts_when_the_options_change():
    old = ot.guarded(ot.adam(0.1), spikes=6, loss_scale=8)
    w, state, _ = feed(old, W, jnp.array([[1.0], [jnp.inf], [2.0]]))
    chex.assert_trees_all_equal(ot.transfer_state(state, old, w), state)
    for options in ({}, {"spikes": 6, "window": 4}):
        moved = ot.transfer_state(state, ot.guarded(ot.adam(0.1), loss_scale=8, **options), w)
        chex.assert_trees_all_equal(ot.metrics(moved), ot.metrics(state))


def test_it_adds_no_array_sized_temporaries():
    params, tx = [jnp.ones((256, 256))] * 4, ot.guarded(ot.adamw(0.1), max_norm=1.0)
    step = jax.jit(stepper(tx), donate_argnums=(0, 1)).lower(params, tx.init(params), params)
    # The second pass of the norm, which only a CPU has, may write out one leaf at a time.
    assert step.compile().memory_analysis().temp_size_in_bytes < 1.1 * params[0].nbytes


@pytest.mark.parametrize(
    "wrong",
    [{"max_norm": 0}, {"spikes": True}, {"window": 1}, {"loss_scale": 0.5}, {"max_skips": -1}],
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ot.guarded(ot.sgd(0.1), **wrong)


def test_bad_calls():
    tx = ot.guarded(ot.sgd(0.1))
    for value in (jnp.ones(2), (1.0, {})):
        with pytest.raises(ValueError, match="value= must be the loss"):
            tx.update(W, tx.init(W), value=value)
    with pytest.raises(ValueError, match="transfer_state"):
        ot.guarded(ot.sgd(0.1), spikes=6).update(W, tx.init(W))


def test_optaxs_half_precision_buffers_beside_ours(standard_promotion):
    sides = {"a": ot.adam(0.5), "b": optax.apply_if_finite(optax.adam(0.5), 3)}
    inner, params = (
        optax.partition(sides, {"a": "a", "b": "b"}),
        dict.fromkeys("ab", jnp.bfloat16(1)),
    )
    for wrapper in (ot.guarded, ot.grouped):
        updates = run(wrapper(inner, max_norm=1.0), params, params, 1)[2]
        np.testing.assert_allclose(np.float32([*updates.values()]), -0.5, rtol=0.01)


def test_a_guard_that_covers_only_a_part_is_flagged():
    guard = ot.guarded(ot.sgd(0.1))
    for tx in (optax.chain(optax.clip_by_global_norm(1), guard), ot.muon(0.1, fallback=guard)):
        assert "Put it around them" in str(ot.explain(tx, W))


def test_the_loss_scale_cannot_change_under_accumulated_gradients():
    scaled, plain = (ot.accumulate(ot.guarded(ot.sgd(1.0), loss_scale=s), 2) for s in (8, None))
    for old, new in ((scaled, plain), (plain, scaled)):
        assert ot.transfer_state(run(old, W, W + 1, 2)[1], new, W).step == 1
        with pytest.raises(ValueError, match="right after a real step"):
            ot.transfer_state(run(old, W, W + 1, 1)[1], new, W)


@pytest.mark.parametrize("shape", [(), (400,)])
def test_an_accelerators_norm_at_any_scale(shape):
    """Under `vmap` a CPU takes the three sums too."""
    tx, w = ot.guarded(ot.sgd(1.0)), jnp.zeros(shape)
    scales = jnp.float32([0, 1e-30, 1, 1e30, np.inf])
    norms = jax.jit(jax.vmap(lambda s: tx.update(w - s, tx.init(w), w)[1].gradient_norm))(scales)
    np.testing.assert_allclose(norms, scales * w.size**0.5, rtol=1e-5)
