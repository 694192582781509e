"""The arguments of `trace_matrices`, and the places that take its result."""

import json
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


def through_json(table):
    saved = json.loads(json.dumps(table, default=vars))
    return {path: entry and Matrix(**entry) for path, entry in saved.items()}


def through_pickle(table):
    return pickle.loads(pickle.dumps(table))


BIASED = PARAMS | {"bias": jnp.ones(3)}


@pytest.mark.parametrize(
    ("save", "params"), [(through_json, BIASED), (through_pickle, BIASED), (through_pickle, PARAMS)]
)
def test_a_saved_table_fits_any_part_of_its_tree_and_nothing_more(save, params):
    table = save(save(traced(params)))
    part = {"head": PARAMS["head"]}
    expected = run(ot.muon(0.1, matrices={"head": BY_HAND["head"]}), part, part, 1)[2]
    for each in (table, traced(params)):
        tx = ot.monitored(ot.muon(0.1, matrices=each), per_leaf=True, matrices=each)
        chex.assert_trees_all_equal(run(tx, part, part, 1)[2], expected)
    deeper = params | {"new": {"kernel": jnp.eye(2)}}
    tx = ot.muon(0.1, matrices=table)
    for each in (tx, ot.grouped(tx, frozen=[n for n in params if n != "head"])):
        with pytest.raises(ValueError, match=r"params\['new/kernel'\] is not in the table"):
            each.init(deeper)
    assert ot.find_matrices(deeper, table)["new/kernel"] == Matrix((0,), (1,))


def test_overrides_are_no_whole_table():
    params = shapes({"up": {"kernel": (3, 3), "bias": (3,)}, "last": {"kernel": (3, 3)}})
    rows = ot.explain(ot.muon(0.1, matrices={"last/kernel": None, "*/bias": None}), params).rows
    assert [row.routing for row in rows] == ["fallback", "fallback", Matrix((0,), (1,))]
    with pytest.raises(ValueError, match="'lost/kernel' in matrices= matches no parameter"):
        ot.muon(0.1, matrices={"last/kernel": None, "lost/kernel": None}).init(params)
    assert traced(BIASED, overrides={"bias": None}) == traced(BIASED)


@pytest.mark.parametrize("optimizer", [ot.muon, ot.adamuon, ot.normuon, ot.soap])
def test_a_fresh_trace_with_no_matrix_is_refused(optimizer):
    params = shapes([(3, 4), (2, 4)])

    def trace(**options):
        return ot.trace_matrices(lambda p, x: p[1] @ (x @ p[0]), params, jnp.ones(3), **options)

    def step(table):
        tx = optimizer(0.1, matrices=table)
        return jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)

    with pytest.raises(ValueError, match="no hidden matrix") as error:
        step(trace())
    overrides = eval(str(error.value).split("overrides=")[1].splitlines()[0])
    assert trace(overrides=overrides) == {"0": Matrix((0,), (1,)), "1": Matrix((1,), (0,))}
    layout = jax.tree.structure(ot.abstract_state(optimizer(0.1, matrices=trace()), params))
    for table in (through_pickle(trace()), {"*": None}, trace(overrides={"*": None})):
        assert jax.tree.structure(step(table)[1]) == layout


def test_roles_give_a_mask_for_weight_decay():
    params = BIASED | {"spare": jnp.ones((3, 3))}
    roles = traced(params, overrides={"head": None}).roles
    expected = {"hidden": "table", "head": "hidden", "kernel": "output"}
    assert roles == expected | {"bias": "vector", "spare": "unused"}
    tx = ot.adamw(1.0, weight_decay=0.1, mask={n: role == "hidden" for n, role in roles.items()})
    updates = run(tx, params, optax.tree.zeros_like(params), 1)[2]
    assert [name for name, update in updates.items() if jnp.any(update)] == ["head"]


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
