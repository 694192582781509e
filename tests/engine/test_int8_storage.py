"""int8 as a kind of storage, for our blocks and for a user's."""

import pickle

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from benchmarks.runners import count_collectives
from optim_transforms._engine.storage import values
from tests.helpers import FULL, grid, normal, relative_error, run, scan, stepper, types

INT8 = jnp.int8
BOTH = {"mu_dtype": INT8, "nu_dtype": INT8}
W = {"w": normal(0, 32, 128), "b": normal(1, 128)}


def own(build, dtype, **options):
    def rule(g, mu, rows, store):
        mu = store("mu", 0.5 * mu + g)
        return mu, {"rows": rows + jnp.abs(g)}

    buffers = {
        "mu": ot.Buffer(0.5, dtype=dtype),
        "rows": ot.Buffer(squares=True, shape=tuple, dtype=dtype),
    }
    return ot.make_optimizer(1.0, build(rule, buffers, **options))


BUILDS = {
    "sgd": lambda d: ot.sgd(0.1, 0.9, accumulator_dtype=d),
    "nesterov": lambda d: ot.sgd(0.1, 0.9, True, d),
    "adamw": lambda d: ot.adamw(0.1, mu_dtype=d, nu_dtype=d),
    "nadam": lambda d: ot.nadam(0.1, mu_dtype=d, nu_dtype=d),
    "lion": lambda d: ot.lion(0.1, mu_dtype=d),
    "lamb": lambda d: ot.lamb(0.1, mu_dtype=d, nu_dtype=d),
    "adafactor": lambda d: ot.adafactor(0.1, momentum=0.9, dtype_momentum=d),
    "schedule_free": lambda d: ot.schedule_free_adamw(0.1, state_dtype=d),
    "adamuon": lambda d: ot.adamuon(0.1, mu_dtype=d, nu_dtype=d, sign=False),
    "leafwise": lambda d: own(ot.leafwise, d),
    "matrixwise": lambda d: own(ot.matrixwise, d),
}


def coded(state):
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, ot.Quantized))
    return [node for node in nodes if isinstance(node, ot.Quantized)]


@FULL
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_every_moment_and_momentum_takes_it(build):
    tx = build(INT8)
    (narrow, state, _), (wide, _, _) = (run(each, W, W, 5) for each in (tx, build(None)))
    assert coded(state)
    assert types(state) == types(tx.init(W))
    bound = 0.13 if build is BUILDS["adamuon"] else 0.07  # Muon lifts the noise with the signal
    assert relative_error(narrow["w"] - W["w"], wide["w"] - W["w"]) < bound
    np.testing.assert_allclose(narrow["b"], wide["b"], rtol=1e-5)
    explanation = ot.explain(tx, W)
    assert "int8" in str(explanation.rows[1].buffers)
    assert explanation.total_bytes == sum(array.nbytes for array in jax.tree.leaves(state))


@FULL
@pytest.mark.parametrize(
    "matrix",
    [ot.Matrix((1,), (0,), 2), ot.Matrix((0,), (1,), (96, 32))],
    ids=["transposed", "unequal"],
)
def test_store_returns_what_is_kept_however_the_matrices_lie(matrix):
    w = normal(0, 128, 128)
    _, state, update = run(own(ot.matrixwise, INT8, matrices={"*": matrix}), w, w, 2)
    buffers = state.inner_state[0].buffers
    np.testing.assert_array_equal(-update, values(buffers["mu"]))
    assert coded(buffers["rows"])


def test_what_is_not_quantized():
    params = {
        "z": jnp.ones((64, 64), jnp.complex64),
        "thin": jnp.ones((4096, 4)),
        "n": jnp.arange(4096),
    }
    tx = ot.sgd(0.1, 0.9, accumulator_dtype=INT8)
    assert types(tx.init(params)) == types(ot.sgd(0.1, 0.9).init(params))


@FULL
def test_a_slow_average_forgets():
    ones, tx = jnp.ones(4096), ot.adam(1.0, **BOTH)
    updates = scan(tx, ones, lambda p, t: jnp.where(t < 100, 1, 0.01) * ones, 5000)[2]
    np.testing.assert_allclose(updates[-1], -0.351, atol=1e-3)


@pytest.mark.parametrize("ratio", [1e-4, 1e-5, 1e-6])
def test_an_entry_far_below_its_neighbour_takes_no_large_step(ratio):
    grads = jnp.full((128, 32), ratio).at[:, 0].set(1)
    updates = scan(ot.adam(1.0, eps=0, **BOTH), grads, lambda p, t: grads, 200)[2]
    assert np.abs(updates[50:, :, 1:]).mean() < 1.1
    assert np.abs(updates).max() < 3


def test_extremes():
    tx, w = ot.adam(1.0, **BOTH), jnp.ones((128, 32))
    update = jax.jit(lambda g: tx.update(g, tx.init(w))[0])
    np.testing.assert_array_equal(update(0 * w), 0)
    np.testing.assert_allclose(update(1e30 * w), -1, rtol=1e-5)
    for bad in (np.nan, np.inf):
        np.testing.assert_array_equal(
            np.isnan(update(w.at[3, 5].set(bad))).all(1), np.arange(128) == 3
        )


@FULL
def test_in_float64_outside_jit_under_vmap_and_grad(x64):
    tx, w = ot.sgd(1.0, 0.9, accumulator_dtype=INT8), normal(0, 4096, dtype=float)

    def update(g):
        return tx.update(g, tx.init(g))[0]

    assert update(w).dtype == jnp.float64
    np.testing.assert_array_equal(jax.jit(jax.vmap(update))(w[None])[0], update(w))
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda g: update(g).sum()))(w), -1)


def test_state_and_temporaries():
    params = {"a": jnp.ones((512, 1024)), "b": jnp.ones((1024, 100)), "c": jnp.ones((512, 512))}
    tx, size = ot.adamw(0.1, **BOTH), optax.tree.size(params)
    assert ot.explain(tx, params).total_bytes <= 2.25 * size
    step = jax.jit(stepper(tx), donate_argnums=(0, 1)).trace(params, tx.init(params), params)
    assert step.lower().compile().memory_analysis().temp_size_in_bytes < 4 * size / 10
    for platform in ("cuda", "tpu"):
        assert "xui8>" in step.lower(lowering_platforms=(platform,)).as_text()


@FULL
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
@pytest.mark.parametrize(
    ("shape", "spec", "scales"),
    [((32, 128), P("y", "x"), P("y", "x")), ((64, 64), P("y", "x"), P("y", None))],
    ids=["whole blocks", "split blocks"],
)
@pytest.mark.parametrize("name", ["adamw", "leafwise"])
def test_the_same_codes_on_any_mesh(kind, shape, spec, scales, name):
    tx, w, mesh = BUILDS[name](INT8), normal(0, *shape), grid(kind)
    sharded, update = jax.device_put(w, NamedSharding(mesh, spec)), jax.jit(tx.update)
    expected = coded(update(w, update(w, tx.init(w), w)[1], w)[1])
    for init in (tx.init, jax.jit(tx.init)):
        first = init(sharded)
        state = update(sharded, update(sharded, first, sharded)[1], sharded)[1]
        for codes, own_scales in coded((first, state)):
            assert codes.sharding.is_equivalent_to(sharded.sharding, 2)
            if spec == scales or kind is AxisType.Explicit:
                assert own_scales.sharding.is_equivalent_to(NamedSharding(mesh, scales), 2)
        for old, new in zip(*map(jax.tree.leaves, (first, state)), strict=True):
            assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
        chex.assert_trees_all_equal(*jax.device_get((coded(state), expected)))
    if spec == scales:
        assert count_collectives(update.lower(sharded, first, sharded).compile().as_text()) == 0


def test_it_saves_with_orbax_flax_and_pickle(tmp_path):
    tx = ot.adamw(0.1, **BOTH)
    state, update = run(tx, W, W, 3)[1], jax.jit(tx.update)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", tx.init(W))
    from_flax = serialization.from_bytes(tx.init(W), serialization.to_bytes(state))
    for restored in (from_orbax, from_flax, pickle.loads(pickle.dumps(state))):
        chex.assert_trees_all_equal(update(W, restored, W), update(W, state, W))


def test_flax_boxes_go_on_the_codes_alone(standard_promotion):
    tx, mesh = ot.adam(0.1, **BOTH), grid(AxisType.Auto)
    params = {"kernel": nn.Partitioned(normal(0, 64, 64), ("y", "x"))}
    shardings = nn.get_sharding((params, jax.eval_shape(tx.init, params)), mesh)
    _, state = jax.jit(tx.update, out_shardings=shardings)(params, tx.init(params), params)
    assert coded(state)[0].codes.value.sharding.spec == P("y", "x")

    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    optimizer, start = nnx.Optimizer(model, tx, wrt=nnx.Param), np.array(model.kernel[...])
    nnx.jit(lambda m, o: o.update(m, nnx.state(m)))(model, optimizer)
    assert relative_error(model.kernel[...] - start, -0.1 * np.sign(start)) < 0.05
    wide = ot.transfer_state(optimizer.opt_state, ot.adam(0.1), nnx.state(model))
    assert (
        relative_error(jax.tree.leaves(wide.inner_state[0].numerator[0].mu)[1], 0.1 * start) < 0.04
    )


@FULL
@pytest.mark.parametrize("name", ["adamw", "nesterov", "matrixwise"])
def test_a_running_state_converts_to_int8_and_back(name):
    wide, narrow = BUILDS[name](None), BUILDS[name](INT8)
    params, state, _ = run(wide, W, W, 5)
    small = ot.transfer_state(state, narrow, params)
    assert types(small) == types(narrow.init(W))
    chex.assert_trees_all_equal(ot.transfer_state(small, narrow, params), small)
    back = ot.transfer_state(small, wide, params)
    chex.assert_trees_all_equal(back, values(small))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, back, state))) < 0.04
    if name == "nesterov":
        chex.assert_trees_all_equal(ot.actual_params(small, params), ot.actual_params(back, params))


@FULL
def test_it_moves_to_and_from_pytorchs_state_dict():
    tx, groups = ot.adamw(0.1, **BOTH), [{"params": [0, 1], "amsgrad": False}]
    params, state, _ = run(tx, W, W, 3)
    exported = ot.pytorch.export_state(tx, params, state, "wb", dict, groups)
    np.testing.assert_array_equal(exported["state"][0]["exp_avg_sq"], values(coded(state)[1]))
    back = ot.pytorch.import_state(tx, params, exported, "wb", dict)
    chex.assert_trees_all_close(values(back), values(state), rtol=1e-6)


def test_a_state_of_other_shapes_is_refused():
    tx = ot.momentum(0.9, dtype=INT8)
    state = tx.init(W)
    with pytest.raises(ValueError, match=r"'trace' for params\['w'\] of shape \(32, 128\)"):
        tx.update(other := W | {"w": jnp.ones((64, 64))}, state, other)
    cut = state.trace["w"]._replace(scales=jnp.zeros((32, 3)))
    with pytest.raises(ValueError, match=r"scales of shape \(32, 3\)"):
        tx.update(W, state._replace(trace=state.trace | {"w": cut}), W)


@pytest.mark.parametrize(
    "tx", [ot.muon(0.1, mu_dtype=INT8), ot.soap(0.1, every=2)], ids=["muon", "soap"]
)
def test_routed_buffers_under_nnx(standard_promotion, tx):
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    optimizer, start = nnx.Optimizer(model, tx, wrt=nnx.Param), np.array(model.kernel[...])
    step = nnx.jit(lambda m, o: o.update(m, nnx.state(m)))
    for _ in range(2):
        step(model, optimizer)
    assert np.vdot(model.kernel[...] - start, start) < 0


def _own_adam(g, mu, nu, step, store):
    mu, nu = store("mu", 0.9 * mu + 0.1 * g), store("nu", 0.95 * nu + 0.05 * g * g)
    return mu / (1 - 0.9 ** (step + 1)) / jnp.sqrt(nu / (1 - 0.95 ** (step + 1)))


@FULL
@pytest.mark.parametrize(
    "tx",
    [
        ot.adam(1.0, mu_dtype=jnp.int8),
        ot.nadam(1.0, mu_dtype=jnp.int8, nu_dtype=jnp.bfloat16),
        ot.muon(1.0, mu_dtype=jnp.int8),
        ot.leafwise(_own_adam, {"mu": ot.Buffer(dtype=jnp.int8), "nu": ot.Buffer(squares=True)}),
    ],
    ids=["adam", "nadam", "muon", "leafwise"],
)
def test_an_int8_first_moment_beside_a_wider_second_takes_steps_of_the_usual_size(tx):
    sizes, params = jnp.full((128, 32), 1e-6).at[:, 0].set(1), {"embedding": jnp.zeros((128, 32))}
    noise = normal(0, 30, 128, 32)
    for gradient in (lambda t: sizes, lambda t: sizes * noise[t]):
        updates = scan(tx, params, lambda p, t, g=gradient: {"embedding": g(t)}, 30)[2]
        assert 0.9 < np.abs(updates["embedding"]).max() < 3
