"""Unusual trees and stages, on which a step could silently go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.catalog import FEW, OPTIMIZERS, WRAPPERS, each, tree_for
from tests.helpers import constant, first_update, types

ONE = jnp.ones(1)
SAME_PATHS = {"a/b": ONE, "a": {"b": ONE}}


@each(OPTIMIZERS, WRAPPERS, quick=FEW)
def test_two_leaves_with_one_path_are_refused(row):
    with pytest.raises(ValueError, match="Two leaves have the path 'a/b'"):
        first_update(row.build(), SAME_PATHS, SAME_PATHS)


def test_a_mask_is_read_key_by_key_where_a_key_holds_a_slash():
    params = {"a/b": {"x": ONE}, "a": {"b": {"y": ONE}}}
    updates = first_update(ot.add_decayed_weights(1.0, {"a/b": True, "a": False}), params, params)
    assert (updates["a/b"]["x"], updates["a"]["b"]["y"]) == (2, 1)


def test_then_follows_the_rate_and_leaves_an_idle_leaf_still():
    tx = ot.make_optimizer(0.5, ot.scale_by_adam(), then=[ot.decoupled_weight_decay(0.1)])
    updates = first_update(tx, {"idle": ONE, "w": ONE}, {"idle": None, "w": ONE})
    assert (updates["idle"], updates["w"]) == (0, pytest.approx(-0.6))


def test_an_optax_block_keeps_float32_buffers_for_bfloat16_parameters(standard_promotion):
    tx, w = ot.make_optimizer(1.0, optax.scale_by_factored_rms()), jnp.ones(3, jnp.bfloat16)
    _, state, updates = constant(tx, w, w, 3)
    assert types(state) == types(tx.init(w))
    assert optax.tree.get(state, "v").dtype == jnp.float32
    np.testing.assert_array_equal(updates, -1)


@pytest.mark.parametrize("tx", [ot.adam(1.0), ot.muon(1.0), ot.compensated(ot.sgd(1.0, 0.9))])
def test_parameters_may_be_refs(tx):
    params = {"b": jax.new_ref(jnp.ones(3))}
    for update in (tx.update, jax.jit(tx.update)):
        updates, _ = update({"b": jnp.ones(3)}, tx.init(params), params)
        np.testing.assert_allclose(updates["b"], -1, rtol=1e-6)


@each(OPTIMIZERS, WRAPPERS)
@pytest.mark.parametrize("rows", [4, 1])
def test_a_state_for_another_shape_is_refused_by_name(row, rows):
    tx, params = row.build(), tree_for(row) | {"w": jnp.ones((5, 2), row.narrowest)}
    wrong = jax.eval_shape(tx.init, params | {"w": jnp.ones((rows, 2), row.narrowest)})

    def step(state):
        return jax.eval_shape(lambda s: tx.update(params, s, params, batch=None)[0], state)

    if "bufferless" in row.traits:
        assert step(wrong)["w"].shape == (5, 2)
    else:
        with pytest.raises(ValueError, match=r"params\['w'\]"):
            step(wrong)


def test_leaves_of_one_type_share_their_traced_code():
    def lines(leaves):
        tx, params = ot.adamw(0.1), [jnp.ones(3)] * leaves
        return jax.jit(tx.update).lower(params, tx.init(params), params).as_text().count("sqrt")

    assert lines(20) == lines(2)
