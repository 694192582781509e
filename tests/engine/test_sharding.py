"""Many devices, simulated on the CPU."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from benchmarks.runners import count_collectives
from tests.catalog import OPTIMIZERS, WRAPPERS, each
from tests.helpers import (
    FULL,
    apply,
    by_names,
    compilations,
    constant,
    first_update,
    grid,
    normal,
    random_like,
)

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
LAYOUTS = {"replicated": P(), "rows": P(("x", "y")), "two axes": P("x", "y")}
MUONS = [ot.muon, ot.adamuon, ot.normuon]


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def collectives(compiled):
    return count_collectives(compiled.as_text())


def assert_sharded_alike(tree, reference):
    for actual, expected in zip(*map(jax.tree.leaves, (tree, reference)), strict=True):
        assert actual.sharding.is_equivalent_to(expected.sharding, actual.ndim)


_ON_ONE_DEVICE = {}


def once(key, compute):
    """Tests that differ only in their mesh share the result on one device."""
    if key not in _ON_ONE_DEVICE:
        _ON_ONE_DEVICE[key] = jax.device_get(compute())
    return _ON_ONE_DEVICE[key]


def assert_as_on_one_device(key, tx, params, sharded, tolerance=1e-4):
    update = jax.jit(tx.update).lower(sharded, state := tx.init(sharded), sharded).compile()
    updates, new_state = update(sharded, state, sharded)
    assert_sharded_alike((updates, new_state), (sharded, state))
    expected = once(key, lambda: first_update(tx, params, params))
    chex.assert_trees_all_close(*jax.device_get((updates, expected)), atol=tolerance)
    return collectives(update)


@each(OPTIMIZERS, WRAPPERS)
@KINDS
def test_every_optimizer_keeps_the_sharding_and_compiles_once(row, kind):
    params, specs = (
        {"w": normal(0, 8, 4), "u": normal(1, 4, 8)},
        {"w": P("x", "y"), "u": P(None, "x")},
    )
    if "matrices" not in row.traits:
        params, specs = params | {"v": normal(2, 8, dtype=row.narrowest)}, specs | {"v": P("y")}
    tx, mesh = by_names(row.build) if row.takes("matrices") else row.build(), grid(kind)
    sharded = place(params, mesh, specs)

    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, batch=None)
        return apply(params, updates), state, updates

    for init in (tx.init, jax.jit(tx.init)):
        state = init(sharded)
        for path, buffer in jax.tree.leaves_with_path(state):
            like = sharded.get(getattr(path[-1], "key", None))
            if like is not None and buffer.shape == like.shape:
                assert_sharded_alike(buffer, like)
        moved, later, updates = step(sharded, state, sharded)
        assert_sharded_alike((moved, later, updates), (sharded, state, sharded))
        with compilations() as compiled:
            step(moved, later, sharded)
        assert not compiled
    expected = once(id(row), lambda: first_update(tx, params, params))
    chex.assert_trees_all_close(*jax.device_get((updates["w"], expected["w"])), atol=1e-4)
    if "global" not in row.traits:
        assert collectives(step.lower(sharded, state, sharded).compile()) == 0


def test_parameters_committed_to_one_device_compile_once():
    params, tx = jax.device_put(jnp.ones(3), jax.devices("cpu")[1]), ot.adam(0.1)
    update = jax.jit(tx.update)
    _, state = update(params, tx.init(params))
    with compilations() as compiled:
        update(params, state)
    assert not compiled


@FULL
@KINDS
@pytest.mark.parametrize("spec", LAYOUTS.values(), ids=LAYOUTS)
def test_32_matrices_of_four_shapes_take_at_most_24_collectives(kind, spec):
    params = random_like(0, [jnp.zeros(s) for s in [(16, 48), (16, 16), (16, 64), (64, 16)] * 8])
    sharded = place(params, grid(kind), spec)
    assert assert_as_on_one_device("32 matrices", by_names(ot.muon, 0.1), params, sharded) <= 24


@KINDS
def test_each_device_does_an_eighth_of_the_products(kind):
    params, tx = place([jnp.ones((16, 16))] * 24, grid(kind), P()), by_names(ot.muon, 0.1)
    lowered = jax.jit(tx.update).trace(params, tx.init(params)).lower(lowering_platforms=("tpu",))
    assert set(re.findall(r"dot_general.*-> tensor<(\w+)>", lowered.as_text())) == {"3x16x16xf32"}


@FULL
@pytest.mark.parametrize("muon", MUONS)
@pytest.mark.parametrize(
    "kinds", [(AxisType.Auto,), (AxisType.Explicit,), (AxisType.Explicit, AxisType.Auto)], ids=str
)
def test_stacks_blocks_and_counts_that_do_not_divide(muon, kinds):
    shapes = {
        "stack": (11, 8, 16),
        "layers": (4, 8, 4),
        "heads": (8, 2, 4),
        "fused": (8, 24),
        "lone": (4, 12),
    }
    specs = {
        "stack": P(None, "x", "y"),
        "layers": P("x"),
        "heads": P("y", None, "x"),
        "fused": P("y", "x"),
        "lone": P("x"),
    }
    matrices = {
        "heads": ot.Matrix((0,), (1, 2)),
        "fused": ot.Matrix((0,), (1,), blocks=3),
        "*": ot.Matrix((-2,), (-1,)),
    }
    params = random_like(0, {name: jnp.zeros(shape) for name, shape in shapes.items()})
    assert_as_on_one_device(
        muon, muon(0.1, matrices=matrices), params, place(params, grid(*kinds), specs)
    )


@FULL
@KINDS
def test_a_whole_training_step_under_set_mesh_and_outside_jit(kind):
    params, x, tx = (
        {"w": normal(0, 8, 16), "u": normal(1, 8, 16)},
        normal(2, 4, 8),
        by_names(ot.muon, 0.1),
    )

    def update(params, state):
        grads = jax.grad(lambda p: jnp.sum(jnp.sin(x @ p["w"]) * (x @ p["u"])))(params)
        return tx.update(grads, state, params)[0]

    expected, mesh = jax.device_get(update(params, tx.init(params))), grid(kind)
    sharded = place(params, mesh, P(None, "x"))
    chex.assert_trees_all_close(
        jax.device_get(tx.update(sharded, tx.init(sharded))[0]),
        jax.device_get(first_update(tx, params, params)),
        atol=1e-4,
    )
    with jax.set_mesh(mesh):
        x = place(x, mesh, P())
        updates = jax.jit(update)(sharded, tx.init(sharded))
    assert_sharded_alike(updates, sharded)
    chex.assert_trees_all_close(jax.device_get(updates), expected, atol=1e-4)


@FULL
@KINDS
@pytest.mark.parametrize("solver", ["dense", "cg", "sample_space"])
def test_each_solver_on_a_mesh(kind, solver):
    tx = ot.natural_gradient(1.0, lambda w, x: x @ w, "categorical", damping=0.1, solver=solver)
    w, x, mesh = normal(0, 4, 6), normal(1, 8, 4), grid(kind)
    expected, _ = jax.jit(tx.update)(w, tx.init(w), w, batch=x)
    w, x = place(w, mesh, P(None, "y")), place(x, mesh, P("x"))
    with jax.set_mesh(mesh):
        updates, _ = jax.jit(tx.update)(w, tx.init(w), w, batch=x)
    assert_sharded_alike(updates, w)
    np.testing.assert_allclose(updates, expected, atol=1e-3)


@FULL
@pytest.mark.parametrize(
    "name", ["muon", "normuon", "adamw-bfloat16", "langevin", "newton", "accumulate"]
)
@pytest.mark.parametrize("mode", ["shard_map", "one axis of two", "pmap"])
def test_inside_a_users_own_parallel_map(name, mode):
    row = (OPTIMIZERS | WRAPPERS)[name]
    tx = by_names(row.build) if row.takes("matrices") else row.build()
    params = {"w": normal(0, 4, 6), "u": normal(1, 4, 6), "b": normal(2, 6)}
    grads = random_like(3, jax.tree.map(lambda p: jnp.stack([p] * 4), params))

    def two_steps(mean, params):
        _, state = tx.update(mean, tx.init(params), params, batch=None)
        return tx.update(mean, state, params, batch=None)[0]

    def local(grads, params):
        return two_steps(jax.lax.pmean(grads, "x"), params)

    if mode == "pmap":
        mapped = jax.pmap(local, "x", in_axes=(0, None), devices=jax.devices("cpu")[:4])
        actual = jax.tree.map(lambda u: np.asarray(u)[3], mapped(grads, params))
    else:
        mapped = jax.shard_map(
            lambda grads, params: local(jax.tree.map(lambda g: g[0], grads), params),
            mesh=grid(AxisType.Auto),
            in_specs=(P("x"), P()),
            out_specs=P(),
            axis_names={"x", "y"} if mode == "shard_map" else {"x"},
        )
        actual = jax.device_get(jax.jit(mapped)(grads, params))
    mean = jax.tree.map(lambda g: np.mean(np.asarray(g), 0), grads)
    expected = once(name, lambda: jax.jit(two_steps)(mean, params))
    chex.assert_trees_all_close(actual, jax.device_get(expected), atol=1e-3)


@KINDS
def test_a_transferred_state_takes_the_parameters_sharding(kind):
    params, tx = {"w": normal(0, 8, 4, dtype=jnp.bfloat16)}, ot.compensated(ot.normuon(0.1))
    sharded = place(params, grid(kind), P("x"))
    state = ot.transfer_state(tx.init(params), tx, sharded)
    assert_sharded_alike(state, tx.init(sharded))


@pytest.mark.parametrize("name", ["adamw", "muon", "accumulate", "leafwise-adadelta"])
def test_an_unreduced_gradient_is_summed(name):
    tx, mesh = (OPTIMIZERS | WRAPPERS)[name].build(), grid(AxisType.Explicit)
    w, x, y = normal(0, 4, 6), normal(1, 8, 4), normal(2, 8, 6)

    @functools.partial(jax.jit, static_argnums=3)
    def two_steps(w, x, y, spec):
        g = jnp.einsum("bi,bo->io", x, y, out_sharding=spec)
        return tx.update(g, tx.update(g, tx.init(w), w)[1], w)[0]

    expected = two_steps(w, x, y, None)
    with jax.set_mesh(mesh):
        w, x, y = place((w, x, y), mesh, (P(None, "y"), P("x"), P("x", "y")))
        updates = two_steps(w, x, y, P(None, "y", unreduced={"x"}))
    assert_sharded_alike(updates, w)
    np.testing.assert_allclose(updates, expected, atol=1e-4)


def test_a_transfer_keeps_the_out_shardings_of_a_jitted_init():
    mesh, adam = grid(AxisType.Auto), ot.adam(0.1)
    params = place(jnp.ones(8), mesh, P())
    shapes = jax.eval_shape(adam.init, params)
    split = jax.tree.map(lambda x: NamedSharding(mesh, P("x") if x.ndim else P()), shapes)
    tx = adam._replace(init=jax.jit(adam.init, out_shardings=split))
    assert_sharded_alike(ot.transfer_state(adam.init(params), tx, params), tx.init(params))


@FULL
@pytest.mark.parametrize("name", ["soap", "normuon", "adafactor"])
def test_buffers_of_their_own_shapes_vary_inside_shard_map(name):
    tx, stack = OPTIMIZERS[name].build(), normal(0, 4, 3, 3)

    def train(w):
        return constant(tx, w[0], w[0], 2)[0][None]

    mapped = jax.shard_map(train, mesh=grid(AxisType.Auto), in_specs=P("x"), out_specs=P("x"))
    np.testing.assert_allclose(
        np.asarray(jax.jit(mapped)(stack))[2:3], train(stack[2:3]), atol=1e-4
    )


def test_a_jitted_init_takes_parameters_in_host_memory():
    on_host = NamedSharding(grid(AxisType.Auto), P("x"), memory_kind="pinned_host")
    params, tx = jax.device_put(jnp.ones((8, 4)), on_host), ot.averaged(ot.normuon(0.1), 0.9)
    state = jax.jit(tx.init)(params)
    np.testing.assert_array_equal(state.average, 1)
    assert all(x.sharding.spec[0] == "x" for x in jax.tree.leaves(state) if x.shape == (8, 4))
