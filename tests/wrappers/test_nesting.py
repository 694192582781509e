"""The wrappers together, in any order."""

import collections
import functools
import itertools
import random

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import FULL, HOST, apply, normal, run, stepper

PARAMS = {name: normal(i, 3, dtype=jnp.bfloat16) for i, name in enumerate("abc")}
GRADS = {name: normal(i + 3, 3) for i, name in enumerate("abc")}
WRAPPERS = {
    "for_nnx": ot.for_nnx,
    "placed": lambda tx: ot.placed(tx, PARAMS),
    "accumulate": lambda tx: ot.accumulate(tx, lambda step: 2 + step // 4),
    "guarded": lambda tx: ot.guarded(tx, max_norm=1.5, loss_scale=8),
    "monitored": lambda tx: ot.monitored(tx, per_leaf=True),
    "compensated": ot.compensated,
    "averaged": lambda tx: ot.averaged(tx, lambda step: 0.5 + step / 20),
    "grouped": lambda tx: ot.grouped(tx, rates={"a": lambda step: 0.3 + step}, frozen="c"),
    "late": lambda tx: ot.grouped(
        tx, rates={"a": lambda step: 0.3 + step}, frozen="c", starts={"b": 2}
    ),
    "stochastic": ot.stochastically_rounded,
}
CALLS, BAD_GRADIENT, BAD_LOSS = 21, 3, 8


def nest(order, tx=None):
    inner = tx or ot.sgd(0.01, 0.5)
    return functools.reduce(lambda tx, name: WRAPPERS[name](tx), order[::-1], inner)


def orders(names, quick, full):
    """The order given, its reverse, and some others, without those that `starts` rules out."""
    shuffled = (random.Random(seed).sample(names, len(names)) for seed in itertools.count())
    every = itertools.chain([names, names[::-1]], shuffled)
    if "late" in names:
        every = (x for x in every if not {"guarded", "accumulate"} & {*x[x.index("late") :]})
    return [
        pytest.param(order, id="-".join(order), marks=[] if number < quick else FULL)
        for number, order in enumerate(itertools.islice(every, full))
    ]


def gradient(call, xp):
    factor = xp.where(call == BAD_GRADIENT, xp.nan, 1 + call % 3)
    return {name: factor * xp.asarray(g) for name, g in GRADS.items()}


def train(tx):
    """The parameters and the state after `CALLS` calls, and the metrics after each."""

    def body(carry, call):
        params, state = carry
        scale = ot.metrics(state).get("loss_scale", 1.0)
        loss = jnp.where(call == BAD_LOSS, jnp.nan, 1.0)
        updates, state = tx.update(
            optax.tree.scale(scale, gradient(call, jnp)), state, params, value=loss
        )
        return (apply(params, updates), state), ot.metrics(state)

    return jax.lax.scan(body, (PARAMS, tx.init(PARAMS)), jnp.arange(CALLS))


def reference(start):
    """The same run in float64: the parameters, their average, and the last metrics."""
    exact = {name: np.asarray(x, float) for name, x in PARAMS.items()}
    trace, total, weight = {"a": 0, "b": 0}, dict.fromkeys(exact, 0), 0
    call, taken, skipped = 0, 0, 0
    while call + (size := 2 + (taken + skipped) // 4) <= CALLS:
        batch, call = range(call, call + size), call + size
        if BAD_GRADIENT in batch or BAD_LOSS in batch:
            skipped += 1
            continue
        moving = "ab" if taken >= start else "a"
        mean = {name: np.mean([gradient(c, np)[name] for c in batch], 0) for name in moving}
        norm, steps = np.linalg.norm([*mean.values()]), []
        for name in moving:
            trace[name] = 0.5 * trace[name] + mean[name] * min(1.5 / norm, 1)
            steps.append(-0.01 * {"a": 0.3 + taken, "b": 1}[name] * trace[name])
            exact[name] = exact[name] + steps[-1]
        decay, taken = 0.5 + taken / 20, taken + 1
        total = {name: decay * total[name] + (1 - decay) * exact[name] for name in exact}
        weight = decay * weight + 1 - decay
    metrics = {"step": taken, "skipped_steps": skipped, "loss_scale": 4, "gradient_norm": norm}
    metrics |= {"update_norm": np.linalg.norm(steps), "update_rms/b": np.mean(steps[1] ** 2) ** 0.5}
    return exact, {name: x / weight for name, x in total.items()}, metrics


EIGHT = list(WRAPPERS)[:8]


@pytest.mark.parametrize("order", orders(EIGHT, 4, 24) + orders([*EIGHT[:7], "late"], 3, 12))
def test_any_order_follows_a_float64_loop(standard_promotion, order):
    (params, state), metrics = train(nest(order))
    exact, average, last = reference(start=2 * ("late" in order))
    trees = [tree for _, tree in optax.tree.get_all_with_path(state, "compensation")]
    kept = {name: x for tree in trees for name, x in tree.items() if isinstance(x, jax.Array)}
    for name in "ab":
        np.testing.assert_allclose(np.float32(params[name]) + kept[name], exact[name], atol=1e-6)
        mean = np.float32(ot.averaged_params(state, params)[name])
        np.testing.assert_allclose(mean, average[name], rtol=2**-7)
    np.testing.assert_array_equal(params["c"], PARAMS["c"])
    assert {key: float(metrics[key][-1]) for key in last} == pytest.approx(last, rel=1e-5)
    assert not ot.explain(nest(order), PARAMS).warnings


@functools.cache
def in_the_first_order(names):
    (params, _), metrics = train(nest(names))
    return params, metrics


FIVE = ["accumulate", "guarded", "monitored", "averaged", "grouped"]


@FULL
@pytest.mark.parametrize(
    "order", orders(FIVE, 3, 12)[1:] + orders([*FIVE, "stochastic"], 2, 12)[1:]
)
def test_any_order_draws_the_same_bits_and_has_the_same_metrics(standard_promotion, order):
    (params, _), metrics = train(nest(order))
    expected = in_the_first_order(tuple(sorted(order, key=list(WRAPPERS).index)))
    chex.assert_trees_all_equal(params, expected[0])
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), metrics, expected[1])


def steps_of(tx, gradients, params=None):
    params = jnp.zeros(()) if params is None else params
    state, steps = tx.init(params), []
    for grads in gradients:
        updates, state = tx.update(jax.tree.map(jnp.float32, grads), state, params)
        steps.append(jax.tree.map(float, updates))
    return steps, state


def test_a_guard_around_accumulate_clips_the_mean():
    assert steps_of(ot.guarded(ot.accumulate(ot.sgd(1.0), 2), max_norm=1), [10, -2])[0] == [0, -1]


def test_frozen_leaves_behind_a_chain_stay_out_of_the_norm(standard_promotion):
    inner = optax.chain(optax.clip_by_global_norm(9), ot.grouped(ot.sgd(1.0), frozen="f"))
    grads = [{"w": 3, "f": 4}, {"w": 3, "f": np.nan}]
    steps, state = steps_of(
        ot.guarded(inner, max_norm=1), grads, dict.fromkeys("wf", jnp.zeros(()))
    )
    assert steps == [{"w": -1, "f": 0}] * 2
    assert ot.metrics(state)["gradient_norm"] == 3


def test_a_guard_knows_the_starts_of_a_second_grouped():
    inner = ot.grouped(ot.grouped(ot.sgd(1.0), starts={"b": 1}), rates={"a": 2.0})
    grads = [{"a": 3, "b": np.nan}, {"a": 3, "b": 4}]
    steps, _ = steps_of(ot.guarded(inner, max_norm=1), grads, dict.fromkeys("ab", jnp.zeros(())))
    assert steps == [{"a": -2, "b": 0}, pytest.approx({"a": -1.2, "b": -0.8})]


def behind_a_chain(name):
    return optax.chain(optax.identity(), nest([name]))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (nest(["late", "monitored", "guarded"]), r"guarded\(grouped\(tx, starts="),
        (nest(["late", "accumulate"]), r"accumulate\(grouped\(tx, starts="),
        (nest(["late"], optax.apply_if_finite(ot.sgd(1.0), 5)), "guarded around grouped"),
        (nest(["late"], behind_a_chain("guarded")), "guarded around grouped"),
        (nest(["guarded"], behind_a_chain("late")), "Put that stage inside grouped"),
        (ot.grouped(behind_a_chain("late"), max_norm=1.0), "Put that stage inside grouped"),
        (nest(["averaged", "grouped", "guarded", "grouped"]), "Put guarded outside"),
        (ot.grouped(behind_a_chain("guarded"), max_norm=1.0), "Put guarded outside"),
        (nest(["grouped"], behind_a_chain("compensated")), "would follow its rounding"),
        (nest(["monitored"], behind_a_chain("accumulate")), "monitored would act on micro"),
        *(
            (nest([name], optax.MultiSteps(ot.sgd(0.1), 2)), f"{name} would act on micro")
            for name in ("averaged", "guarded", "grouped")
        ),
    ],
)
def test_what_cannot_be_right_is_refused_but_still_gives_its_state(standard_promotion, tx, message):
    state = ot.abstract_state(tx, PARAMS)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(tx.update, GRADS, state, PARAMS)


def test_what_does_not_count_steps_may_be_around_optaxs_accumulator(standard_promotion):
    tx = ot.guarded(ot.grouped(optax.MultiSteps(ot.sgd(1.0), 2), rates={"*": 2.0}))
    assert steps_of(tx, [1, np.nan, 3])[0] == [0, 0, -4]


@pytest.mark.parametrize("inner", [ot.adamw(0.1), optax.adamw(0.1), optax.contrib.muon(0.1)])
@pytest.mark.parametrize("order", [[*EIGHT[:7], "late"], EIGHT[::-1]], ids=["late", "reversed"])
def test_the_optimizer_is_traced_once_for_each_group_and_never_initialized(
    standard_promotion, inner, order
):
    calls = collections.Counter()

    def counted(name):
        def call(*arguments, **extra):
            calls[name] += 1
            return getattr(inner, name)(*arguments, **extra)

        return call

    tx = nest(order, optax.GradientTransformationExtraArgs(counted("init"), counted("update")))
    state = tx.init(PARAMS)
    calls.clear()
    jax.eval_shape(tx.update, GRADS, state, PARAMS)
    assert calls == {"update": 1 + ("late" in order)}


@FULL
@pytest.mark.parametrize("inner", [ot.adamw(0.1), ot.muon(0.1), ot.soap(0.1)])
def test_a_gpu_gets_no_more_branches_than_the_optimizer_has(inner):
    params = {"w": jnp.ones((4, 8), jnp.bfloat16), "b": jnp.ones(8)}

    def branches(tx):
        traced = jax.jit(tx.update).trace(params, tx.init(params), params, value=1.0)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return text.count("stablehlo.case") + text.count("stablehlo.while")

    tx = ot.averaged(ot.monitored(inner, per_leaf=True), 0.9)
    assert branches(ot.guarded(tx, max_norm=1.0, spikes=6, loss_scale=8)) == branches(inner)
    assert branches(ot.accumulate(inner, 2)) > branches(inner)


@pytest.mark.parametrize("wrap", [ot.guarded, ot.for_nnx, lambda tx: ot.accumulate(tx, 1)])
def test_an_update_that_optax_gives_an_integer_leaf_is_kept(standard_promotion, wrap):
    params = {"w": jnp.ones(2), "n": jnp.array(3)}
    inner = optax.partition({"w": ot.adam(0.1), "n": optax.identity()}, {"w": "w", "n": "n"})
    assert run(wrap(inner), params, params, 1)[0]["n"] == 6


@pytest.mark.parametrize("wrap", [ot.for_nnx, lambda tx: ot.averaged(tx, 0.9)])
def test_gradients_for_each_example_reach_optax(standard_promotion, wrap):
    inner, w = optax.contrib.dpsgd(0.1, 1.0, 0.0, 0), jnp.ones(2)
    grads = jnp.ones((3, 2))
    np.testing.assert_array_equal(run(wrap(inner), w, grads, 2)[0], run(inner, w, grads, 2)[0])


def test_a_derivative_passes_a_skipped_step_of_optax(standard_promotion):
    def end(b2, gradients):
        tx, w = ot.guarded(optax.adam(0.1, b2=b2)), jnp.ones(())
        state = tx.init(w)
        for g in gradients:
            updates, state = tx.update(jnp.float32(g), state, w)
        return updates

    slope = jax.grad(end)
    assert slope(0.9, [np.nan, 1, 2]) == pytest.approx(slope(0.9, [1, 2]))


def test_a_description_travels_on_a_transformation_and_not_through_replace():
    tx = ot.accumulate(ot.sgd(1.0), 2)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert optax.with_extra_args_support(tx) is tx

    def negated(updates, state, params=None, **extra):
        return tx.update(-updates, state, params, **extra)

    assert steps_of(ot.guarded(tx._replace(update=negated)), [1, 3])[0] == [0, 2]


@FULL
@pytest.mark.parametrize("inner", [ot.adamw(0.1), ot.muon(0.1), optax.adamw(0.1)])
@pytest.mark.parametrize("rounding", [ot.compensated, ot.stochastically_rounded])
def test_lora_costs_state_and_temporaries_for_the_trained_values_alone(
    standard_promotion, inner, rounding
):
    params = {"base": jnp.ones((1024, 1024), jnp.bfloat16), "lora": jnp.ones((64, 4), jnp.bfloat16)}
    groups = ot.grouped(inner, frozen=ot.matching("*", exclude="lora"), max_norm=1.0)
    tx = ot.accumulate(ot.monitored(rounding(ot.averaged(groups, 0.9))), 2, weighted=True)
    tx = tx._replace(update=functools.partial(tx.update, weight=2))
    explanation = ot.explain(tx, params)
    assert explanation.total_bytes < 5 * 4 * 256 + 200
    assert not explanation.warnings
    step = jax.jit(stepper(tx), donate_argnums=(0, 1)).lower(params, tx.init(params), params)
    assert step.compile().memory_analysis().temp_size_in_bytes < params["base"].nbytes / 20


@pytest.mark.parametrize("wrapper", ["accumulate", "compensated", "averaged"])
def test_what_hides_the_frozen_leaves_is_flagged(standard_promotion, wrapper):
    groups = ot.grouped(ot.adam(0.1), frozen="c")

    def explain(inner):
        explanation = ot.explain(WRAPPERS[wrapper](inner), PARAMS)
        return explanation.rows[2].bytes, [w for w in explanation.warnings if "keeps" in w]

    assert explain(optax.apply_if_finite(groups, 3)) == (0, [])
    sides = {"train": ot.adam(0.1), "freeze": optax.set_to_zero()}
    for inner, words in [
        (optax.chain(optax.clip(1.0), groups), "Put that stage inside grouped"),
        (optax.partition(sides, {"a": "train", "b": "train", "c": "freeze"}), "grouped(tx, frozen"),
    ]:
        size, (warning,) = explain(inner)
        assert size == 12
        assert "for params['c']" in warning
        assert words in warning


def long_run(*, guard=True, per_leaf=True, host=True):
    inner = ot.schedule_free_adamw(ot.warmup_stable_decay(0.1, 9, 2))
    tx = ot.monitored(ot.averaged(ot.grouped(inner, starts={"b": 1}), 0.5), per_leaf=per_leaf)
    tx = ot.accumulate(ot.guarded(tx, spikes=6, loss_scale=1) if guard else tx, 2)
    return ot.for_nnx(ot.placed(tx, GRADS, memory_kind=HOST) if host else tx)


@FULL
@pytest.mark.parametrize("option", ["guard", "per_leaf", "host"])
def test_a_run_gains_or_loses_a_wrapper_and_the_tools_see_through_it(option):
    both = long_run(), long_run(**{option: False})
    expected = run(both[1], GRADS, GRADS, 9)
    for old, new in (both, both[::-1]):
        params, state, _ = run(old, GRADS, GRADS, 5)
        params, state, _ = run(new, params, GRADS, 4, ot.transfer_state(state, new, params))
        chex.assert_trees_all_close(params, expected[0], rtol=1e-6)
        assert ot.metrics(state)["step"] == 4
        for read in (ot.actual_params, ot.averaged_params):
            chex.assert_trees_all_close(read(state, params), read(*expected[1::-1]), rtol=1e-6)
        assert not ot.explain(new, params).warnings
