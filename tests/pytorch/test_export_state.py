"""Runs that go from PyTorch to JAX and back, and PyTorch's parameter groups."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import FULL, relative_error, run, scan
from tests.live_torch import CLASSES, float64, torch  # noqa: F401
from tests.pytorch.test_import_state import X, Y, convert, loss, names_of, network, train, weights

pytestmark = pytest.mark.usefixtures("standard_promotion")


def convert_back(tree):
    layers = {"0": tree["hidden"], "2": tree["last"]}
    arrays = {f"{index}.weight": layer["kernel"].T for index, layer in layers.items()}
    return arrays | {f"{i}.bias": layer["bias"] for i, layer in layers.items() if "bias" in layer}


def load(optimizer, exported):
    optimizer.load_state_dict(
        exported | {"state": jax.tree.map(torch.from_numpy, exported["state"])}
    )


def there_and_back(net, make, tx, names, **step):
    """20 steps each in PyTorch, here and in PyTorch; and 60 that never left."""
    stayed, optimizer = copy.deepcopy(net), make(net)
    train(stayed, make(stayed), 60)
    state_dict, params = train(net, optimizer, 20), weights(net)
    state = ot.pytorch.import_state(tx, params, state_dict, names, convert, **step)
    params, state, _ = scan(tx, params, jax.grad(loss), 20, state)
    net.load_state_dict({n: torch.tensor(np.array(x)) for n, x in convert_back(params).items()})
    optimizer = make(net)
    groups = optimizer.state_dict()["param_groups"]
    load(optimizer, ot.pytorch.export_state(tx, params, state, names, convert_back, groups))
    train(net, optimizer, 20)
    return weights(net), weights(stayed)


@FULL
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
        ("sgd", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("adagrad", {"lr_decay": 0.05, "initial_accumulator_value": 0.1}),
        ("rmsprop", {}),
        ("rmsprop", {"momentum": 0.5, "centered": True}),
        ("adam", {"amsgrad": True}),
        ("adamw", {"foreach": True}),
        ("nadam", {}),
    ],
)
def test_a_round_trip_matches_a_run_that_never_left(name, options):
    net, tx = network(), getattr(ot.pytorch, name)(**options)
    runs = there_and_back(
        net, lambda n: CLASSES[name](n.parameters(), **options), tx, names_of(net), step=20
    )
    chex.assert_trees_all_close(*runs, rtol=0, atol=1e-9)


def test_muons_round_trip():
    net, start = network(bias=False), weights(network(bias=False))
    runs = there_and_back(
        net, lambda n: torch.optim.Muon(n.parameters()), ot.pytorch.muon(), names_of(net), step=20
    )
    assert max(jax.tree.leaves(jax.tree.map(relative_error, *runs))) < 2e-2
    # The distance moved is a stricter measure. The last layer's gradient has a zero singular
    # value, under a softmax, which PyTorch's iteration fills with its rounding errors.
    assert relative_error(*(optax.tree.sub(r, start)["hidden"]["kernel"] for r in runs)) < 5e-3


@FULL
@pytest.mark.parametrize("name", ["adamw", "adagrad", "nadam"])
def test_a_round_trip_with_groups_a_frozen_leaf_and_wrappers(name):
    net, groups = network(), [["2.weight", "0.weight"], ["2.bias", "0.bias"]]
    net[0].weight.requires_grad_(False)

    def make(net):
        first, second = ([net.get_parameter(n) for n in group] for group in groups)
        return CLASSES[name]([{"params": first}, {"params": second, "lr": 0.005}], lr=0.01)

    inner = ot.grouped(
        getattr(ot.pytorch, name)(0.01), rates={"*bias": 0.5}, frozen="hidden/kernel"
    )
    watched = ot.guarded(ot.monitored(ot.averaged(inner, 0.9), per_leaf=True), loss_scale=1)
    tx = ot.for_nnx(ot.accumulate(watched, 1))
    chex.assert_trees_all_close(
        *there_and_back(net, make, tx, groups[0] + groups[1]), rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_complex_parameters_split_and_joined(name):
    options = {"lr": 0.1} | ({"momentum": 0.9} if name == "sgd" else {})
    z, tx = jnp.array([1 + 2j, 3 - 1j, -2j]), getattr(ot.pytorch, name)(**options)
    moved, state, _ = run(tx, z, z, 3)

    def halves(array):
        return {"a": array[:1], "b": array[1:]}

    tensors = [torch.tensor(x) for x in halves(np.array(moved)).values()]
    optimizer = CLASSES[name](tensors, **options)
    load(
        optimizer,
        ot.pytorch.export_state(
            tx, moved, state, "ab", halves, optimizer.state_dict()["param_groups"]
        ),
    )
    for tensor, gradient in zip(tensors, halves(np.array(z)).values(), strict=True):
        tensor.grad = torch.tensor(gradient)
    optimizer.step()
    np.testing.assert_allclose(torch.cat(tensors), run(tx, moved, z, 1, state)[0], atol=1e-12)


@FULL
@pytest.mark.parametrize(("start", "steps"), [(3, [2, 2, 5, 5]), (9, [5, 5])])
def test_a_late_leaf_has_its_own_step_or_no_entry(start, steps):
    net, tx = (
        network(),
        ot.grouped(
            ot.adamw(0.1, mu_dtype=jnp.bfloat16, weight_decay=0.01), starts={"hidden/*": start}
        ),
    )
    params, state, _ = scan(tx, weights(net), jax.grad(loss), 5)
    groups = torch.optim.AdamW(net.parameters()).state_dict()["param_groups"]
    exported = ot.pytorch.export_state(tx, params, state, names_of(net), convert_back, groups)
    assert [entry["step"] for entry in exported["state"].values()] == steps
    back = ot.pytorch.import_state(tx, params, exported, names_of(net), convert)
    chex.assert_trees_all_close(back, state, rtol=1e-6)


def test_a_fine_tuning_script():
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))
    net = torch.nn.ModuleDict(
        {"embed": torch.nn.Embedding(32, 6), "layers": layers, "head": torch.nn.Linear(6, 3)}
    )
    params = {name: jnp.array(p.detach().numpy()) for name, p in net.named_parameters()}

    def forward(p, x, tanh):
        x = x + p["embed.weight"]
        for i in range(3):
            x = x + tanh(x @ p[f"layers.{i}.weight"].T + p[f"layers.{i}.bias"])
        return x @ p["head.weight"].T + p["head.bias"]

    def group(name, p):
        depth = 3 - int(name.split(".")[1]) if name.startswith("layers") else 0
        return {"params": [p], "lr": 0.01 * 0.8**depth, "weight_decay": 0.1 * (p.ndim > 1)}

    net["embed"].requires_grad_(False)
    optimizer = torch.optim.AdamW([group(*item) for item in net.named_parameters()])
    scheduler, norms = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / 250), []
    for step in range(200):
        layers[0].requires_grad_(step >= 50)
        optimizer.zero_grad()
        logits = forward(dict(net.named_parameters()), torch.tensor(X), torch.tanh)
        (100 * torch.nn.functional.cross_entropy(logits, torch.tensor(Y))).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), 10.0))
        optimizer.step()
        scheduler.step()
    assert min(norms) < 10 < norms[55]

    tx = ot.grouped(
        ot.adamw(
            lambda t: 0.01 * (1 - jnp.float64(t) / 250),
            weight_decay=0.1,
            mask=ot.matching("*weight"),
        ),
        rates=ot.layer_decay(params, 0.8, "layers.*"),
        frozen="embed.*",
        starts={"layers.0.*": 50},
        max_norm=10.0,
    )

    def objective(p, _):
        return (
            100 * optax.softmax_cross_entropy_with_integer_labels(forward(p, X, jnp.tanh), Y).mean()
        )

    theirs = {name: p.detach().numpy() for name, p in net.named_parameters()}
    chex.assert_trees_all_close(
        scan(tx, params, jax.grad(objective), 200)[0], theirs, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize(
    ("tx", "theirs", "changes", "message"),
    [
        (ot.pytorch.nadam(), torch.optim.Adam, {}, "that of Adam, but tx trains .* with NAdam"),
        (ot.nadam(0.1), torch.optim.NAdam, {}, "only from ot.pytorch.nadam"),
        (ot.adam(0.1), torch.optim.RAdam, {}, "another kind of optimizer"),
        (ot.adam(0.1), torch.optim.SGD, {}, "'mu'.*would be dropped"),
        (optax.adabelief(0.1), torch.optim.Adam, {}, "another kind of optimizer"),
        (ot.heavy_ball(0.1), torch.optim.SGD, {}, "includes the learning rate"),
        (ot.pytorch.adam(amsgrad=True), torch.optim.Adam, {}, "amsgrad=False, would drop"),
        (ot.adam(0.1), lambda p: torch.optim.Adam(p, amsgrad=True), {}, "needs 'max_exp_avg_sq'"),
        (ot.sgd(0.1), torch.optim.Adam, {}, "needs 'exp_avg'"),
        (ot.accumulate(ot.adam(0.1), 2), torch.optim.Adam, {}, "right after a real step"),
        (ot.adam(0.1), torch.optim.Adam, {"names": ["a"]}, "4 parameters.*got 1"),
        (ot.adam(0.1), torch.optim.Adam, {"names": "abcd"}, "no array for 'a'"),
        (ot.adam(0.1), torch.optim.Adam, {"state": {}}, "holds no optimizer state"),
        (ot.adam(0.1), torch.optim.Adam, {"param_groups": {}}, "a list of dicts"),
        (
            ot.adam(0.1),
            torch.optim.Adam,
            {"param_groups": torch.optim.Adam(network().parameters()).param_groups},
            "the parameters themselves",
        ),
        (
            ot.adam(0.1),
            torch.optim.Adam,
            {"convert": lambda t: convert_back(t) | {"2.bias": np.full(3, np.nan)}},
            "'last/bias' would be dropped",
        ),
        (
            ot.adam(0.1),
            torch.optim.Adam,
            {"convert": lambda t: convert_back(optax.tree.scale(0.3, t))},
            "changes the values",
        ),
    ],
)
def test_what_cannot_be_exported_says_why(tx, theirs, changes, message):
    net = network()
    params, state, _ = run(tx, weights(net), weights(net), 3)
    groups = theirs(net.parameters()).state_dict()["param_groups"]
    arguments = {
        "state": state,
        "names": names_of(net),
        "convert": convert_back,
        "param_groups": groups,
    }
    with pytest.raises(ValueError, match=message):
        ot.pytorch.export_state(tx, params, **arguments | changes)


def test_the_runs_step_is_found_when_no_leaf_has_trained_throughout():
    tx, params = (
        ot.grouped(ot.pytorch.adamw(), starts={"b": 4}),
        {"a": jnp.ones(2), "b": jnp.ones(2)},
    )
    entry = {"step": 4, "exp_avg": np.ones(2), "exp_avg_sq": np.ones(2)}
    saved = {"state": {0: entry, 1: entry}, "param_groups": [{"params": [0, 1], "amsgrad": False}]}
    assert ot.pytorch.import_state(tx, params, saved, "ab", dict).step == 8
    assert ot.pytorch.import_state(tx, params, saved, "ab", dict, step=9).step == 9
    with pytest.raises(ValueError, match=r"'a'.*tx freezes it"):
        ot.pytorch.import_state(ot.grouped(tx, frozen="a"), params, saved, "ab", dict)


def test_a_conversion_to_float16_is_refused_both_ways():
    tx, params, groups = ot.adam(0.1), {"a": jnp.ones(2)}, [{"params": [0], "amsgrad": False}]
    state = run(tx, params, params, 1)[1]

    def tensors(tree):
        return {"a": torch.tensor(tree["a"]).bfloat16()}

    def halves(tree):
        return optax.tree.cast(dict(tree), jnp.float16)

    saved = ot.pytorch.export_state(tx, params, state, "a", tensors, groups)
    with pytest.raises(ValueError, match="casts 'a' to float16"):
        ot.pytorch.export_state(tx, params, state, "a", halves, groups)
    with pytest.raises(ValueError, match="casts 'a' to float16"):
        ot.pytorch.import_state(tx, params, saved, "a", halves)
