"""Where names leave a leaf in doubt, `init` refuses it, and `find_matrices` reads it as ever."""

import re

import equinox as eqx
import jax
import pytest

import optim_transforms as ot
from optim_transforms import Matrix
from tests.helpers import shapes

IN_OUT, OUT_IN = Matrix((0,), (1,)), Matrix((1,), (0,))
GPT = {"wte.weight": (50, 8), "h.0.up.weight": (16, 8), "lm_head.weight": (50, 8)}
ATTENTION = {"query": {"kernel": (64, 12, 4, 8)}, "out": {"kernel": (64, 12, 32)}}
NAMED = {"hidden": {"kernel": (8, 8)}, "head": {"kernel": (8, 5)}}
WINDOW = Matrix((0, 1, 2), (3,))
DOUBTFUL = {
    "users": (NAMED | {"users": (50, 8)}, None, IN_OUT),
    "dwconv/kernel": (NAMED | {"dwconv": {"kernel": (7, 7, 1, 8), "bias": (8,)}}, None, WINDOW),
    "depthwise_conv/kernel": (NAMED | {"depthwise_conv": {"kernel": (3, 3, 8, 1)}}, None, WINDOW),
    "dwconv.weight": (GPT | {"dwconv.weight": (8, 1, 7, 7)}, "pytorch", Matrix((1, 2, 3), (0,))),
    "Dense_2/kernel": (
        {f"Dense_{i}": {"kernel": (8, n), "bias": (n,)} for i, n in enumerate([8, 8, 1])},
        None,
        IN_OUT,
    ),
    "layers/A_log": (
        {"head": (8, 5), "layers": {"A_log": (3, 8), "up": {"kernel": (3, 8, 8), "bias": (3, 8)}}},
        None,
        IN_OUT,
    ),
    "up_proj/weight/0": ({"head": (8, 5), "up_proj": {"weight": [(16, 8)]}}, None, IN_OUT),
    "transformer.shared.weight": (GPT | {"transformer.shared.weight": (50, 8)}, "pytorch", OUT_IN),
    "h.0.A_log": (GPT | {"h.0.A_log": (16, 4)}, "pytorch", OUT_IN),
    "lm_heads.0.weight": (GPT | {"lm_heads.0.weight": (50, 8)}, "pytorch", OUT_IN),
    "out/kernel": (
        ATTENTION | {"logits_dense": {"kernel": (8, 5)}},
        "maxtext",
        Matrix((0, 1), (2,)),
    ),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_leaf_is_refused_unless_it_is_given_or_frozen(name):
    tree, layout, released = DOUBTFUL[name]
    params = shapes(tree)
    with pytest.raises(ValueError, match=re.escape(f"params[{name!r}]")) as error:
        ot.muon(0.1, layout=layout).init(params)
    assert "matrices=ot.trace_matrices(loss, params, batch)" in str(error.value)
    assert "matrices=ot.find_matrices(params)" in str(error.value)
    table = ot.find_matrices(params, layout=layout)
    assert table[name] == released
    for matrices in (table, {name: None}):
        assert not ot.explain(ot.muon(0.1, layout=layout, matrices=matrices), params).warnings
    if name != "Dense_2/kernel":  # whose neighbours are in the same doubt
        assert not ot.explain(ot.grouped(ot.muon(0.1, layout=layout), frozen=name), params).warnings


BY_NAMES = {
    "muon": lambda: ot.muon(0.1),
    "adamuon": lambda: ot.adamuon(0.1),
    "normuon": lambda: ot.normuon(0.1),
    "soap": lambda: ot.soap(0.1),
    "orthogonalize": ot.orthogonalize,
    "matrixwise": lambda: ot.matrixwise(lambda u: u),
    "route": lambda: ot.route(lambda found: ot.first_moment(0.9), ot.first_moment(0.9)),
    "under wrappers": lambda: ot.guarded(ot.grouped(ot.muon(0.1), starts={"*": 3})),
}


@pytest.mark.parametrize("name", BY_NAMES)
def test_every_reader_of_names_refuses_a_plain_mlp_and_a_list(name):
    mlp = eqx.filter(eqx.nn.MLP(4, 3, 8, 2, key=jax.random.key(0)), eqx.is_array)
    for params in (mlp, shapes([(9, 4), (4, 4), (4,), (4, 9)])):
        with pytest.raises(ValueError, match="Names do not settle"):
            BY_NAMES[name]().init(params)


@pytest.mark.parametrize("build", [ot.normuon, ot.pytorch.muon])
def test_pytorchs_weights_need_their_layout(build):
    params = shapes({"up.weight": (16, 8)})
    with pytest.raises(ValueError, match="layout='pytorch'"):
        build(0.1).init(params)
    assert ot.explain(build(0.1, layout="pytorch"), params).rows[0].routing == OUT_IN


@pytest.mark.parametrize("tree", [(3, 1), [(3, 4), (4,)], {"users": (3, 1), "bias": (1,)}])
def test_one_bare_matrix_has_no_doubt(tree):
    assert IN_OUT in [row.routing for row in ot.explain(ot.muon(0.1), shapes(tree)).rows]


def test_the_error_for_fused_experts_gives_both_orders_with_pytorchs_first():
    with pytest.raises(ValueError, match="trace_matrices") as error:
        ot.find_matrices(shapes({"mlp.experts.gate_up_proj": (4, 16, 8)}), layout="pytorch")
    first, second = str(error.value).splitlines()[-2:]
    assert "(experts, outputs, inputs)" in first
    assert "inputs=(2,), outputs=(1,)" in first
    assert "inputs=(1,), outputs=(2,)" in second
