"""Each formula against its float64 loop, step by step."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import optim_transforms as ot
from tests import references as ref
from tests import user_optimizers as users
from tests.helpers import apply, normal, ramp, scan, take, wavy_gradient

STEPS = 200
RATE, MOMENTUM, B2, SMALL = ramp(0.02, 0.002), ramp(0.5, 0.95), ramp(0.9, 0.999), ramp(1e-2, 1e-4)


def same(ours, reference, **settings):
    return (lambda rate: ours(rate, **settings)), reference, settings


def adam_from(*before, after=(), denominator=()):
    """Adam as a user composes it, with more blocks before, inside and after the quotient."""
    numerator = optax.chain(ot.first_moment(0.9), ot.bias_correction(0.9), *before)
    below = optax.chain(ot.second_moment(0.999), ot.bias_correction(0.999), *denominator)
    return lambda rate: ot.make_optimizer(rate, ot.divide_by_root(numerator, below), *after)


CASES = {
    "sgd": same(ot.sgd, ref.sgd),
    "sgd momentum": same(ot.sgd, ref.sgd, momentum=MOMENTUM),
    "sgd nesterov": same(ot.sgd, ref.sgd, momentum=MOMENTUM, nesterov=True),
    "momentum block": (
        lambda rate: ot.make_optimizer(rate, ot.momentum(0.9, nesterov=True, dampening=SMALL)),
        ref.sgd,
        {"momentum": 0.9, "nesterov": True, "dampening": SMALL},
    ),
    "sign_sgd": same(ot.sign_sgd, ref.sign_sgd),
    "heavy_ball": same(ot.heavy_ball, ref.heavy_ball, momentum=MOMENTUM),
    "leapfrog": same(ot.leapfrog, ref.leapfrog, friction=ramp(3.0, 1.0)),
    "adagrad": same(ot.adagrad, ref.adagrad, eps=SMALL),
    "adagrad textbook": (lambda rate: ot.adagrad(rate, 0.0), ref.adagrad, {"initial": 0.0}),
    "rmsprop": same(ot.rmsprop, ref.rmsprop),
    "rmsprop outside": same(ot.rmsprop, ref.rmsprop, eps=SMALL, eps_in_sqrt=False, decay=B2),
    "rmsprop everything": same(
        ot.rmsprop,
        ref.rmsprop,
        decay=B2,
        initial_scale=0.5,
        centered=True,
        momentum=MOMENTUM,
        nesterov=True,
        bias_correction=True,
    ),
    "adam": same(ot.adam, ref.adam),
    "adam short memory": same(ot.adam, ref.adam, b1=0.0, b2=0.4, eps=0.1),
    "adam scheduled": same(ot.adam, ref.adam, b1=ramp(0.2, 0.9), b2=B2, eps=SMALL, eps_root=SMALL),
    "adamw": same(ot.adamw, ref.adam, weight_decay=ramp(0.1, 0.5)),
    "nadam": (ot.nadam, ref.adam, {"nesterov": True}),
    "nadam scheduled": same(ot.adam, ref.adam, b1=MOMENTUM, nesterov=True),
    "amsgrad": (adam_from(denominator=[ot.running_max()]), ref.adam, {"amsgrad": True}),
    "decay inside the quotient": (
        adam_from(ot.add_decayed_weights(0.1)),
        ref.adam,
        {"weight_decay": 0.1, "decay_inside": True},
    ),
    "cautious decay": (
        adam_from(after=[ot.add_decayed_weights(0.5, cautious=True)]),
        ref.adam,
        {"weight_decay": 0.5, "cautious": True},
    ),
    "decoupled decay": (
        lambda rate: optax.chain(ot.adam(rate), ot.decoupled_weight_decay(SMALL)),
        ref.adam,
        {"independent_decay": SMALL},
    ),
    "muon": same(ot.muon, ref.muon, momentum=MOMENTUM, weight_decay=0.1),
    "muon plain momentum": same(ot.muon, ref.muon, nesterov=False),
    "muon width": (lambda rate: ot.muon(rate, scaling="width"), ref.muon, {"width": True}),
    "muon polar express": (
        lambda rate: ot.muon(rate, coefficients=ot.polar_express()),
        ref.muon,
        {"table": ot.polar_express()},
    ),
    "muon zolotarev": (
        lambda rate: ot.muon(rate, coefficients=ot.zolotarev()),
        ref.muon,
        {"table": ref.zolotarev(2)},
    ),
    "muon cautious, own scaling": (
        lambda rate: ot.muon(
            rate, scaling=lambda i, o: (o / i) ** 0.5, weight_decay=0.5, cautious=True
        ),
        ref.muon,
        {"width": True, "weight_decay": 0.5, "cautious": True},
    ),
    "adamuon width": (lambda rate: ot.adamuon(rate, scaling="width"), ref.adamuon, {"width": True}),
    "normuon width": (lambda rate: ot.normuon(rate, scaling="width"), ref.normuon, {"width": True}),
    "adamuon cautious": same(ot.adamuon, ref.adamuon, weight_decay=0.5, cautious=True),
    "normuon cautious": same(ot.normuon, ref.normuon, weight_decay=0.5, cautious=True),
    "adamuon": same(ot.adamuon, ref.adamuon, weight_decay=0.1),
    "adamuon unsigned": same(ot.adamuon, ref.adamuon, sign=False, momentum=MOMENTUM, eps=SMALL),
    "normuon": same(ot.normuon, ref.normuon, b2=B2, weight_decay=0.1),
    "cautious adamw": same(users.cautious_adamw, ref.cautious_adamw, weight_decay=SMALL),
    "shampoo": same(users.one_sided_shampoo, ref.one_sided_shampoo, b2=B2, eps=SMALL, every=3),
    "row muon": same(users.row_muon, ref.row_muon, momentum=MOMENTUM, shrink=SMALL),
}


def gradients(shape, dtype=np.float64):
    """Noise for each step. It keeps a run from settling, where rounding would decide a sign."""
    rng = np.random.default_rng(1)
    noise = rng.standard_normal((STEPS, *shape))
    return noise + 1j * rng.standard_normal(noise.shape) if dtype == np.complex128 else noise


def expected_path(name, start, noise, rate):
    _, reference, settings = CASES[name]
    draws = iter(noise)
    return take(
        reference(start, lambda x: 0.1 * wavy_gradient(x) + next(draws), rate, **settings), STEPS
    )


def actual_path(name, start, noise, rate):
    def grad(x, t):
        return 0.1 * wavy_gradient(x, jnp) + jnp.asarray(noise)[t]

    _, _, updates = scan(CASES[name][0](rate), jnp.asarray(start), grad, STEPS)
    return start + np.cumsum(np.asarray(updates), axis=0)


@pytest.mark.usefixtures("x64")
class TestFormulas(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    @parameterized.parameters(*CASES)
    def test_follows_its_float64_loop(self, name):
        x, noise = np.asarray(normal(0, 3, 5, dtype=np.float64)), gradients((3, 5))
        expected, tx = expected_path(name, x, noise, RATE), CASES[name][0](RATE)
        update, state = self.variant(tx.update), tx.init(x)
        # The other variants dispatch every operation from Python, and repeat the same arithmetic.
        for t in range(STEPS if self.variant.type == chex.ChexVariantType.WITH_JIT else 10):
            updates, state = update(0.1 * wavy_gradient(x) + noise[t], state, x)
            x = x + np.asarray(updates)
            np.testing.assert_allclose(x, expected[t], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["muon", "muon width", "adamuon", "normuon", "normuon width"])
@pytest.mark.parametrize("shape", [(9, 4), (4, 4)])
def test_muon_on_other_shapes(x64, name, shape):
    arguments = name, np.asarray(normal(0, *shape, dtype=np.float64)), gradients(shape), 0.01
    np.testing.assert_allclose(
        actual_path(*arguments), expected_path(*arguments), atol=1e-9, rtol=0
    )


@pytest.mark.parametrize(
    "name",
    [
        *("sgd nesterov", "adagrad", "rmsprop everything", "adamw", "nadam", "muon", "normuon"),
        *("cautious adamw", "shampoo", "row muon"),
    ],
)
def test_complex_leaves(x64, name):
    noise = gradients((3, 5), np.complex128)
    arguments = name, 0.3 * noise[-1], noise, RATE
    np.testing.assert_allclose(
        actual_path(*arguments), expected_path(*arguments), atol=1e-9, rtol=0
    )


def test_adam_with_l2_is_adam_on_the_penalized_loss(x64):
    x = normal(0, 5, dtype=np.float64)
    tx = ot.make_optimizer(0.01, ot.add_decayed_weights(0.3), ot.scale_by_adam())
    actual, _, _ = scan(tx, x, lambda x, t: wavy_gradient(x, jnp), STEPS)
    expected = take(ref.adam(np.asarray(x), lambda x: wavy_gradient(x) + 0.3 * x, 0.01), STEPS)
    np.testing.assert_allclose(actual, expected[-1], rtol=0, atol=1e-9)


def test_muon_sends_other_leaves_to_adam_or_to_the_fallback(x64):
    params = {"kernel": normal(0, 3, 5, dtype=np.float64), "bias": normal(1, 5, dtype=np.float64)}
    start = np.asarray(params["bias"])
    for fallback, loop in [
        (None, ref.adam(start, np.sin, RATE, b2=0.95)),
        (ot.sgd(0.3), ref.sgd(start, np.sin, 0.3)),
    ]:
        tx = ot.muon(RATE, weight_decay=0.5, fallback=fallback)
        actual, _, _ = scan(tx, params, lambda p, t: jax.tree.map(jnp.sin, p), 20)
        np.testing.assert_allclose(actual["bias"], take(loop, 20)[-1], rtol=0, atol=1e-9)


def test_state_reports_the_count_and_the_last_rate():
    tx, x = ot.adam(lambda step: 0.5**step), jnp.ones(2)
    state = tx.init(x)
    for _ in range(3):
        updates, state = tx.update(x, state)
        x = apply(x, updates)
    assert (state.count, state.last_rate) == (3, 0.25)
