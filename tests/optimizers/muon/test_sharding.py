"""Muon's rounds: the same numbers as in one round, in a bounded share of Optax's memory."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from benchmarks.layouts import LAYOUTS, Model, compile_step, optax_muon
from optim_transforms._optimizers.muon import sharding
from tests import references as ref
from tests.helpers import FULL, by_names, grid, normal, relative_error

EVERY_MATRIX = {"*": ot.Matrix((-2,), (-1,))}
# One row needs the memory of five, and is quicker to compile.
ROW = ref.JORDAN[:1]
DENSE = Model(layers=32, width=1024, keys=256, hidden=3584)
EXPERTS = Model(layers=2, width=512, keys=0, hidden=2048, experts=64)
SHAPES = {"a0": (8, 4), "a1": (8, 4), "b": (8, 4), "few": (3, 8, 4), "many": (12, 4, 8)}
SPECS = {"a0": P("x"), "a1": P("x"), "b": P("y", "x"), "few": P(None, "x"), "many": P("x", "y")}


@pytest.fixture
def tiny_rounds(monkeypatch):
    monkeypatch.setattr(sharding, "LEAST_ROUND_BYTES", 16)


def lift(grads):
    tx = ot.orthogonalize(coefficients=ROW, matrices=EVERY_MATRIX)
    return tx.update(grads, tx.init(grads))[0]


def expected(grads):
    each = np.vectorize(lambda g: ref.newton_schulz(g, ROW), signature="(n,m)->(n,m)")
    return jax.tree.map(lambda g: each(np.asarray(g)), grads)


def random(dtype=np.float32):
    trees = (
        {n: np.asarray(normal([i, *s], *s)) + len(n) for n, s in SHAPES.items()} for i in (0, 1)
    )
    return jax.tree.map(lambda a, b: a + 1j * b if dtype == np.complex64 else a - b / 2, *trees)


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_rounds_give_the_right_numbers_and_keep_a_nan_in_its_matrix(tiny_rounds, kind, dtype):
    grads = random(dtype)
    right = expected(grads)
    for name in ("a0", "few"):
        grads[name].flat[0] = right[name].reshape(-1, 8, 4)[0] = np.nan
    if kind is not None:
        grads = {
            n: jax.device_put(g, NamedSharding(grid(kind), SPECS[n])) for n, g in grads.items()
        }
    updates = jax.jit(lift)(grads)
    for name, update in updates.items():
        np.testing.assert_allclose(update, right[name], atol=1e-5)
        assert kind is None or update.sharding.is_equivalent_to(grads[name].sharding, update.ndim)


@FULL
def test_rounds_under_grad_and_vmap(monkeypatch):
    mesh = grid(AxisType.Auto)
    pairs = {
        name: jax.device_put(np.stack([g, g**2]), NamedSharding(mesh, P(None, *SPECS[name])))
        for name, g in random().items()
        if name in ("b", "many")
    }

    def slopes():
        total = jax.grad(lambda grads: sum(jnp.sin(u).sum() for u in lift(grads).values()))
        return jax.device_get(jax.jit(jax.vmap(total))(pairs))

    in_one_round = slopes()
    monkeypatch.setattr(sharding, "LEAST_ROUND_BYTES", 16)
    chex.assert_trees_all_close(slopes(), in_one_round, atol=1e-5)


def test_rounds_inside_shard_map_keep_a_shared_leaf_shared(tiny_rounds):
    grads, specs = (
        {"own": normal(0, 8, 4, 8), "shared": normal(1, 8, 4)},
        {"own": P("x"), "shared": P()},
    )
    mapped = jax.shard_map(lift, mesh=grid(AxisType.Auto), in_specs=(specs,), out_specs=specs)
    chex.assert_trees_all_close(jax.device_get(jax.jit(mapped)(grads)), expected(grads), atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "shares"),
    [
        pytest.param("separate layers, one device", {ot.muon: 0.4, ot.normuon: 0.8}, marks=FULL),
        pytest.param(
            "stacked layers, one device",
            {ot.muon: 0.5, ot.adamuon: 1.0, ot.normuon: 1.0},
            marks=FULL,
        ),
        pytest.param("stacked, on the layer axis", {ot.muon: 0.6}, marks=FULL),
        ("experts, on the expert axis", {ot.muon: 0.6}),
        pytest.param("experts, tensor parallel", {ot.muon: 1.0}, marks=FULL),
        pytest.param("separate layers, by rows", {ot.muon: 0.6}, marks=FULL),
        pytest.param("stacked, on two axes", {ot.muon: 0.4}, marks=FULL),
    ],
)
def test_temporaries_are_a_share_of_optaxs(standard_promotion, monkeypatch, layout, shares):
    # The model is a sixteenth of a Llama-8B, and so is the least round.
    monkeypatch.setattr(sharding, "LEAST_ROUND_BYTES", sharding.LEAST_ROUND_BYTES // 16)
    layout = LAYOUTS[layout]
    model = {"experts": EXPERTS, "stacked": DENSE, "separate": DENSE._replace(layers=8)}[
        layout.kind
    ]
    is_sharded_stack = layout.kind != "separate" and layout.grid != (1,)
    peer = compile_step(optax_muon(0.1), layout.params(model, jax.devices("cpu"), AxisType.Auto))
    for muon, share in shares.items():
        for kind in [AxisType.Auto, AxisType.Explicit][: 1 + is_sharded_stack]:
            tx = muon(0.1, coefficients=ROW, matrices=EVERY_MATRIX)
            ours = compile_step(tx, layout.params(model, jax.devices("cpu"), kind))
            assert ours.temporary_bytes <= share * peer.temporary_bytes
            assert not ours.largest_gather


@pytest.mark.parametrize(("kind", "side"), [(AxisType.Auto, 2048), (AxisType.Explicit, 8)])
def test_a_stack_that_is_dealt_out_does_not_move(kind, side):
    place = NamedSharding(grid(kind), P(("x", "y")))
    params = {
        name: jax.ShapeDtypeStruct((8, side, side), "float32", sharding=place) for name in "ab"
    }
    assert compile_step(ot.muon(0.1, matrices=EVERY_MATRIX), params).collectives == 0


@FULL
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_results_travel_back_in_16_bits_and_their_derivatives_do_not(kind):
    tx = by_names(ot.orthogonalize, coefficients=ROW, matmul_dtype=jnp.float16)
    grads = [normal(seed, 16, 8) for seed in range(8)]
    sharded = jax.device_put(grads, NamedSharding(grid(kind), P(("x", "y"))))
    update = jax.jit(lambda grads: tx.update(grads, tx.init(grads))[0])
    compiled = update.lower(sharded).compile()
    chex.assert_trees_all_close(jax.device_get(compiled(sharded)), expected(grads), atol=2e-3)
    moved = re.findall(r"= \(*(\w+)\[.* all-(?:to-all|gather)\(", compiled.as_text())
    assert moved == ["f32"] * (len(moved) // 2) + ["f16"] * max(len(moved) // 2, 1)

    slopes = jax.jit(lambda gs: jax.vjp(update, gs)[1]([1e-12 * jnp.sin(g) for g in gs]))
    assert relative_error(slopes(sharded), slopes(grads)) < 1e-3


@FULL
@pytest.mark.parametrize(
    "kind",
    [None, AxisType.Auto, AxisType.Explicit],
    ids=str,
)
def test_an_accelerators_rounds_give_the_right_numbers_and_slopes(tiny_rounds, monkeypatch, kind):
    grads = {name: g for name, g in random().items() if name in ("a0", "b", "few")}
    right, sharded = expected(grads), grads
    if kind is not None:
        sharded = jax.device_put(grads, {n: NamedSharding(grid(kind), SPECS[n]) for n in grads})

    def step(grads):
        updates, pull = jax.vjp(lift, grads)
        return updates, pull(grads)[0]

    slopes = jax.device_get(jax.jit(step)(grads)[1])
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, default, **_: default(*xs))
    jax.clear_caches()
    actual = jax.device_get(jax.jit(step)(sharded))
    jax.clear_caches()
    chex.assert_trees_all_close(actual, (right, slopes), atol=2e-2)
