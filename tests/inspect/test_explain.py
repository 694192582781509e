import jax
import jax.numpy as jnp
import optax
import pytest

import optim_transforms as ot
from tests.catalog import BLOCKS, OPTIMIZERS, WRAPPERS, each, tree_for


def check_totals(tx, params):
    """The bytes in the rows are those of the arrays under each parameter's key in the state."""
    explanation, expected = ot.explain(tx, params), dict.fromkeys([*params, None], 0)
    for path, array in jax.tree.leaves_with_path(tx.init(params)):
        keys = (getattr(entry, "key", None) for entry in path)
        expected[next((key for key in keys if key in params), None)] += array.nbytes
    shared = sum(size for _, size in explanation.shared)
    assert {row.path: row.bytes for row in explanation.rows} | {None: shared} == expected
    assert explanation.total_bytes == sum(expected.values())
    return explanation


@each(OPTIMIZERS, BLOCKS, WRAPPERS)
def test_every_byte_is_listed_once(row):
    explanation = check_totals(row.build(), tree_for(row, dtype=jnp.bfloat16))
    assert all(size <= 4 or field.startswith("recent_") for field, size in explanation.shared)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adafactor(0.1),
        optax.lbfgs(),
        optax.sm3(0.1),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.inject_hyperparams(optax.adam)(optax.constant_schedule(0.1)),
        optax.GradientTransformation(lambda params: {"history": jnp.zeros(9)}, None),
    ],
)
def test_other_transformations(standard_promotion, tx):
    assert len(check_totals(tx, {"w": jnp.ones((3, 4)), "b": jnp.ones(4)}).rows) == 2


def test_a_70b_model_with_no_allocation():
    def shape(*sides):
        return jax.ShapeDtypeStruct(sides, jnp.bfloat16)

    d, layers = 8192, 80
    mlp = {"kernel": shape(layers, d, 13 * d)}
    params = {"embedding": shape(128_000, d), "layers": {"mlp": mlp, "scale": shape(layers, d)}}
    tx = optax.chain(optax.clip(1.0), ot.muon(1e-3, mu_dtype=jnp.bfloat16))
    with jax.transfer_guard("disallow"):
        explanation = ot.explain(tx, params)
    embedding, kernel, _ = explanation.rows
    assert (embedding.routing, embedding.buffers) == (
        "fallback",
        (("mu", "bfloat16"), ("nu", "float32")),
    )
    assert (kernel.routing, kernel.bytes) == (ot.Matrix((1,), (2,)), 2 * layers * d * 13 * d)
    assert "80 of 8192 -> 106496" in str(explanation)
    assert "145.9 GB" in str(explanation)


@pytest.mark.parametrize("wrapper", [ot.compensated, ot.stochastically_rounded])
def test_warns_of_exactly_the_unwrapped_half_precision_leaves(wrapper):
    params = {"a": jnp.ones(1, jnp.bfloat16), "b": jnp.ones(1, jnp.float16), "c": jnp.ones(1)}
    assert not ot.explain(wrapper(optax.sgd(0.1)), params).warnings
    tx = optax.partition({0: wrapper(optax.sgd(0.1)), 1: optax.sgd(0.1)}, {"a": 0, "b": 1, "c": 1})
    (warning,) = ot.explain(tx, params).warnings
    assert "params['b']," in warning
    assert not ot.explain(ot.sgd(0.1), params).warnings


def test_names_stay_text_in_html():
    page = ot.explain(optax.adam(0.1), {"<script>&": jnp.ones(1, jnp.bfloat16)})._repr_html_()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;&amp;") == 2


def test_a_jitted_init_that_has_run_explains_the_same():
    tx, params = ot.compensated(ot.muon(0.1)), {"w": jnp.ones((2, 3), jnp.bfloat16)}
    jitted = tx._replace(init=jax.jit(tx.init))
    jitted.init(params)
    assert (explanation := ot.explain(jitted, params)) == ot.explain(tx, params)
    assert (explanation.rows[0].routing, explanation.warnings) == (ot.Matrix((0,), (1,)), ())


@pytest.mark.parametrize("wrapper", [ot.compensated, ot.stochastically_rounded, ot.monitored])
def test_warns_of_a_stage_after_the_rounding(wrapper):
    w, rounded, half = jnp.ones(1, jnp.bfloat16), wrapper(ot.sgd(1e-3)), optax.scale(0.5)
    assert not ot.explain(wrapper(optax.chain(ot.sgd(1e-3), half)), w).warnings
    for tx in (optax.chain(rounded, half), optax.named_chain(("z", rounded), ("a", half))):
        (warning,) = ot.explain(tx, w).warnings
        assert "a stage follows the rounding" in warning
    assert not ot.explain(optax.chain(half, rounded), w).warnings


def test_an_init_that_maps_over_two_states():
    adam = ot.adam(0.1)
    tx = adam._replace(init=lambda p: jax.tree.map(jnp.add, adam.init(p), adam.init(p)))
    assert str(ot.explain(tx, jnp.ones(3))) == str(ot.explain(adam, jnp.ones(3)))
