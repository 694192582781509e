"""`find_matrices` on real models and on plain trees."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optim_transforms as ot
from optim_transforms import Matrix
from tests import models
from tests.helpers import shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")

DENSE, TRANSPOSED = Matrix((0,), (1,)), Matrix((1,), (0,))
KEY = jax.random.key(0)


def matrices(params, overrides=None):
    found = ot.find_matrices(params, overrides)
    assert len(found) == len(jax.tree.leaves(params))
    return {name: matrix for name, matrix in found.items() if matrix}


def attention(prefix, stacked=0):
    a, b, c = range(stacked, stacked + 3)
    found = {f"{prefix}/{name}/kernel": Matrix((a,), (b, c)) for name in ("query", "key", "value")}
    return found | {f"{prefix}/out/kernel": Matrix((a, b), (c,))}


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("use_bias", [False, True])
def test_linen_transformer(scan, use_bias):
    params = jax.eval_shape(models.LinenTransformer(scan, use_bias).init, KEY, models.tokens())
    dense = Matrix((1,), (2,)) if scan else DENSE
    assert matrices(params) == attention("params/body/attention", int(scan)) | {
        "params/body/up/kernel": dense,
        "params/body/down/kernel": dense,
    }


def test_linen_convolutions():
    params = jax.eval_shape(models.LinenConvNet().init, KEY, jnp.ones((1, 8, 8, 3)))["params"]
    assert matrices(params) == {
        "stem/kernel": Matrix((0, 1, 2), (3,)),
        "body/biased/kernel": Matrix((1, 2, 3), (4,)),
        "body/bare/kernel": Matrix((1, 2, 3), (4,)),
        "Conv_0/kernel": Matrix((0, 1), (2,)),
        "Conv_1/kernel": Matrix((0, 1), (2,)),
    }


def test_linen_partitioned_boxes():
    layer = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.zeros, (None, None)))
    assert matrices(layer.init(KEY, jnp.ones(2))) == {"params/kernel": DENSE}


def test_linen_dense_with_several_output_axes():
    params = jax.eval_shape(nn.DenseGeneral((2, 4)).init, KEY, jnp.ones(8))
    assert matrices(params) == {"params/kernel": Matrix((0,), (1, 2))}


def test_nnx():
    params = nnx.state(nnx.eval_shape(lambda: models.NnxTransformer(nnx.Rngs(0))), nnx.Param)
    assert matrices(params) == attention("block/attention") | {
        "block/up/kernel": DENSE,
        "conv/kernel": Matrix((0, 1), (2,)),
    }


def test_nnx_stacked_by_vmap():
    def build(key):
        return nnx.state(models.NnxBlock(nnx.Rngs(key)), nnx.Param)

    params = jax.eval_shape(jax.vmap(build), jax.random.split(KEY, 3))
    assert matrices(params) == attention("attention", 1) | {"up/kernel": Matrix((1,), (2,))}


@pytest.mark.parametrize("stacked", [0, 1])
def test_equinox(stacked):
    build, key = models.EquinoxTransformer, KEY
    if stacked:
        build, key = eqx.filter_vmap(build), jax.random.split(KEY, 3)
    a, b, c = range(stacked, stacked + 3)
    dense = [f"attention/{n}_proj" for n in ("query", "key", "value", "output")]
    dense += ["mlp/layers/0", "mlp/layers/1"]
    assert matrices(eqx.filter_eval_shape(build, key)) == {
        "mix/weight": Matrix((b, c), (a,)),
        **{f"{name}/weight": Matrix((b,), (a,)) for name in dense},
    }


def test_equinox_convolutional_net():
    net = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(3, 4, 3, key=KEY),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.ConvTranspose2d(4, 5, 3, key=KEY),
            eqx.nn.GRUCell(5, 6, key=KEY),
            eqx.nn.WeightNorm(eqx.nn.Linear(6, 4, key=KEY)),
        ]
    )
    assert matrices(net) == {
        "layers/0/weight": Matrix((1, 2, 3), (0,)),
        "layers/2/weight": Matrix((1, 2, 3), (0,)),
        "layers/3/weight_ih": TRANSPOSED,
        "layers/3/weight_hh": TRANSPOSED,
        "layers/4/layer/weight": TRANSPOSED,
    }


def test_haiku():
    params = {
        "classifier/~/embed": {"embeddings": (11, 8)},
        "classifier/~/conv2_d": {"w": (3, 3, 8, 8), "b": (8,)},
        "classifier/~/conv1_d": {"w": (3, 8, 8)},
        "classifier/multi_head_attention/query": {"w": (8, 8), "b": (8,)},
        "classifier/multi_head_attention/linear": {"w": (8, 8), "b": (8,)},
        "classifier/__layer_stack_no_per_layer/up": {"w": (4, 8, 16), "b": (4, 16)},
        "classifier/__layer_stack_no_per_layer/layer_norm": {"scale": (4, 8), "offset": (4, 8)},
        "classifier/logits": {"w": (8, 11), "b": (11,)},
    }
    assert matrices(shapes(params)) == {
        "classifier/~/conv2_d/w": Matrix((0, 1, 2), (3,)),
        "classifier/~/conv1_d/w": Matrix((0, 1), (2,)),
        "classifier/multi_head_attention/query/w": DENSE,
        "classifier/multi_head_attention/linear/w": DENSE,
        "classifier/__layer_stack_no_per_layer/up/w": Matrix((1,), (2,)),
    }


@pytest.mark.parametrize(
    ("module", "w", "b", "expected"),
    [
        ("conv2_d", (3, 3, 4, 6), (6, 1, 1), Matrix((0, 1, 2), (3,))),
        ("conv2_d", (3, 3, 3, 4, 6), (3, 6), Matrix((1, 2, 3), (4,))),
        ("conv2_d_transpose", (3, 3, 6, 4), (6,), Matrix((0, 1, 3), (2,))),
        ("conv2_d_transpose", (3, 3, 6, 4), None, Matrix((0, 1, 3), (2,))),
        ("conv1_d_transpose", (5, 3, 6, 4), (5, 6, 1), Matrix((1, 3), (2,))),
    ],
    ids=["channels first", "stacked", "transposed", "transposed with no bias", "all three"],
)
def test_haiku_convolutions(module, w, b, expected):
    assert matrices(shapes({module: {"w": w, "b": b}})) == {f"{module}/w": expected}


def test_dotted_checkpoint_names():
    hidden = [
        "transformer.h.0.attn.c_attn.weight",
        "model.layers.0.mlp.gate_proj.weight",
        "model.layers.0.self_attn.head_0.weight",
        "model.layers.0.pos_ffn.fc1.weight",
        "time_embed.linear_1.weight",
        "overhead.weight",
        "head_0.value.weight",
        "encoder.MultiHead_0.q.kernel",
    ]
    other = [
        "transformer.wte.weight",
        "transformer.wpe.weight",
        "model.embed_tokens.weight",
        "bert.embeddings.token_type_embeddings.weight",
        "lm_head.weight",
        "head.0.weight",
        "value_head.weight",
        "value.head.weight",
        "multi_label_head.weight",
        "W_unembed",
        "pos_table",
        "cls_token",
        "blocks.ln_1.weight",
        "blocks.b1",
        "block.relative_attention_bias.weight",
    ]
    assert matrices(shapes(dict.fromkeys(hidden + other, (8, 8)))) == dict.fromkeys(hidden, DENSE)


def test_stacked_dense_layers_with_the_names_of_attention():
    layer = {"kernel": (3, 8, 8), "bias": (3, 8)}
    params = shapes(dict.fromkeys(("query", "key", "value", "out"), layer))
    assert set(matrices(params).values()) == {Matrix((1,), (2,))}


def test_a_head_is_never_guessed_from_its_shape_or_place():
    params = shapes({"Embed_0": {"embedding": (11, 8)}, "Dense_0": {"kernel": (8, 11)}})
    assert matrices(params) == {"Dense_0/kernel": DENSE}


@pytest.mark.parametrize(
    "params",
    [
        {"experts": (4, 8, 16)},
        {"experts": {"kernel": (4, 8, 16)}},
        {"experts": {"kernel": (8, 8, 4), "bias": (8, 4)}},
    ],
)
def test_ambiguous_axes_show_the_entry_to_write(params):
    with pytest.raises(
        ValueError, match=r"matrices=\{'experts.*Matrix\(inputs=\(1,\), outputs=\(2,\)\)"
    ):
        ot.find_matrices(shapes(params))


def test_the_first_matching_override_wins():
    params = shapes({"a": {"w": (4, 6), "u": (4, 6)}, "head": (4, 6), "other": (4, 6)})
    fused = Matrix((0,), (1,), blocks=3)
    overrides = {"a/w": fused, "a/*": None, "head": TRANSPOSED}
    assert matrices(params, overrides) == {"a/w": fused, "head": TRANSPOSED, "other": DENSE}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"nothing*": None}, "'nothing\\*'.*matches no parameter"),
        ({"w": Matrix((0,), (-2,))}, "named twice"),
        ({"w": Matrix((0,), (1,), blocks=4)}, "6 outputs do not divide into 4"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(ValueError, match=message):
        ot.find_matrices(shapes({"w": (4, 6)}), overrides)


def test_a_pattern_may_name_a_leaf_in_another_partition():
    params = {"a": jnp.ones((2, 2)), "b": jnp.ones((2, 2))}
    tx = optax.masked(ot.muon(0.1, matrices={"b": None}), {"a": True, "b": False})
    assert [row.routing for row in ot.explain(tx, params).rows] == [DENSE, None]


def test_colliding_paths_are_refused():
    with pytest.raises(ValueError, match="Two leaves have the path 'a/b'"):
        ot.find_matrices(shapes({"a/b": (2, 2), "a": {"b": (2, 2)}}))
