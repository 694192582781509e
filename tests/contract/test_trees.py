"""Awkward trees, dtypes and masks."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.catalog import BLOCKS, OPTIMIZERS, WRAPPERS, each, tree_for
from tests.helpers import by_names, compilations, constant, first_update, stepper, types


@each(OPTIMIZERS, WRAPPERS)
def test_bfloat16_parameters_with_float32_gradients_scan(row):
    params = tree_for(row, dtype=row.narrowest)
    moved, state, _ = jax.eval_shape(lambda: constant(row.build(), params, tree_for(row), 2))
    assert types(moved) == types(params)
    assert types(state) == types(row.build().init(params))


@each(lacking="matrices")
def test_numpy_settings_and_weak_parameters_compile_once(row):
    tx = row.build(**{name: np.float64(value) for name, value in row.settings.items()})
    params, grads = {"w": jnp.array(1.0)}, {"w": jnp.array(1.0)}
    update = jax.jit(lambda state: tx.update(grads, state, params, batch=None)[1])
    state = tx.init(params)
    with compilations() as compiled:
        for _ in range(3):
            state = update(state)
    assert len(compiled) == 1


@each(OPTIMIZERS, WRAPPERS)
def test_leaves_that_do_not_train(row):
    params = tree_for(row) | {name: jnp.array([100]) for name in ("integer", "float", "float0")}
    tx, step = row.build(), jax.jit(stepper(row.build()))
    odd = {
        "integer": jnp.array([7]),
        "float": jnp.ones(1),
        "float0": np.zeros(1, jax.dtypes.float0),
    }
    state = tx.init(params)
    for _ in range(10):
        params, state = step(params, state, tree_for(row, 1) | odd)
    assert all(params[name] == 100 and params[name].dtype == jnp.int32 for name in odd)
    assert not any(leaf.shape == (1,) for leaf in jax.tree.leaves(state))

    def buffers_of_w(state):
        return [
            x
            for path, x in jax.tree.leaves_with_path(state)
            if "['w']" in (name := jax.tree_util.keystr(path)) and "_rms[" not in name
        ]

    moved, later = step(params, state, tree_for(row, 1) | odd | {"w": None})
    if "zeros" in row.traits:
        zeros = tree_for(row, 1) | odd | {"w": 0 * params["w"]}
        chex.assert_trees_all_equal((moved, later), step(params, state, zeros))
        return
    np.testing.assert_array_equal(moved["w"], params["w"])
    own = slice("follows" in row.traits, None)  # the average comes first
    chex.assert_trees_all_equal(buffers_of_w(later)[own], buffers_of_w(state)[own])
    assert types(later) == types(state)


@pytest.mark.parametrize(
    "tx", [ot.adamw(0.1), by_names(ot.muon, 0.1), ot.compensated(ot.nadam(0.1))]
)
def test_one_none_freezes_a_whole_subtree(tx):
    params = {"frozen": {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}, "w": jnp.ones((2, 2))}
    updates = first_update(tx, params, params | {"frozen": None})
    chex.assert_trees_all_equal(updates["frozen"], optax.tree.zeros_like(params["frozen"]))


def test_an_integer_gradient_of_a_floating_parameter_counts():
    tx, params = ot.adam(1.0), jnp.zeros(2)
    for given in (params, None):
        np.testing.assert_allclose(
            tx.update(jnp.array([1, -2]), tx.init(params), given)[0], [-1, 1]
        )


@each(OPTIMIZERS, BLOCKS, WRAPPERS)
def test_a_gradient_of_another_shape_or_tree(row):
    tx, params = row.build(), {"layer": {"u": jnp.ones((3, 1))}}
    with pytest.raises(ValueError, match=r"layer/u.*\(3, 1\).*\(3, 3\)"):
        tx.update({"layer": {"u": jnp.ones((3, 3))}}, tx.init(params), params, batch=None)
    with pytest.raises(ValueError, match="layer/other"):
        tx.update({"layer": {"other": jnp.ones((3, 1))}}, tx.init(params), params, batch=None)


def test_a_complex_gradient_of_a_real_parameter():
    with pytest.raises(ValueError, match="is real, but its gradient is complex"):
        first_update(ot.adam(0.1), jnp.ones(2), jnp.ones(2, jnp.complex64))


def test_init_takes_shapes_as_optax_does():
    tx, shape = ot.adamw(0.1), jax.ShapeDtypeStruct((2, 3), jnp.bfloat16)
    chex.assert_trees_all_equal(tx.init(shape), tx.init(jnp.zeros_like(shape)))


def test_the_shape_is_checked_against_the_buffers_without_params():
    tx = ot.adam(0.1)
    with pytest.raises(ValueError, match=r"'w'.*\(3,\).*\(3, 1\)"):
        tx.update({"w": jnp.ones((3, 1))}, tx.init({"w": jnp.ones(3)}))


@each()
def test_an_empty_leaf(row):
    empty = jnp.zeros((0, 3))
    assert first_update(row.build(), empty, empty).shape == (0, 3)


@each(OPTIMIZERS, BLOCKS, taking="matrices")
def test_an_axis_that_does_not_exist(row):
    tx = row.build(matrices={"w": ot.Matrix((1,), (7,))})
    with pytest.raises(ValueError, match=r"'w'.*\(2, 3, 4\).*no axis 7"):
        tx.init({"w": jnp.ones((2, 3, 4))})


@each(OPTIMIZERS, BLOCKS, taking="mask")
def test_a_mask_that_is_a_callable_module_is_data(standard_promotion, row):
    params = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    mask = jax.tree.map(lambda leaf: leaf.ndim == 2, params)
    updates = first_update(row.build(mask=mask), params, optax.tree.zeros_like(params))
    assert np.all(updates.weight != 0)
    assert np.all(updates.bias == 0)


def test_masks_may_be_prefixes_and_must_cover_every_leaf():
    params = {"a": {"x": jnp.ones(1), "y": jnp.ones(1)}, "b": jnp.ones(1)}
    updates = first_update(ot.add_decayed_weights(1.0, {"a": True, "b": False}), params, params)
    assert [float(x[0]) for x in jax.tree.leaves(updates)] == [2, 2, 1]
    with pytest.raises(ValueError, match=r"mask.*'b'.*no entry"):
        first_update(ot.add_decayed_weights(1.0, {"a": True}), params, params)
    with pytest.raises(ValueError, match="mask has an entry for 'c', which is no parameter"):
        first_update(ot.add_decayed_weights(1.0, dict.fromkeys("abc", True)), params, params)


def test_a_mask_may_name_a_leaf_in_another_partition():
    params = {"a": jnp.ones(1), "b": jnp.ones(1)}
    decay = ot.add_decayed_weights(1.0, {"a": True, "b": True})
    updates = first_update(optax.masked(decay, {"a": True, "b": False}), params, params)
    assert [float(x[0]) for x in jax.tree.leaves(updates)] == [2, 1]


def test_an_optax_fallback_never_sees_an_integer_leaf(standard_promotion):
    params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2), "n": jnp.arange(3)}
    updates = first_update(ot.muon(0.1, fallback=optax.lamb(0.1)), params, params)
    np.testing.assert_allclose(updates["b"], -0.1, rtol=1e-5)
    np.testing.assert_array_equal(updates["n"], 0)


@each(OPTIMIZERS, BLOCKS, taking="weight_decay", lacking="relative")
def test_weight_decay_needs_params_unless_it_is_a_plain_zero(row):
    grads = tree_for(row)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        row.build().update(grads, row.build().init(grads))
    tx = row.build(weight_decay=0)
    assert types(jax.eval_shape(tx.update, grads, tx.init(grads))[0]) == types(grads)


def test_the_state_of_another_optimizer_is_refused():
    x = jnp.ones(2)
    for other in (optax.adam(0.1), ot.sgd(0.1, 0.9)):
        with pytest.raises(ValueError, match="transfer_state"):
            ot.adam(0.1).update(x, other.init(x))
