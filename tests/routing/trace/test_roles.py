"""The role of each leaf, where the model's ends are not plain to see."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optim_transforms as ot
from tests.helpers import shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")


def roles(model, **leaves):
    """The first letter of each role, by the order of the names."""
    params = shapes(dict.fromkeys("abc", (4, 4)) | leaves)
    table = ot.trace_matrices(lambda p, x, y: model(x, y, **p), params, *shapes([(5, 4)] * 2))
    assert {n for n in table if table[n]} == {n for n in table if table.roles[n] == "hidden"}
    return "".join(role[0] for role in table.roles.values())


def mlp(x, a, b, c):
    return jnp.tanh(jnp.tanh(x @ a) @ b) @ c


def slope(x, *weights, wrap=lambda f: f):
    return jax.grad(lambda x: jnp.sum(wrap(mlp)(x, *weights) ** 2))(x)


def in_a_scan(f):
    return lambda x, *weights: lax.map(lambda row: f(row, *weights), x)


def after_a_step(x, y, **weights):
    grads = jax.grad(lambda w: mlp(x, **w).sum())(weights)
    return mlp(y, **jax.tree.map(jnp.subtract, weights, grads))


@jax.custom_vjp
def in_integers(x, w):
    return (x.astype(jnp.int8) @ w.astype(jnp.int8)).astype(x.dtype)


in_integers.defvjp(lambda x, w: (x @ w, (x, w)), lambda xw, g: (g @ xw[1].T, xw[0].T @ g))

SQUARE = {
    "one-hot inputs": (lambda x, y, a, b, c: mlp(x, a, b, c) @ a.T, "thh"),
    "a batch made inside": (lambda x, y, a, b, c: mlp(jnp.eye(4), a, b, c) @ a.T, "thh"),
    "a tied autoencoder": (lambda x, y, a, b, c: jnp.tanh(x @ a @ b) @ b.T @ a.T, "thu"),
    "a tied head in chunks": (
        lambda x, y, a, b, c: lax.map(lambda rows: mlp(x, a, b, c) @ rows.T, a.reshape(2, 2, 4)),
        "thh",
    ),
    "soft tokens": (lambda x, y, a, b, c: jax.nn.softmax(x @ a @ b @ a.T) @ a @ c, "tho"),
    "an argmax": (lambda x, y, a, b, c: c[(x @ a @ b).argmax(1)], "iot"),
    "a comparison": (lambda x, y, a, b, c: (x @ a @ b > 0) * y @ c @ c, "ioi"),
    "a stopped gradient": (lambda x, y, a, b, c: (h := x @ a @ b, lax.stop_gradient(h) @ c), "ioo"),
    "a custom gradient": (lambda x, y, a, b, c: in_integers(in_integers(x @ a, b), c), "iho"),
    "a slope": (lambda x, y, **w: slope(x, *w.values()), "iho"),
    "a slope under jit": (lambda x, y, **w: slope(x, *w.values(), wrap=jax.jit), "iho"),
    "a slope under remat": (lambda x, y, **w: slope(x, *w.values(), wrap=jax.checkpoint), "iho"),
    "a slope in a scan": (lambda x, y, **w: slope(x, *w.values(), wrap=in_a_scan), "iho"),
    "a Hessian": (lambda x, y, **w: jax.vmap(jax.hessian(lambda x: mlp(x, **w)[0]))(x), "iho"),
    "a forward Jacobian": (lambda x, y, **w: jax.jacfwd(lambda x: mlp(x, **w))(x), "iho"),
    "an adversary": (lambda x, y, **w: mlp(x + slope(x, *w.values()), **w), "iho"),
    "an inner step": (after_a_step, "iho"),
}


@pytest.mark.parametrize("name", SQUARE)
def test_the_ends_of_a_model(name):
    model, expected = SQUARE[name]
    assert roles(model) == expected


WITH_A_VECTOR = {
    "errors": (lambda x, y, v, **w: jnp.mean((mlp(x, **w) - y) ** 2, 0) @ v, "ihov"),
    "hinges": (lambda x, y, v, **w: jax.nn.relu(1 - mlp(x, **w) * y) @ jax.nn.relu(v), "ihov"),
    "likelihoods": (lambda x, y, v, **w: (jax.nn.log_sigmoid(mlp(x, **w)) * y) @ v, "ihov"),
    "penalties": (lambda x, y, v, **w: v @ jnp.stack([*jnp.square(mlp(x, **w)).T]), "ihov"),
    "means": (lambda x, y, v, **w: jax.nn.softplus(mlp(x, **w)).mean(0) @ v, "ihov"),
    "a gain before": (lambda x, y, v, **w: mlp(x @ jnp.diag(v), **w), "ihov"),
    "a gain after": (lambda x, y, v, **w: mlp(x, **w) @ jnp.diag(v), "ihov"),
    "a gain by einsum": (lambda x, y, v, **w: mlp(jnp.einsum("td,d->td", x, v), **w), "ihov"),
    "a gain that is looked up": (lambda x, y, v, **w: mlp(x * v[y.argmax(0)], **w), "ihov"),
    "a head": (lambda x, y, v, **w: jnp.tanh(mlp(x, **w)) @ v - y[:, 0], "ihhv"),
}


@pytest.mark.parametrize("name", WITH_A_VECTOR)
def test_a_vector_is_a_layer_only_as_a_head(name):
    model, expected = WITH_A_VECTOR[name]
    assert roles(model, v=(4,)) == expected


def test_a_column_that_weighs_losses_is_no_layer():
    assert roles(lambda x, y, v, **w: jnp.mean(mlp(x, **w) ** 2, 0) @ v, v=(4, 1)) == "ihov"


def test_a_head_inside_a_kernel_has_its_role_once_it_is_overridden():
    def loss(p, x):
        return jax.ffi.ffi_call("cross_entropy", shapes(()))(x @ p[0] @ p[1], p[2])

    table = ot.trace_matrices(loss, shapes([(4, 4)] * 3), shapes((5, 4)), overrides={"2": None})
    assert [*table.roles.values()] == ["input", "hidden", "output"]


def test_a_layer_with_one_input_or_output_has_its_role():
    assert roles(lambda x, y, **w: mlp(x[:, :1], **w), a=(1, 4), c=(4, 1)) == "iho"


def lora(adapters, base, x):
    for (a, b), w in zip(adapters, base, strict=True):
        x = jnp.tanh(x @ w + 2 * (x @ a @ b))
    return x


def bottlenecks(adapters, base, x):
    for (a, b), w in zip(adapters, base, strict=True):
        x = jnp.tanh(x @ w)
        x += jnp.tanh(x @ a) @ b
    return x


@pytest.mark.parametrize("model", [lora, bottlenecks])
def test_adapters_that_are_traced_alone_are_all_hidden(model):
    base, x = [np.ones((4, 4), np.float32)] * 3, shapes((5, 4))
    adapters = shapes([[(4, 2), (2, 4)]] * 3)
    for table in (
        ot.trace_matrices(model, adapters, base, x),
        ot.trace_matrices(lambda p, x: model(p, base, x), adapters, x),
    ):
        assert set(table.values()) == {ot.Matrix((0,), (1,))}


def test_a_fixed_product_alone_makes_no_adapter():
    fixed = np.ones((4, 4), np.float32)
    assert roles(lambda x, y, **w: mlp(jnp.sin(x @ fixed), **w) @ fixed) == "iho"
    assert roles(lambda x, y, a, b, c: jnp.tanh(x @ a) @ b - x @ fixed) == "iou"
