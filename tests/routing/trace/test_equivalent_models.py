"""One small model, written in many ways, has one routing."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optim_transforms as ot
from optim_transforms._routing import axes
from tests.helpers import shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")

VOCABULARY, WIDTH, LAYERS, LENGTH = 11, 8, 2, 3
PARTS = {"attention": {"q": 8, "k": 4, "v": 4}, "mlp": {"gate": 6, "up": 6}}
SINGLE = {"out": (8, WIDTH), "down": (6, WIDTH)}

LOOKUPS = [
    lambda table, tokens: table[tokens],
    lambda table, tokens: jnp.take(table, tokens, axis=0),
    lambda table, tokens: jax.nn.one_hot(tokens, VOCABULARY) @ table,
    lambda table, tokens: (jax.nn.one_hot(tokens, VOCABULARY) * (tokens >= 0)[..., None]) @ table,
    lambda table, tokens: jnp.einsum("vd,btv->btd", table, jnp.eye(VOCABULARY)[tokens]),
]
PRODUCTS = [
    lambda x, w: x @ w,
    lambda x, w: jnp.einsum("io,bti->bto", w, x),
    lambda x, w: jax.vmap(jax.vmap(lambda row: w.T @ row))(x),
    lambda x, w: (x.reshape(-1, len(w)) @ w).reshape(*x.shape[:2], -1),
    lambda x, w: x @ (np.eye(len(w), dtype=np.float32) @ w),
    lambda x, w: (x[..., None] * w).sum(-2),
    lambda x, w: jax.checkpoint(jnp.matmul)(x, w),
]
CUTS = [
    lambda y, ends: jnp.split(y, ends[:-1], -1),
    lambda y, ends: [y[..., a:b] for a, b in zip([0, *ends], ends, strict=False)],
]


def heads_together(q, k, v):
    scores = jnp.einsum("bthd,bsd->bhts", q.reshape(*q.shape[:2], 2, 4), k)
    return jnp.einsum("bhts,bsd->bthd", jax.nn.softmax(scores), v).reshape(q.shape)


def heads_in_turn(q, k, v):
    return jnp.concatenate([jax.nn.softmax(x @ k.mT) @ v for x in jnp.split(q, 2, -1)], -1)


class Writing:
    """One way to write the model. Each hidden leaf is a list of the model's own matrices."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.batch = rng.choice([1, 2, WIDTH])
        self.look_up = rng.choice(LOOKUPS)
        self.cut = rng.choice(CUTS)
        self.attend = rng.choice([heads_together, heads_in_turn])
        self.loop = rng.choice(["scan", "unrolled", "fori_loop"])
        self.closes_over_tokens = rng.random() < 0.25
        self.sides = {name: (inputs, [outputs]) for name, (inputs, outputs) in SINGLE.items()}
        for group, parts in PARTS.items():
            if rng.random() < 0.6:
                self.sides[group] = (WIDTH, [*parts.values()])
            else:
                self.sides |= {name: (WIDTH, [size]) for name, size in parts.items()}
        self.is_transposed = {name: rng.random() < 0.5 for name in self.sides}
        self.product = {name: rng.choice(PRODUCTS) for name in self.sides}

    def params(self):
        layers = {}
        for name, (inputs, outputs) in self.sides.items():
            shape = (inputs, sum(outputs))
            layers[name] = (LAYERS, *(shape[::-1] if self.is_transposed[name] else shape))
        return shapes({"table": (VOCABULARY, WIDTH), "layers": layers | {"gain": (LAYERS, WIDTH)}})

    def block(self, x, p):
        def dense(name, x):
            return self.product[name](x, p[name].T if self.is_transposed[name] else p[name])

        def parts(group, x):
            if group not in p:
                return [dense(name, x) for name in PARTS[group]]
            return self.cut(dense(group, x), np.cumsum([*PARTS[group].values()]).tolist())

        x += dense("out", self.attend(*parts("attention", x * p["gain"])))
        gate, up = parts("mlp", x)
        return x + dense("down", jax.nn.silu(gate) * up)

    def __call__(self, params, tokens):
        def step(index, x):
            return self.block(x, jax.tree.map(lambda w: w[index], params["layers"]))

        x = self.look_up(params["table"], tokens)
        if self.loop == "scan":
            x = lax.scan(lambda x, p: (self.block(x, p), None), x, params["layers"])[0]
        elif self.loop == "fori_loop":
            x = lax.fori_loop(0, LAYERS, step, x)
        else:
            for index in range(LAYERS):
                x = step(index, x)
        return x @ params["table"].T

    def trace(self):
        tokens = np.zeros((self.batch, LENGTH), np.int32)
        if self.closes_over_tokens:
            return ot.trace_matrices(lambda p: self(p, jnp.asarray(tokens)), self.params())
        return ot.trace_matrices(self, self.params(), tokens)


@pytest.mark.parametrize("seed", range(30))
def test_every_writing_gives_muon_the_same_matrices_or_is_refused(seed):
    writing = Writing(seed)
    if writing.closes_over_tokens and PRODUCTS[4] in writing.product.values():
        # The fixed factor and the tokens are then both constants, and either may be the input.
        with pytest.raises(ValueError, match="may be an input or a part of the weight"):
            writing.trace()
        return
    table = writing.trace()
    assert (table["table"], table.roles["table"]) == (None, "table")
    assert (table["layers/gain"], table.roles["layers/gain"]) == (None, "vector")
    for name, (inputs, outputs) in writing.sides.items():
        matrix = table[f"layers/{name}"]
        assert matrix.inputs == ((2,) if writing.is_transposed[name] else (1,))
        found = []
        for piece, shape in axes.pieces(matrix, writing.params()["layers"][name].shape):
            found += [axes.sides(piece, shape)] * math.prod(axes.batch_shape(piece, shape))
        assert sorted(found) == sorted([(inputs, size) for size in outputs] * LAYERS)
