import itertools
import math
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optim_transforms as ot
from optim_transforms._core import paths
from tests.helpers import FULL, compilations, rows_of

pytestmark = pytest.mark.usefixtures("standard_promotion")

KEY = jax.random.key(0)
TOKENS = jax.ShapeDtypeStruct((2, 6), jnp.int32)
X = jax.ShapeDtypeStruct((5, 3), jnp.float32)


def shape(*lengths):
    return jax.ShapeDtypeStruct(lengths, jnp.float32)


def linen_rates(optimizer, small, large, batch):
    def loss_of(model):
        return lambda variables, batch: jnp.mean(model.apply(variables, batch) ** 2)

    shapes = [jax.eval_shape(model.init, KEY, batch) for model in (small, large)]
    rates = ot.transfer_rates(optimizer, (loss_of(small), loss_of(large)), *shapes, batch)
    assert list(rates) == [name for name in paths.named_leaves(shapes[1]) if "stats" not in name]
    return {name.removeprefix("params/"): factor for name, factor in rates.items()}


def not_one(rates):
    return {name: factor for name, factor in rates.items() if factor != pytest.approx(1)}


class Block(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(x.shape[-1] // 4, name="attention")(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(self.hidden)(nn.LayerNorm()(x)))
        return x + nn.Dense(x.shape[-1])(hidden), None


class Transformer(nn.Module):
    width: int
    hidden: int
    depth: int
    scan: bool = False
    tied: bool = False

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(11, self.width)
        x = embed(tokens) + self.param("positions", nn.initializers.zeros, (6, self.width))
        if self.scan:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, length=self.depth, **axes)(self.hidden, name="Block")(x, None)
        for _ in range(0 if self.scan else self.depth):
            x, _ = Block(self.hidden)(x)
        return embed.attend(x) if self.tied else nn.Dense(11)(x)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scans", [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize("optimizer", [ot.adamw, ot.muon])
def test_a_linen_transformer(optimizer, scans, tied):
    """The width grows 4 times, the MLP's 9 times and the depth 3 times."""
    small = Transformer(4, 8, 1, scans[0], tied)
    large = Transformer(16, 72, 3, scans[1], tied)
    if optimizer is ot.adamw:
        square, up, down = 1 / 4, 1 / 4, 1 / 9
    else:  # √(outputs/inputs) over √max(inputs, outputs)
        square, up, down = 1 / 2, 1 / 2, 2 / 9
    expected = {} if tied else {"Dense_0/kernel": 1 / 4}
    for block in ["Block"] if scans[1] else ["Block_0", "Block_1", "Block_2"]:
        expected |= {f"{block}/attention/{n}/kernel": square for n in ("query", "key", "value")}
        expected[f"{block}/attention/out/kernel"] = square / 3
        expected[f"{block}/Dense_0/kernel"] = up
        expected[f"{block}/Dense_1/kernel"] = down / 3
    assert not_one(linen_rates(optimizer, small, large, TOKENS)) == pytest.approx(expected)


class Flat(nn.Module):
    width: int
    hidden: int
    depth: int

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.width)(x)
        for _ in range(self.depth):
            hidden = nn.relu(nn.Dense(self.hidden)(x))
            x += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(hidden)))
        return nn.Dense(1)(x)


def test_layers_that_are_only_numbered_are_matched_by_their_order_in_the_block():
    rates = linen_rates(ot.adamw, Flat(4, 6, 2), Flat(8, 30, 5), X)
    factors = [rates[f"Dense_{number}/kernel"] for number in range(17)]
    assert factors == pytest.approx([1, *[1 / 2, 1 / 2 * 2 / 5, 1 / 5] * 5, 1 / 2])


class ResNet(nn.Module):
    stages: tuple

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(self.stages[0][0], (3, 3), name="stem")(x)
        for stage, (channels, blocks) in enumerate(self.stages):
            for block in range(blocks):
                name = f"{stage}_{block}"
                y = nn.relu(nn.Conv(channels, (3, 3), name=f"first_{name}")(x))
                y = nn.Conv(channels, (3, 3), name=f"second_{name}")(y)
                if x.shape != y.shape:
                    x = nn.Conv(channels, (1, 1), name=f"shortcut_{name}")(x)
                x = nn.relu(x + nn.BatchNorm(use_running_average=True)(y))
        return nn.Dense(2, name="head")(x.mean((1, 2)))


def test_a_resnet_with_stages_and_shortcuts():
    small, large = ResNet(((4, 1), (8, 2))), ResNet(((8, 2), (32, 4)))
    expected = {"head/kernel": 1 / 4, "shortcut_1_0/kernel": 1 / 2}
    for stage, growth, blocks in [(0, 2, 2), (1, 4, 4)]:
        for block in range(blocks):
            expected[f"first_{stage}_{block}/kernel"] = 1 / growth
            expected[f"second_{stage}_{block}/kernel"] = 1 / growth / 2
    expected["first_1_0/kernel"] = 1 / 2
    rates = linen_rates(ot.adamw, small, large, shape(2, 4, 4, 1))
    assert not_one(rates) == pytest.approx(expected)


class InNnx(nnx.Module):
    def __init__(self, width, depth, rngs):
        self.embed = nnx.Embed(11, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.layers = nnx.vmap(lambda key: nnx.Linear(width, width, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), depth)
        )

    def __call__(self, tokens):
        scan = nnx.scan(lambda x, layer: x + layer(nnx.gelu(x)), out_axes=nnx.Carry)
        return self.embed.attend(scan(self.dropout(self.norm(self.embed(tokens))), self.layers))


def test_an_nnx_module_with_scanned_layers_and_a_tied_head():
    small = nnx.eval_shape(lambda: InNnx(4, 2, nnx.Rngs(0)))
    large = nnx.eval_shape(lambda: InNnx(16, 6, nnx.Rngs(0)))
    rates = ot.transfer_rates(ot.muon, lambda model, x: model(x).mean(), small, large, TOKENS)
    assert not_one(rates) == pytest.approx({"layers/kernel": 1 / 2 / 3})
    assert list(rates) == list(paths.named_leaves(nnx.state(large, nnx.Param)))


def test_an_equinox_module_from_shapes_with_nothing_compiled():
    def make(width, depth):
        layers = [eqx.nn.MLP(3, 2, width, depth, key=KEY), eqx.nn.Dropout(inference=True)]
        return eqx.nn.Sequential(layers)

    small, large = eqx.filter_eval_shape(make, 4, 2), eqx.filter_eval_shape(make, 4096, 3)
    with compilations() as events:
        rates = ot.transfer_rates(ot.muon, lambda m, x: jax.vmap(m)(x).sum(), small, large, X)
    assert not events
    factors = [rates[f"layers/0/layers/{number}/weight"] for number in range(4)]
    assert factors == pytest.approx([1, 1 / 32, 1 / 32, 1 / 1024])
    assert len(rates) == 8


def perceptron(layers, x):
    for weight in layers:
        x = jnp.tanh(x @ weight)
    return x.sum()


def widths(*lengths):
    return [shape(*pair) for pair in itertools.pairwise(lengths)]


KIN = {
    "optax.adam": optax.adam,
    "optax.adamw": partial(optax.adamw, mask=[False, True, True]),
    "clipped": lambda rate: optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate)),
    "wrapped": lambda rate: ot.monitored(ot.guarded(ot.adamw(rate), max_norm=1, spikes=6)),
    "accumulated": lambda rate: ot.averaged(ot.accumulate(ot.nadam(rate), 2), 0.9),
    "int8": partial(ot.adamw, mu_dtype=jnp.int8, nu_dtype=jnp.int8),
    "rmsprop": ot.rmsprop,
    "lion": ot.lion,
    "schedule-free": ot.schedule_free_adamw,
    "pytorch.adamw": ot.pytorch.adamw,
}


@pytest.mark.parametrize("optimizer", rows_of(KIN, *KIN))
def test_adam_and_its_kin(optimizer):
    rates = ot.transfer_rates(optimizer, perceptron, widths(3, 4, 8, 2), widths(3, 8, 64, 2), X)
    assert rates == {"0": 1, "1": 1 / 2, "2": 1 / 8}


ORTHOGONALIZED = {
    "muon": ot.muon,
    "width": partial(ot.muon, scaling="width"),
    "a function": partial(ot.muon, scaling=lambda inputs, outputs: 1 / inputs),
    "normuon": ot.normuon,
    "adamuon": partial(ot.adamuon, fallback=optax.adam(1.0)),
}


@FULL
@pytest.mark.parametrize("optimizer", ORTHOGONALIZED.values(), ids=ORTHOGONALIZED)
def test_the_spectral_norm_of_a_real_step_keeps_its_proportion(optimizer):
    def proportion(shapes, rates):
        """For a gradient whose singular values are all equal, and whose entries are all ±1."""
        inputs, outputs = shapes[1].shape
        rows, columns = np.indices((inputs, outputs))
        hadamard = np.float32((-1.0) ** np.bitwise_count(rows & columns))
        grads = [jnp.ones(shapes[0].shape), jnp.asarray(hadamard), jnp.ones(shapes[2].shape)]
        matrices = ot.trace_matrices(perceptron, shapes, X)
        tx = optimizer(1.0, coefficients=ot.zolotarev(), matrices=matrices)
        tx = ot.grouped(tx, rates=rates)
        step = jax.jit(tx.update)(grads, tx.init(grads), grads)[0][1]
        return np.linalg.norm(np.float64(step), 2) / math.sqrt(outputs / inputs)

    small, large = widths(3, 4, 8, 2), widths(3, 32, 16, 2)
    rates = ot.transfer_rates(optimizer, perceptron, small, large, X)
    assert proportion(large, rates) == pytest.approx(proportion(small, {}), rel=0.02)


def test_the_blocks_of_a_fused_matrix_may_grow_differently():
    def loss(p, x):
        width = p["first"].shape[1]
        query, key = jnp.split(p["fused"] @ jnp.tanh(x @ p["first"]).T, [width])
        return (jnp.tanh(query.T @ p["left"]) * (key.T @ p["right"])).sum()

    def model(width):
        heads = {"left": shape(width, 2), "right": shape(2, 2)}
        return {"first": shape(3, width), "fused": shape(width + 2, width), **heads}

    rates = ot.transfer_rates(ot.muon, loss, model(4), model(16), X)
    np.testing.assert_allclose(rates["fused"], [[1 / 2]] * 16 + [[1 / 4]] * 2, rtol=1e-6)


def test_a_head_that_is_a_vector_and_a_frozen_leaf():
    small, large = [*widths(3, 4, 4), shape(4)], [*widths(3, 8, 8), shape(8)]

    def optimizer(rate):
        return ot.grouped(ot.adam(rate), frozen="0")

    assert ot.transfer_rates(optimizer, perceptron, small, large, X) == {"1": 1 / 2, "2": 1 / 2}


def gates(x, p):
    return jax.nn.softmax(x @ p["b"])


BLOCKS = {
    "a nonlinearity last": (lambda x, p: x + jnp.tanh(x @ p["a"]), "a"),
    "a sigmoid last": (lambda x, p: x + jax.nn.sigmoid(x @ p["a"]), "a"),
    "post-norm": (lambda x, p: jax.nn.standardize(2 * x + jnp.tanh(x @ p["a"]) @ p["b"]), "b"),
    "a norm in the branch": (lambda x, p: jax.nn.standardize(x @ p["a"] @ p["b"]) + x, "b"),
    "in parallel": (lambda x, p: x + jnp.tanh(x) @ p["a"] + jnp.sin(x) @ p["b"], "ab"),
    "a router": (lambda x, p: x + gates(x, p) * (x @ p["a"]), "a"),
    "a difference": (lambda x, p: x - jnp.tanh(x @ p["a"]) @ p["b"], "b"),
    "remat": (jax.checkpoint(lambda x, p: x + jnp.tanh(x @ p["a"]) @ p["b"]), "b"),
    "the input again": (lambda x, p: x + p["input"] + jnp.tanh(x) @ p["a"], "a"),
    "no skip": (lambda x, p: jnp.tanh(x @ p["a"] + jnp.sin(x) @ p["b"]), ""),
    "an adapter": (lambda x, p: jnp.tanh(x @ p["c"] + 2 * (x @ p["a"]) @ p["b"]), ""),
    "a gated skip": (lambda x, p: x * gates(x, p) + x @ p["a"], ""),
    "a recurrence": (
        lambda x, p: jax.lax.scan(
            lambda h, row: (jnp.tanh(row @ p["a"] + h @ p["b"]),) * 2, jnp.zeros(4), x
        )[1],
        "",
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_which_products_are_added_to_the_residual_stream(name):
    block, added = BLOCKS[name]

    def loss(p, x):
        y = first = x @ p["first"]
        for layer in p["layers"]:
            y = block(y, layer | {"input": first})
        return jnp.mean((y @ p["last"] - x) ** 2)

    def model(depth):
        layers = [dict.fromkeys("abc", shape(4, 4))] * depth
        return {"first": shape(3, 4), "layers": layers, "last": shape(4, 3)}

    expected = {f"layers/{layer}/{leaf}": 1 / 2 for layer in range(4) for leaf in added}
    assert not_one(ot.transfer_rates(ot.adam, loss, model(2), model(4), X)) == expected


UNKNOWN = {
    "sgd": ot.sgd,
    "soap": ot.soap,
    "lamb": ot.lamb,
    "adafactor": ot.adafactor,
    "optax.lamb": optax.lamb,
    "optax.muon": optax.contrib.muon,
    "a fallback.muon": partial(ot.muon, fallback=ot.sgd(0.1)),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_optimizer_with_no_rule_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"no rule for {name.split('.')[-1]}, whose step"):
        ot.transfer_rates(UNKNOWN[name], perceptron, widths(3, 4, 4, 2), widths(3, 8, 8, 2), X)


def in_a_while_loop(layers, x):
    x = x @ layers[0]
    x = jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: x + x @ layers[1], x)
    return (x @ layers[2]).sum()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"optimizer": ot.adam(0.1)}, "optimizer must be a function"),
        ({"optimizer": lambda _: ot.adam}, "must be a GradientTransformation"),
        ({"loss": (perceptron,)}, "or a pair of them"),
        ({"loss": in_a_while_loop}, "while_loop"),
        ({"small": widths(3, 4, 2)}, r"large\['1'\], which is a hidden matrix, has no counterpart"),
        ({"large": widths(3, 8, 2)}, r"small\['1'\], which is a hidden matrix, has no counterpart"),
        ({"large": widths(3, 8, 16, 32, 2)}, r"large\['1'\] and its like have the shapes"),
        (
            {
                "loss": (perceptron, lambda p, x: perceptron(p.values(), x)),
                "large": dict(zip("abc", widths(3, 8, 8, 2), strict=True)),
            },
            r"large\['a'\].* no path is the same",
        ),
    ],
)
def test_what_does_not_match_is_refused(wrong, message):
    small, large = widths(3, 4, 4, 2), widths(3, 8, 8, 2)
    right = {"optimizer": ot.adam, "loss": perceptron, "small": small, "large": large, "batch": X}
    with pytest.raises(ValueError, match=message):
        ot.transfer_rates(**right | wrong)
