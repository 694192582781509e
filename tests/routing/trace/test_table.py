"""The arguments of `trace_matrices`, and the places that take its result."""

import pickle

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optim_transforms as ot
from optim_transforms import Matrix
from tests.helpers import random_like, rows_of, run, shapes

# Each name says the opposite of what the leaf is.
PARAMS = random_like(0, shapes({"hidden": (9, 4), "head": (2, 4, 4), "kernel": (4, 3)}))
BY_HAND = {"head": Matrix((2,), (1,)), "hidden": None, "kernel": None}


def model(params, tokens):
    x = params["hidden"][tokens]
    return jax.lax.scan(lambda x, w: (x @ w.T, None), x, params["head"])[0] @ params["kernel"]


def traced(params=PARAMS, **options):
    return ot.trace_matrices(model, params, jnp.arange(5), **options)


TAKERS = {
    "muon": lambda m: ot.muon(0.1, matrices=m),
    "adamuon": lambda m: ot.adamuon(0.1, matrices=m),
    "normuon": lambda m: ot.normuon(0.1, matrices=m, layout="pytorch"),
    "soap": lambda m: ot.soap(0.1, matrices=m),
    "route": lambda m: ot.route(
        lambda found: ot.matrixwise(lambda g: g - g[:1], matrices=found), ot.sgd(1), matrices=m
    ),
    "frozen": lambda m: ot.grouped(ot.muon(0.1, matrices=m), frozen="hidden", starts={"kernel": 1}),
    **{
        name: lambda m, build=build: ot.grouped(build(matrices=m), frozen=["hidden", "kernel"])
        for name, build in {
            "orthogonalize": ot.orthogonalize,
            "matrixwise": lambda matrices: ot.matrixwise(lambda g: g - g[:1], matrices=matrices),
            "pytorch.muon": ot.pytorch.muon,
        }.items()
    },
}


@pytest.mark.parametrize("name", rows_of({name: name for name in TAKERS}, "muon", "frozen"))
def test_the_table_leaves_nothing_to_the_names(name):
    assert traced() == BY_HAND
    actual, expected = (run(TAKERS[name](m), PARAMS, PARAMS, 2)[2] for m in (traced(), BY_HAND))
    chex.assert_trees_all_equal(actual, expected)
    assert jnp.any(actual["head"])


def test_explain_gives_each_reason_and_warns_only_of_an_unused_leaf():
    explanation = ot.explain(ot.muon(0.1, matrices=traced()), PARAMS)
    assert "Warning" not in str(explanation)
    for reason in ("a table", "a hidden matrix product", "an output layer"):
        assert reason in str(explanation)
    more = PARAMS | {"spare": jnp.ones((3, 3)), "bias": jnp.ones(3)}
    assert "not use params['spare'], so" in str(ot.explain(ot.muon(1, matrices=traced(more)), more))


def test_overrides_win():
    fused = Matrix((0,), (1,), blocks=3)
    assert traced(overrides={"k*": fused, "head": None}) == dict.fromkeys(PARAMS) | {
        "kernel": fused
    }


def test_a_name_is_not_taken_for_a_pattern():
    params = shapes({"*": (3, 3), "[a]": (3, 3), "a": (3, 3)})
    table = ot.trace_matrices(lambda p, x: x @ p["*"] @ p["[a]"] @ p["a"], params, jnp.ones(3))
    assert ot.find_matrices(params, table) == {"*": None, "[a]": Matrix((0,), (1,)), "a": None}


def test_the_table_is_saved_as_a_plain_dict():
    saved = pickle.loads(pickle.dumps(traced()))
    assert (type(saved), saved) == (dict, BY_HAND)


def test_arguments_that_are_no_arrays_pass_untraced():
    def forward(params, tokens, mode, training):
        return model(params, tokens) if training and mode == "all" else None

    table = ot.trace_matrices(
        forward, PARAMS | {"n": jnp.eye(2, dtype=int)}, jnp.arange(5), "all", True
    )
    assert table == BY_HAND | {"n": None}


def test_a_state_moves_between_two_tables():
    old = ot.muon(0.1, matrices=traced(overrides={"kernel": Matrix((0,), (1,))}))
    state, new = run(old, PARAMS, PARAMS, 3)[1], ot.muon(0.1, matrices=traced())
    moved = ot.transfer_state(state, new, PARAMS, discard=["hidden", "kernel"])
    before, after = (
        optax.tree.get(s.inner_state[0].inner_states["matrices"], "mu") for s in (state, moved)
    )
    assert moved.count == 3
    chex.assert_trees_all_equal(after["head"], before["head"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ot.trace_matrices(PARAMS, model), "function must be a function"),
        (lambda: traced(overrides={"tail": None}), "'tail' in overrides"),
        (lambda: traced(overrides={"head": (0, 1)}), "overrides must map"),
        (lambda: traced(overrides={"kernel": Matrix((0,), (2,))}), r"params\['kernel'\]"),
        (
            lambda: ot.muon(1, matrices=traced()).init(PARAMS | {"new": jnp.eye(2)}),
            r"params\['new'\] is not in the table",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
