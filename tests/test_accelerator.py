"""The numerics in float32 on JAX's default device, with the formats that users get there.

All other tests run on CPU devices. Without an accelerator, these run only under `--full`.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import optim_transforms as ot
from tests import references as ref
from tests.helpers import SIMULATED, apply, normal, platform, relative_error, take
from tests.optimizers import test_formulas
from tests.optimizers.muon.test_matmul_dtype import FORMS, SCALES
from tests.optimizers.test_formulas import RATE, same
from tests.spectra import worst_error

pytestmark = pytest.mark.accelerator
every_variant = chex.variants(
    with_jit=True, without_jit=True, with_device=True, without_device=True
)

STEPS = 12
CASES = test_formulas.CASES | {
    "lion": same(ot.lion, ref.lion, weight_decay=0.1),
    "lamb": same(ot.lamb, ref.lamb),
    "adafactor": (lambda rate: ot.adafactor(rate, min_dim_size_to_factor=8), ref.adafactor, {}),
    "soap": same(ot.soap, ref.soap, every=5, max_side=32),
}
# This is a user's rule, whose products have JAX's default precision.
del CASES["shampoo"]
# A product in TensorFloat-32 or bfloat16 is off by more than this.
FLOAT32_ERROR = 1e-4
# The error of the Muon family's path, where the products are float32, float16 and bfloat16.
MUON_ERROR = {"cpu": FLOAT32_ERROR, "gpu": 0.02, "tpu": 0.03}


class TestNumerics(chex.TestCase):
    def test_arrays_are_on_the_default_backend(self):
        assert normal(0, 2).devices() == {jax.devices()[0]}

    @every_variant
    @parameterized.parameters(*CASES)
    def test_follows_its_float64_loop(self, name):
        build, reference, settings = CASES[name]
        start = 0.1 * normal(0, 32, 96)
        gradients = np.asarray(normal(1, STEPS, 32, 96))
        tx = build(RATE)
        update = self.variant(tx.update)
        x, state = start, tx.init(start)
        for gradient in gradients:
            updates, state = update(gradient, state, x)
            x = apply(x, updates)

        start, stream = np.float64(start), iter(np.float64(gradients))
        expected = take(reference(start, lambda _: next(stream), RATE, **settings), STEPS)[-1]
        bound = MUON_ERROR[platform()] if "muon" in name else FLOAT32_ERROR
        assert relative_error(np.float64(x) - start, expected - start) < bound

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(form=list(FORMS), shape=[(64, 64), (160, 40)])
    def test_orthogonalizes_in_the_default_format(self, form, shape):
        coefficients, function, in_float16, in_bfloat16 = FORMS[form]
        tx = ot.orthogonalize(coefficients=coefficients)
        lift = self.variant(lambda g: tx.update(g, tx.init(g))[0])
        bound = {"cpu": 1e-3, "gpu": in_float16, "tpu": in_bfloat16}[platform()]
        assert worst_error(lift, shape, function, SCALES) < bound

    @every_variant
    def test_muon_is_in_16_bits_on_an_accelerator_unless_float32_is_asked_for(self):
        g = normal(0, 32, 96)

        def error(tx):
            update, _ = self.variant(tx.update)(g, tx.init(g))
            return relative_error(update, ref.newton_schulz(np.float64(g)))

        assert error(ot.orthogonalize(matmul_dtype=jnp.float32)) < FLOAT32_ERROR
        assert (error(ot.orthogonalize()) < FLOAT32_ERROR) == (platform() == "cpu")

    @every_variant
    @parameterized.parameters(1e-25, 1.0, 1e25)
    def test_the_guard_clips_at_any_scale_and_skips_a_nan(self, scale):
        g = normal(0, 32, 96)
        tx = ot.guarded(ot.sgd(1.0, 0.9), max_norm=scale)
        update = self.variant(tx.update)
        clipped, state = update(scale * g, tx.init(g), g)
        assert relative_error(clipped, -scale * np.float64(g) / np.linalg.norm(g)) < FLOAT32_ERROR
        zeros, after = update(g.at[0, 0].set(np.nan), state, g)
        np.testing.assert_array_equal(zeros, 0)
        chex.assert_trees_all_equal(after.inner_state, state.inner_state)

    @every_variant
    @parameterized.product(dtype=["bfloat16", "float16"], of_buffers=[None, "bfloat16", "int8"])
    def test_steps_below_a_half_precision_spacing_add_up(self, dtype, of_buffers):
        ones = jnp.ones((64, 128), dtype)
        tx = ot.adam(1e-4, mu_dtype=of_buffers, nu_dtype=of_buffers)
        update = self.variant(tx.update)
        x, state = ones, tx.init(ones)
        for _ in range(50):
            updates, state = update(ones, state, x)
            x = apply(x, updates)
        assert 1 - np.mean(np.float64(x)) == pytest.approx(50e-4, rel=0.05)

    @chex.variants(with_jit=True, without_jit=True)
    def test_a_newton_step_solves_a_linear_fit(self):
        a, b = normal(0, 64, 8), normal(1, 64)

        def loss(x, _):
            return jnp.sum((jnp.matmul(a, x, precision="highest") - b) ** 2) / 2

        tx, x = ot.newton(1.0, loss), jnp.zeros(8)
        step, _ = self.variant(tx.update)(jax.grad(loss)(x, None), tx.init(x), x, batch=None)
        expected = np.linalg.lstsq(np.float64(a), np.float64(b))[0]
        assert relative_error(step, expected) < FLOAT32_ERROR


@pytest.mark.skipif(not SIMULATED, reason="it checks the simulation")
def test_the_simulation_rounds_a_product_that_states_no_precision():
    x = normal(0, 32, 32)
    assert relative_error(x @ x, np.float64(x) @ np.float64(x)) > FLOAT32_ERROR
