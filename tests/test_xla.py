"""A test for each workaround. It fails if the workaround does not do its job.

It is skipped if the installed XLA does as well without it. Once that holds for the oldest JAX that
we support, the workaround can go. `pytest --full -rs tests/test_xla.py` lists those.
"""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from benchmarks.layouts import LAYOUTS, Model, compile_step
from optim_transforms import _xla
from optim_transforms._optimizers.muon import sharding
from tests import references as ref
from tests.helpers import FULL, grid, stepper

pytestmark = FULL

MUON = ot.muon(0.1, coefficients=ref.JORDAN[:1], matrices={"*": ot.Matrix((-2,), (-1,))})
MODEL = Model(layers=8, width=64, keys=64, hidden=256)


@pytest.fixture
def with_and_without(monkeypatch):
    """Measures with a workaround, and then with the plain code in its place."""

    def measure_twice(measure, name, plain):
        first = measure()
        monkeypatch.setattr(_xla, name, plain)
        jax.clear_caches()
        return first, measure()

    monkeypatch.setattr(sharding, "LEAST_ROUND_BYTES", 2**10)
    yield measure_twice
    jax.clear_caches()


def skip_if_needless(name, is_needless):
    if is_needless:
        pytest.skip(f"JAX {jax.__version__} does as well without _xla.{name}")


def temporaries_of_int8_adam():
    """As a share of the parameters' bytes."""
    tx = ot.adam(0.1, mu_dtype=jnp.int8, nu_dtype=jnp.int8)
    params = {"w": jax.ShapeDtypeStruct((512, 1000), "float32")}
    step = jax.jit(stepper(tx), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (4 * 512 * 1000)


def muon_step(layout):
    return compile_step(MUON, LAYOUTS[layout].params(MODEL, jax.devices("cpu"), AxisType.Auto))


def test_quantized_buffers_are_not_copied(with_and_without):
    def barrier(buffers, step):
        return jax.lax.optimization_barrier(buffers)

    ours, plain = with_and_without(temporaries_of_int8_adam, "fusion_barrier", barrier)
    print("PROBE", ours, plain)
    assert ours < 1.01 * plain
    skip_if_needless("fusion_barrier", plain <= ours)


def test_the_input_of_a_reduction_is_not_written_out(with_and_without):
    def one_by_one(pair, combine, axes):
        return tuple(jnp.max(x, axes) for x in pair)

    ours, plain = with_and_without(temporaries_of_int8_adam, "fused_reduce", one_by_one)
    print("PROBE", ours, plain)
    assert ours < 1.01 * plain
    skip_if_needless("fused_reduce", plain <= ours)


def test_each_round_waits_for_the_one_before(with_and_without):
    def temporaries():
        return muon_step("stacked layers, one device").temporary_bytes

    ours, plain = with_and_without(temporaries, "false_once_ready", lambda stack: None)
    print("PROBE", ours, plain)
    assert ours < 1.01 * plain
    skip_if_needless("false_once_ready", plain <= ours)


def test_an_accelerators_rounds_are_ordered_with_no_loop_and_no_collective(monkeypatch):
    # Only benchmarks.accelerators, which needs the H100's compiler, shows what that saves.
    monkeypatch.setattr(sharding, "LEAST_ROUND_BYTES", 2**10)
    by_layers = NamedSharding(grid(AxisType.Auto), P("x"))
    params = jax.device_put([jnp.ones((8, 32, 64))] * 3, by_layers)
    traced = jax.jit(MUON.update).trace(params, MUON.init(params))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("optimization_barrier") == 2
    assert not re.search(r"stablehlo.while.*tensor<i1>", text)


def test_shardings_do_not_cross_an_exchange(with_and_without):
    def traffic():
        step = muon_step("stacked, on two axes")
        return step.largest_gather, step.collectives

    ours, plain = with_and_without(traffic, "sharding_barrier", lambda array: array)
    print("PROBE", ours, plain)
    assert ours <= plain
    skip_if_needless("sharding_barrier", plain == ours)


def test_a_jitted_init_keeps_the_sharding_on_auto_axes(with_and_without):
    w = jax.device_put(jnp.ones((8, 4)), NamedSharding(grid(AxisType.Auto), P("x")))

    def is_sharded():
        mu = optax.tree.get(jax.jit(ot.first_moment(0.9).init)(w), "mu")
        return mu.sharding.is_equivalent_to(w.sharding, 2)

    ours, plain = with_and_without(is_sharded, "tied_to", lambda array, _: array)
    assert ours
    skip_if_needless("tied_to", plain)


def test_a_call_of_lapack_is_not_batched():
    def batch_axes(function):
        text = jax.jit(jax.vmap(function)).lower(jnp.ones((3, 4, 4))).as_text()
        return re.findall(r'lapack.*num_batch_dims = "(\d)"', text)

    def factor(x):
        return jnp.linalg.eigh(x)[1]

    assert batch_axes(lambda x: _xla.unbatched_on_cpu(factor, x)) == ["0"]
    skip_if_needless("unbatched_on_cpu", batch_axes(factor) == ["0"])
