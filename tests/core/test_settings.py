"""Settings that must be refused by name."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optim_transforms as ot
from tests.catalog import BLOCKS, OPTIMIZERS, each, loss, model, tree_for
from tests.helpers import FULL, first_update

DECAYS = {"momentum", "decay", "b1", "b2", "alpha", "beta1", "beta2"}
OPTIONAL = {ot.adafactor: ("learning_rate", "clipping_threshold", "weight_decay_rate")}
SHOWN_AS = {"beta1": r"betas\[0\]", "beta2": r"betas\[1\]"}


@each(OPTIMIZERS, BLOCKS)
def test_bad_numbers_are_refused_when_built(row):
    for name in row.settings:
        bad = [np.nan, np.inf, "1e-3", jnp.ones(2) / 2, True, 0.5j]
        bad += (
            []
            if name in OPTIONAL.get(row.function, ()) or name in ("momentum", "max_kl")
            else [None]
        )
        if "users" in row.traits:
            # The setting may reach one of our blocks, which has its own name for it.
            shown = f"({name}|decay|rate)"
        else:
            shown = SHOWN_AS.get(name, name)
            bad += [] if name == "decay_offset" else [-0.1, jnp.array(-1.0)]
            # Schedule-free's b1 is a share, and at 1 the gradient is taken at the mean itself.
            is_share = (row.function, name) == (ot.schedule_free_adamw, "b1")
            bad += [1.5] if is_share else [1, 1.5] if name in DECAYS else []
        for value in bad:
            with pytest.raises(ValueError, match=f"^{shown} must be"):
                row.build(**{name: value})


@each()
def test_a_schedule_that_starts_negative_is_refused(row):
    with pytest.raises(ValueError, match="at step 0 must be"):
        row.at_rate(optax.constant_schedule(-0.1)).init(tree_for(row))


@pytest.mark.parametrize("optimizer", [ot.sgd, ot.rmsprop, ot.pytorch.sgd])
def test_nesterov_needs_momentum(optimizer):
    with pytest.raises(ValueError, match="nesterov=True needs momentum"):
        optimizer(0.1, nesterov=True)


@each(OPTIMIZERS, BLOCKS, taking="nesterov")
def test_a_switch_must_be_a_boolean(row):
    with pytest.raises(ValueError, match="nesterov must be True or False"):
        row.build(nesterov="False")


@pytest.mark.parametrize(
    ("build", "name", "choice"),
    [
        (lambda v: ot.nesterov(0.1, form=v), "form", "pytorch_note"),
        (lambda v: ot.muon(0.1, scaling=v), "scaling", "match_adamw"),
        (lambda v: ot.natural_gradient(0.1, model, v), "likelihood", "bernoulli"),
        (lambda v: ot.natural_gradient(0.1, model, "gaussian", solver=v), "solver", "sample_space"),
        (lambda v: ot.newton(0.1, loss, solver=v), "solver", "dense"),
        (lambda v: ot.pytorch.muon(adjust_lr_fn=v), "adjust_lr_fn", "match_rms_adamw"),
        (lambda v: ot.pytorch.one_cycle(0.1, 10, anneal_strategy=v), "anneal_strategy", "linear"),
    ],
)
def test_an_unknown_name_gets_the_choices(build, name, choice):
    with pytest.raises(ValueError, match=f"{name} must be one of.*'{choice}'.*got 'other'"):
        build("other")


@pytest.mark.parametrize("argument", ["dtype", "mu_dtype", "nu_dtype", "accumulator_dtype"])
def test_buffer_dtypes(argument):
    rows = [row for row in (OPTIMIZERS | BLOCKS).values() if row.takes(argument)]
    assert rows
    for row in rows:
        for value in (jnp.float16, jnp.int32, "half precision"):
            with pytest.raises(ValueError, match=f"^{argument} "):
                row.build(**{argument: value})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ot.make_optimizer(0.1, ot.scale_by_adam), r"blocks\[0\] must be a Gradient"),
        (lambda: ot.make_optimizer(0.1, ot.adam(0.1)).init({}), r"blocks\[0\] is a complete"),
        (lambda: ot.muon(0.1, fallback=ot.adam), "fallback must be a Gradient"),
        (lambda: ot.muon(0.1, coefficients=(3.4, -4.7, 2.0)), "coefficients must be rows"),
        (lambda: ot.muon(0.1, matrices={"w": (0, 1)}), "matrices must map"),
        (
            lambda: first_update(ot.muon(0.1, scaling=lambda *_: -1), *[jnp.ones((2, 3))] * 2),
            r"scaling\(2, 3\) must be",
        ),
        (lambda: ot.normuon(0.1, cautious="yes"), "cautious must be"),
        (lambda: ot.parallel(jnp.add), "at least one"),
        (lambda: ot.Matrix(0, 1), "inputs must be a tuple"),
        (lambda: ot.Matrix((0,), (1,), 0), "blocks must be"),
        (lambda: ot.polar_express(0), "steps must be"),
        (lambda: ot.langevin(0.1, 1.0, seed=0.5), "seed must be"),
        (lambda: ot.accumulate(ot.sgd(0.1), 0), "every must be"),
        (lambda: ot.accumulate(ot.sgd(0.1), 2.5), "every must be"),
        (lambda: ot.newton(0.1, loss, max_iterations=0), "max_iterations must be"),
        (lambda: ot.pytorch.adam(betas=0.9), "betas must be a pair"),
        (lambda: ot.pytorch.sgd(0.1, 0.9, 0.1, nesterov=True), "dampening=0"),
        (lambda: ot.pytorch.muon(ns_coefficients=(jnp.sin, 1, 1)), "ns_coefficients must be"),
    ],
)
def test_bad_structure(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@each()
def test_injected_half_precision_settings(standard_promotion, row):
    rate = next(iter(row.settings))
    tx = optax.inject_hyperparams(lambda rate_: row.at_rate(rate_))(0.1)
    with pytest.raises(ValueError, match=f"{rate}.*hyperparam_dtype"):
        tx.init(tree_for(row, dtype=jnp.float16))
    for name in DECAYS & row.settings.keys():
        with pytest.raises(ValueError, match="hyperparam_dtype"):
            row.build(**{name: jnp.bfloat16(0.5)})


def test_a_rate_may_be_bfloat16():
    for rate in (jnp.bfloat16(0.5), lambda step: jnp.bfloat16(0.5)):
        assert first_update(ot.sgd(rate), jnp.ones(1), jnp.ones(1)) == -0.5


def test_injected_float32_settings_serve_bfloat16_parameters(standard_promotion):
    tx = optax.inject_hyperparams(ot.adam, hyperparam_dtype=jnp.float32)(1.0)
    assert first_update(tx, jnp.zeros(1, jnp.bfloat16), jnp.ones(1, jnp.bfloat16)) == -1


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (ot.adamw, {"mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)}, "mask"),
        (ot.adam, {"mu_dtype": jnp.bfloat16}, "mu_dtype"),
        (ot.sgd, {"momentum": 0.9, "accumulator_dtype": jnp.bfloat16}, "accumulator_dtype"),
        (ot.newton, {"loss": lambda p, batch=None: jnp.sum(p)}, "loss"),
        (ot.natural_gradient, {"model": lambda p, x=None: p, "likelihood": "gaussian"}, "model"),
        (ot.pytorch.muon, {}, "ns_steps"),
    ],
)
def test_injected_structure(standard_promotion, function, arguments, name):
    params = jnp.ones((2, 2))
    with pytest.raises(ValueError, match=rf"static_args=\('{name}',\)"):
        optax.inject_hyperparams(function)(0.1, **arguments).init(params)
    tx = optax.inject_hyperparams(function, static_args=name)(0.1, **arguments)
    expected = first_update(function(0.1, **arguments), params, params)
    np.testing.assert_allclose(first_update(tx, params, params), expected, rtol=1e-2)


@FULL
@each()
def test_a_run_goes_on_from_its_checkpoint_with_schedules_and_a_mask(row):
    params = tree_for(row)
    changes = {name: optax.constant_schedule(value) for name, value in row.settings.items()}
    if row.takes("mask"):
        changes["mask"] = lambda params: jax.tree.map(lambda _: True, params)
    old = row.build()
    new = row.build(**changes)
    update = jax.jit(old.update)
    grads = jax.tree.map(jnp.cos, params)
    _, saved = update(params, old.init(params), params, batch=None)
    expected, _ = update(grads, saved, params, batch=None)

    restored = serialization.from_bytes(new.init(params), serialization.to_bytes(saved))
    actual, _ = jax.jit(new.update)(grads, restored, params, batch=None)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-7)
