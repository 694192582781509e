"""The checkpoints of real runs open whole, and those of right calls continue as they did."""

import pickle

import chex
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import optim_transforms as ot
from tests import saved_runs
from tests.helpers import FULL, all_finite
from tests.saved_runs import CALLS, FOLDER, NNX_RUNS, REFUSED, RUNS

pytestmark = pytest.mark.usefixtures("standard_promotion")

LATER = range(CALLS, 2 * CALLS)


def read(name):
    return serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())


def restored(target, saved):
    """`saved` in the containers of `target`, which must have a place for all of it."""
    chex.assert_trees_all_equal_shapes_and_dtypes(serialization.to_state_dict(target), saved)
    return jax.tree.map(jnp.asarray, serialization.from_state_dict(target, saved))


def from_orbax(name, target):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / f"{name}.orbax", target)


def assert_continues(params, later):
    is_half = jax.tree.leaves(params)[0].dtype == jnp.bfloat16
    pair = optax.tree.cast((jax.tree.leaves(params), jax.tree.leaves(later)), jnp.float32)
    # Where a difference does not fit bfloat16, a parameter may land on the next value.
    chex.assert_trees_all_close(
        *pair, rtol=2**-7 if is_half else 1e-5, atol=1e-3 if is_half else 1e-6
    )


@FULL
@pytest.mark.parametrize("name", [name for name in RUNS if name not in REFUSED])
def test_a_run_opens_whole_and_goes_on(name):
    run, saved = RUNS[name], read(name)
    params = restored(run.params(), saved["params"])
    tx = run.call(params)
    state = restored(tx.init(params), saved["state"])
    if "pickle" in run.formats:
        unpickled = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
        chex.assert_trees_all_equal(unpickled, state, strict=True)
    if "orbax" in run.formats:
        target = ot.abstract_state(tx, params)
        chex.assert_trees_all_equal(from_orbax(name, target), state, strict=True)
    params, state = saved_runs.train(tx, params, state, LATER, run.extra)
    assert all_finite((params, state))
    if run.continues:
        assert_continues(params, restored(params, saved["later"]))


@FULL
@pytest.mark.parametrize("name", REFUSED)
def test_a_call_that_is_refused_now_goes_on_after_the_changelogs_step(name):
    run, saved = RUNS[name], read(name)
    params = restored(run.params(), saved["params"])
    with pytest.raises(TypeError if name == "positional-maximize" else ValueError):
        tx = run.call(params)
        jax.eval_shape(lambda: tx.update(params, tx.init(params), params, **run.extra))

    tx = run.upgraded(params)
    state = restored((run.call(params) if run.moved else tx).init(params), saved["state"])
    if run.moved:
        state = ot.transfer_state(state, tx, params, discard=run.discard)
    if name == "float8":
        params = optax.tree.cast(params, jnp.bfloat16)
    moved, state = saved_runs.train(tx, params, state, LATER, run.extra)
    assert all_finite((moved, state))
    assert not jax.tree.all(jax.tree.map(jnp.array_equal, moved, params))
    if run.continues:
        assert_continues(moved, restored(params, saved["later"]))


@pytest.mark.parametrize("name", NNX_RUNS)
def test_a_run_of_nnx_opens_whole_and_goes_on(name):
    run, saved = saved_runs.nnx_run(name), read(name)
    nnx.update(run, from_orbax(name, nnx.state(run)))
    leaves = jax.tree.leaves(nnx.state(run))
    chex.assert_trees_all_equal(leaves, restored(leaves, saved["leaves"]))
    params = saved_runs.train_nnx(*run, LATER)
    assert_continues(params, restored(params, saved["later"]))
