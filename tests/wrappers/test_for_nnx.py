import chex
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from tests.helpers import FULL, grid, normal, run

pytestmark = pytest.mark.usefixtures("standard_promotion")

INNER = ot.averaged(
    ot.grouped(ot.muon(0.05, matrices={"*kernel": ot.Matrix((0,), (1,))}), frozen="layers/0/*"), 0.9
)


def build(tx):
    options = {
        "kernel_init": nnx.with_partitioning(nnx.initializers.lecun_normal(), ("x", None)),
        "bias_init": nnx.with_partitioning(nnx.initializers.zeros, ("y",)),
        "rngs": nnx.Rngs(0),
    }
    model = nnx.Sequential(*(nnx.Linear(8, 8, **options) for _ in range(3)))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: jnp.mean(m(normal(0, 4, 8)) ** 2))(model))


def arrays(*modules):
    return jax.device_get(jax.tree.leaves(nnx.state(modules)))


@FULL
def test_a_sharded_run_trains_alike_and_resumes_on_another_mesh(tmp_path):
    tx = ot.for_nnx(INNER)
    with jax.set_mesh(grid(AxisType.Auto)), ocp.StandardCheckpointer() as checkpointer:
        ours, plain = build(tx), build(INNER)
        state = nnx.state(ours)
        specs = nnx.get_partition_spec(state)
        assert jax.tree.structure(specs) == jax.tree.structure(state)
        step(*ours)
        checkpointer.save(tmp_path / "run", nnx.state(ours))
        step(*plain)
        chex.assert_trees_all_equal(arrays(*ours), arrays(*plain))
        step(*plain)

    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    with jax.set_mesh(mesh), ocp.StandardCheckpointer() as checkpointer:
        graph, shapes = nnx.split(nnx.eval_shape(lambda: build(tx)))
        target = jax.tree.map(
            lambda x, spec: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=NamedSharding(mesh, spec)
            ),
            shapes,
            nnx.get_partition_spec(shapes),
        )
        restored = checkpointer.restore(tmp_path / "run", target)
        shardings = {x.sharding for x in jax.tree.leaves(restored) if x.ndim == 2}
        assert shardings == {NamedSharding(mesh, P("x", None))}
        step(*(resumed := nnx.merge(graph, restored)))
    chex.assert_trees_all_close(arrays(*resumed), arrays(*plain), atol=1e-5)


@FULL
def test_a_state_moves_in_and_out_and_explain_recommends_it():
    tx = ot.for_nnx(INNER)
    with jax.set_mesh(grid(AxisType.Auto)):
        params = nnx.state(build(tx)[0], nnx.Param)
        assert "for_nnx" in str(ot.explain(INNER, params))
        assert "for_nnx" not in str(ot.explain(tx, params))
        assert ot.explain(tx, params).rows == ot.explain(INNER, params).rows
        ours, plain = (run(each, params, params, 2)[1] for each in (tx, INNER))
        chex.assert_trees_all_close(ot.transfer_state(plain, tx, params), ours)
        chex.assert_trees_all_close(ot.transfer_state(ours, INNER, params), plain)
        chex.assert_trees_all_close(*(ot.averaged_params(s, params) for s in (ours, plain)))
    unsharded = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    assert "for_nnx" not in str(ot.explain(ot.muon(0.1), unsharded))
