"""The drop-ins take Optax's arguments and give Optax's numbers."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests.helpers import normal, random_like, scan

SCHEDULE = optax.cosine_decay_schedule(0.01, 150, 0.1)
MASK = {"w": True, "b": False}
CALLS = [
    ("sgd", (0.01,), {}),
    ("sgd", (SCHEDULE, 0.9), {}),
    ("sgd", (SCHEDULE, 0.9, True), {}),
    ("sign_sgd", (SCHEDULE,), {}),
    ("adagrad", (0.1,), {}),
    ("adagrad", (SCHEDULE, 0.0, 1e-3), {}),
    ("rmsprop", (0.01,), {}),
    ("rmsprop", (SCHEDULE, 0.8, 1e-3, 1.0, False, True, 0.7, True, True), {}),
    ("rmsprop", (SCHEDULE,), {"momentum": 0.9, "bias_correction": True}),
    ("adam", (0.01,), {}),
    ("adam", (SCHEDULE, 0.8, 0.9, 1e-3, 1e-4), {"nesterov": True}),
    ("adamw", (0.01,), {}),
    ("adamw", (SCHEDULE,), {"weight_decay": SCHEDULE, "mask": MASK}),
    ("nadam", (SCHEDULE,), {}),
    ("lion", (SCHEDULE,), {}),
    ("lion", (0.01, 0.8, 0.9, None, SCHEDULE, MASK), {}),
    ("lamb", (0.01,), {}),
    ("lamb", (SCHEDULE, 0.8, 0.9, 1e-3, 1e-4, 0.1, MASK), {}),
    ("adafactor", (SCHEDULE,), {}),
    ("adafactor", (None, 2, 0.6, -3, False, None), {}),
    ("adafactor", (SCHEDULE, 2, 0.8, 0, True, 0.5, 0.9, None, 0.01, 1e-3, True, MASK), {}),
    ("adafactor", (0.01, 2), {"factored": False}),
    ("schedule_free_adamw", (), {}),
    ("schedule_free_adamw", (2**-6, 16, 0.75, 0.9, 1e-3, 0.1, 1.0), {}),
    ("scale_by_rms", (0.8, 1e-3, 1.0, False, True), {}),
    ("scale_by_rss", (), {}),
    ("scale_by_adam", (), {}),
    ("add_decayed_weights", (0.001, lambda p: jax.tree.map(lambda x: x.ndim > 1, p)), {}),
]


def find(library, name):
    return getattr(library, name, None) or getattr(optax.contrib, name)


@pytest.mark.parametrize("name", sorted({name for name, _, _ in CALLS}))
def test_same_arguments_order_and_defaults(name):
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    ours, theirs = described(getattr(ot, name)), described(find(optax, name))
    assert ours[: len(theirs)] == theirs
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(theirs) :])


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-9)])
def test_same_numbers(request, standard_promotion, name, args, kwargs, dtype, tolerance):
    if dtype == np.float64:
        request.getfixturevalue("x64")
    params = {"w": normal(0, 3, 4, dtype=dtype), "b": normal(1, 4, dtype=dtype)}
    noise = random_like(2, jax.tree.map(lambda x: jnp.stack([x] * 200), params))
    # Optax multiplies a float32 schedule's value before widening it, in places.
    args = [(lambda t: SCHEDULE(t).astype(dtype)) if a is SCHEDULE else a for a in args]

    def run(library):
        tx = optax.with_extra_args_support(find(library, name)(*args, **kwargs))
        return scan(tx, params, lambda p, t: jax.tree.map(lambda n: n[t], noise), 200)[2]

    if name == "adafactor":
        # Optax computes its decay in float32. A float64 loop checks ours to 1e-12.
        tolerance = max(tolerance, 1e-6)
    chex.assert_trees_all_close(run(ot), run(optax), rtol=tolerance, atol=tolerance / 100)


@pytest.mark.parametrize(
    ("tx", "fields"),
    [
        (ot.sgd(0.1, 0.9), ["trace"]),
        (ot.adagrad(0.1), ["sum_of_squares"]),
        (ot.adamw(0.1), ["mu", "nu"]),
        (ot.make_optimizer(0.1, ot.running_max()), ["nu_max"]),
    ],
)
def test_buffers_are_found_by_optax_names(tx, fields):
    params = {"w": jnp.ones((2, 3))}
    for field in fields:
        chex.assert_trees_all_equal_shapes(optax.tree.get(tx.init(params), field), params)
