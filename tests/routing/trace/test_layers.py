"""Which layers are hidden, and which are the model's input or output layers."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import optim_transforms as ot
from tests.helpers import shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")


def hidden(model, **leaves):
    params = shapes(dict.fromkeys("abc", (4, 4)) | leaves)
    table = ot.trace_matrices(lambda p, x: model(x, **p), params, shapes((5, 4)))
    return "".join(name for name, matrix in table.items() if matrix)


def repeated(body, x, length):
    return lax.scan(lambda x, _: (body(x), None), x, length=length)[0]


CASES = {
    "a chain": (lambda x, a, b, c: x @ a @ b @ c, "b"),
    "residual sums": (lambda x, a, b, c: (x + (x + x @ a) @ b) @ c, "b"),
    "two heads": (lambda x, a, b, c: (x @ a @ b, x @ a @ c), ""),
    "two inputs": (lambda x, a, b, c: (x @ a + x @ b) @ c, ""),
    "a product of activations": (lambda x, a, b, c: ((x @ a @ b) @ x.T @ x) @ c, "b"),
    "a discarded head": (lambda x, a, b, c: [h := x @ a @ b, h @ c][0], "b"),
    "a second turn": (lambda x, a, b, c: repeated(lambda x: x @ a @ b, x, 2) @ c, "ab"),
    "a single turn": (lambda x, a, b, c: repeated(lambda x: x @ a @ b, x, 1) @ c, "b"),
    "a while's second turn": (
        lambda x, a, b, c: lax.while_loop(jnp.any, lambda x: x @ a @ b @ c, x),
        "abc",
    ),
    "separate carries": (
        lambda x, a, b, c: repeated(lambda xs: (xs[0] @ a, xs[1]), (x, x), 3)[1] @ b @ c,
        "a",
    ),
    "separate results of a jit": (
        lambda x, a, b, c: jax.jit(lambda x: (x @ a, x))(x)[1] @ b @ c,
        "",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_hidden_layers(name):
    model, expected = CASES[name]
    assert hidden(model) == expected


def test_a_layer_counts_whatever_its_own_routing():
    assert hidden(lambda x, a, b, c: x @ a @ b @ c, c=(4, 1)) == "b"
    assert hidden(lambda x, a, b, c: x[:, :1] @ a @ b @ c, a=(1, 4)) == "b"
    assert hidden(lambda x, a, b, c: a[x.argmax(1)] @ b @ c @ a.T) == "bc"


def test_a_table_of_positions_is_no_layer():
    assert hidden(lambda x, a, b, c, at: (x + at) @ a @ b @ c, at=(5, 4)) == "b"
    assert hidden(lambda x, a, b, c, at: (x @ a + at) @ b @ c, at=(5, 4)) == "b"
    assert hidden(lambda x, a, b, c, at: (x @ a @ b + at) @ c, at=(5, 4), c=(4, 1)) == "b"


def test_inputs_that_the_function_closes_over():
    tokens = jnp.array([2, 0, 1])
    assert hidden(lambda _, a, b, c: a[tokens] @ b @ c) == "b"
    assert hidden(lambda _, a, b, c: jnp.ones((3, 4)) @ a @ b @ c) == "b"


def test_a_gain_is_no_layer():
    assert hidden(lambda x, a, b, c, gain: (x * gain) @ a @ b @ c * gain, gain=(5, 4)) == "b"


def test_a_merged_lora_is_listed_and_its_base_is_read():
    def model(p, x):
        return x @ p["first"] @ (p["w"] + p["a"] @ p["b"]) @ p["last"]

    params = shapes({"first": (4, 4), "w": (4, 4), "a": (4, 2), "b": (2, 4), "last": (4, 4)})
    with pytest.raises(ValueError, match=r"params\['a'\].*multiplied by params\['b'\]"):
        ot.trace_matrices(model, params, shapes((5, 4)))
    table = ot.trace_matrices(model, params, shapes((5, 4)), overrides={"a": None, "b": None})
    assert [name for name, matrix in table.items() if matrix] == ["w"]
