"""`placed` under Flax, which shards a state by the annotations in its boxes."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from tests.helpers import FULL, HOST, compilations, grid, normal, rows_of, stepper

pytestmark = pytest.mark.usefixtures("standard_promotion")

MUON = ot.muon(0.1, matrices={"*kernel": ot.Matrix((0,), (1,))})
OPTIMIZERS = {
    "muon": ot.guarded(ot.monitored(MUON, per_leaf=True), spikes=6),
    "Optax": optax.adamw(0.1),
    "frozen": ot.accumulate(ot.grouped(ot.adam(0.1), frozen="bias"), 2),
}
# Each gives the kernel the rows of the mesh axis "x".
METADATA = {
    "mesh axes": {"sharding": ("x", None)},
    "logical names": {"sharding": ("embed", None), "sharding_rules": (("embed", "x"), ("y", "x"))},
    "optimizer_sharding": {"sharding": ("x", None), "optimizer_sharding": (None, "x")},
}


def linear(**metadata):
    kernel_init = nnx.with_partitioning(nnx.initializers.lecun_normal(), **metadata)
    model = nnx.Linear(8, 8, kernel_init=kernel_init, rngs=nnx.Rngs(0))
    return model, nnx.state(model, nnx.Param)


@nnx.jit
def step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: jnp.mean(m(normal(0, 4, 8)) ** 2))(model))


def shares(optimizer):
    """The shape of each buffer of the kernel or the bias, with that of one device's part."""
    buffers = [x for x in jax.tree.leaves(nnx.state(optimizer)) if x.shape in [(8, 8), (8,)]]
    return {(x.shape, x.sharding.shard_shape(x.shape)) for x in buffers}


def reshard_by_annotations(optimizer, mesh):
    """As Tunix does before its first step."""
    state = nnx.state(optimizer)
    nnx.update(optimizer, jax.device_put(state, nnx.get_named_sharding(state, mesh)))


@FULL
@pytest.mark.parametrize("inner", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("metadata", METADATA.values(), ids=METADATA)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_a_device_holds_its_share_throughout(inner, metadata, kind):
    split = {((8, 8), (2, 4)), ((8,), (4,))}
    if inner is OPTIMIZERS["frozen"]:
        split = {((8, 8), (2, 4))}
    with jax.set_mesh(mesh := grid(kind)):
        model, params = linear(**metadata)
        tx = ot.for_nnx(ot.placed(inner, params, shard_over="y"))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        assert shares(optimizer) == split
        reshard_by_annotations(optimizer, mesh)
        assert shares(optimizer) == split
        nnx.jit(lambda m, o: o.update(m, nnx.state(m)))(model, optimizer)
        assert shares(optimizer) == split


def test_a_model_without_annotations_needs_no_set_mesh_and_stays_offloaded():
    mesh = grid(AxisType.Auto)
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(mesh, P())))
    tx = ot.placed(ot.adam(0.1), nnx.state(model), shard_over="x", memory_kind=HOST)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    buffers = [x for x in jax.tree.leaves(nnx.state(optimizer)) if x.ndim]
    assert {x.sharding.memory_kind for x in buffers} == {HOST}
    reshard_by_annotations(optimizer, mesh)
    assert shares(optimizer) == {((8, 8), (2, 8)), ((8,), (2,))}


def test_the_step_compiles_once_and_the_model_keeps_its_annotations():
    with jax.set_mesh(mesh := grid(AxisType.Auto)):
        model, params = linear(**METADATA["mesh axes"])
        before = nnx.get_partition_spec(params)
        tx = ot.placed(ot.adam(0.1), params, shard_over="y")
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        reshard_by_annotations(optimizer, mesh)
        step(model, optimizer)
        with compilations() as events:
            step(model, optimizer)
    assert not events
    assert nnx.get_partition_spec(nnx.state(model)) == before


@pytest.mark.parametrize("inner", rows_of(OPTIMIZERS, "Optax"))
@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_a_loop_over_boxed_parameters_takes_the_same_steps(inner, library):
    with jax.set_mesh(grid(AxisType.Auto)):
        _, params = linear(**METADATA["mesh axes"])
        read_specs = nnx.get_partition_spec
        if library == "linen":
            kernel = nn.Partitioned(params["kernel"][...], ("x", None))
            params = {"kernel": kernel, "bias": params["bias"][...]}
            read_specs = nn.get_partition_spec
        tx = ot.placed(inner, params, shard_over="y")
        first = tx.init(params)
        ours = jax.jit(stepper(tx))(params, first, params)
        plain = jax.jit(stepper(inner))(params, inner.init(params), params)
    assert jax.tree.structure(ours[1]) == jax.tree.structure(first)
    assert jax.tree.structure(ours[1]) == jax.tree.structure(ot.abstract_state(tx, params))
    assert P("x", "y") in jax.tree.leaves(read_specs(first))
    chex.assert_trees_all_close(*map(jax.tree.leaves, jax.device_get((ours, plain))), atol=1e-5)


def test_linens_logical_names_are_kept():
    kernel = jax.device_put(normal(0, 8, 8), NamedSharding(grid(AxisType.Auto), P("x")))
    params = {"kernel": nn.LogicallyPartitioned(kernel, ("embed", None))}
    state = ot.placed(optax.adam(0.1), params, shard_over="y").init(params)
    assert state[0].mu["kernel"].names == ("embed", None)
