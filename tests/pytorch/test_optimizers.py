"""`ot.pytorch` against live PyTorch, in float64."""

import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests import references as ref
from tests.helpers import FULL, first_update, normal, ramp, relative_error, scan
from tests.live_torch import CLASSES, float64, torch  # noqa: F401

SWITCH, DECAY, EPS = [False, True], [0, 0.05], [1e-8, 1e-3]
BETAS = [(0.9, 0.999), (0.6, 0.9), (0.0, 0.99)]
COMMON = {"weight_decay": DECAY, "maximize": SWITCH}
OPTIONS = {
    "sgd": COMMON | {"momentum": [0, 0.5, 0.9], "dampening": [0, 0.3], "nesterov": SWITCH},
    "adagrad": COMMON | {"lr_decay": DECAY, "initial_accumulator_value": [0, 0.2], "eps": EPS},
    "rmsprop": COMMON
    | {"alpha": [0.9, 0.99], "eps": EPS, "momentum": [0, 0.7], "centered": SWITCH},
    "adam": COMMON
    | {"betas": BETAS, "eps": EPS, "amsgrad": SWITCH, "decoupled_weight_decay": SWITCH},
    "adamw": COMMON | {"betas": BETAS, "eps": EPS, "amsgrad": SWITCH},
    "nadam": COMMON
    | {"betas": BETAS, "eps": EPS, "momentum_decay": [4e-3, 0.1], "decoupled_weight_decay": SWITCH},
}
STEPS = 200


def draw_options(name, seed):
    rng = np.random.default_rng([seed, len(name)])
    options = {key: values[rng.integers(len(values))] for key, values in OPTIONS[name].items()}
    if options.get("nesterov"):
        options |= {"momentum": options["momentum"] or 0.8, "dampening": 0}
    return options | {"lr": 0.01}


def value_at(setting, step):
    if isinstance(setting, tuple):
        return tuple(value_at(part, step) for part in setting)
    return float(setting(step)) if callable(setting) else setting


def both_paths(name, options, *, ours=None, cycle=None, shape=(3, 4), dtype=np.float64):
    """The parameters after each step, here and in PyTorch, on a noisy quadratic."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((STEPS + 1, *shape, 2))
    start, *noise = noise.view(dtype)[..., 0]
    param = torch.tensor(start)
    optimizer = CLASSES[name]([param], **{key: value_at(v, 0) for key, v in options.items()})
    scheduler = cycle and torch.optim.lr_scheduler.OneCycleLR(optimizer, **cycle)
    expected = []
    for step in range(STEPS):
        if not cycle:
            optimizer.param_groups[0].update({key: value_at(v, step) for key, v in options.items()})
        param.grad = 0.01 * param + torch.tensor(noise[step])
        optimizer.step()
        if cycle:
            scheduler.step()
        expected.append(param.numpy().copy())
    tx, noise = getattr(ot.pytorch, name)(**options | (ours or {})), jnp.asarray(np.stack(noise))
    _, _, updates = scan(tx, jnp.asarray(start), lambda x, t: 0.01 * x + noise[t], STEPS)
    return np.cumsum(np.asarray(updates), 0), np.stack(expected) - start


def assert_same_path(*arguments, **options):
    np.testing.assert_allclose(*both_paths(*arguments, **options), rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", CLASSES)
def test_same_arguments_order_and_defaults(name):
    def described(function, without):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name not in without]

    switches = {"params", "foreach", "fused", "capturable", "differentiable"}
    ours = described(getattr(ot.pytorch, name), {"matrices", "layout", *switches})
    theirs = described(CLASSES[name], switches)
    if name == "rmsprop":  # whose `maximize` follows `capturable`, and so has another place here
        theirs[-1] = ("maximize", inspect.Parameter.KEYWORD_ONLY, False)
    assert ours == theirs


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("seed", range(6))
def test_constant_settings(name, seed):
    assert_same_path(name, draw_options(name, seed))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("seed", range(6, 10))
def test_every_setting_scheduled(name, seed):
    def scheduled(value):
        if isinstance(value, tuple):
            return tuple(map(scheduled, value))
        return ramp(value, 0.8 * value) if isinstance(value, float) else value

    assert_same_path(name, jax.tree.map(scheduled, draw_options(name, seed)))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("seed", range(10, 14))
def test_under_one_cycle(name, seed):
    options = draw_options(name, seed)
    cycle = {
        "max_lr": 0.02,
        "total_steps": STEPS,
        "pct_start": [0.3, 0.213][seed % 2],
        "anneal_strategy": ["cos", "linear"][seed // 2 % 2],
        "three_phase": seed % 3 == 0,
        "cycle_momentum": name != "adagrad",
    }
    if seed % 2:
        cycle |= {"base_momentum": 0.5, "max_momentum": 0.8, "div_factor": 5, "final_div_factor": 9}
    lr, momentum = ot.pytorch.one_cycle(**cycle)
    ours = {"lr": lr} | ({"betas": (momentum, options["betas"][1])} if "betas" in options else {})
    ours |= {"momentum": momentum} if "momentum" in options else {}
    assert_same_path(name, options, ours=ours, cycle=cycle)


def test_one_cycle_holds_its_last_value():
    cycle = ot.pytorch.one_cycle(1.0, 10)
    assert cycle.lr(9) == cycle.lr(1000) == pytest.approx(1 / 25 / 1e4)


@pytest.mark.parametrize(
    ("name", "options"), [("sgd", {"dampening": 0.3}), ("sgd", {"nesterov": True}), ("rmsprop", {})]
)
def test_a_momentum_that_passes_through_zero(name, options):
    first = 0.9 if options.get("nesterov") else 0.0

    def momentum(step):
        return jnp.where(step < 3, first, jnp.where(step % 7 == 0, 0.0, 0.9))

    if name == "rmsprop":  # PyTorch makes its buffer only if the first momentum is positive
        first = 0.5
    assert_same_path(name, options | {"lr": 0.01, "momentum": momentum})


@pytest.mark.parametrize("name", OPTIONS)
def test_complex_parameters(name):
    assert_same_path(name, draw_options(name, 0), dtype=np.complex128)


TORCH_LAYOUT = {"matrices": {"*": ot.Matrix((1,), (0,))}}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": ramp(0.02, 0.002), "momentum": ramp(0.8, 0.95), "adjust_lr_fn": "match_rms_adamw"},
        {"nesterov": False, "weight_decay": 0.0, "adjust_lr_fn": "original", "ns_steps": 3},
        {"ns_coefficients": (2.0, -1.5, 0.5), "eps": 30.0},
    ],
)
@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_within_pytorchs_bfloat16_error(options, shape):
    assert relative_error(*both_paths("muon", options, ours=TORCH_LAYOUT, shape=shape)) < 2e-2


@pytest.mark.parametrize(("outputs", "inputs"), [(4, 16), (16, 4)])
def test_muons_unclamped_factor_is_the_root_of_outputs_over_inputs(x64, outputs, inputs):
    g = normal(0, outputs, inputs, dtype=np.float64)
    tx = ot.pytorch.muon(1.0, 0.0, adjust_lr_fn="spectral_unclamped", **TORCH_LAYOUT)
    expected = -np.sqrt(outputs / inputs) * ref.newton_schulz(np.asarray(g))
    assert relative_error(first_update(tx, g, g), expected) < 1e-9


def test_muon_under_one_cycle():
    cycle = {"max_lr": 0.02, "total_steps": STEPS}
    ours = TORCH_LAYOUT | ot.pytorch.one_cycle(**cycle)._asdict()
    assert relative_error(*both_paths("muon", {}, ours=ours, cycle=cycle, shape=(48, 16))) < 2e-2


def test_muon_takes_every_matrix_and_nothing_else():
    tx, table = ot.pytorch.muon(), {"embedding": jnp.ones((9, 4))}
    assert ot.explain(tx, table).rows[0].routing == ot.Matrix((1,), (0,))
    with pytest.raises(ValueError, match=r"'bias'.*optax.partition"):
        tx.init(table | {"bias": jnp.ones(4)})


def test_a_plain_zero_momentum_keeps_no_buffer():
    for tx in (ot.pytorch.sgd(momentum=0), ot.pytorch.rmsprop(momentum=0.0)):
        assert optax.tree.get(tx.init(jnp.ones(2)), "trace") is None


@FULL
def test_the_library_never_imports_torch_or_a_framework():
    check = "import sys, optim_transforms; print({'torch', 'flax', 'equinox'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
