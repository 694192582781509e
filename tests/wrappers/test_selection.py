import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import first_update, shapes

MODEL = shapes(
    {
        "embed": {"table": (9, 4), "norm": (4,)},
        "encoder": {f"layer_{i}": {"kernel": (4, 4), "norm_2": (4,)} for i in (9, 10, 11)},
        "head": {"kernel": (4, 2)},
    }
)


def test_matching_is_a_mask_for_us_and_for_optax(standard_promotion):
    params = {
        "out[0]": jnp.ones(()),
        "out0": jnp.ones(()),
        "a": {"kernel": jnp.ones(()), "b": None},
    }
    mask, zeros = ot.matching("out[0]", "*kernel"), optax.tree.zeros_like(params)
    for library in (ot, optax):
        updates = first_update(library.add_decayed_weights(1.0, mask), params, zeros)
        assert updates == {"out[0]": 1, "out0": 0, "a": {"kernel": 1, "b": None}}


def test_layer_decay_counts_from_the_last_layer():
    table = ot.layer_decay(MODEL, 0.5, "encoder/layer_*")
    by_layer = {9: 0.125, 10: 0.25, 11: 0.5}
    assert table == {"embed/table": 0.0625, "embed/norm": 0.0625} | {
        f"encoder/layer_{i}/{leaf}": factor
        for i, factor in by_layer.items()
        for leaf in ("kernel", "norm_2")
    }
    assert "embed/norm" not in ot.layer_decay(MODEL, 0.5, "encoder/layer_*", embeddings="*table")
    assert "embed/table" not in ot.layer_decay(MODEL, 0.5, "encoder/layer_*", embeddings=())


@pytest.mark.parametrize("axis", [1, -2])
def test_layer_decay_for_stacked_layers(axis):
    params = {"embedding": jnp.ones((9, 4)), "blocks": jnp.ones((4, 3, 2)), "head": jnp.ones(2)}
    tx = ot.grouped(ot.sgd(1.0), rates=ot.layer_decay(params, 0.5, "blocks", axis=axis))
    updates = first_update(tx, params, params)
    np.testing.assert_array_equal(-updates["blocks"][0, :, 0], [0.125, 0.25, 0.5])
    assert (-updates["embedding"][0, 0], -updates["head"][0]) == (0.0625, 1)


def test_layer_decay_knows_an_equinox_embedding_by_its_type():
    key = jax.random.key(0)
    model = {"words": eqx.nn.Embedding(9, 4, key=key), "mlp": eqx.nn.MLP(4, 4, 4, 1, key=key)}
    table = ot.layer_decay(model, 0.5, "mlp/layers/*")
    assert (table["words/weight"], table["mlp/layers/1/bias"]) == (0.125, 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ot.matching(), "needs a pattern"),
        (lambda: ot.matching(3), "must be a pattern"),
        (lambda: ot.matching("kernel")(MODEL), r"'kernel' in matching\(\).*'head/kernel'"),
        (lambda: ot.layer_decay(MODEL, 0.5, "encoder/*"), "no layer number.*pass axis="),
        (lambda: ot.layer_decay(MODEL, 0.5, "decoder/*"), "in layers= matches no"),
        (lambda: ot.layer_decay(MODEL, 1.5, "encoder/layer_*"), r"decay must be in \[0, 1\]"),
        (lambda: ot.layer_decay(MODEL, 0.5, "encoder/*", axis=1), "norm_2.*axis=1 does not hold"),
        (lambda: ot.layer_decay(MODEL, 0.5, "e*", axis=0), "does not hold 4 layers"),
        (lambda: ot.layer_decay(MODEL, 0.5, "encoder/layer_*", embeddings="x"), "in embeddings="),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_head_that_is_named_like_a_table_stays_at_1():
    params = shapes({"embed_in.weight": (9, 4), "layers.0.w": (4, 4), "embed_out.weight": (9, 4)})
    assert ot.layer_decay(params, 0.5, "layers.*") == {"embed_in.weight": 0.25, "layers.0.w": 0.5}


@pytest.mark.parametrize(
    "name",
    ["patch_embed.proj.weight", "bert.embeddings.LayerNorm.bias", "PatchEmbed_0/Conv_0/kernel"],
)
def test_all_of_an_embedding_module_gets_the_embeddings_factor(name):
    others = ["blocks.0.w", "blocks.1.w", "norm.weight", "embed_out.weight", "cls.predictions.bias"]
    params = dict.fromkeys([name, *others], jnp.ones(2))
    assert ot.layer_decay(params, 0.5, "blocks.*") == {name: 0.125, others[0]: 0.25, others[1]: 0.5}


@pytest.mark.parametrize(
    "layers", [["stage_0/block_*", "stage_1/block_*"], "stage_?/block_*", "stage_*/block_*"]
)
def test_numbers_that_restart_in_each_stage_are_refused(layers):
    params = {f"stage_{s}": {f"block_{b}": 0.0 for b in range(2)} for s in range(2)}
    with pytest.raises(ValueError, match="restart in each stage"):
        ot.layer_decay(params, 0.5, layers)


def test_two_towers_may_share_their_numbers():
    params = {tower: {"layer_0": 0.0, "layer_1": 0.0} for tower in ("image", "text")}
    table = ot.layer_decay(params, 0.5, ["image/layer_*", "text/layer_*"])
    assert list(table.values()) == [0.25, 0.5, 0.25, 0.5]
