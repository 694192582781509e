"""Checkpoints as real training code saves them."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import HOST
from tests.live_torch import torch

pytestmark = pytest.mark.usefixtures("standard_promotion")

NAMES, ADAM = ["weight", "bias"], ot.pytorch.adamw()


def trained(make, net=None):
    """A layer, its optimizers after three steps, and its parameters for JAX."""
    torch.manual_seed(0)
    net = net or torch.nn.Linear(4, 4)
    optimizers = make(net)
    for parameter in net.parameters():
        parameter.grad = torch.randn_like(parameter)
    for optimizer in optimizers * 3:
        optimizer.step()
    return net, optimizers, {n: jnp.array(p.detach().numpy()) for n, p in net.named_parameters()}


def adamw(**options):
    _, (optimizer,), params = trained(lambda net: [torch.optim.AdamW(net.parameters(), **options)])
    return optimizer.state_dict(), params


def usual_pair(net):
    return [torch.optim.Muon([net.weight]), torch.optim.AdamW([net.bias])]


def test_muon_and_adamw_together_move_both_ways():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    net, optimizers, params = trained(usual_pair)
    saved = get_optimizer_state_dict(net, optimizers)
    tx = optax.partition(
        {"weight": ot.pytorch.muon(layout="pytorch"), "bias": ADAM}, {n: n for n in NAMES}
    )
    state = ot.pytorch.import_state(tx, params, saved, NAMES, dict)
    assert [count for _, count in optax.tree.get_all_with_path(state, "count")] == [3, 3]
    back = ot.pytorch.export_state(tx, params, state, NAMES, dict, saved["param_groups"])
    jax.tree.map(np.testing.assert_array_equal, back["state"], saved["state"])


@pytest.mark.parametrize("build", [None, ot.adam, ot.pytorch.adam, optax.adam])
def test_the_fallbacks_schedule_goes_on_beside_an_imported_muon(build):
    def schedule(step):
        return 1.0 + step

    _, (muon, _), params = trained(usual_pair)
    tx = ot.muon(schedule, weight_decay=0.1, layout="pytorch", fallback=build and build(schedule))

    def convert(arrays):
        return {"weight": arrays["weight"]}

    state = ot.pytorch.import_state(tx, params, muon.state_dict(), ["weight"], convert, step=990)
    updates, _ = tx.update(optax.tree.ones_like(params), state, params)
    np.testing.assert_allclose(updates["bias"], -991, rtol=1e-4)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module."])
def test_another_order_is_refused_whatever_the_prefix(prefix):
    saved, params = adamw()
    saved["param_groups"][0]["param_names"] = NAMES
    with pytest.raises(ValueError, match="where the optimizer has 'weight'"):
        ot.pytorch.import_state(ADAM, params, saved, [prefix + n for n in NAMES[::-1]], dict)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"betas": (0.9, 0.95)}, r"betas\[1\]=0.95 .*but tx has 0.999"),
        ({"eps": 1e-6}, "eps=1e-06 .*but tx has 1e-08"),
        ({"weight_decay": 0.0}, "weight_decay=0 .*but tx has 0.01"),
    ],
)
def test_other_constants_are_refused(options, message):
    saved, params = adamw(**options)
    for tx in (ADAM, ot.guarded(optax.chain(optax.clip(1.0), ot.adamw(0.1, weight_decay=0.01)))):
        with pytest.raises(ValueError, match=message):
            ot.pytorch.import_state(tx, params, saved, NAMES, dict)
    # The changelog's step: import with the checkpoint's own, and then go on with the new ones.
    state = ot.pytorch.import_state(ot.pytorch.adamw(**options), params, saved, NAMES, dict)
    assert ADAM.update(params, state, params)[1].count == state.count + 1
    if "betas" in options:
        with pytest.raises(ValueError, match=message):
            ot.pytorch.export_state(ADAM, params, state, NAMES, dict, saved["param_groups"])


def test_weight_decay_is_compared_leaf_by_leaf_and_schedules_are_not():
    saved, params = adamw()
    (group,) = saved["param_groups"]
    saved["param_groups"] = [group | {"params": [0]}, group | {"params": [1], "weight_decay": 0}]

    def load(**options):
        return ot.pytorch.import_state(ot.adamw(0.1, **options), params, saved, NAMES, dict)

    assert load(weight_decay=0.01, mask=ot.matching("weight")).count > 0
    assert load(weight_decay=lambda step: 0.5, b2=lambda step: 0.5).count > 0
    with pytest.raises(ValueError, match=r"weight_decay=0 for params\['bias'\]"):
        load(weight_decay=0.01)
    with pytest.raises(
        ValueError, match=r"weight_decay=0.01 for params\['weight'\], but tx has 0,"
    ):
        load(weight_decay=0.0)


@pytest.mark.parametrize("counts_by_group", [False, True])
def test_the_state_of_a_fused_adam(counts_by_group):
    saved, params = adamw()
    fused = copy.deepcopy(saved)
    group = {"params": [0, 1], "betas": (0.9, 0.999), "bias_correction": True}
    for entry in fused["state"].values() if counts_by_group else ():
        group["step"] = int(entry.pop("step"))
    states = (
        ot.pytorch.import_state(ADAM, params, each, NAMES, dict)
        for each in (saved, fused | {"param_groups": [group]})
    )
    jax.tree.map(np.testing.assert_array_equal, *states)


def test_rows_that_convert_pads_get_zero_moments():
    def convert(arrays):
        return {"weight": np.pad(arrays["weight"], ((0, 2), (0, 0))), "bias": arrays["bias"]}

    saved, params = adamw()
    state = ot.pytorch.import_state(ADAM, convert(params), saved, NAMES, convert)
    expected = np.pad(saved["state"][0]["exp_avg_sq"], ((0, 2), (0, 0)))
    np.testing.assert_array_equal(optax.tree.get(state, "nu")["weight"], expected)


def test_the_manuals_export_into_a_fused_adam_with_channels_last():
    def make(net):
        return [torch.optim.AdamW(net.parameters(), lr=0.1, fused=True)]

    net, (stayed,), params = trained(
        make, torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    )
    saved, tx, twin = stayed.state_dict(), ot.pytorch.adamw(0.1), copy.deepcopy(net)
    state = ot.pytorch.import_state(tx, params, saved, NAMES, dict)
    exported = ot.pytorch.export_state(tx, params, state, NAMES, dict, saved["param_groups"])
    (optimizer,) = make(twin)
    optimizer.load_state_dict(
        exported | {"state": jax.tree.map(torch.from_numpy, exported["state"])}
    )
    for parameter, entry in optimizer.state.items():
        for key in entry.keys() - {"step", "mu_product"}:
            entry[key] = torch.empty_like(parameter).copy_(entry[key])
    for ours, theirs in zip(twin.parameters(), net.parameters(), strict=True):
        ours.grad = theirs.grad
    optimizer.step()
    stayed.step()
    np.testing.assert_allclose(twin.weight.detach(), net.weight.detach(), atol=1e-6)


def test_a_dtensor_is_refused_with_the_remedy():
    class DTensor(torch.Tensor):
        placements = ()

    saved, params = adamw()
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].as_subclass(DTensor)
    with pytest.raises(ValueError, match="full_state_dict=True"):
        ot.pytorch.import_state(ADAM, params, saved, NAMES, dict)


def test_a_checkpoint_moves_into_an_offloaded_state_and_back():
    saved, params = adamw()
    tx = ot.placed(ot.guarded(ADAM), params, memory_kind=HOST)
    state = ot.pytorch.import_state(tx, params, saved, NAMES, dict)
    assert optax.tree.get(state, "mu")["weight"].sharding.memory_kind == HOST
    assert ot.metrics(state)["step"] == 3
    exported = ot.pytorch.export_state(tx, params, state, NAMES, dict, saved["param_groups"])
    np.testing.assert_array_equal(exported["state"][0]["exp_avg"], saved["state"][0]["exp_avg"])
