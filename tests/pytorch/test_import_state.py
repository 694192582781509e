"""A network trained in PyTorch for 50 steps, and then resumed here."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import FULL, first_update, relative_error, scan
from tests.live_torch import CLASSES, float64, torch  # noqa: F401

pytestmark = pytest.mark.usefixtures("standard_promotion")

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((32, 6)), RNG.integers(3, size=32)


def network(bias=True):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 8, bias=bias), torch.nn.Tanh(), torch.nn.Linear(8, 3, bias=bias)
    return torch.nn.Sequential(*layers)


def names_of(net):
    return [name for name, _ in net.named_parameters()]


def convert(arrays):
    def layer(index):
        kernel = {"kernel": jnp.asarray(arrays[f"{index}.weight"].transpose(1, 0))}
        return kernel | ({"bias": arrays[f"{index}.bias"]} if "2.bias" in arrays else {})

    return {"hidden": layer(0), "last": layer(2)}


def weights(net):
    return convert({name: value.numpy().copy() for name, value in net.state_dict().items()})


def loss(params, _):
    hidden, last = params["hidden"], params["last"]
    logits = jnp.tanh(X @ hidden["kernel"] + hidden.get("bias", 0)) @ last["kernel"]
    return optax.softmax_cross_entropy_with_integer_labels(logits + last.get("bias", 0), Y).mean()


def train(net, optimizer, steps=50, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(torch.tensor(X)), torch.tensor(Y)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return optimizer.state_dict()


def resumed_and_uninterrupted(
    net, optimizer, tx, names, scheduler=None, prepare=copy.deepcopy, **step
):
    state_dict, params = prepare(train(net, optimizer, scheduler=scheduler)), weights(net)
    before = copy.deepcopy(state_dict)
    state = ot.pytorch.import_state(tx, params, state_dict, names, convert, **step)
    chex.assert_trees_all_equal(*jax.tree.map(np.asarray, (state_dict["state"], before["state"])))
    train(net, optimizer, scheduler=scheduler)
    return scan(tx, params, jax.grad(loss), 50, state)[0], weights(net)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
        ("sgd", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("adagrad", {"lr_decay": 0.05}),
        ("rmsprop", {"momentum": 0.5, "centered": True}),
        ("adam", {"amsgrad": True}),
        ("adamw", {}),
        ("nadam", {}),
    ],
)
def test_resumes_step_for_step(name, options):
    net, tx = network(), getattr(ot.pytorch, name)(**options)
    optimizer, step = CLASSES[name](net.parameters(), **options), 50 if name == "sgd" else None
    runs = resumed_and_uninterrupted(net, optimizer, tx, names_of(net), step=step)
    chex.assert_trees_all_close(*runs, rtol=0, atol=1e-9)


@FULL
@pytest.mark.parametrize("name", ["adamw", "nadam"])
def test_resumes_in_the_middle_of_one_cycle_from_numpy_arrays(name):
    net, cycle = network(), ot.pytorch.one_cycle(0.02, 100)
    optimizer, tx = (
        CLASSES[name](net.parameters()),
        getattr(ot.pytorch, name)(cycle.lr, (cycle.momentum, 0.999)),
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 100)

    def to_numpy(state_dict):
        return state_dict | {"state": jax.tree.map(lambda x: x.numpy().copy(), state_dict["state"])}

    runs = resumed_and_uninterrupted(net, optimizer, tx, names_of(net), scheduler, to_numpy)
    chex.assert_trees_all_close(*runs, rtol=0, atol=1e-9)


def test_muon_resumes_within_pytorchs_bfloat16_error():
    net = network(bias=False)
    optimizer = torch.optim.Muon(net.parameters())
    runs = resumed_and_uninterrupted(net, optimizer, ot.pytorch.muon(), names_of(net), step=50)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, *runs))) < 1e-2


@pytest.mark.parametrize("name", ["adamw", "adagrad"])
@pytest.mark.parametrize("listed", [True, False], ids=["frozen in a group", "left out"])
def test_groups_and_frozen_parameters(name, listed):
    net, ours = network(), getattr(ot.pytorch, name)
    net[0].weight.requires_grad_(False)
    groups = [["2.weight", *(["0.weight"] if listed else [])], ["2.bias", "0.bias"]]
    first, second = ([net.get_parameter(n) for n in group] for group in groups)
    optimizer = CLASSES[name](
        [{"params": first}, {"params": second, "lr": 0.05, "weight_decay": 0}]
    )
    tx = optax.partition(
        {"first": ours(), "second": ours(0.05, weight_decay=0), "frozen": optax.set_to_zero()},
        {
            "hidden": {"kernel": "frozen", "bias": "second"},
            "last": {"kernel": "first", "bias": "second"},
        },
    )
    runs = resumed_and_uninterrupted(net, optimizer, tx, groups[0] + groups[1])
    chex.assert_trees_all_close(*runs, rtol=0, atol=1e-9)


def test_many_parameters_stacked_into_one_leaf():
    tensors = [torch.full((2,), float(i), requires_grad=True) for i in range(300)]
    optimizer, names = torch.optim.SGD(tensors, momentum=0.9), [str(i) for i in range(300)]
    for tensor in tensors:
        tensor.grad = tensor.detach().clone()
    optimizer.step()
    state = ot.pytorch.import_state(
        ot.pytorch.sgd(momentum=0.9),
        jnp.zeros((300, 2)),
        optimizer.state_dict(),
        names,
        lambda arrays: np.stack([arrays[name] for name in names]),
        step=1,
    )
    np.testing.assert_array_equal(optax.tree.get(state, "trace")[:, 0], np.arange(300))


def test_convert_may_treat_its_argument_as_a_tree():
    def transpose(arrays):
        return jax.tree.map(jnp.transpose, arrays)

    net = network()
    state_dict = train(net, torch.optim.Adam(net.parameters()), 2)
    params = transpose({name: value.numpy() for name, value in net.state_dict().items()})
    state = ot.pytorch.import_state(ot.pytorch.adam(), params, state_dict, names_of(net), transpose)
    expected = state_dict["state"][0]["exp_avg"].numpy().T
    np.testing.assert_array_equal(optax.tree.get(state, "mu")["0.weight"], expected)


def without_bias(arrays):
    return convert(arrays) | {"last": {"kernel": arrays["2.weight"].T}}


@pytest.mark.parametrize(
    ("theirs", "tx", "changes", "message"),
    [
        (torch.optim.Adam, ot.pytorch.nadam(), {}, "that of Adam, but tx trains .* with NAdam"),
        (torch.optim.RMSprop, ot.adam(0.1), {}, "no 'mu'"),
        (torch.optim.RAdam, ot.pytorch.adam(), {}, "another kind of optimizer"),
        (torch.optim.Adamax, ot.pytorch.adam(), {}, "another kind.*exp_inf"),
        (torch.optim.Adam, ot.pytorch.adam(amsgrad=True), {}, "no 'nu_max'"),
        (lambda p: torch.optim.Adam(p, amsgrad=True), ot.pytorch.adam(), {}, "'nu_max'.*dropped"),
        (lambda p: torch.optim.SGD(p, momentum=0.9), ot.pytorch.sgd(momentum=0.9), {}, "step="),
        (
            lambda p: torch.optim.SGD(p, momentum=0.9),
            ot.heavy_ball(0.1),
            {"step": 2},
            "includes the",
        ),
        (torch.optim.Adam, ot.pytorch.adam(), {"step": 9}, "step is 9"),
        (torch.optim.Adam, ot.pytorch.adam(), {"names": ["0.weight"]}, "4 parameters.*got 1"),
        (
            torch.optim.Adam,
            ot.pytorch.adam(),
            {"names": ["typo", "0.bias", "2.weight", "2.bias"]},
            "'typo'",
        ),
        (
            torch.optim.Adam,
            ot.pytorch.adam(),
            {"names": ["0.weight", "2.bias", "2.weight", "0.bias"]},
            "bias'.*has shape",
        ),
        (
            torch.optim.Adam,
            ot.pytorch.adam(),
            {"convert": without_bias},
            "'2.bias' would be dropped",
        ),
        (
            torch.optim.Adam,
            ot.pytorch.adam(),
            {"convert": lambda a: optax.tree.scale(0.3, convert(a))},
            "changes the values",
        ),
        (torch.optim.Adam, ot.pytorch.adam(), {"state_dict": {"0.weight": 1}}, "param_groups"),
    ],
)
def test_what_cannot_be_resumed_says_why(theirs, tx, changes, message):
    net = network()
    arguments = {
        "state_dict": train(net, theirs(net.parameters()), 2),
        "names": names_of(net),
        "convert": convert,
    }
    with pytest.raises(ValueError, match=message):
        ot.pytorch.import_state(tx, weights(net), **arguments | changes)


def two_named_parameters():
    net = torch.nn.ParameterDict({name: torch.ones(()) for name in "ab"})
    optimizer = torch.optim.Adam(net.named_parameters(), lr=1)
    for _ in range(10):
        net["a"].grad, net["b"].grad = torch.tensor(1.0), torch.tensor(-100.0)
        optimizer.step()
    return net, optimizer


def keyed_by_name(net, optimizer):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    return get_optimizer_state_dict(net, optimizer)


def keyed_by_strings(net, optimizer):
    state_dict = optimizer.state_dict()
    return state_dict | {"state": {str(key): entry for key, entry in state_dict["state"].items()}}


@pytest.mark.parametrize("save", [lambda _, o: o.state_dict(), keyed_by_name, keyed_by_strings])
def test_every_way_of_keying_the_state(save):
    state_dict, tx = save(*two_named_parameters()), ot.pytorch.adam(1.0)
    grads = {"x": jnp.array(1.0), "y": jnp.array(-100.0)}
    state = ot.pytorch.import_state(tx, grads, state_dict, ["x", "y"], dict)
    assert state.count == 10
    assert tx.update(grads, state)[0] == pytest.approx({"x": -1, "y": 1})
    with pytest.raises(ValueError, match="names has 'b' where the optimizer has 'a'"):
        ot.pytorch.import_state(tx, {"a": 1.0, "b": 1.0}, state_dict, ["b", "a"], dict)
    state_dict["state"]["stray"] = next(iter(state_dict["state"].values()))
    with pytest.raises(ValueError, match="an entry 'stray', which would be dropped"):
        ot.pytorch.import_state(tx, grads, state_dict, ["x", "y"], dict)


@pytest.mark.parametrize("name", CLASSES)
def test_the_switches_of_an_implementation_are_ignored(name):
    build, w = getattr(ot.pytorch, name), jnp.ones((2, 2))
    tx = build(foreach=True, fused=True, capturable=True, differentiable=True)
    chex.assert_trees_all_equal(first_update(tx, w, w), first_update(build(), w, w))
