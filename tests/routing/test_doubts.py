"""Where routing by names may be wrong, it stays as released, and `explain` says so."""

import pytest

import optim_transforms as ot
from optim_transforms import Matrix
from tests.helpers import shapes

IN_OUT, OUT_IN = Matrix((0,), (1,)), Matrix((1,), (0,))
GPT = {"wte.weight": (50, 8), "h.0.up.weight": (16, 8), "lm_head.weight": (50, 8)}
ATTENTION = {"query": {"kernel": (64, 12, 4, 8)}, "out": {"kernel": (64, 12, 32)}}
DOUBTFUL = {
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
def test_a_doubtful_leaf_keeps_its_routing_and_gets_a_warning(name):
    tree, layout, released = DOUBTFUL[name]
    assert ot.find_matrices(shapes(tree), layout=layout)[name] == released
    (warning,) = ot.explain(ot.muon(0.1, layout=layout), shapes(tree)).warnings
    assert f"params[{name!r}]" in warning
    assert "trace_matrices" in warning
    settled = ot.muon(0.1, layout=layout, matrices={name: None})
    assert not ot.explain(settled, shapes(tree)).warnings


def test_the_error_for_fused_experts_gives_both_orders_with_pytorchs_first():
    with pytest.raises(ValueError, match="trace_matrices") as error:
        ot.find_matrices(shapes({"mlp.experts.gate_up_proj": (4, 16, 8)}), layout="pytorch")
    first, second = str(error.value).splitlines()[-2:]
    assert "(experts, outputs, inputs)" in first
    assert "inputs=(2,), outputs=(1,)" in first
    assert "inputs=(1,), outputs=(2,)" in second
