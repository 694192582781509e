import io
import itertools
import math
import sys
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from tests.helpers import FULL, compilations, grid

pytestmark = pytest.mark.usefixtures("standard_promotion")


def loss(w, x):
    return jnp.mean((x @ (w - 1)) ** 2)


def init(key):
    return jax.random.normal(key, (3,))


def batches(seed):
    rng = np.random.default_rng(seed)
    return (np.float32(rng.normal(size=(8, 3))) for _ in itertools.count())


def compare(optimizers=None, **changes):
    arguments = {"loss": loss, "init": init, "batches": batches, "steps": 20, "progress": False}
    return ot.compare(optimizers or {"SGD": ot.sgd}, **arguments | changes)


def sgd_in_float64(peak, seed):
    """The loss and the parameters of each step, on the default schedule."""
    w = np.float64(init(jax.random.key(seed)))
    for t, x in zip(range(20), batches(seed), strict=False):
        residual = x @ (w - 1)
        w = w - peak * min((t + 1) / 2, (20 - t) / 18) * x.T @ residual / 4
        yield np.mean(residual**2), w


def test_the_reported_runs_follow_a_float64_loop_on_fresh_seeds():
    result = compare(
        {"ours": ot.sgd, "Optax's": optax.sgd}, learning_rates=[0.1, 0.01, 1e4], seeds=2
    )
    curves = [np.reshape([x for x, _ in sgd_in_float64(0.1, s)], (10, 2)).mean(1) for s in range(3)]
    for row in result.rows.values():
        assert (row.learning_rate, [*row.trials], row.trials[1e4]) == (
            0.1,
            [0.01, 0.1, 1e4],
            math.inf,
        )
        assert row.trials[0.1] == pytest.approx(curves[0][-1], rel=1e-5)
        np.testing.assert_allclose(row.losses, [curves[1][-1], curves[2][-1]], rtol=1e-5)
        steps, seconds, scores = np.transpose(row.curve)
        assert steps.tolist() == [*range(2, 21, 2)]
        np.testing.assert_allclose(scores, np.mean(curves[1:], 0), rtol=1e-5)
        assert (row.loss, 20 * row.step_seconds) == pytest.approx((scores[-1], seconds[-1]))
    assert [row.state_bytes for row in result.rows.values()] == [8, 4]
    assert not result.warnings
    assert "within the spread of the seeds" in str(result)


def test_a_search_compiles_nothing_after_its_first_run_and_keeps_no_arrays():
    counts, arrays = [], []

    def evaluate(w):
        counts.append(len(events))
        arrays.append(len(jax.live_arrays()))
        return np.sum((np.asarray(w) - 1) ** 2)

    compare(learning_rates=[0.1], seeds=1)  # for the small programs that any call shares
    with compilations() as events:
        result = compare({"Adam": ot.adam, "AdaGrad": optax.adagrad}, evaluate=evaluate)
    assert len(events) == 4  # an init and a step for each
    assert counts[1] == counts[-1]
    assert max(arrays[-10:]) <= max(arrays[: len(arrays) // 2]) + 2
    for row in result.rows.values():
        assert row.trials[row.learning_rate / 2] > min(row.trials.values())
        assert row.trials[row.learning_rate * 2] > min(row.trials.values())


def test_hyperparameters_are_searched_with_one_compilation():
    def distance(w):
        return np.sum((np.asarray(w) - 1) ** 2)

    values = {"b1": [0, 0.3, 0.6, 0.9], "weight_decay": [0.0, 0.1]}
    compare(learning_rates=[0.1], seeds=1, hyperparameters={"momentum": [0.5]})  # small programs
    with compilations() as events:
        both = {"ours": ot.adamw, "Optax's": optax.adamw}
        result = compare(both, evaluate=distance, hyperparameters=values, seeds=1)
    assert len(events) == 4  # an init and a step for each

    row = result.rows["ours"]
    assert row.hyperparameters == result.rows["Optax's"].hyperparameters
    assert row.hyperparameters["b1"] < 0.9
    fixed = {"": partial(ot.adamw, **row.hyperparameters)}
    alone = compare(fixed, evaluate=distance, learning_rates=list(row.trials), seeds=1).rows[""]
    assert alone.trials == pytest.approx(row.trials, rel=1e-2)
    assert alone.learning_rate == row.learning_rate

    header, first, *_ = (line.split() for line in repr(result).splitlines())
    assert header[3:6] == ["b1", "weight_decay", "runs"]
    assert first[2:4] == [f"{row.hyperparameters['b1']:g}", "0"]
    assert int(first[4]) > len(row.trials) + 2
    assert "The best weight_decay of ours, 0, is at the end" in "".join(result.warnings)
    assert [axes.get_xlabel() for axes in result.plot().axes[3:]] == ["b1", "weight_decay"]


def test_each_optimizer_may_have_its_own_hyperparameters():
    three = {"SGD": ot.sgd, "Adam": lambda rate, **rest: ot.adam(rate, **rest), "plain": ot.sgd}
    values = {"SGD": {"momentum": [0.5]}, "Adam": {"b1": [0.5]}}
    result = compare(three, hyperparameters=values, learning_rates=[0.1], seeds=1)
    assert {name: row.hyperparameters for name, row in result.rows.items()} == {
        "SGD": {"momentum": 0.5},
        "Adam": {"b1": 0.5},
        "plain": {},
    }
    assert not result.warnings


def test_the_matrices_are_traced_for_a_function_that_has_none_yet():
    def deep(layers, x):
        return jnp.mean((jnp.tanh(jnp.tanh(x @ layers[0]) @ layers[1]) @ layers[2]) ** 2)

    def recipe(rate, matrices):
        seen.append(matrices)
        return ot.sgd(rate)

    seen = []
    both = {"traced": recipe, "given": partial(recipe, matrices="mine")}
    compare(both, loss=deep, init=lambda _: [jnp.eye(3)] * 3, learning_rates=[0.1], seeds=1)
    assert seen[0] == {"0": None, "1": ot.Matrix((0,), (1,)), "2": None}
    assert seen[-1] == "mine"


def test_runs_that_ignore_the_seed_name_no_leader():
    both = {"SGD": ot.sgd, "Adam": ot.adam}
    fixed = {"batches": lambda _: batches(0), "learning_rates": [0.1]}
    same = compare(both, init=lambda _: jnp.zeros(3), **fixed)
    assert "the runs of all seeds are one" in same.warnings[0]
    assert "leads" not in repr(same)
    assert "leads" in repr(compare(both, **fixed))


def test_a_score_that_ties_at_small_learning_rates():
    def misses(w):
        return float(np.abs(np.asarray(w) - 1).max() > 1e-2)

    def scaled(rate):  # only two learning rates, between two strides of the search, come so near
        return ot.sgd(lambda step: rate(step) / 2)

    row = compare({"": scaled}, evaluate=misses, seeds=1).rows[""]
    assert row.trials[row.learning_rate] == 0
    assert row.trials[0.256] == row.trials[4.096] == 1
    assert min(row.trials) > 1e-5


def test_an_evaluate_that_gives_nan_is_named():
    with pytest.raises(ValueError, match=r"evaluate\(params\) gave no finite score"):
        compare(evaluate=lambda w: math.nan)
    wild = compare(evaluate=lambda w: math.nan, learning_rates=[10.0], steps=4, seeds=1)
    assert "Every run of the search for SGD diverged" in wild.warnings[0]


def test_a_placed_optimizer():
    w = jax.device_put(jnp.eye(3, 8), NamedSharding(grid(AxisType.Auto), P()))
    both = {"placed": lambda rate: ot.placed(ot.adam(rate), w, shard_over="x"), "plain": ot.adam}
    rows = compare(both, init=lambda _: w, learning_rates=[0.1], seeds=1).rows
    assert rows["placed"].loss == pytest.approx(rows["plain"].loss, rel=1e-5)


def test_a_run_that_diverges_stops_early_and_the_result_says_so():
    loaded = []

    def counted(seed):
        return (loaded.append(seed) or x for x in batches(seed))

    rates = {"wild": [1e9], "low": [1e-3, 1e-2]}
    result = compare(dict.fromkeys(rates, ot.sgd), batches=counted, steps=200, learning_rates=rates)
    assert loaded.count(1) == 200 + 16
    assert (result.best, result.rows["wild"].losses) == ("low", (math.inf,) * 3)
    assert "Every run of the search for wild diverged" in result.warnings[0]
    assert "low, 0.01, is at the end of those tried" in result.warnings[1]
    assert all(line in repr(result) for line in result.warnings)
    (figure := result.plot()).savefig(io.BytesIO())
    assert all(axes.get_position().width > 0.2 for axes in figure.axes)
    assert compare(learning_rates=[1e9]).best is None


def test_evaluate_gets_the_average_or_the_actual_parameters():
    def first_entry(build):
        result = compare({"": build}, evaluate=lambda w: w[0], learning_rates=[0.1], seeds=1)
        return result.rows[""].loss

    path = [w[0] for _, w in sgd_in_float64(0.1, 1)]
    mean = np.average(path, weights=0.9 ** np.arange(19, -1, -1))
    assert first_entry(lambda rate: ot.averaged(ot.sgd(rate), 0.9)) == pytest.approx(mean, rel=1e-5)
    scaled = first_entry(lambda rate: ot.guarded(ot.sgd(rate), loss_scale=2**10))
    assert scaled == pytest.approx(path[-1], rel=1e-5)
    tx, w = ot.schedule_free_adamw(ot.warmup_stable_decay(0.1, 20, 2)), init(jax.random.key(1))
    state, update = (
        tx.init(w),
        jax.jit(lambda w, state, x: tx.update(jax.grad(loss)(w, x), state, w)),
    )
    for x in itertools.islice(batches(1), 20):
        updates, state = update(w, state, x)
        w += updates
    assert first_entry(ot.schedule_free_adamw) == pytest.approx(
        float(ot.actual_params(state, w)[0]), rel=1e-5
    )


SECOND_ORDER = {
    "Gauss-Newton": partial(ot.gauss_newton, residuals=lambda w, x: x @ (w - 1) / 2),
    "L-BFGS": optax.lbfgs,
}


@FULL
@pytest.mark.parametrize("build", SECOND_ORDER.values(), ids=SECOND_ORDER)
def test_curvature_methods_and_line_searches(build):
    options = {"batches": lambda seed: [next(batches(seed))] * 20, "learning_rates": [1.0]}
    assert compare({"": build}, seeds=1, **options).rows[""].loss < 1e-6


def test_a_schedule_of_optax_and_a_loader_with_one_buffer_and_two_shapes():
    def loader(seed, *, shares):
        buffer = np.empty((8, 3), np.float32)
        for t, x in enumerate(batches(seed)):
            buffer[:] = x
            yield (buffer if shares else x)[: 8 - t % 2]

    def cosine(peak, steps):
        return optax.warmup_cosine_decay_schedule(0, peak, 2, steps)

    options = {"schedule": cosine, "learning_rates": [0.1], "seeds": 1}
    shared, own = (
        compare(batches=partial(loader, shares=flag), **options) for flag in (True, False)
    )
    assert shared.rows["SGD"].loss == own.rows["SGD"].loss < 0.2


def in_nnx(key):
    rngs = nnx.Rngs(key)
    dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
    return nnx.Sequential(
        nnx.Linear(3, 8, rngs=rngs),
        nnx.tanh,
        nnx.Linear(8, 8, rngs=rngs),
        nnx.tanh,
        dropout,
        nnx.Linear(8, 1, rngs=rngs),
    )


def in_equinox(key):
    return eqx.nn.Sequential([eqx.nn.MLP(3, 1, 8, 2, key=key), eqx.nn.Dropout(inference=True)])


@FULL
@pytest.mark.parametrize("make", [in_nnx, in_equinox])
def test_a_module_with_functions_and_keys_stays_usable(make):
    def error(model, x):
        return jnp.mean((jax.vmap(model)(x)[:, 0] - x[:, 0]) ** 2)

    model, x = make(jax.random.key(0)), next(batches(9))
    before = error(model, x)
    result = compare(
        {"Muon": ot.muon, "Adam": optax.adam},
        loss=error,
        init=lambda _: model,
        evaluate=lambda model: error(model, x),
        learning_rates=[0.1],
        seeds=1,
    )
    assert all(row.loss < before / 3 for row in result.rows.values())
    assert error(model, x) == before


@FULL
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_stay_so(kind):
    rows, seen = NamedSharding(grid(kind), P(None, "x")), []

    def evaluate(w):
        seen.append((w.sharding.is_equivalent_to(rows, 2), len(events)))
        return np.sum(np.asarray(w) ** 2)

    both = {"Muon": partial(ot.muon, matrices={}), "Adam": optax.adam}
    options = {"evaluate": evaluate, "learning_rates": [0.1], "seeds": 1}
    with compilations() as events:
        sharded = compare(both, init=lambda _: jax.device_put(jnp.eye(3, 8), rows), **options)
        assert {*seen[1:]} == {(True, seen[1][1])}
        whole = compare(both, init=lambda _: jnp.eye(3, 8), **options)
    for name in both:
        assert sharded.rows[name].loss == pytest.approx(whole.rows[name].loss, rel=1e-4)


def test_a_plain_leaf_beside_sharded_ones_and_a_new_function_in_each_model():
    class Model(eqx.Module):
        w: jax.Array
        bias: jax.Array
        activation: object = eqx.field(static=True)

    def make(_):
        w = jax.device_put(jnp.eye(3, 8), NamedSharding(grid(AxisType.Auto), P(None, "x")))
        return Model(w, jnp.zeros(()), lambda x: x)

    def error(model, x):
        return loss(model.activation(model.w) + model.bias, x)

    assert compare(init=make, loss=error, learning_rates=[0.5], seeds=1).rows["SGD"].loss < 0.1


@FULL
def test_a_curvature_method_gets_the_whole_module():
    def residuals(model, x):
        return jax.vmap(model)(x)[:, 0] - x[:, 0]

    result = compare(
        {"": partial(ot.gauss_newton, residuals=residuals)},
        loss=lambda model, x: jnp.sum(residuals(model, x) ** 2),
        init=in_equinox,
        learning_rates=[1.0],
        seeds=1,
    )
    assert result.rows[""].loss < 0.1 * result.rows[""].curve[0].loss


def test_statistics_are_not_trained_and_state_that_changes_is_refused():
    def with_layer(layer, **options):
        model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), layer)
        fixed = {"init": lambda _: model, "loss": lambda model, x: jnp.mean(model(x) ** 2)}
        return compare(learning_rates=[0.1], seeds=1, **fixed, **options)

    norm = nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0))
    assert with_layer(norm, evaluate=lambda model: model.layers[1].var[0]).rows["SGD"].loss == 1
    for layer in (nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))):
        with pytest.raises(ValueError, match=r"changes params\['layers/1/"):
            with_layer(layer)


def test_optaxs_schedule_free_is_scored_at_its_mean_as_ours_is():
    both = {"ours": ot.schedule_free_adamw, "Optax's": optax.contrib.schedule_free_adamw}
    rows = compare(both, evaluate=lambda w: w[0], learning_rates=[0.1], seeds=1).rows
    assert rows["ours"].loss == pytest.approx(rows["Optax's"].loss, rel=1e-4)


def test_optaxs_schedule_free_with_a_frozen_leaf():
    both = {
        "ours": lambda rate: ot.grouped(ot.schedule_free_adamw(rate), frozen="b"),
        "Optax's": lambda rate: ot.grouped(optax.contrib.schedule_free_adamw(rate), frozen="b"),
    }
    rows = compare(
        both,
        loss=lambda p, x: loss(p["w"] + p["b"], x),
        init=lambda key: {"w": init(key), "b": jnp.ones(3)},
        evaluate=lambda p: p["w"][0] + p["b"][0],
        learning_rates=[0.1],
        seeds=1,
    ).rows
    assert rows["ours"].loss == pytest.approx(rows["Optax's"].loss, rel=1e-4)


def test_linens_batch_statistics_are_held():
    norm = nn.BatchNorm(use_running_average=True)
    result = compare(
        loss=lambda variables, x: jnp.mean(norm.apply(variables, x) ** 2),
        init=lambda key: norm.init(key, jnp.ones((1, 3))),
        evaluate=lambda variables: variables["batch_stats"]["var"][0],
        learning_rates=[0.1],
        seeds=1,
    )
    assert result.rows["SGD"].loss == 1


def test_what_may_be_unfair_is_flagged():
    seeds, slow = itertools.count(), {"slow": lambda rate: ot.accumulate(ot.sgd(rate), 2)}
    result = compare(slow, batches=lambda _: batches(next(seeds)), learning_rates=[0.1], seeds=1)
    assert "Seed your loader" in result.warnings[0]
    assert "slow accumulates" in result.warnings[1]


def test_progress_with_and_without_tqdm(capsys, monkeypatch):
    compare(learning_rates=[0.1], seeds=1, progress=True)
    assert "20/20" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm", None)
    compare(learning_rates=[0.1], seeds=1, progress=True)
    assert capsys.readouterr().err.splitlines()[1] == "SGD: learning rate 0.1, seed 1"


ONCE = batches(0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"optimizers": [ot.sgd]}, "optimizers must be a dict"),
        ({"optimizers": {"SGD": ot.sgd(0.1)}}, "function that makes the optimizer"),
        ({"optimizers": {"SGD": ot.sgd, "last": lambda _: ot.sgd}}, r"optimizers\['last'\]"),
        ({"loss": lambda w, x: x @ w}, "must return one scalar"),
        ({"loss": lambda w, x: (loss(w, x), {})}, "must return one scalar"),
        ({"init": jnp.zeros(3)}, "init must be a function"),
        ({"init": lambda _: {"n": jnp.arange(3)}}, "floating-point arrays"),
        ({"batches": lambda _: ONCE}, "start afresh"),
        ({"batches": lambda _: np.ones((19, 8, 3))}, "has 19 batches"),
        ({"batches": lambda _: None}, "must return an iterable"),
        ({"evaluate": lambda w: w}, "must return one number"),
        ({"schedule": lambda peak, steps: lambda t: -peak}, "gives -0.001.* at step 0"),
        ({"batches": lambda _: [{"file": "a.png"}] * 20}, r"batch\['file'\] must be a numeric"),
        ({"schedule": optax.constant_schedule(0.1)}, "that makes a schedule"),
        ({"hyperparameters": [0.9]}, "must be a dict"),
        ({"hyperparameters": {"b1": [0.9]}}, r"'b1', which is not among .*\['SGD'\]: momentum"),
        ({"hyperparameters": {"Adam": {"b1": [0.9]}}}, "'Adam', which is not in optimizers"),
        ({"hyperparameters": {"learning_rate": [0.1]}}, "as learning_rates="),
        ({"hyperparameters": {"momentum": 0.9}}, "a list of numbers"),
        ({"hyperparameters": {"momentum": []}}, "a list of numbers"),
        ({"hyperparameters": {"momentum": [0.9, 0.8]}}, "ascending order"),
        ({"hyperparameters": {"momentum": [None, 0.8]}}, "must be a number"),
        ({"hyperparameters": {"nesterov": [False, True]}}, "must be a number"),
        ({"hyperparameters": {"momentum": [0.5, 0.8, 0.9, 9.5]}}, "momentum must be in"),
        ({"optimizers": {"Muon": ot.muon}}, "no hidden matrix"),
        ({"steps": 0}, "steps must be"),
        ({"seeds": 0}, "seeds must be"),
        ({"learning_rates": 0.1}, "must be a list"),
        ({"learning_rates": [0.0]}, "above 0"),
        ({"learning_rates": {"Adam": None}}, "'Adam', which is not in optimizers"),
    ],
)
def test_wrong_arguments_fail_before_any_training(wrong, message, capsys):
    with pytest.raises(ValueError, match=message):
        compare(**wrong, progress=True)
    assert not capsys.readouterr().err


def test_batches_that_end_early():
    with pytest.raises(ValueError, match="ended after 7 batches"):
        compare(batches=lambda seed: itertools.islice(batches(seed), 7))
