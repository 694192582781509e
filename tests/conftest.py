"""The settings that all tests run under, and the fixtures that they share."""

import gc
import importlib.util
import os

# Each worker has one core, on which the idle threads of NumPy and PyTorch would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The workers share a GPU, of which each would take three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from tests import selection, simulation
from tests.helpers import SIMULATED

CHEAP_CODE = "jax_disable_most_optimizations"
CACHED_FROM_SECONDS = "jax_persistent_cache_min_compile_time_secs"

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Only the tests that are marked `accelerator` leave the CPU.
jax.config.update("jax_default_device", "cpu")
if SIMULATED:
    simulation.install(SIMULATED)
elif jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
    jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")

# The tests spend their time compiling. XLA's cheapest code generation more than halves it.
if not os.environ.get("FULL_COMPILE"):
    jax.config.update(CHEAP_CODE, True)
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
# Each full collection walks everything that JAX has cached.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow cases too")
    parser.addoption("--remaining", action="store_true", help="run only what --full adds")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Only one process can open a TPU."""
    return 0 if importlib.util.find_spec("libtpu") else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    quick = selection.quick_cases(items)
    kept = set(items) - quick if config.getoption("--remaining") else quick
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a case that runs only under --full")
    config.addinivalue_line("markers", "accelerator: a test that runs on JAX's default device")
    # Many tests compile the same program, and a second run compiles only what has changed.
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("programs")))


def pytest_collection_finish():
    # What the imports made stays to the end, so no collection need walk it.
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def forget_programs():
    """JAX keeps an MLIR context for each program, and each live one slows every later lowering."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """A marked test gets the default device, with the compiler that users get there."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # for the programs that a test starts
    if not request.node.get_closest_marker("accelerator"):
        yield
        return
    was_cheap = jax.config.read(CHEAP_CODE)
    if jax.default_backend() != "cpu":
        jax.config.update(CHEAP_CODE, False)
    with jax.default_device(jax.devices()[0]):
        yield
    jax.config.update(CHEAP_CODE, was_cheap)


@pytest.fixture(autouse=True)
def meshes(monkeypatch):
    """A mesh takes the eight CPU devices, and ends the caching of programs.

    On a CPU, JAX 0.10 can deadlock in the collectives of a program that comes from the cache.
    """
    make_mesh = jax.make_mesh

    def on_cpus(*arguments, devices=None, **keywords):
        jax.config.update(CACHED_FROM_SECONDS, float("inf"))
        if devices is None:
            devices = jax.devices("cpu")
        return make_mesh(*arguments, devices=devices, **keywords)

    jax.config.update(CACHED_FROM_SECONDS, 0)
    monkeypatch.setattr(jax, "make_mesh", on_cpus)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def standard_promotion():
    """For tests that run other libraries' code, which strict promotion refuses."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
