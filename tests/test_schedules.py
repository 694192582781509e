import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_transforms as ot


def by_the_formula(t, peak, total, warmup, decay, final):
    decay = total - warmup if decay is None else decay
    left = min(max((total - t) / decay, 0), 1) if decay else t < total
    return peak * min((t + 1) / warmup if warmup else 1, final + (1 - final) * left)


@pytest.mark.parametrize(
    "arguments",
    [
        (0.3, 20, 4, 5, 0.1),
        (0.3, 20, 4, None, 0.0),
        (0.3, 20, 0, 0, 0.5),
        (0.3, 20, 20, None, 0.0),
        (0.3, 20, 10, 15, 0.2),
        (0.3, 2**30, 0, 10, 0.0),
    ],
)
def test_warmup_stable_decay_with_plain_and_traced_arguments(arguments):
    def rates(*arguments):
        return ot.warmup_stable_decay(*arguments[:4], final_fraction=arguments[4])(steps)

    steps = jnp.arange(arguments[1] - 20, arguments[1] + 3)
    expected = [by_the_formula(t, *arguments) for t in steps.tolist()]
    for function in (rates, jax.jit(rates)):
        np.testing.assert_allclose(function(*arguments), expected, rtol=3e-7)


@pytest.mark.parametrize(
    "wrong",
    [{"peak": -1}, {"warmup_steps": 11}, {"decay_steps": -1}, {"final_fraction": 2}, {"peak": abs}],
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ot.warmup_stable_decay(**{"peak": 1, "total_steps": 10} | wrong)


def test_an_unsigned_step_and_a_run_longer_than_int32():
    assert ot.warmup_stable_decay(1.0, 10, 2)(jnp.uint32(11)) == 0
    assert ot.warmup_stable_decay(1.0, 2**32)(jnp.int32(2**30)) == 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1000, 0.1, 0.2), r"warmup_steps is a number of steps.*0.1 \* total_steps"),
        ((1000, 10, 0.2), "decay_steps is a number of steps"),
        ((1000, 0, 20_000), "decay_steps is 20000, but total_steps is only 1000"),
        ((0,), "total_steps must be finite and at least 1"),
    ],
)
def test_lengths_that_cannot_be_meant_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ot.warmup_stable_decay(1.0, *arguments)


def test_a_length_may_be_a_share_of_the_steps():
    assert ot.warmup_stable_decay(1.0, 25, 0.1 * 25)(0) == pytest.approx(0.4)
