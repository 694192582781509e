"""`grouped`: factors, frozen leaves, late starts and the joint clip."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization, traverse_util
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from tests.catalog import FEW, OPTIMIZERS, each, loss, tree_for
from tests.helpers import (
    FULL,
    compilations,
    constant,
    first_update,
    grid,
    normal,
    ramp,
    run,
    stepper,
)

ONES = {"a": jnp.ones(()), "b": jnp.ones(())}


def scalars(**values):
    return {name: jnp.float32(value) for name, value in values.items()}


@pytest.mark.parametrize("scale", [1.0, 1e30, 5e37])
def test_one_norm_for_all_groups(scale):
    tx = ot.grouped(ot.sgd(1.0), rates={"b": 0.5}, max_norm=1.0)
    updates = first_update(tx, ONES, scalars(a=3 * scale, b=4 * scale))
    chex.assert_trees_all_close(updates, scalars(a=-0.6, b=-0.4))


def test_the_norm_of_float16_gradients_does_not_overflow():
    grads = jnp.full(4, 6e4, jnp.float16)
    updates = first_update(ot.grouped(ot.sgd(1.0), max_norm=1.0), jnp.ones(4), grads)
    np.testing.assert_allclose(updates, -0.5, rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_clip_hides_no_nan_and_leaves_small_gradients_alone(bad):
    tx = ot.grouped(ot.sgd(1.0), max_norm=1.0)
    assert np.isnan(first_update(tx, ONES, scalars(a=bad, b=1))["a"])
    for small in (0.0, 1e-30, 0.5):
        assert first_update(tx, ONES, scalars(a=small, b=0))["a"] == -np.float32(small)


@pytest.mark.parametrize("gradient", [100.0, np.nan, None])
@pytest.mark.parametrize("still", [{"frozen": "b"}, {"starts": {"b": 1}}])
def test_a_still_leaf_is_not_decayed_and_not_in_the_norm(gradient, still):
    inner = ot.make_optimizer(1.0, ot.add_decayed_weights(0.5))
    grads = {"a": jnp.float32(2), "b": gradient and jnp.float32(gradient)}
    updates = first_update(ot.grouped(inner, max_norm=1.0, **still), ONES, grads)
    chex.assert_trees_all_equal(updates, scalars(a=-1.5, b=0))


def test_a_late_leaf_has_its_own_bias_correction_and_the_runs_rate():
    tx = ot.grouped(ot.adam(lambda t: jnp.where(t < 200, 1.0, 0.5)), starts={"b": 200})
    steps = constant(tx, ONES, ONES, 210)[2]["b"]
    np.testing.assert_allclose(steps, [0] * 200 + [-0.5] * 10, rtol=1e-5)


def test_the_factor_multiplies_the_decay_too():
    tx = ot.grouped(ot.adamw(lambda t: 0.1, weight_decay=0.5), rates={"a": 0.25, "*": 2.0})
    chex.assert_trees_all_close(first_update(tx, ONES, ONES), scalars(a=-0.0375, b=-0.3), rtol=1e-5)


def test_factors_may_be_schedules_and_arrays():
    params = {"a": jnp.ones((2, 3)), "b": jnp.ones((2, 3)), "c": jnp.ones(())}
    rates = {"a": np.array([[1], [2]]), "b": jnp.array([0.0, 1, 2]), "c": lambda t: 1.0 + t}
    updates = run(ot.grouped(ot.sgd(1.0), rates=rates, starts={"c": 2}), params, params, 4)[2]
    np.testing.assert_array_equal(-updates["a"], [[1, 1, 1], [2, 2, 2]])
    np.testing.assert_array_equal(-updates["b"], [[0, 1, 2], [0, 1, 2]])
    assert updates["c"] == -4


@each(OPTIMIZERS, lacking="curvature", quick=FEW)
def test_a_late_group_is_a_new_optimizer_on_the_runs_schedules(row):
    params, grads = tree_for(row), tree_for(row, 1)

    def build(missed):
        scheduled = {n: v for n, v in row.settings.items() if "initial" not in n}
        fall = ramp(1.0, 0.5, 5)
        return row.build(**{n: lambda t, v=v: v * fall(t + missed) for n, v in scheduled.items()})

    @jax.jit
    def both():
        late = run(ot.grouped(build(0), frozen="v", starts={"w": 2}), params, grads, 5)[0]
        return late, run(build(2), {"w": params["w"]}, {"w": grads["w"]}, 3)[0]

    late, alone = both()
    chex.assert_trees_all_close(
        late, params | alone, atol=1e-3 if "mu_dtype" in row.fixed else 1e-6
    )


@FULL
@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(0.1, mask={"w": True, "u": False, "v": False, "n": False}),
        optax.adamw(0.1, mask=ot.matching("w", "v")),
        optax.lamb(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.contrib.muon(0.1),
        optax.partition(
            {0: optax.adam(0.1), 1: optax.sgd(0.1, 0.9)}, {"w": 0, "u": 1, "v": 1, "n": 0}
        ),
        optax.inject_hyperparams(optax.adam)(0.1),
    ],
)
def test_around_optax(standard_promotion, tx):
    floats = {"w": normal(0, 3, 4), "u": normal(1, 4, 3), "v": normal(2, 4), "n": jnp.ones(2)}
    params = floats | {"n": jnp.arange(2)}
    groups = ot.grouped(tx, frozen=ot.matching("v"), starts={"u": 2})
    moved, state, _ = run(groups, params, params, 2)
    restored = serialization.from_bytes(groups.init(params), serialization.to_bytes(state))
    moved, state, _ = run(groups, moved, params, 2, restored)
    expected = {name: run(tx, floats, floats, n)[0][name] for name, n in (("w", 4), ("u", 2))}
    chex.assert_trees_all_close(moved, params | expected, atol=1e-5)
    assert not any(
        path[-1].key in "vn"
        for path, _ in jax.tree.leaves_with_path(state)
        if hasattr(path[-1], "key")
    )


def test_routing_and_patterns_are_those_of_the_whole_model():
    # Only the bias says that this is a stack, and only "hidden" that "classifier" names a head.
    params = {
        "classifier": {"top": {"kernel": jnp.ones((3, 3))}},
        "hidden": {"kernel": jnp.ones((2, 3, 4)), "bias": jnp.ones((2, 4))},
        "odd": jnp.ones((2, 2, 2)),
    }
    muon = ot.muon(0.1, matrices={"*bias": None})
    tx = ot.grouped(muon, frozen=["*bias", "odd"], starts={"classifier/*": 1})
    routing = [row.routing for row in ot.explain(tx, params).rows]
    assert routing == ["fallback", None, ot.Matrix((1,), (2,)), None]
    np.testing.assert_allclose(
        run(tx, params, params, 2)[2]["classifier"]["top"]["kernel"], -0.1, rtol=1e-5
    )


@FULL
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
@pytest.mark.parametrize("inner", [ot.muon(0.1), optax.adam(0.1)], ids=["muon", "optax"])
def test_on_a_mesh_with_one_compilation(standard_promotion, inner, kind):
    params = {name: normal(i, 8, 4) for i, name in enumerate("abc")}
    rates = {"a": np.linspace(0, 1, 8)[:, None]}
    groups = ot.grouped(inner, rates=rates, frozen="c", starts={"b": 1}, max_norm=1.0)
    tx = ot.accumulate(ot.monitored(ot.averaged(groups, 0.5)), 1)
    sharded = moved = jax.device_put(params, NamedSharding(grid(kind), P("x", "y")))
    step, state = jax.jit(stepper(tx)), tx.init(sharded)
    with compilations() as compiled:
        for _ in range(3):
            moved, state = step(moved, state, sharded)
    assert len(compiled) == 1
    assert all(x.sharding.is_equivalent_to(sharded["a"].sharding, 2) for x in moved.values())
    chex.assert_trees_all_close(*jax.device_get((moved, run(tx, params, params, 3)[0])), atol=1e-5)


def test_outside_jit_and_without_params():
    tx = ot.grouped(ot.adam(1.0), frozen={"a": True, "b": False}, starts={"b": 1})
    first, state = tx.update(ONES, tx.init(ONES))
    chex.assert_trees_all_equal(first, scalars(a=0, b=0))
    chex.assert_trees_all_close(tx.update(ONES, state)[0], scalars(a=0, b=-1))


def test_one_none_for_a_frozen_subtree(standard_promotion):
    params = {"base": ONES, "lora": jnp.ones(())}
    tx = ot.grouped(optax.sgd(1.0, 0.9), frozen=ot.matching("*", exclude="*lora*"))
    updates = first_update(ot.accumulate(ot.monitored(tx), 1), params, params | {"base": None})
    chex.assert_trees_all_equal(updates, {"base": scalars(a=0, b=0), "lora": jnp.float32(-1)})


def test_a_nested_grouped_reads_the_runs_step():
    inner = ot.grouped(ot.sgd(lambda t: 1.0 + t), rates={"b": 2.0}, starts={"a": 3})
    tx = ot.grouped(inner, rates={"b": 0.25}, starts={"*": 1})
    steps = constant(tx, ONES, ONES, 4)[2]
    np.testing.assert_array_equal([-steps["a"], -steps["b"]], [[0, 0, 0, 4], [0, 1, 1.5, 2]])
    assert [(row.factor, row.start) for row in ot.explain(tx, ONES).rows] == [(1, 3), (0.5, 1)]


def test_actual_params_follow_the_factor():
    tx = ot.grouped(ot.nesterov(0.1, form="pytorch"), rates={"a": 0.25}, frozen="b")
    alone = ot.nesterov(0.025, form="pytorch")
    (p, state, _), (q, other, _) = run(tx, ONES, ONES, 5), run(alone, ONES, ONES, 5)
    chex.assert_trees_all_close(
        ot.actual_params(state, p), ot.actual_params(other, q) | {"b": ONES["b"]}
    )


def test_a_curvature_method_takes_factors_and_refuses_hidden_leaves():
    tx, params = ot.newton(1.0, loss), ONES | {"n": jnp.arange(2)}
    halved = first_update(ot.grouped(tx, rates={"a": 0.5}), params, params)
    assert halved["a"] == pytest.approx(0.5 * halved["b"])
    for options in ({"frozen": "a"}, {"starts": {"a": 5}}):
        with pytest.raises(ValueError, match=r"frozen= or starts= hides params\['a'\]"):
            ot.grouped(tx, **options).init(params)


def test_explain_shows_each_leafs_training():
    params = {name: jnp.ones(2) for name in "abcde"}
    inner = ot.adamw(0.1, mask=ot.matching("a", "b"))
    rates = {"a": 0.1, "d": [0.5, 1], "e": lambda t: 1.0}
    explanation = ot.explain(
        ot.grouped(inner, rates=rates, frozen="b", starts={"[ac]": 500}), params
    )
    facts = [(row.factor, row.start, row.frozen, row.decayed) for row in explanation.rows[:3]]
    assert facts == [(0.1, 500, False, True), (1, 0, True, False), (1, 500, False, False)]
    for words in ("rate x 0.1, from step 500, decayed", "frozen", "x 0.5 to 1", "x a schedule"):
        assert words in str(explanation)
    assert explanation.rows[1].bytes == 0
    assert not explanation.warnings


def test_explain_says_what_it_cannot_know_of_optax():
    inner = optax.adamw(optax.linear_schedule(1, 0, 10))
    explanation = ot.explain(ot.grouped(inner, starts={"a": 5}), ONES)
    assert explanation.rows[0].decayed is None
    assert not ot.explain(ot.grouped(inner, frozen="a"), ONES).warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rates": {"encoder/kernal": 0.1}}, "'encoder/kernal' in rates=.*'encoder/kernel'"),
        ({"frozen": ["encoder"]}, "'encoder' in frozen= matches no"),
        ({"frozen": ot.matching("*", exclude="*lora*")}, r"'\*lora\*' in exclude="),
        ({"frozen": {"decoder": True}}, "frozen has an entry for 'decoder'"),
        ({"frozen": ["a", ot.matching("b")]}, "no mix"),
        ({"starts": {"*": jnp.array(2)}}, "a Python int"),
        ({"frozen": True}, "frozen must be patterns"),
        ({"starts": {"x*": 1}}, r"'x\*' in starts="),
        ({"starts": {"*": -1}}, r"starts\['\*'\] must be an integer of at least 0"),
        ({"starts": {"*": 1.5}}, "must be an integer"),
        ({"rates": {"*": -0.1}}, r"rates\['\*'\] must be finite and at least 0, got -0.1"),
        ({"rates": {"*": np.array([1, -1, 1])}}, "at least 0, got an entry of -1"),
        ({"rates": {"*": np.ones(2)}}, r"shape \(2,\).*'encoder/kernel'.*\(2, 3\)"),
        ({"rates": {"*": np.ones((1, 2, 3))}}, "does not broadcast"),
        ({"rates": {"*": lambda t: -1.0}}, "at step 0"),
        ({"rates": {"*": "0.1"}}, "must be a number"),
        ({"rates": 0.1}, "rates must be a dict"),
        ({"max_norm": 0}, "max_norm must be finite and above 0"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        ot.grouped(ot.adam(0.1), **options).init({"encoder": {"kernel": jnp.ones((2, 3))}})


@pytest.mark.parametrize("options", [{"frozen": "a"}, {}, {"frozen": "b", "starts": {"a": 1}}])
def test_a_state_of_other_groups_is_refused(options):
    state = ot.grouped(ot.sgd(0.1), frozen="b").init(ONES)
    with pytest.raises(ValueError, match="transfer_state"):
        ot.grouped(ot.sgd(0.1), **options).update(ONES, state, ONES)


def test_a_mask_function_sees_the_whole_model(standard_promotion):
    params = {"big": jnp.ones((3, 3)), "small": jnp.ones((2, 2))}

    def all_but_the_largest(tree):
        return jax.tree.map(lambda x: x.size < max(y.size for y in jax.tree.leaves(tree)), tree)

    def by_flax(tree):
        return traverse_util.path_aware_map(lambda _, x: x.ndim > 1, tree)

    for library, mask in ((ot, all_but_the_largest), (ot, by_flax), (optax, by_flax)):
        tx = ot.grouped(library.adamw(1.0, weight_decay=0.5, mask=mask), frozen="big")
        updates = first_update(tx, params, optax.tree.zeros_like(params))
        np.testing.assert_array_equal(updates["small"], -0.5)


def test_around_a_line_search(standard_promotion):
    tx, w = ot.grouped(optax.lbfgs(), max_norm=10.0), jnp.array([3.0, 4.0])
    extra = {"value": w @ w, "grad": 2 * w, "value_fn": lambda w: w @ w}
    assert jnp.linalg.norm(run(tx, w, 2 * w, 1, **extra)[0]) < 5


PAIR = {"a": jnp.ones(1), "b": jnp.ones(1)}


@FULL
@pytest.mark.parametrize(
    ("wrap", "inner", "extra"),
    [
        (ot.grouped, optax.chain(ot.sgd(1.0), optax.scale_by_backtracking_linesearch(9)), {}),
        (lambda tx: ot.accumulate(tx, 1, weighted=True), optax.lbfgs(), {"weight": 2.0}),
    ],
    ids=["grouped", "accumulate"],
)
def test_a_line_search_runs_inside_a_wrapper(standard_promotion, wrap, inner, extra):
    def loss(w):
        return jnp.sum(3 * w**2)

    def step(tx, **extra):
        w = jnp.ones(2)
        return tx.update(6 * w, tx.init(w), w, value=loss(w), grad=6 * w, value_fn=loss, **extra)[0]

    np.testing.assert_allclose(step(wrap(inner), **extra), step(inner), rtol=1e-6)


def test_a_schedule_reads_the_runs_step_inside_a_plain_transformation():
    sgd = ot.sgd(lambda t: 1.0 + t)
    plain = optax.GradientTransformation(sgd.init, lambda g, s, p=None: sgd.update(g, s, p))
    updates = constant(ot.grouped(plain, starts={"b": 3}), PAIR, PAIR, 5)[2]
    np.testing.assert_array_equal(updates["b"][:, 0], [0, 0, 0, -4, -5])


def test_a_clipped_float16_gradient_is_not_rounded_again():
    tx, w = ot.grouped(ot.adam(0.01, eps=1e-12), max_norm=1.0), jnp.zeros(2, jnp.float16)
    updates = first_update(tx, w, jnp.array([6e4, 1e-3], jnp.float16))
    assert updates.dtype == jnp.float16
    np.testing.assert_allclose(np.float32(updates), -0.01, rtol=1e-3)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (ot.grouped(ot.sgd(1.0), frozen=lambda path: "body" in path), "frozen= gets the whole"),
        (ot.adamw(1.0, mask=lambda name: "bias" not in name), "mask= gets the whole"),
        (ot.muon(1.0, mask=lambda name: "bias" not in name), "mask= gets the whole"),
        (ot.grouped(ot.sgd(1.0), rates={"*": 0.1, "head/*": 1}), r"'head/\*' in rates= never"),
        (ot.grouped(ot.sgd(1.0), starts={"*": 1, "head/*": 2}), r"'head/\*' in starts= never"),
        (ot.muon(1.0, matrices={"*": None, "head/*": None}), r"'head/\*' in matrices= never"),
    ],
)
def test_arguments_that_do_not_do_what_they_seem_to_are_refused(tx, message):
    params = {"body": {"bias": jnp.ones(1)}, "head": {"scale": jnp.ones(1)}}
    with pytest.raises(ValueError, match=message):
        first_update(tx, params, params)


@pytest.mark.parametrize(
    "options",
    [
        {"frozen": lambda _: False},
        {"frozen": lambda tree: tree["a"].ndim > 1},
        {"rates": {"[ab]": 1.0, "b": 10.0}},
        {"rates": {"a": 1.0, "b": 1.0, "*": 10.0}},
    ],
)
def test_one_flag_for_all_a_shadowed_path_and_a_last_star_are_fine(options):
    updates = first_update(ot.grouped(ot.sgd(1.0), **options), PAIR, PAIR)
    assert (updates["a"], updates["b"]) == (-1, -1)


@pytest.mark.parametrize(
    "build",
    [optax.sgd, optax.inject_hyperparams(optax.sgd), lambda rate: ot.grouped(optax.sgd(rate))],
)
def test_a_schedule_of_optax_reads_the_runs_step(standard_promotion, build):
    updates = constant(ot.grouped(build(lambda t: 1.0 + t), starts={"b": 3}), PAIR, PAIR, 5)[2]
    np.testing.assert_array_equal(updates["a"][:, 0], [-1, -2, -3, -4, -5])
    np.testing.assert_array_equal(updates["b"][:, 0], [0, 0, 0, -4, -5])


@pytest.mark.parametrize("library", [ot, optax])
def test_a_float16_step_is_cast_after_its_factor(standard_promotion, library):
    tx, w = ot.grouped(library.sgd(2e-5), rates={"*": 5e3}), jnp.zeros(1, jnp.float16)
    np.testing.assert_allclose(np.float32(first_update(tx, w, w + 1e-3)), -1e-4, rtol=2e-3)


@pytest.mark.parametrize("wrap", [ot.compensated, ot.stochastically_rounded])
def test_a_mask_sees_the_true_dtypes_under_a_rounding_wrapper(wrap):
    def is_half(params):
        return jax.tree.map(lambda p: p.dtype == jnp.bfloat16, params)

    params = PAIR | {"a": jnp.ones(1, jnp.bfloat16)}
    updates = first_update(wrap(ot.grouped(ot.sgd(1.0), frozen=is_half)), params, params)
    assert (float(updates["a"][0]), float(updates["b"][0])) == (0, -1)
    rows = ot.explain(wrap(ot.adamw(1.0, mask=is_half)), params).rows
    assert [row.decayed for row in rows] == [True, False]


def test_a_frozen_python_float_gets_a_zero():
    tx, params = ot.grouped(ot.adam(1.0), frozen="a"), PAIR | {"a": 1.0}
    assert tx.update(params, tx.init(params), params)[0]["a"] == 0


def test_a_start_beyond_the_counters_is_refused_and_a_generator_is_read():
    with pytest.raises(ValueError, match=r"starts\['a'\] must be below 2\*\*31"):
        ot.grouped(ot.sgd(1.0), starts={"a": 2**31})
    updates = first_update(ot.grouped(ot.sgd(1.0), frozen=(name for name in "a")), PAIR, PAIR)
    assert (updates["a"], updates["b"]) == (0, -1)
