"""`trace_matrices` on real models."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optim_transforms as ot
from optim_transforms import Matrix
from optim_transforms._core import paths
from tests import models
from tests.helpers import shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")

IN_OUT, OUT_IN = Matrix((0,), (1,)), Matrix((1,), (0,))
TOKENS = jax.ShapeDtypeStruct((2, models.LENGTH), jnp.int32)


def matrices(function, params, *args):
    """The table's matrices, which must not depend on the names."""
    table = ot.trace_matrices(function, params, *args)
    leaves, structure = jax.tree.flatten(params)
    unnamed = ot.trace_matrices(lambda p, *a: function(structure.unflatten(p), *a), leaves, *args)
    assert [*unnamed.values()] == [*table.values()]
    return {name.removeprefix("params/"): matrix for name, matrix in table.items() if matrix}


def linen(model, *args):
    return matrices(model.apply, jax.eval_shape(model.init, jax.random.key(0), *args), *args)


def in_nnx(make, *args):
    graph, params, rest = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))), nnx.Param, ...)
    return matrices(lambda p, rest, *a: nnx.merge(graph, p, rest)(*a), params, rest, *args)


@pytest.mark.parametrize("scan", [False, True])
def test_a_linen_transformer_is_read_as_its_names_are(scan):
    model = models.LinenTransformer(scan)
    named = ot.find_matrices(jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"])
    assert linen(model, TOKENS) == {name: matrix for name, matrix in named.items() if matrix}


@pytest.mark.parametrize("batch", [1, 2])
def test_a_linen_decoder_with_grouped_queries_and_dense_experts(batch):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            def rotated(x):
                return x * 0.6 + jnp.concatenate([-x[..., 2:], x[..., :2]], -1) * 0.8

            q, k, v = jnp.split(nn.DenseGeneral((6, 4), name="qkv")(nn.RMSNorm()(x)), [4, 5], 2)
            mixed = jax.nn.dot_product_attention(rotated(nn.RMSNorm()(q)), rotated(k), v)
            x += nn.DenseGeneral(8, axis=(2, 3), name="out")(mixed)
            wi = self.param("wi", nn.initializers.zeros, (3, 8, 10))
            wo = self.param("wo", nn.initializers.zeros, (3, 5, 8))
            hidden = nn.glu(jnp.einsum("btd,edh->bteh", x, wi))
            gates = nn.softmax(nn.Dense(3, name="router")(x))
            return x + jnp.einsum("bteh,ehd,bte->btd", hidden, wo, gates), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(11, 8)
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
            return embed.attend(nn.scan(Block, **options)(name="s")(embed(tokens), None)[0])

    assert linen(Model(), jnp.zeros((batch, 6), jnp.int32)) == {
        "s/qkv/kernel": Matrix((1,), (2, 3), (16, 4, 4)),
        "s/out/kernel": Matrix((1, 2), (3,)),
        "s/router/kernel": Matrix((1,), (2,)),
        "s/wi": Matrix((2,), (3,), 2),
        "s/wo": Matrix((2,), (3,)),
    }


@pytest.mark.parametrize("heads", [1, 2])
def test_attention_from_learned_queries(heads):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            z = jnp.tile(self.param("latents", nn.initializers.zeros, (1, 5, 8)), (len(x), 1, 1))
            z += nn.MultiHeadAttention(heads, name="read")(nn.LayerNorm()(z), nn.Dense(8)(x))
            return nn.Dense(2)(z)

    expected = {f"read/{n}/kernel": Matrix((0,), (1, 2)) for n in ("key", "value")}
    found = linen(Model(), shapes((2, 7, 3)))
    assert found == expected | {"read/out/kernel": Matrix((0, 1), (2,))}


def test_rematerialized_layers_scanned_on_axis_1():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x *= jnp.exp(self.param("A_log", nn.initializers.zeros, (8,)))
            return x + nn.MultiHeadDotProductAttention(2, name="mix")(x), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(11, 8)
            options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 3}
            x, _ = nn.scan(nn.remat(Block), **options)(name="s")(embed(tokens), None)
            return embed.attend(x)

    expected = {f"s/mix/{n}/kernel": Matrix((0,), (2, 3)) for n in ("query", "key", "value")}
    assert linen(Model(), TOKENS) == expected | {"s/mix/out/kernel": Matrix((0, 2), (3,))}


@pytest.mark.parametrize("outputs", [1, 4])
def test_a_head_with_no_name(outputs):
    model = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(8), nn.tanh, nn.Dense(outputs)])
    assert linen(model, shapes((2, 4))) == {"layers_2/kernel": IN_OUT}


def test_spectral_normalization():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in (5, 6, 2):
                x = nn.SpectralNorm(nn.Dense(width))(x, update_stats=False)
            return x

    variables = jax.eval_shape(Model().init, jax.random.key(0), x := shapes((2, 3)))
    params = variables.pop("params")
    found = matrices(
        lambda p, rest, x: Model().apply(rest | {"params": p}, x), params, variables, x
    )
    assert found == {"Dense_1/kernel": IN_OUT}


def test_linen_convolutions_and_einsum():
    layers = [nn.Conv(4, (3, 3)), nn.Conv(6, (3, 3)), nn.Conv(6, (3, 3), feature_group_count=6)]
    layers += [nn.ConvTranspose(5, (2, 2), transpose_kernel=True)]
    layers += [nn.Einsum((3, 5), "bhwi,oi->bhwo"), nn.Dense(2)]
    assert linen(nn.Sequential(layers), shapes((1, 8, 8, 3))) == {
        "layers_1/kernel": Matrix((0, 1, 2), (3,)),
        "layers_3/kernel": Matrix((0, 1, 3), (2,)),
        "layers_4/kernel": OUT_IN,
    }


@pytest.mark.parametrize("cell", [nn.OptimizedLSTMCell, nn.LSTMCell])
def test_a_recurrence_is_hidden_and_its_input_layer_is_not(cell):
    found = linen(nn.Sequential([nn.RNN(cell(5)), nn.Dense(2)]), shapes((2, 7, 3)))
    assert found == {f"layers_0/cell/h{gate}/kernel": IN_OUT for gate in "ifgo"}


def test_an_nnx_transformer():
    expected = {
        f"block/attention/{n}/kernel": Matrix((0,), (1, 2)) for n in ("query", "key", "value")
    }
    assert in_nnx(models.NnxTransformer, TOKENS) == expected | {
        "block/attention/out/kernel": Matrix((0, 1), (2,)),
        "block/up/kernel": IN_OUT,
        "conv/kernel": Matrix((0, 1), (2,)),
    }


def test_nnx_lora_with_dropout_and_batch_norm():
    def make(rngs):
        first, lora = nnx.Linear(3, 8, rngs=rngs), nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
        others = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        return nnx.Sequential(first, lora, *others, nnx.Linear(8, 2, rngs=rngs))

    graph, params, rest = nnx.split(make(nnx.Rngs(0)), nnx.Param, ...)
    found = matrices(lambda p, x: nnx.merge(graph, p, rest, copy=True)(x), params, shapes((4, 3)))
    assert found == {f"layers/1/{n}": IN_OUT for n in ("kernel", "lora/lora_a", "lora/lora_b")}


def test_a_leaf_that_is_no_array_is_refused():
    def split():
        layers = [nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(3)]
        return nnx.split(nnx.Sequential(*layers))

    def trace(graph, params):
        return ot.trace_matrices(lambda p, x: nnx.merge(graph, p)(x), params, shapes((2, 3)))

    with nnx.var_defaults(hijax=True):
        graph, params = split()
        with pytest.raises(ValueError, match=r"cannot follow params\['layers/0/kernel'\].*hijax"):
            trace(graph, params)
    state = ot.muon(0.1, matrices=trace(*split())).init(params)
    momentum = optax.tree.get(state.inner_state[0].inner_states["matrices"], "mu")
    assert [*paths.named_leaves(momentum)] == ["layers/1/kernel"]


def test_an_equinox_model_whose_functions_pass_untraced():
    model = eqx.filter_eval_shape(models.EquinoxTransformer, jax.random.key(0))
    dense = [f"attention/{n}_proj" for n in ("query", "key", "value", "output")]
    expected = {f"{n}/weight": OUT_IN for n in [*dense, "mlp/layers/0", "mlp/layers/1"]}
    found = matrices(lambda model, tokens: jax.vmap(model)(tokens), model, TOKENS)
    assert found == expected | {"mix/weight": Matrix((1, 2), (0,))}


def test_an_equinox_recurrence_and_transposed_convolution():
    key = jax.random.key(0)
    up, head = eqx.nn.ConvTranspose1d(5, 4, 3, key=key), eqx.nn.Conv1d(4, 2, 1, key=key)

    def forward(layers, xs):
        states = jax.lax.scan(lambda h, x: (layers[0](x, h),) * 2, jnp.zeros(5), xs)[1]
        return layers[2](layers[1](states.T))

    found = matrices(forward, [eqx.nn.GRUCell(3, 5, key=key), up, head], shapes((7, 3)))
    assert found == {"0/weight_hh": Matrix((1,), (0,), 3), "1/weight": Matrix((1, 2), (0,))}


def test_haiku():
    def forward(tokens):
        x = hk.Conv1DTranspose(6, 3, name="a")(hk.Embed(11, 8)(tokens))
        x = hk.experimental.layer_stack(3, name="b")(lambda x: hk.Linear(6)(x))(x)
        lstm = hk.LSTM(5)
        return hk.Linear(11)(hk.dynamic_unroll(lstm, x, lstm.initial_state(x.shape[1]))[0])

    model = hk.without_apply_rng(hk.transform(forward))
    assert matrices(model.apply, jax.eval_shape(model.init, jax.random.key(0), TOKENS), TOKENS) == {
        "a/w": Matrix((0, 2), (1,)),
        "b/linear/w": Matrix((1,), (2,)),
        "lstm/linear/w": Matrix((0,), (1,), 4),
    }
