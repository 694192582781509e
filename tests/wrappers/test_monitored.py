import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import FULL, apply, normal, run


def figures(tx, params, grads, steps=1):
    return {k: float(v) for k, v in jax.jit(ot.metrics)(run(tx, params, grads, steps)[1]).items()}


def test_the_figures_are_of_the_last_real_step_and_leave_frozen_leaves_out():
    params = {"a": jnp.array([6.0, 8.0]), "b": jnp.array(100.0)}
    grads = {"a": jnp.array([3.0, 4.0]), "b": jnp.array(jnp.nan)}
    groups = ot.grouped(ot.sgd(lambda t: 1.0 + t), rates={"a": 0.5}, frozen="b", max_norm=2.0)
    assert figures(ot.accumulate(ot.monitored(groups), 2), params, grads, 5) == pytest.approx(
        {
            "step": 2,
            "learning_rate": 2,
            "gradient_norm": 5,
            "update_norm": 2,
            "param_norm": 9,
            "lost_fraction": 0,
        }
    )


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30])
def test_norms_at_any_scale(scale):
    x = scale * jnp.array([3.0, 4.0j], jnp.complex64)
    assert figures(ot.monitored(ot.sgd(1.0)), x, x)["update_norm"] == pytest.approx(
        5 * scale, abs=0, rel=1e-6
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_the_lost_fraction_is_what_apply_updates_erases(standard_promotion, dtype):
    w = normal(0, 1000, dtype=dtype).at[:50].set(0)
    grads = (normal(1, 1000) * 10 ** (-5 + 2 * normal(2, 1000))).at[::10].set(0)
    erased = np.mean(np.asarray(apply(w, -grads) == w)[np.asarray(grads) != 0])
    assert 0.05 < erased < 0.95
    assert figures(ot.monitored(optax.sgd(1.0)), w, grads)["lost_fraction"] == pytest.approx(erased)


def test_a_rounded_step_loses_nothing_and_has_the_norm_from_before(standard_promotion):
    w = jnp.ones(4, jnp.bfloat16)
    assert figures(ot.monitored(optax.sgd(1e-3)), w, w, 2)["lost_fraction"] == 1
    for inner in (ot.sgd(1e-3), ot.compensated(optax.sgd(1e-3))):
        found = figures(ot.monitored(inner), w, w, 2)
        assert (found["lost_fraction"], found["update_norm"]) == (0, pytest.approx(2e-3))


@FULL
@pytest.mark.parametrize("shape", [(2**25,), (2**23, 4), (2**12, 2**13)])
def test_more_entries_than_float32_can_count_one_by_one(shape):
    w = jnp.ones(shape).at[: shape[0] // 4].set(0)
    found = figures(ot.monitored(ot.sgd(1e-9)), w, jnp.ones(shape))
    assert found["lost_fraction"] == pytest.approx(0.75, rel=1e-6)
    assert found["update_norm"] == pytest.approx(1e-9 * 2**12.5, rel=1e-4)


def test_no_integer_counts_the_entries_of_a_leaf():
    """A leaf may have more than 2³² of them."""
    w, tx = jax.ShapeDtypeStruct((8, 2**15, 2**15), jnp.float32), ot.monitored(ot.sgd(0.1))
    text = jax.jit(tx.update).lower(w, jax.eval_shape(tx.init, w), w).as_text()
    reductions = [line for line in text.splitlines() if "stablehlo.reduce" in line]
    assert reductions
    assert not any("i32>" in line.partition("->")[2] for line in reductions)


def test_metrics_needs_no_monitor():
    params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
    adamw, muon = ot.adamw(0.5), ot.muon(0.5, fallback=ot.adam(0.25))
    for tx, expected in [
        (adamw, {"step": 5}),
        (ot.accumulate(adamw, 2), {"step": 2}),
        (ot.compensated(ot.accumulate(ot.accumulate(adamw, 2), 2)), {"step": 1}),
        (optax.chain(ot.first_moment(0.5), adamw), {"step": 5}),
        (ot.averaged(muon, 0.5), {"step": 5, "fallback_learning_rate": 0.25}),
    ]:
        assert figures(tx, params, params, 5) == expected | {"learning_rate": 0.5}
    assert figures(ot.first_moment(0.5), params, params, 5) == {"step": 5}


@pytest.mark.parametrize(
    ("tx", "rate"),
    [
        (optax.sgd(0.5), None),
        (optax.inject_hyperparams(optax.sgd)(0.5), 0.5),
        (ot.muon(0.5, fallback=ot.adam(0.25)), 0.5),
        (ot.grouped(ot.sgd(lambda t: 1.0 + t), starts={"a": 1, "b": 9}), 3),
    ],
)
def test_the_rate(standard_promotion, tx, rate):
    params = {"a": jnp.ones((2, 2)), "b": jnp.ones(2)}
    assert figures(ot.monitored(tx), params, params, 3).get("learning_rate") == rate


def test_bad_input():
    w, tx = jnp.ones(2), ot.monitored(ot.sgd(0.1))
    for other in (optax.sgd(0.1), optax.chain(tx, tx)):
        with pytest.raises(ValueError, match="Wrap the whole optimizer in monitored"):
            ot.metrics(other.init(w))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(w, tx.init(w))


def rms(x, axis=None):
    return np.sqrt(np.mean(np.asarray(x, float) ** 2, axis))


def test_each_leaf_and_each_layer_of_a_stack():
    params = {"stack": normal(0, 4, 3, 5), "w": normal(1, 4, 2), "idle": normal(2, 3)}
    params |= {"frozen": normal(3, 3), "n": jnp.arange(2)}
    grads = dict.fromkeys(params) | {"stack": 1e25 * normal(4, 4, 3, 5), "w": 1e-25 * params["w"]}
    table = ot.find_matrices(params, {"stack": ot.Matrix((0,), (2,))})
    inner = ot.grouped(ot.sgd(0.5), frozen="frozen")
    for matrices, axes in [(table, (0, 2)), (None, None)]:
        tx = ot.monitored(inner, per_leaf=True, matrices=matrices)
        found = ot.metrics(jax.jit(tx.update)(grads, tx.init(params), params)[1])
        expected = {"gradient_rms/idle": 0, "update_rms/idle": 0}
        expected["param_rms/idle"] = rms(params["idle"])
        for name, along in (("stack", axes), ("w", None)):
            expected[f"gradient_rms/{name}"] = rms(grads[name], along)
            expected[f"update_rms/{name}"] = 0.5 * rms(grads[name], along)
            expected[f"param_rms/{name}"] = rms(params[name], along)
        assert {key for key in found if "/" in key} == expected.keys()
        for key, value in expected.items():
            assert found[key].shape == np.shape(value)
            np.testing.assert_allclose(found[key], value, rtol=1e-6)


def test_a_table_needs_per_leaf():
    with pytest.raises(ValueError, match="per_leaf=True"):
        ot.monitored(ot.sgd(0.1), matrices={})
