"""A test for each workaround. One that fails says that its workaround can go."""

import re
import tomllib
from pathlib import Path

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


def temporaries(tx):
    params = {"w": jax.ShapeDtypeStruct((512, 1000), "float32")}
    step = jax.jit(stepper(tx), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def muon_step(layout):
    return compile_step(MUON, LAYOUTS[layout].params(MODEL, jax.devices("cpu"), AxisType.Auto))


def test_a_cpu_ignores_optimization_barrier(with_and_without):
    ours, plain = with_and_without(
        lambda: temporaries(ot.adam(0.1, mu_dtype=jnp.int8, nu_dtype=jnp.int8)),
        "fusion_barrier",
        lambda buffers, step: jax.lax.optimization_barrier(buffers),
    )
    # JAX 0.12 honours the barrier, so the loop can go with the support for older versions.
    assert ours < plain if jax.__version_info__ < (0, 11) else ours < 1.01 * plain


def test_a_single_reduction_writes_out_its_input(with_and_without):
    ours, plain = with_and_without(
        lambda: temporaries(ot.adam(0.1, mu_dtype=jnp.int8, nu_dtype=jnp.int8)),
        "fused_reduce",
        lambda pair, _, axes: tuple(jnp.max(x, axes) for x in pair),
    )
    assert ours < plain


def test_rounds_overlap_unless_each_waits_for_a_flag(with_and_without):
    ours, plain = with_and_without(
        lambda: muon_step("stacked layers, one device").temporary_bytes,
        "false_once_ready",
        lambda stack: None,
    )
    assert ours < plain


def test_an_accelerators_rounds_are_ordered_with_no_loop_and_no_collective(monkeypatch):
    # Only benchmarks.accelerators, which needs the H100's compiler, shows what that saves.
    monkeypatch.setattr(sharding, "LEAST_ROUND_BYTES", 2**10)
    params = jax.device_put([jnp.ones((8, 32, 64))] * 3, NamedSharding(grid(AxisType.Auto), P("x")))
    traced = jax.jit(MUON.update).trace(params, MUON.init(params))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("optimization_barrier") == 2
    assert not re.search(r"stablehlo.while.*tensor<i1>", text)


def test_shardings_cross_an_exchange_unless_they_meet_a_reduction(with_and_without):
    ours, plain = with_and_without(
        lambda: muon_step("stacked, on two axes"), "sharding_barrier", lambda array: array
    )
    assert (ours.largest_gather, ours.collectives) < (plain.largest_gather, plain.collectives)


def test_a_jitted_init_forgets_the_sharding_on_auto_axes(with_and_without):
    w = jax.device_put(jnp.ones((8, 4)), NamedSharding(grid(AxisType.Auto), P("x")))

    def is_sharded():
        mu = optax.tree.get(jax.jit(ot.first_moment(0.9).init)(w), "mu")
        return mu.sharding.is_equivalent_to(w.sharding, 2)

    assert with_and_without(is_sharded, "tied_to", lambda array, _: array) == (True, False)


def test_vmap_batches_a_call_of_lapack():
    def batches(function):
        text = jax.jit(jax.vmap(function)).lower(jnp.ones((3, 4, 4))).as_text()
        return re.findall(r'lapack.*num_batch_dims = "(\d)"', text)

    def factor(x):
        return jnp.linalg.eigh(x)[1]

    assert batches(factor) == ["1"]
    assert batches(lambda x: _xla.unbatched_on_cpu(factor, x)) == ["0"]


def test_each_version_that_is_tested_for_is_still_supported():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    oldest = tuple(map(int, project["dependencies"][0].removeprefix("jax>=").split(".")))
    source = Path(_xla.__file__).read_text(encoding="utf-8")
    fixes = re.findall(r"__version_info__ < \((.*?)\)", source)
    assert fixes
    assert all(oldest < tuple(map(int, fix.split(","))) for fix in fixes)
