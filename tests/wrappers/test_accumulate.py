import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests import references as ref
from tests.helpers import FULL, all_finite, constant, normal, ramp, scan, take, types


@pytest.mark.parametrize(
    ("every", "lengths"),
    [
        (3, [3] * 4),
        (1, [1] * 4),
        (lambda step: 2**step, [1, 2, 4, 8]),
        (ramp(1, 4, 3), [1, 2, 3, 4]),
    ],
)
def test_real_steps_take_the_mean(x64, every, lengths):
    x, ends = normal(0, 3, dtype=np.float64), np.cumsum(lengths)
    grads, rate = normal(1, ends[-1], 3, dtype=np.float64), ramp(0.1, 0.01, 4)
    _, state, updates = scan(
        ot.accumulate(ot.adam(rate), every), x, lambda x, t: grads[t], ends[-1]
    )
    means = iter(part.mean(0) for part in np.split(np.asarray(grads), ends[:-1]))
    expected = take(ref.adam(np.asarray(x), lambda _: next(means), rate), 4)
    np.testing.assert_allclose(
        np.asarray(x) + np.cumsum(np.asarray(updates), 0)[ends - 1], expected, atol=1e-12
    )
    np.testing.assert_array_equal(np.delete(updates, ends - 1, 0), 0)
    assert state.inner_state.count == 4


@pytest.mark.parametrize("jit", [True, False])
def test_the_inner_optimizer_runs_on_real_steps_only_with_the_extra_arguments(jit):
    calls = []

    def update(updates, state, params=None, *, tag):
        jax.debug.callback(calls.append, tag)
        return updates, state

    tx = ot.accumulate(optax.GradientTransformationExtraArgs(lambda _: (), update), 4)
    state, step = tx.init(jnp.zeros(1)), jax.jit(tx.update) if jit else tx.update
    for tag in range(8):
        _, state = step(jnp.ones(1), state, tag=tag)
    jax.effects_barrier()
    assert calls == [3, 7]


@pytest.mark.parametrize("inner", [ot.sgd(1.0), optax.sgd(1.0, 0.9), ot.compensated(ot.sgd(1.0))])
def test_half_precision_gradients_are_averaged_in_float32(standard_promotion, inner):
    ones = jnp.ones(2, jnp.bfloat16)
    _, _, updates = constant(ot.accumulate(inner, 1000), 4 * ones, ones, 1000)
    np.testing.assert_array_equal(updates[-1], -1)
    assert updates.dtype == inner.update(ones, inner.init(ones), ones)[0].dtype


@pytest.mark.parametrize(
    ("tx", "steps_taken"),
    [
        (ot.accumulate(optax.apply_if_finite(ot.adam(0.1), 5), 2), 4),
        (optax.apply_if_finite(ot.accumulate(ot.adam(0.1), 2), 5), 4),
    ],
)
def test_recovers_from_a_nan_micro_batch(tx, steps_taken):
    x, state, _ = scan(
        tx, jnp.zeros(2), lambda x, t: jnp.full(2, jnp.where(t == 2, jnp.nan, 1.0)) + 0 * x, 10
    )
    assert all_finite(state)
    np.testing.assert_allclose(x, -0.1 * steps_taken, rtol=1e-5)


@FULL
def test_a_curvature_method_sees_the_last_batch():
    inner, w = ot.natural_gradient(1.0, lambda w, x: x @ w, "gaussian"), jnp.ones(2)
    tx, batches = ot.accumulate(inner, 2), normal(0, 2, 5, 2)
    state = tx.init(w)
    for batch in batches:
        updates, state = jax.jit(tx.update)(w, state, w, batch=batch)
    chex.assert_trees_all_close(
        updates, inner.update(w, inner.init(w), w, batch=batch)[0], rtol=1e-5
    )
    assert types(state) == types(tx.init(w))


@pytest.mark.parametrize(
    ("grads", "weights", "expected"),
    [([100, 4, 8], [0, 1, 3], -7), ([np.nan, 4, 8], [0, 1, 3], -7), ([np.nan, 4, 8], [0, 0, 0], 0)],
)
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_weighted_mean(grads, weights, expected, jit):
    tx, w = ot.accumulate(ot.sgd(1.0), 3, weighted=True), jnp.zeros(())
    state, update, steps = tx.init(w), jit(tx.update), []
    for g, weight in [*zip(grads, weights, strict=True), (1, 1), (1, 1), (4, 1)]:
        step, state = update(jnp.float32(g), state, w, weight=weight)
        steps.append(step)
    np.testing.assert_array_equal(steps, [0, 0, expected, 0, 0, -2])


def test_weighted_accumulators_nest():
    tx = ot.accumulate(ot.accumulate(ot.sgd(1.0), 2, weighted=True), 2, weighted=True)
    state = tx.init(jnp.zeros(()))
    for g, weight in [(1.0, 1), (2.0, 2), (3.0, 3), (4.0, 4)]:
        step, state = tx.update(jnp.float32(g), state, weight=weight)
    assert step == pytest.approx(-3)


@pytest.mark.parametrize(
    ("extra", "message"),
    [({}, "weight=tokens"), ({"weight": -1}, "at least 0"), ({"weight": jnp.ones(2)}, "a scalar")],
)
def test_a_bad_weight(extra, message):
    tx, w = ot.accumulate(ot.sgd(1.0), 2, weighted=True), jnp.zeros(())
    with pytest.raises(ValueError, match=message):
        tx.update(w, tx.init(w), w, **extra)


def test_a_weighted_sum_never_outlives_its_step():
    tx, w = ot.accumulate(ot.sgd(1.0), 2, weighted=True), {"a": {"w": jnp.ones(())}}
    state, steps = tx.init(w), []
    for g, weight in [(w, 1000), ({"a": None}, 0), (w, 1), (w, 1)]:
        step, state = tx.update(g, state, w, weight=weight)
        steps.append(step["a"]["w"])
    np.testing.assert_array_equal(steps, [0, -1, 0, -1])


def test_the_derivative_by_a_weight_of_zero():
    tx, w = ot.accumulate(ot.sgd(1.0), 2, weighted=True), jnp.ones(())

    def update(weight):
        return tx.update(5 * w, tx.update(w, tx.init(w), w, weight=1.0)[1], w, weight=weight)[0]

    assert jax.grad(update)(0.0) == pytest.approx(-4)


def steps_of(tx, gradients, **extra):
    params = {"w": jnp.ones(()), "other": jnp.ones(())}
    state, steps = tx.init(params), []
    for g in gradients:
        updates, state = tx.update(params | {"w": g and jnp.float32(g)}, state, params, **extra)
        steps.append(float(updates["w"]))
    return steps[1::2], state


@pytest.mark.parametrize("inner", [ot.sgd(1.0), optax.sgd(1.0, 0.0)])
def test_a_none_counts_as_zeros(standard_promotion, inner):
    assert steps_of(ot.accumulate(inner, 2), [1, None, 1, 1])[0] == [-0.5, -1]
    assert steps_of(ot.accumulate(inner, 2), [1, None, 1, None])[0] == [-0.5, -0.5]


@pytest.mark.parametrize("library", [ot, optax])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_leaf_with_no_gradient_in_a_whole_step_sits_it_out(standard_promotion, library, weighted):
    tx = ot.accumulate(library.adamw(1.0, weight_decay=0.5), 2, weighted=weighted)
    extra = {"weight": 2.0} if weighted else {}
    steps, state = steps_of(tx, [1, 1, None, None], **extra)
    assert steps == [pytest.approx(-1.5, rel=1e-4), 0]
    assert optax.tree.get(state, "mu") == pytest.approx({"w": 0.1, "other": 0.19})


def test_a_weight_that_nothing_reads_is_refused(standard_promotion):
    for inner in (ot.adamw(1.0), ot.guarded(optax.chain(ot.first_moment(0.9), ot.sgd(1.0)))):
        with pytest.raises(ValueError, match="weighted=True"):
            steps_of(ot.accumulate(inner, 2), [1], weight=2.0)
    sgd = ot.sgd(1.0)
    for tx in (
        ot.accumulate(optax.sgd(1.0), 2),
        ot.accumulate(ot.accumulate(sgd, 1, weighted=True), 2),
        ot.accumulate(ot.accumulate(sgd, 1), 2, weighted=True),
    ):
        assert steps_of(tx, [1, 3], weight=2.0)[0] == [-2]
