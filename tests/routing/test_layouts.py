"""`layout=`, and what is said of trees that need one.

checkpoints.json has the names and shapes in these models' files on the Hugging Face hub, for the
whole of the ResNet and for all but the later blocks of the others.
"""

import json
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import optim_transforms as ot
from optim_transforms import Matrix
from optim_transforms._routing.names import Kernels
from tests.helpers import first_update, normal, shapes

IN_OUT, OUT_IN = Matrix((0,), (1,)), Matrix((1,), (0,))
CONV_1D, CONV_2D = Matrix((1, 2), (0,)), Matrix((1, 2, 3), (0,))
CHECKPOINTS = {
    model.split("/")[1]: shapes({name: tuple(shape) for name, shape in leaves.items()})
    for model, leaves in json.loads(
        (Path(__file__).parent / "checkpoints.json").read_text()
    ).items()
}
# For each model, the hidden layers by a regular expression. The rest must go to the fallback.
HIDDEN = {
    "distilgpt2": {r"\.c_(attn|fc|proj)\.weight": IN_OUT},
    "bert-base-uncased": {r"^bert\..*(query|key|value|dense)\.weight": OUT_IN},
    "t5-small": {r"\.(q|k|v|o|wi|wo)\.weight": OUT_IN},
    "vit-base-patch16-224": {r"(query|key|value|dense)\.weight": OUT_IN, r"projection\.w": CONV_2D},
    "resnet18.a1_in1k": {r"(conv\d|downsample\.0)\.weight": CONV_2D},
    "whisper-tiny": {r"(_proj|fc\d)\.weight": OUT_IN, r"conv\d\.weight": CONV_1D},
    "SmolLM2-135M-Instruct": {r"_proj\.weight": OUT_IN},
}


def doubts(params, **options):
    """The error that `init` gives for this tree, or nothing."""
    try:
        ot.explain(ot.muon(0.1, **options), params)
    except ValueError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("nested", [False, True], ids=["flat", "nested"])
@pytest.mark.parametrize("model", CHECKPOINTS)
def test_real_checkpoints(model, nested):
    flat = CHECKPOINTS[model]
    params = {"params": unflatten_dict(flat, sep=".")} if nested else flat
    found = ot.find_matrices(params, layout="pytorch")
    assert {n.removeprefix("params/").replace("/", "."): m for n, m in found.items()} == {
        name: next((m for words, m in HIDDEN[model].items() if re.search(words, name)), None)
        for name in flat
    }
    assert not doubts(params, layout="pytorch")


@pytest.mark.parametrize("model", ["bert-base-uncased", "t5-small", "SmolLM2-135M-Instruct"])
def test_without_the_layout_a_weight_is_read_as_before_and_refused(model):
    assert set(ot.find_matrices(CHECKPOINTS[model]).values()) == {IN_OUT, None}
    assert "pass layout='pytorch'" in doubts(CHECKPOINTS[model])


def test_weights_whose_biases_show_them_to_be_in_out_are_not_flagged():
    assert not doubts(CHECKPOINTS["distilgpt2"])


@pytest.mark.parametrize("prefix", ["", "module.", "base_model.model."])
def test_top_level_heads_and_tables(prefix):
    tops = ["fc.weight", "score.weight", "qa_outputs.weight", "shared.weight", "cls.a.b.weight"]
    inner = ["block.fc.weight", "output.dense.weight", "block.shared.weight"]
    params = shapes({prefix + name: (6, 4) for name in tops + inner})
    found = ot.find_matrices(params, layout="pytorch")
    assert {name for name in found if found[name]} == {prefix + name for name in inner}
    assert set(ot.find_matrices(params).values()) == {IN_OUT}


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("nano", [False, True])
def test_gpt2_and_nanogpt_have_one_set_of_names(nano, stack, bias):
    sizes = {
        "attn.c_attn": (4, 12),
        "attn.c_proj": (4, 4),
        "mlp.c_fc": (4, 16),
        "mlp.c_proj": (16, 4),
    }
    params = {f"h.{n}.weight": (*stack, *(s[::-1] if nano else s)) for n, s in sizes.items()}
    params |= {f"h.{name}.bias": (*stack, s[1]) for name, s in sizes.items() if bias}
    axes = (len(stack),), (len(stack) + 1,)
    found = ot.find_matrices(shapes(params), layout="pytorch")
    assert {found[f"h.{name}.weight"] for name in sizes} == {Matrix(*axes[:: -1 if nano else 1])}


def test_an_adapter_on_gpt2_is_an_ordinary_layer():
    params = {"c_attn.base_layer.weight": (4, 12), "c_attn.lora_B.default.weight": (12, 2)}
    assert list(ot.find_matrices(shapes(params), layout="pytorch").values()) == [IN_OUT, OUT_IN]


@pytest.mark.parametrize(
    ("module", "weight", "bias", "expected"),
    [
        ("0", (8, 4, 3), None, CONV_1D),
        ("up", (8, 4, 2, 2), (4,), Matrix((0, 2, 3), (1,))),
        ("conv_transpose", (4, 4, 3), (4,), Matrix((0, 2), (1,))),
        ("layers.up_proj", (2, 16, 8), (2, 16), Matrix((2,), (1,))),
        ("layers.up_proj", (2, 16, 8), None, None),
        ("layers.query", (12, 768, 768), None, None),
        ("attn.c_proj", (4, 4), (4,), None),
    ],
)
def test_weights_that_need_more_than_their_rank(module, weight, bias, expected):
    params = shapes({module: {"weight": weight, "bias": bias}})
    if expected:
        assert ot.find_matrices(params, layout="pytorch")[f"{module}/weight"] == expected
    else:
        with pytest.raises(ValueError, match="ambiguous"):
            ot.find_matrices(params, layout="pytorch")


@pytest.mark.parametrize(
    "build",
    [
        lambda **o: ot.muon(0.1, scaling="width", **o),
        lambda **o: ot.adamuon(0.1, **o),
        lambda **o: ot.normuon(0.1, **o),
        lambda **o: ot.pytorch.muon(0.1, **o),
        lambda **o: ot.orthogonalize(**o),
        lambda **o: ot.matrixwise(lambda u: jnp.cumsum(u, 0), **o),
        lambda **o: ot.route(
            lambda found: ot.matrixwise(lambda u: jnp.cumsum(u, 0), matrices=found),
            ot.scale_by_adam(),
            **o,
        ),
    ],
)
def test_the_step_is_that_of_the_transposed_model(build):
    w = normal(0, 12, 4)
    update = first_update(build(layout="pytorch"), *[{"up_proj.weight": w}] * 2)["up_proj.weight"]
    np.testing.assert_allclose(update.T, first_update(build(), w.T, w.T), atol=1e-5)
    with pytest.raises(ValueError, match="layout must be one of None, 'pytorch', 'maxtext'"):
        build(layout="torch")


def test_one_error_lists_every_convolution_and_suggests_only_the_layout():
    with pytest.raises(ValueError, match="pass layout='pytorch'") as error:
        ot.find_matrices(CHECKPOINTS["resnet18.a1_in1k"])
    assert str(error.value).count(" has shape ") == 20
    assert not re.search(r"inputs=\(\d", str(error.value))


def maxtext(layers):
    """`layers` is () or (L,)."""
    d, heads, size, hidden = 4096, 32, 128, 11008
    attention = {
        n: {"kernel": (d, *layers, heads, size)} for n in ("query", "key", "value", "wkv_b")
    }
    attention |= {"out": {"kernel": (heads, *layers, size, d)}, "sinks": (heads, *layers)}
    up, down = (d, *layers, hidden), (hidden, *layers, d)
    experts = {"wi_0": (8, *layers, d, hidden), "wi_1": (8, *layers, d, hidden)}
    experts |= {"wo": (8, *layers, hidden, d), "wi_0_bias": (8, *layers, hidden)}
    return {
        "self_attention": attention,
        "mlp": {"wi_0": {"kernel": up}, "wi_1": {"kernel": up}, "wo": {"kernel": down}},
        "MoeBlock_0": experts | {"gate": {"kernel": (d, *layers, 8)}},
        "pre_self_attention_layer_norm": {"scale": (d, *layers)},
    }


@pytest.mark.parametrize("layers", [(), (32,)], ids=["unscanned", "scanned"])
def test_maxtext(layers):
    decoder = {"layers": maxtext(layers), "logits_dense": {"kernel": (4096, 32000)}}
    params = shapes({"decoder": decoder, "token_embedder": {"embedding": (32000, 4096)}})
    found, n = ot.find_matrices(params, layout="maxtext"), len(layers)
    into_heads, dense = Matrix((0,), (1 + n, 2 + n)), Matrix((0,), (1 + n,))
    assert {k.removeprefix("decoder/layers/"): m for k, m in found.items() if m} == {
        **{f"self_attention/{k}/kernel": into_heads for k in ("query", "key", "value", "wkv_b")},
        "self_attention/out/kernel": Matrix((0, 1 + n), (2 + n,)),
        **{f"mlp/{k}/kernel": dense for k in ("wi_0", "wi_1", "wo")},
        **{f"MoeBlock_0/{k}": Matrix((1 + n,), (2 + n,)) for k in ("wi_0", "wi_1", "wo")},
        "MoeBlock_0/gate/kernel": dense,
    }
    assert not doubts(params, layout="maxtext")
    with pytest.raises(ValueError, match="pass layout='maxtext'"):
        ot.find_matrices(params)


FOUR = {k: v for k, v in maxtext((32,))["self_attention"].items() if k not in ("wkv_b", "sinks")}


@pytest.mark.parametrize(
    ("params", "name", "as_released", "doubt"),
    [
        (FOUR, "key/kernel", Matrix((1,), (2, 3)), "layout='maxtext'"),
        ({"kv_einsum/w": (2, 1, 2048, 256)}, "kv_einsum/w", Matrix((0, 1, 2), (3,)), "einsum"),
        ({"lora": {"a": (64, 4), "b": (4, 32)}}, "lora/b", None, "LoRA"),
        ([(100, 8), (8, 8), (8,), (8, 100)], "0", IN_OUT, "has no name"),
        (
            {"body/conv/kernel": (2, 3, 3, 4, 8)},
            "body/conv/kernel",
            Matrix((0, 1, 2, 3), (4,)),
            "may be a stack",
        ),
    ],
    ids=["MaxText", "Gemma", "LoRA", "Keras", "stack"],
)
def test_misread_leaves_are_refused_and_find_matrices_reads_them_as_before(
    params, name, as_released, doubt
):
    params = shapes(params)
    assert ot.find_matrices(params)[name] == as_released
    assert re.search(rf"params\['{name}'\].*{re.escape(doubt)}", doubts(params))
    assert not doubts(params, matrices={"*": None})
    assert not doubts(params, matrices=ot.find_matrices(params))


def test_keras_by_its_paths():
    params = {
        "sequential/embedding/embeddings": (100, 8),
        "sequential/dense/kernel": (8, 8),
        "sequential/dense/bias": (8,),
        "sequential/head/kernel": (8, 100),
    }
    explanation = ot.explain(ot.muon(0.1), shapes(params))
    matrices = [row.path for row in explanation.rows if row.routing == IN_OUT]
    assert matrices == ["sequential/dense/kernel"]
    reasons = [row.reason for row in explanation.rows]
    assert reasons == ["a vector", "rank 2, as (in, out)", "named as a table", "named as a head"]
    assert "fallback (named as a head)" in str(explanation)
    assert not explanation.warnings


def test_each_scope_is_read_once(monkeypatch):
    read, original = [], Kernels._common_stack
    monkeypatch.setattr(
        Kernels, "_common_stack", lambda self, scope: read.append(scope) or original(self, scope)
    )
    found = ot.find_matrices(shapes({f"Conv_{i}": {"kernel": (3, 3, 4, 4)} for i in range(2000)}))
    assert set(found.values()) == {Matrix((0, 1, 2), (3,))}
    assert len(read) == 2001


@pytest.mark.parametrize("inner", ["modules_to_save.default", "original_module", "base_layer"])
def test_heads_and_tables_that_peft_has_wrapped(inner):
    params = {
        f"base_model.model.{name}.{inner}.weight": (6, 4)
        for name in ("score", "model.embed_tokens")
    }
    assert not any(ot.find_matrices(shapes(params), layout="pytorch").values())
