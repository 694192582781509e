"""A buffer moves only into one that holds the same quantity."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optim_transforms as ot
from optim_transforms._inspect import state_tree
from optim_transforms._transfer import match, quantities, read
from tests.catalog import OPTIMIZERS
from tests.helpers import FULL, grid, normal, run

pytestmark = pytest.mark.usefixtures("standard_promotion")

W = normal(0, 4, 6)
PARAMS = {"w": W, "bias": W[0]}
MEAN, SQUARE, SUM = "mean of g", "mean of g²", "decaying sum of g"
# What each built-in optimizer keeps for a matrix, from its equations.
KEEPS = {
    **dict.fromkeys(["sgd", "sign_sgd", "langevin", "newton", "gauss_newton"], ()),
    "natural_gradient-adaptive": (),
    "natural_gradient": ("last solution",),
    **dict.fromkeys(["sgd-momentum", "sgd-nesterov", "pytorch.sgd"], (SUM,)),
    **dict.fromkeys(["heavy_ball", "nesterov"], ("decaying sum of steps",)),
    "leapfrog": ("velocity",),
    **dict.fromkeys(["adagrad", "pytorch.adagrad"], ("sum of g²",)),
    "rmsprop": (SQUARE,),
    "rmsprop-all": (MEAN, SQUARE, "decaying sum of steps"),
    "pytorch.rmsprop": (MEAN, SQUARE, "decaying sum of normalized steps"),
    **dict.fromkeys(["adam", "adamw", "adamw-bfloat16", "nadam", "lamb"], (MEAN, SQUARE)),
    **dict.fromkeys(["pytorch.adamw", "pytorch.nadam"], (MEAN, SQUARE)),
    "pytorch.adam": (MEAN, SQUARE, "largest mean of g²"),
    "lion": ("Lion's mean",),
    "adafactor": ("rows", "columns", "mean of steps"),
    "schedule_free_adamw": (SQUARE, "gap"),
    "soap": tuple(f"SOAP's {number}" for number in range(6)),
    **dict.fromkeys(["muon", "muon-zolotarev", "muon-hold_idle", "pytorch.muon"], (MEAN,)),
    "adamuon": (MEAN, "mean of O²"),
    "normuon": (MEAN, "mean of O² by neuron"),
}


def test_every_pair_of_optimizers_exchanges_what_it_has_in_common_and_nothing_else():
    assert KEEPS.keys() == {name for name, row in OPTIMIZERS.items() if "users" not in row.traits}
    roots = {name: state_tree.new_state(OPTIMIZERS[name].build(), W) for name in KEEPS}
    for old in KEEPS:
        saved = read.read_run(roots[old], 0).saved
        for new, root in roots.items():
            required = {node: node.statistics for node in root.walk()}
            try:
                match.assign_buffers(root, saved, required, (), (), "")
                moves = True
            except ValueError:
                moves = False
            if set(KEEPS[old]) == set(KEEPS[new]):
                assert moves, (old, new)
            if not set(KEEPS[old]) <= set(KEEPS[new]):
                assert not moves, (old, new)


def test_a_new_state_class_shares_its_buffers_with_no_other():
    root = state_tree.parse_state(optax.scale_by_belief().init(W), W)
    assert quantities.held(root, "mu").statistic == "ScaleByBeliefState's own 'mu'"


def laprop():
    v_hat = optax.chain(ot.second_moment(0.999), ot.bias_correction(0.999))
    m_hat = optax.chain(ot.first_moment(0.9), ot.bias_correction(0.9))
    return ot.make_optimizer(1.0, ot.divide_by_root(optax.identity(), v_hat), m_hat)


@pytest.mark.parametrize(
    ("new", "field", "size"),
    [(ot.adamuon(1.0), "nu", 0.2), (laprop(), "mu", 1.0)],
    ids=["adamuon", "laprop"],
)
def test_another_quantity_of_one_name_is_refused_until_it_is_discarded(new, field, size):
    grads = optax.tree.scale(1e3, PARAMS)
    state = run(ot.adamw(0.0), PARAMS, grads, 50)[1]
    with pytest.raises(ValueError, match=f"'{field}'.*of the gradient, but.*step.*discard="):
        ot.transfer_state(state, new, PARAMS)
    updates, _ = new.update(grads, ot.transfer_state(state, new, PARAMS, discard=[field]), PARAMS)
    np.testing.assert_allclose(np.abs(updates["w"]), size, rtol=1e-3)


@pytest.mark.parametrize(
    ("old", "discard"), [(optax.adamw(0.0), ["nu"]), (optax.contrib.muon(0.0), [])]
)
def test_from_optax_muon_needs_a_fallback_with_the_old_decays(old, discard):
    state = run(old, PARAMS, PARAMS, 50)[1]
    with pytest.raises(ValueError, match="fallback="):
        ot.transfer_state(state, ot.muon(1.0), PARAMS, discard=discard)
    tx = ot.muon(1.0, fallback=ot.adam(1.0))
    updates, _ = tx.update(PARAMS, ot.transfer_state(state, tx, PARAMS, discard=discard), PARAMS)
    np.testing.assert_allclose(np.abs(updates["bias"]), 1, rtol=1e-4)


@FULL
@pytest.mark.parametrize(
    ("saved", "asked"),
    [(None, jnp.bfloat16), (jnp.bfloat16, None), (None, jnp.int8), (jnp.int8, jnp.bfloat16)],
)
def test_a_restored_buffer_cannot_overrule_its_dtype(saved, asked):
    w = normal(0, 64, 64)
    state, tx = ot.adamw(0.1, mu_dtype=saved).init(w), ot.adamw(0.1, mu_dtype=asked)
    with pytest.raises(ValueError, match=r"'mu'.*transfer_state"):
        tx.update(w, state, w)
    assert tx.update(w, ot.transfer_state(state, tx, w), w)[1].count == 1


def test_a_restored_average_cannot_either():
    state = ot.averaged(ot.sgd(0.1), 0.9).init(W)
    with pytest.raises(ValueError, match=r"'average'.*transfer_state"):
        ot.averaged(ot.sgd(0.1), 0.9, dtype=jnp.bfloat16).update(W, state, W)


@pytest.mark.parametrize("source", ["host", "mesh", "pytorch"])
def test_no_device_ever_holds_a_whole_buffer_of_a_placed_state(monkeypatch, source):
    shape = (64, 48)
    w = jax.device_put(normal(0, *shape), NamedSharding(grid(AxisType.Auto), PartitionSpec()))
    tx = ot.placed(ot.adam(0.1, mu_dtype=jnp.bfloat16), w, shard_over="x")
    old = ot.adam(0.1).init(w)
    old = jax.device_get(old) if source == "host" else old
    ones = np.ones(shape, np.float32)
    checkpoint = {
        "state": {0: {"step": 5, "exp_avg": ones, "exp_avg_sq": ones}},
        "param_groups": [{"params": [0], "amsgrad": False}],
    }
    before = jax.live_arrays()
    whole = set()

    def memory(arrays):
        return {
            shard.data.unsafe_buffer_pointer() for x in arrays for shard in x.addressable_shards
        }

    def watched(function):
        def call(*arguments, **keywords):
            result = function(*arguments, **keywords)
            live = (x for x in jax.live_arrays() if x.shape == shape)
            whole.update(memory(x for x in live if x.sharding.is_fully_replicated))
            return result

        return call

    for module, name in ((jax, "device_put"), (jnp, "array"), (jnp, "full_like")):
        monkeypatch.setattr(module, name, watched(getattr(module, name)))
    if source == "pytorch":
        state = ot.pytorch.import_state(tx, w, checkpoint, ["w"], lambda arrays: arrays["w"])
    else:
        state = ot.transfer_state(old, tx, w)
    assert optax.tree.get(state, "nu").sharding.spec[0] == "x"
    assert whole <= memory(x for x in before if x.shape == shape)
