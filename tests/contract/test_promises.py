"""A state that was saved with a release opens in this one."""

import json
import pkgutil

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization

from tests import promises

SAVED = {path.stem: path for path in sorted(promises.FIXTURES.glob("states/*.msgpack"))}


def test_the_state_classes_keep_their_module_their_names_and_the_order_of_their_fields():
    assert promises.state_classes() == json.loads(promises.STATE_CLASSES.read_text())


@pytest.mark.parametrize("name", ["_core.matrix.Matrix", "_routing.tables.WholePath"])
def test_the_classes_in_a_pickled_table_of_matrices_stay_where_they_are(name):
    assert isinstance(pkgutil.resolve_name(f"optim_transforms.{name}"), type)


def test_every_transformation_has_a_saved_state():
    assert SAVED.keys() == promises.ROWS.keys()


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_state_opens_whole_and_steps(name):
    saved = serialization.msgpack_restore(SAVED[name].read_bytes())
    params = jax.tree.map(jnp.asarray, saved["params"])
    target = promises.ROWS[name].build().init(params)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        serialization.to_state_dict(target), saved["state"]
    )
    state = serialization.from_state_dict(target, saved["state"])
    expected = optax.tree.cast(saved["updates"], jnp.float32)
    # These steps were recorded without rounding, which an optimizer does to no float32 parameter.
    is_rounded = name in ("compensated", "stochastically_rounded")
    if not is_rounded:
        params["v"] = params["v"].astype(jnp.float32)
    updates, _ = promises.step(name, params, state)
    updates["v"] = updates["v"].astype(saved["updates"]["v"].dtype)
    if is_rounded:  # whose float32 update is now in bfloat16
        expected["v"] = expected["v"].astype(jnp.bfloat16).astype(jnp.float32)
    chex.assert_trees_all_close(
        optax.tree.cast(updates, jnp.float32), expected, rtol=1e-3, atol=1e-5
    )
