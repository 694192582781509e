"""Muon's products in 16 bits. A CPU runs the code that an accelerator gets."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from benchmarks import matrix_work
from optim_transforms._optimizers.muon import matmuls, newton_schulz
from optim_transforms._optimizers.muon.polar_factor import Polar
from tests import references as ref
from tests.helpers import FULL, first_update, normal, relative_error
from tests.spectra import worst_error

# The coefficients, their function, and the bounds on the error in float16 and in bfloat16.
FORMS = {
    "default": (None, ref.polynomial(ref.JORDAN), 0.015, 0.025),
    "polar_express": (ot.polar_express(), ref.polynomial(ot.polar_express()), 0.04, 0.02),
    "eight rows": (ot.polar_express(8), ref.polynomial(ot.polar_express(8)), 0.04, 0.035),
    "one pole": (ot.zolotarev(1), ref.zolotarev(1), 0.035, 0.002),
    "two poles": (ot.zolotarev(2), ref.zolotarev(2), 0.002, 0.006),
}
HALVES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
SCALES = (1e-20, 1, 1e12)


def lift(**options):
    tx = ot.orthogonalize(**options)
    return jax.jit(lambda g: tx.update(g, tx.init(g))[0])


def products(tx, platform, g=None):
    """The operands' dtype and the precision of each product, whatever JAX's default is."""
    g = jnp.ones((40, 160)) if g is None else g
    with jax.default_matmul_precision("bfloat16" if platform == "cpu" else "highest"):
        lowered = jax.jit(tx.update).trace(g, tx.init(g), g).lower(lowering_platforms=(platform,))
    return {
        (re.search(r"x(b?f\d+|complex)", line)[1], [*re.findall(r"HIGH\w*", line), "DEFAULT"][0])
        for line in re.findall(r"stablehlo.dot_general.*", lowered.as_text())
    }


@HALVES
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "mirrored_from"), [((64, 64), 4096), ((160, 40), 4096), ((65, 65), 2), ((96, 384), 2)]
)
def test_the_result_is_close_to_float64(monkeypatch, dtype, form, shape, mirrored_from):
    monkeypatch.setattr(matmuls, "LEAST_MIRRORED_ROWS", mirrored_from)
    coefficients, function, *bounds = FORMS[form]
    rule = Polar(coefficients or tuple(ref.JORDAN), np.dtype(dtype), "gpu")
    error = worst_error(jax.jit(lambda g: rule(g[None])[0]), shape, function, SCALES)
    assert error < bounds[dtype == "bfloat16"]


@HALVES
@pytest.mark.parametrize("form", ["default", "one pole"])
def test_a_cpu_rounds_as_an_accelerator_does(dtype, form):
    coefficients, function, *bounds = FORMS[form]
    error = worst_error(lift(coefficients=coefficients, matmul_dtype=dtype), (33, 99), function)
    assert bounds[dtype == "bfloat16"] / 50 < error < bounds[dtype == "bfloat16"]


@HALVES
@pytest.mark.parametrize("shape", [(4, 8), (8, 8), (64, 8), (16, 16)])
def test_small_matrices_are_within_six_percent(dtype, shape):
    assert worst_error(lift(matmul_dtype=dtype), shape, ref.polynomial(ref.JORDAN)) < 0.06


@HALVES
def test_one_pass_is_the_product_of_the_rounded_operands(dtype):
    left, right, half = normal(0, 5, 7), normal(1, 7, 3), matmuls.Half(jnp.dtype(dtype))
    exact = [np.asarray(x, np.float64) for x in (left, right)]
    rounded = [x.astype(jnp.dtype(dtype)).astype(np.float64) for x in exact]
    assert relative_error(jax.jit(half.product)(left, right), rounded[0] @ rounded[1]) < 2e-7
    assert relative_error(jax.jit(half.split().product)(left, right), exact[0] @ exact[1]) < 1e-5


def test_a_tpu_multiplies_the_float16_values_in_float32():
    left, right = normal(0, 5, 7), normal(1, 7, 3)
    rounded = [np.asarray(x, np.float16).astype(np.float64) for x in (left, right)]
    product = jax.jit(matmuls.Half(jnp.float16, is_emulated=True).product)
    assert relative_error(product(left, right), rounded[0] @ rounded[1]) < 2e-7


@FULL
@HALVES
@pytest.mark.parametrize("form", ["default", "one pole"])
def test_zero_nan_and_the_derivative(dtype, form):
    g, weights = normal(0, 32, 64), 1e-8 * normal(1, 32, 64)

    def both(matmul_dtype):
        function = lift(coefficients=FORMS[form][0], matmul_dtype=matmul_dtype)
        return jax.jit(jax.value_and_grad(lambda g: jnp.vdot(weights, function(g))))

    in_half = both(dtype)
    assert relative_error(in_half(g)[1], both("float32")(g)[1]) < 0.2
    assert in_half(0 * g)[0] == 0
    assert np.isnan(in_half(g.at[0, 0].set(np.nan))[0])


FLOAT32, FLOAT16, BFLOAT16 = ("f32", "HIGHEST"), ("f16", "DEFAULT"), ("bf16", "DEFAULT")


@pytest.mark.parametrize(
    ("platform", "dtype", "expected"),
    [
        ("cpu", None, FLOAT32),
        ("cuda", None, FLOAT16),
        ("tpu", None, BFLOAT16),
        ("cuda", jnp.float32, FLOAT32),
        ("tpu", jnp.float32, FLOAT32),
        ("cpu", jnp.float16, FLOAT16),
        ("tpu", jnp.float16, ("f32", "HIGH")),
        ("cuda", jnp.bfloat16, BFLOAT16),
    ],
)
def test_each_platform_gets_its_format(platform, dtype, expected):
    assert products(ot.orthogonalize(matmul_dtype=dtype), platform) == {expected}
    if platform != "cpu":
        tx = ot.orthogonalize(coefficients=ot.zolotarev(), matmul_dtype=dtype)
        assert products(tx, platform) == {expected, FLOAT32}


@pytest.mark.parametrize("muon", [ot.muon, ot.adamuon, ot.normuon])
def test_the_family_takes_the_format(muon):
    assert products(muon(0.1, matmul_dtype=jnp.bfloat16), "cpu") == {BFLOAT16}


def test_pytorchs_muon_takes_the_defaults():
    assert products(ot.pytorch.muon(), "tpu") == {BFLOAT16}


@pytest.mark.parametrize(("dtype", "name"), [(np.float64, "f64"), (np.complex64, "complex")])
def test_float64_and_complex_keep_full_precision(x64, dtype, name):
    tx = ot.orthogonalize(matmul_dtype=jnp.bfloat16)
    assert products(tx, "tpu", jnp.ones((8, 32), dtype)) == {(name, "HIGHEST")}


@pytest.mark.parametrize(
    "table", [[(100.0, 0, 0), (0.01, 0, 0)], [(1e-6, 0, 0), (1e6, -1e17, 0)], [(1.0, 5000, -5000)]]
)
def test_a_table_that_leaves_float16s_range_gets_float32(table):
    assert products(ot.orthogonalize(coefficients=table), "cuda") == {FLOAT32}


def test_the_usual_tables_suit_float16_and_restart_where_they_must():
    assert newton_schulz.suits_float16(ot.polar_express(12))
    for table, runs in ((tuple(ref.JORDAN), [3, 2]), (ot.polar_express(), [2, 3])):
        assert list(map(len, newton_schulz._runs_in_float16(table))) == runs


def test_a_half_precision_leaf_gets_an_update_of_its_dtype():
    g = normal(0, 8, 16, dtype=jnp.bfloat16)
    update = first_update(ot.muon(1.0, matmul_dtype=jnp.float16), 0 * g, g)
    assert update.dtype == g.dtype
    assert relative_error(update, -0.8 * ref.newton_schulz(np.asarray(g, np.float64))) < 0.01


@pytest.mark.parametrize("dtype", [jnp.float64, jnp.int8, "half precision", jnp.ones(1)], ids=str)
def test_another_format_is_refused(dtype):
    with pytest.raises(ValueError, match="matmul_dtype must be None, float32, float16 or bfloat16"):
        ot.muon(0.1, matmul_dtype=dtype)


@FULL
@pytest.mark.parametrize(("platform", "cost", "share"), [("cuda", 2, 0.36), ("tpu", 1, 0.9)])
def test_the_matrix_work_is_a_share_of_optaxs(standard_promotion, platform, cost, share):
    with jax.default_matmul_precision(None):
        peer = matrix_work.of_step(optax.contrib.muon(0.1), platform)
    # Five rows of 4n²m + 2n³, for four square matrices and three with m = 3.5n.
    assert peer == cost * 5 * (4 * 6 + 3 * 16) * 4096**3
    for name in ("muon", "muon, zolotarev(1)"):
        assert matrix_work.of_step(matrix_work.OPTIMIZERS[name], platform) <= share * peer


def test_identical_rows_in_bfloat16():
    function = lift(matmul_dtype=jnp.bfloat16)
    for g in (np.tile(normal(seed, 48), (48, 1)) for seed in range(40)):
        assert relative_error(function(g), ref.newton_schulz(np.float64(g))) < 0.04
