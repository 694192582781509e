"""Real training in Flax and Equinox, inside Optax's combinators, and through checkpoints."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optim_transforms as ot
from tests import models
from tests.catalog import FEW, OPTIMIZERS, WRAPPERS, each, tree_for
from tests.helpers import FULL, constant, first_update, normal, rows_of, scan, stepper

pytestmark = pytest.mark.usefixtures("standard_promotion")


def decays(params):
    return jax.tree.map(lambda p: jnp.ndim(p) > 1 if eqx.is_array(p) else False, params)


TRAINERS = {
    "adamw": ot.adamw(0.02, mask=decays, mu_dtype=jnp.bfloat16),
    "normuon": ot.compensated(ot.accumulate(ot.normuon(0.05, weight_decay=0.01), 2)),
    "every wrapper": ot.accumulate(
        ot.monitored(
            ot.compensated(
                ot.averaged(
                    ot.grouped(
                        optax.adamw(0.04, mask=ot.matching("*", exclude="*bias")),
                        rates={"*attention*": 0.5},
                        frozen="*query*",
                        starts={"*key*": 5},
                        max_norm=1.0,
                    ),
                    0.9,
                )
            )
        ),
        2,
    ),
}


def copy_loss(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()


@FULL
@pytest.mark.parametrize("tx", TRAINERS.values(), ids=TRAINERS)
def test_linen_train_state(tx):
    model, tokens = models.LinenTransformer(scan=True), models.tokens()
    params = jax.jit(model.init)(jax.random.key(0), tokens)

    @jax.jit
    def step(state):
        loss, grads = jax.value_and_grad(lambda p: copy_loss(model.apply(p, tokens), tokens))(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx).replace(step=jnp.int32(0))
    for _ in range(80):
        state, loss = step(state)
    assert loss < 0.1


@pytest.mark.parametrize("tx", rows_of(TRAINERS, "every wrapper"))
def test_nnx_optimizer(tx):
    model, tokens = models.NnxTransformer(nnx.Rngs(0)), models.tokens()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: copy_loss(m(tokens), tokens))(model)
        optimizer.update(model, grads)
        return loss

    assert [step(model, optimizer) for _ in range(80)][-1] < 0.1


@pytest.mark.parametrize("method", ["natural_gradient", "newton"])
def test_nnx_optimizer_with_curvature(method):
    model, x = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), normal(0, 20, 3)
    graph, y = nnx.graphdef(model), x @ normal(1, 3, 2) + 1

    def loss(model):
        return jnp.mean(jnp.sum((model(x) - y) ** 2, -1)) / 2

    if method == "newton":
        tx = ot.newton(1.0, lambda params, _: loss(nnx.merge(graph, params)))
    else:
        tx = ot.natural_gradient(
            1.0, lambda p, x: nnx.merge(graph, p)(x), "gaussian", damping=0, momentum=0.5
        )
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(loss)(m), batch=x))(model, optimizer)
    assert loss(model) < 1e-9


@FULL
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
def test_normuon_with_nnx_sharding_annotations(kind):
    tx, mesh = ot.normuon(0.1), jax.make_mesh((4,), ("x",), axis_types=(kind,))
    kernel = jax.device_put(normal(0, 8, 16), NamedSharding(mesh, PartitionSpec("x", None)))
    with jax.set_mesh(mesh):
        by_rows = nnx.with_partitioning(lambda *_: kernel, ("x", None))
        model = nnx.Linear(8, 16, kernel_init=by_rows, rngs=nnx.Rngs(0))
        optimizer, start = nnx.Optimizer(model, tx, wrt=nnx.Param), np.array(model.kernel[...])
        nnx.jit(lambda m, o: o.update(m, nnx.state(m)))(model, optimizer)
    np.testing.assert_allclose(model.kernel[...], start + first_update(tx, start, start), atol=1e-5)


def test_normuon_with_linen_sharding_annotations():
    tx, mesh = ot.normuon(0.1), jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    params = {"kernel": nn.Partitioned(normal(0, 8, 16), ("x", None))}
    shardings = nn.get_sharding((params, jax.eval_shape(tx.init, params)), mesh)
    updates, _ = jax.jit(tx.update, out_shardings=shardings)(params, tx.init(params), params)
    kernel = params["kernel"].value
    np.testing.assert_allclose(updates["kernel"].value, first_update(tx, kernel, kernel), atol=1e-5)


def test_the_tools_read_an_nnx_optimizer():
    model, tx = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), ot.sgd(0.5, 0.5, nesterov=True)
    optimizer = nnx.Optimizer(model, optax.sgd(0.5, 0.5, nesterov=True), wrt=nnx.Param)
    optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
    params = nnx.state(model, nnx.Param)
    state = ot.transfer_state(optimizer.opt_state, tx, params, step=1)
    np.testing.assert_array_equal(ot.actual_params(state, params)["bias"][...], -0.5)
    assert [row.path for row in ot.explain(tx, params).rows] == ["bias", "kernel"]


@pytest.mark.parametrize("tx", rows_of(TRAINERS, "adamw"))
@pytest.mark.parametrize("filtered", [True, False], ids=["arrays only", "whole module"])
def test_equinox(tx, filtered):
    model, tokens = models.EquinoxTransformer(jax.random.key(0)), models.tokens()

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda m: copy_loss(jax.vmap(m)(tokens), tokens))(
            model
        )
        updates, state = tx.update(
            grads, state, eqx.filter(model, eqx.is_array) if filtered else model
        )
        return eqx.apply_updates(model, updates), state, loss

    state = tx.init(eqx.filter(model, eqx.is_array))
    for _ in range(80):
        model, state, loss = step(model, state)
    assert loss < 0.1


COMBINATORS = {
    "chain": lambda build: optax.chain(optax.clip_by_global_norm(1e3), build(0.1)),
    "partition": lambda build: optax.partition({0: build(0.1), 1: build(0.1)}, {"w": 0, "v": 1}),
    "masked": lambda build: optax.masked(build(0.1), {"w": True, "v": False}),
    "MultiSteps": lambda build: optax.MultiSteps(build(0.1), 1),
    "apply_if_finite": lambda build: optax.apply_if_finite(build(0.1), 3),
    "inject_hyperparams": lambda build: optax.inject_hyperparams(lambda rate: build(rate))(0.1),
}


@FULL
@pytest.mark.parametrize("combine", COMBINATORS.values(), ids=COMBINATORS)
@pytest.mark.parametrize("name", ["nesterov", "adamw", "muon", "pytorch.nadam"])
def test_trains_inside_optax_as_it_does_alone(combine, name):
    row = OPTIMIZERS[name]
    params = tree_for(row)
    alone, inside = (
        scan(tx, params, lambda p, t: p, 10)[0]["w"] for tx in (row.build(), combine(row.at_rate))
    )
    np.testing.assert_allclose(inside, alone, atol=1e-4)
    assert jnp.linalg.norm(inside) < 0.9 * jnp.linalg.norm(params["w"])


@FULL
@pytest.mark.parametrize(
    "function",
    [ot.sgd, ot.rmsprop, ot.adamw, ot.nesterov, ot.adamuon, ot.pytorch.sgd, ot.pytorch.rmsprop],
)
def test_every_default_can_be_injected(function):
    params = {"w": normal(0, 3, 4)}
    injected, plain = (
        constant(f(0.1), params, params, 3)[0]
        for f in (optax.inject_hyperparams(function), function)
    )
    chex.assert_trees_all_close(injected, plain, atol=1e-4)


@each(OPTIMIZERS, WRAPPERS, quick=FEW)
def test_resumes_bit_for_bit(row, tmp_path):
    tx, grads = row.build(), tree_for(row, 1)
    params = tree_for(row) | {"w": normal(0, 3, 4, dtype=row.narrowest)}
    state = tx.init(params)
    step = jax.jit(stepper(tx)).lower(params, state, grads).compile()
    for _ in range(3):
        params, state = step(params, state, grads)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", tx.init(params))
    from_flax = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    for restored in (from_orbax, from_flax):
        chex.assert_trees_all_equal(step(params, restored, grads), step(params, state, grads))


@pytest.mark.parametrize(
    "pair",
    [(ot.sgd(0.1, 0.9), ot.heavy_ball(0.1)), (ot.nesterov(0.1, form="pytorch"), ot.nesterov(0.1))],
)
@pytest.mark.parametrize("order", [1, -1])
def test_loaders_tell_a_momentum_from_one_with_the_rate_inside(pair, order, tmp_path):
    saved, target = (tx.init(jnp.ones(2)) for tx in pair[::order])
    with pytest.raises(ValueError, match="rate_inside"):
        serialization.from_bytes(target, serialization.to_bytes(saved))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="rate_inside"):
            checkpointer.restore(tmp_path / "state", target)


@FULL
@pytest.mark.parametrize(
    ("function", "static"),
    [
        (ot.lion, {}),
        (ot.schedule_free_adamw, {}),
        (ot.adafactor, {"min_dim_size_to_factor": 2}),
        (ot.soap, {"max_side": 0}),
        (ot.gauss_newton, {"residuals": lambda params, _: params}),
    ],
)
def test_only_what_fixes_the_structure_must_be_static_to_be_injected(function, static):
    params, inject = {"w": normal(0, 3, 4)}, optax.inject_hyperparams(function, tuple(static))
    injected, plain = (constant(f(0.1, **static), params, params, 3)[0] for f in (inject, function))
    chex.assert_trees_all_close(injected, plain, atol=1e-4)
