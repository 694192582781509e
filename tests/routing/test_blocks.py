"""Unequal `blocks`: a fused leaf steps as its parts would on their own."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from tests.helpers import FULL, grid, normal, run, shapes

SIZES = (8, 2, 2)


def rule(g, mu, gram, param):
    mu, gram = 0.5 * mu + g, gram + g.T @ g
    return mu @ gram / g.shape[1] + 0.1 * jnp.cumsum(param, 1), {"mu": mu, "gram": gram}


def own(**options):
    gram = ot.Buffer(lambda s: jnp.eye(s[0]), shape=lambda s: (s[1], s[1]))
    mu = ot.Buffer(lambda s: jnp.broadcast_to(jnp.arange(s[1], dtype=float), s))
    return ot.make_optimizer(0.01, ot.matrixwise(rule, {"mu": mu, "gram": gram}, **options))


BUILDS = {
    "muon": lambda **o: ot.muon(0.1, scaling="width", **o),
    "adamuon": lambda **o: ot.adamuon(0.1, sign=False, eps=1e-2, **o),
    "normuon": lambda **o: ot.normuon(0.1, **o),
    "matrixwise": own,
}
EACH = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


@FULL
@EACH
@pytest.mark.parametrize(
    ("shape", "inputs", "outputs", "cuts"),
    [((12, 4), (1,), (0,), [8, 10]), ((2, 4, 6, 2), (1,), (2, 3), [4, 5])],
    ids=["transposed", "stacked heads"],
)
def test_a_fused_leaf_steps_as_its_parts(build, shape, inputs, outputs, cuts):
    w, g = normal(0, *shape), normal(1, *shape)
    fused = run(build(matrices={"*": ot.Matrix(inputs, outputs, SIZES)}), w, g, 2)[0]
    parts = [jnp.split(x, cuts, outputs[0]) for x in (w, g)]
    apart = run(build(matrices={"*": ot.Matrix(inputs, outputs)}), *parts, 2)[0]
    np.testing.assert_allclose(fused, jnp.concatenate(apart, outputs[0]), atol=1e-5)


@FULL
@EACH
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
def test_on_a_mesh(build, kind):
    tx, w = build(matrices={"w": ot.Matrix((0,), (1,), SIZES)}), {"w": normal(0, 4, 12)}
    sharded = jax.device_put(w, NamedSharding(grid(kind), P("y", "x")))
    moved = run(tx, sharded, sharded, 2)[0]["w"]
    assert moved.sharding.is_equivalent_to(sharded["w"].sharding, 2)
    np.testing.assert_allclose(moved, run(tx, w, w, 2)[0]["w"], atol=1e-5)


def test_a_buffer_in_pieces_is_saved_shown_moved_and_checked():
    tx, w = own(matrices={"w": ot.Matrix((0,), (1,), SIZES)}), {"w": normal(0, 4, 12)}
    state = run(tx, w, w, 2)[1]
    grams = optax.tree.get(state, "gram")["w"]
    assert [gram.shape for gram in grams] == [(1, 8, 8), (1, 2, 2), (1, 2, 2)]
    restored = serialization.from_bytes(tx.init(w), serialization.to_bytes(state))
    chex.assert_trees_all_equal(ot.transfer_state(restored, tx, w), state)
    chex.assert_trees_all_equal(
        ot.transfer_state(state, tx, w, discard="w").inner_state[0].buffers,
        tx.init(w).inner_state[0].buffers,
    )
    assert ot.explain(tx, w).rows[0].bytes == 4 * (48 + 72)
    assert "4 -> 8, 4 -> 2, 4 -> 2" in str(ot.explain(tx, w))
    with pytest.raises(ValueError, match=r"'gram' for params\['w'\]"):
        own(matrices={"w": ot.Matrix((0,), (1,), (4, 4, 4))}).update(w, state, w)


def test_bad_sizes():
    with pytest.raises(ValueError, match=r"12 outputs do not divide into \(8, 2\)"):
        ot.find_matrices(shapes({"w": (4, 12)}), {"w": ot.Matrix((0,), (1,), [8, 2])})
    with pytest.raises(ValueError, match=r"blocks\[1\] must be an integer of at least 1, got 0"):
        ot.Matrix((0,), (1,), (8, 0))
