"""`placed`, and `abstract_state`, which it is built on."""

import chex
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from tests import catalog
from tests.helpers import FULL, HOST, compilations, grid, random_like, rows_of, shapes, stepper

pytestmark = pytest.mark.usefixtures("standard_promotion")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SHAPES = shapes({"w": (64, 128), "u": (6, 128), "bias": (128,), "odd": (3,)})
# The trees of these tests have names that say nothing, so every leaf of rank 2 is taken.
MATRICES = {"[uw0-9]": ot.Matrix((0,), (1,))}
OPTIMIZERS = {
    "int8": ot.adamw(0.1, mu_dtype=jnp.int8, nu_dtype=jnp.int8),
    "muon": ot.guarded(
        ot.monitored(ot.normuon(0.1, matrices=MATRICES), per_leaf=True), max_norm=1.0, spikes=6
    ),
    "Optax": optax.adamw(0.1),
    "soap": ot.soap(0.1, matrices=MATRICES),
    "adafactor": ot.adafactor(0.1, min_dim_size_to_factor=4),
    "Optax's adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "Optax's muon": optax.contrib.muon(0.1),
    "wrappers": ot.accumulate(ot.averaged(ot.grouped(ot.adam(0.1), frozen="u"), 0.9), 2),
}


def each(*names):
    return pytest.mark.parametrize("inner", rows_of({n: OPTIMIZERS[n] for n in names}, *names[:3]))


def on(mesh, seed=0, **specs):
    shardings = {name: NamedSharding(mesh, specs.get(name, P())) for name in SHAPES}
    return jax.device_put(random_like(seed, SHAPES), shardings)


def line(kind):
    return jax.make_mesh((8,), ("x",), axis_types=(kind,))


def assert_placed_alike(actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (a.shape, a.sharding, b.sharding)


@FULL
@each(*OPTIMIZERS)
@pytest.mark.parametrize(
    ("kinds", "memory_kind"),
    [((kind,), memory) for kind in (AUTO, EXPLICIT) for memory in (None, HOST)]
    + [((EXPLICIT, AUTO), None)],
    ids=str,
)
def test_the_numbers_are_the_same_and_the_step_compiles_once(inner, kinds, memory_kind):
    params, grads = on(grid(*kinds)), on(grid(*kinds), 1)
    tx = ot.placed(inner, params, shard_over="x", memory_kind=memory_kind)
    first, step, plain = tx.init(params), jax.jit(stepper(tx)), jax.jit(stepper(inner))
    assert_placed_alike(ot.abstract_state(tx, params), first)
    with jax.set_mesh(grid(*kinds)):  # which Optax's adafactor needs
        theirs = plain(*plain(params, inner.init(params), grads), grads)
    ours = step(params, first, grads)
    with compilations() as events:
        ours = step(*ours, grads)
    assert not events
    assert_placed_alike(ours, (params, first))
    if inner is not OPTIMIZERS["soap"]:  # whose bases are not unique
        chex.assert_trees_all_close(*jax.device_get((ours, theirs)), atol=2e-5, rtol=1e-4)
    for array in jax.tree.leaves(first):
        is_buffer = array.size > 2 and array.shape not in [(2, 128), (3,)]
        if is_buffer and array.shape[0] % 4 == 0:
            assert (array.sharding.spec[0], array.sharding.memory_kind) == (
                "x",
                memory_kind or "device",
            )
        if not array.ndim or array.shape == (2, 128):
            assert (array.sharding.is_fully_replicated, array.sharding.memory_kind) == (
                True,
                "device",
            )


@pytest.mark.parametrize("inner", rows_of({n: OPTIMIZERS[n] for n in [*OPTIMIZERS][:3]}, "Optax"))
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_device_holds_an_eighth_of_the_state(inner, kind):
    whole = NamedSharding(line(kind), P())
    params = [jax.ShapeDtypeStruct((512, 512), jnp.float32, sharding=whole)] * 8

    def state_bytes(tx):
        step = jax.jit(stepper(tx)).lower(params, ot.abstract_state(tx, params), params)
        return step.compile().memory_analysis().output_size_in_bytes - 8 * 4 * 512**2

    share = state_bytes(ot.placed(inner, params, shard_over="x")) / state_bytes(inner)
    assert share == pytest.approx(1 / 8, rel=0.01)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_the_axis_that_is_split(kind):
    params = on(grid(kind), w=P("y"), u=P(None, "x"), bias=P("y"))
    tx = ot.placed(optax.adam(0.1), params, shard_over="x")
    init = tx.init if HOST == "device" else jax.jit(tx.init)  # older JAX would need set_mesh
    moved, state = jax.jit(stepper(tx))(params, init(params), params)
    assert_placed_alike(moved, params)
    assert_placed_alike(
        state[0].mu, on(grid(kind), w=P("y", "x"), u=P(None, "x"), bias=P(("y", "x")))
    )


@FULL
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_outside_jit_and_with_a_model_to_evaluate(kind):
    params = on(line(kind))
    inner = optax.chain(
        ot.momentum(0.9), optax.scale(-1), optax.scale_by_backtracking_linesearch(3)
    )
    tx = ot.placed(inner, params, shard_over="x", memory_kind=HOST)

    def step(tx, params, state):
        value, grad = jax.value_and_grad(catalog.loss)(params, None)
        options = {"value": value, "grad": grad, "value_fn": lambda p: catalog.loss(p, None)}
        return tx.update(grad, state, params, **options)

    with jax.set_mesh(line(kind)):
        expected = step(inner, params, inner.init(params))
        for function in (step, jax.jit(step, static_argnums=0)):
            actual = function(tx, params, state := tx.init(params))
            assert_placed_alike(actual, (params, state))
            chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-5)


@FULL
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_the_tools_read_and_write_a_split_and_offloaded_state(kind):
    def inner(dtype):
        return ot.averaged(ot.sgd(0.1, 0.9, nesterov=True, accumulator_dtype=dtype), 0.5)

    params = on(line(kind))
    wide, narrow = (
        ot.placed(inner(dtype), params, shard_over="x", memory_kind=HOST)
        for dtype in (None, jnp.int8)
    )
    moved, plain = jax.jit(stepper(inner(None)))(params, inner(None).init(params), params)
    for tx in (wide, narrow):
        state = ot.transfer_state(ot.transfer_state(plain, wide, moved), tx, moved)
        assert_placed_alike(state, tx.init(params))
        for read in (ot.actual_params, ot.averaged_params):
            assert_placed_alike(read(state, moved), params)
            for function in (read, jax.jit(read)):
                actual = function(state, moved)
                chex.assert_trees_all_close(
                    actual, read(plain, moved), atol=0.05 * (tx is narrow) + 1e-6
                )


@each("int8", "muon", "Optax", "soap", "adafactor", "wrappers")
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_abstract_state_is_what_init_gives(inner, kind):
    params = on(grid(kind), w=P("x", "y"), bias=P("y"))
    as_shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )
    state = jax.tree.map(
        # Optax leaves its counter on no device in particular.
        lambda x: x if x.committed else jax.device_put(x, NamedSharding(grid(kind), P())),
        inner.init(params),
    )
    assert_placed_alike(ot.abstract_state(inner, as_shapes), state)


def test_abstract_state_shards_the_history_of_lbfgs():
    params = on(line(AUTO), w=P("x"))
    pair = ot.abstract_state(tx := optax.lbfgs(), params), tx.init(params)
    assert_placed_alike(*(state[0].diff_params_memory for state in pair))


def test_shapes_on_an_abstract_mesh_need_set_mesh():
    tx, mesh = ot.adam(0.1), line(EXPLICIT)
    with jax.set_mesh(mesh):
        params = jax.eval_shape(lambda: jnp.zeros(8, out_sharding=P("x")))
        mu = optax.tree.get(ot.abstract_state(tx, params), "mu")
    assert mu.sharding == NamedSharding(mesh, P("x"))
    for tool in (ot.abstract_state, ot.placed):
        with pytest.raises(ValueError, match=r"abstract mesh.*jax.set_mesh"):
            tool(tx, params)


@FULL
def test_a_checkpoint_is_restored_on_another_mesh(tmp_path):
    inner, params = ot.guarded(ot.monitored(OPTIMIZERS["int8"], per_leaf=True)), on(line(AUTO))
    tx = ot.placed(inner, params, shard_over="x")
    state = jax.jit(stepper(tx))(params, tx.init(params), params)[1]
    params = on(grid(EXPLICIT), w=P("x"))
    tx = ot.placed(inner, params, shard_over="y", memory_kind=HOST)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", ot.abstract_state(tx, params))
    assert_placed_alike(restored, tx.init(params))
    chex.assert_trees_all_equal(*jax.device_get((restored, state)))
    assert_placed_alike(ot.transfer_state(state, tx, params), restored)


def test_bad_input():
    tx, params = ot.adam(0.1), on(line(AUTO))
    for call, message in [
        (lambda: ot.placed(tx, params, shard_over="data"), "shard_over must be one of None, 'x'"),
        (lambda: ot.placed(tx, SHAPES, shard_over="x"), "shard_over needs a mesh"),
        (lambda: ot.placed(tx, params, memory_kind="host"), "memory_kind must be"),
        (
            lambda: ot.placed(tx, on(grid(AUTO, EXPLICIT)), memory_kind="pinned_host"),
            "mixed|0.10.2",
        ),
        (lambda: ot.placed(tx, params).init(params["w"]), "Give placed the tree"),
        (lambda: jax.jit(lambda p: ot.placed(tx, p).init(p))(params), "outside jit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@FULL
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_wrapper_around_placed_has_its_buffers_placed_too(kind):
    params = on(line(kind))

    def around(tx):
        return ot.accumulate(ot.accumulate(ot.grouped(tx, frozen="u"), 1), 2)

    tx = around(ot.placed(ot.adam(0.1), params, shard_over="x"))
    first = tx.init(params)
    assert_placed_alike(first, ot.placed(around(ot.adam(0.1)), params, shard_over="x").init(params))
    assert_placed_alike(jax.jit(stepper(tx))(params, first, params), (params, first))


def test_one_placed_may_shard_and_another_offload():
    params, inner = on(line(AUTO)), ot.adam(0.1)
    twice = ot.placed(ot.placed(inner, params, shard_over="x"), params, memory_kind=HOST)
    once = ot.placed(inner, params, shard_over="x", memory_kind=HOST)
    assert_placed_alike(twice.init(params), once.init(params))
