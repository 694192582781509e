"""What `trace_matrices` makes of each thing that a function can do with one leaf."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from optim_transforms import Matrix
from tests.helpers import grid, shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")

IN_OUT, OUT_IN, STACK = Matrix((0,), (1,)), Matrix((1,), (0,)), Matrix((1,), (2,))
BASE = np.eye(6, 5, dtype=np.float32)
TOKENS = jax.ShapeDtypeStruct((4,), jnp.int32)


def between_two_layers(layer, leaf, **options):
    """The table of a model whose hidden layer is `layer(w, x, tokens)`, with x of shape (4, 6)."""

    def model(params, x, tokens):
        y = layer(params["w"], jnp.tanh(x @ params["first"]), tokens)
        return jnp.resize(y, (4, 6)) @ params["last"]

    params = shapes({"first": (3, 6), "w": leaf, "last": (6, 2)})
    return params, ot.trace_matrices(model, params, shapes((4, 3)), TOKENS, **options)


def read(layer, leaf):
    params, table = between_two_layers(layer, leaf)
    assert (table["first"], table["last"]) == (None, None)
    if table["w"]:
        return table["w"]
    rows = ot.explain(ot.muon(0.1, matrices=table), params).rows
    return next(row.reason for row in rows if row.path == "w")


def convolve(x, w, layout, **options):
    return lax.conv_general_dilated(
        x[None], w, (1,), "SAME", dimension_numbers=("NWC", layout, "NWC"), **options
    )


def layers_in_turn(w, x):
    return lax.scan(lambda x, each: (jnp.tanh(x @ each), None), x, w)[0]


@jax.custom_vjp
def custom_product(w, x):
    return x @ w


custom_product.defvjp(lambda w, x: (x @ w, (w, x)), lambda wx, g: (wx[1].T @ g, g @ wx[0].T))
custom_tangent = jax.custom_jvp(lambda w, x: x @ w)
custom_tangent.defjvps(lambda t, y, w, x: x @ t, lambda t, y, w, x: t @ w)


def on_a_mesh(w, x, _):
    def product(w, x):
        return x @ lax.all_gather(w, "y", tiled=True)

    specs = {"in_specs": (P("y"), P("x")), "out_specs": P("x"), "check_vma": False}
    return jax.shard_map(product, mesh=grid(AxisType.Auto), **specs)(w, x)


def cast_on_a_mesh(w, x, _):
    def product(w, x):
        return custom_tangent(lax.pcast(lax.pcast(w, "x", to="reduced"), "x", to="varying"), x)

    specs = {"in_specs": (P(), P("x")), "out_specs": P("x")}
    return jax.shard_map(product, mesh=grid(AxisType.Auto), **specs)(w, x)


def exchanged(w, x, _):
    def product(w, x):
        return x @ lax.all_to_all(w, "y", 1, 0, tiled=True)

    specs = {"in_specs": (P("y"), P()), "out_specs": P(None, "y"), "check_vma": False}
    return jax.shard_map(product, mesh=grid(AxisType.Auto), **specs)(w, x)


def printed(w, x, _):
    jax.debug.print("{}", w)
    jax.debug.callback(print, w)
    return x @ w


def root(w, x, _):
    return lax.custom_root(lambda z: z @ w + x - z, x, lambda f, z: f(z) + z, lambda g, y: y)


def dropped(w):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, w.shape), 2 * w, 0)


MATRICES = {
    "dense": ((6, 5), lambda w, x, _: x @ w, IN_OUT),
    "PyTorch's order": ((5, 6), lambda w, x, _: x @ w.T, OUT_IN),
    "on the left": ((5, 6), lambda w, x, _: jax.vmap(lambda row: w @ row)(x), OUT_IN),
    "into heads": (
        (2, 6, 3),
        lambda w, x, _: jnp.einsum("td,ndh->tnh", x, w),
        Matrix((1,), (0, 2)),
    ),
    "out of heads": ((2, 3, 5), lambda w, x, _: x @ w.reshape(6, 5), Matrix((0, 1), (2,))),
    "split axis": (
        (6, 8),
        lambda w, x, _: jnp.einsum("td,dnh->tnh", x, w.reshape(6, 2, 4)),
        IN_OUT,
    ),
    "batch axis": ((4, 6, 5), lambda w, x, _: jnp.einsum("ed,edf->ef", x, w), STACK),
    "experts (E, out, in)": (
        (4, 5, 6),
        lambda w, x, _: jnp.einsum("ed,efd->ef", x, w),
        Matrix((2,), (1,)),
    ),
    "ragged": ((4, 6, 5), lambda w, x, sizes: lax.ragged_dot(x, w, sizes), STACK),
    "picked by a router": (
        (3, 6, 5),
        lambda w, x, _: jnp.einsum("td,tdf->tf", x, w[jnp.argmax(x[:, :3], 1)]),
        STACK,
    ),
    "picked by a number": ((2, 6, 6), lambda w, x, _: x @ w[0] @ w[1], STACK),
    "unstacked": ((2, 6, 6), lambda w, x, _: sum(x @ each for each in w), STACK),
    "scan": ((3, 6, 6), lambda w, x, _: layers_in_turn(w, x), STACK),
    "scan on axis 1": (
        (6, 3, 6),
        lambda w, x, _: layers_in_turn(jnp.moveaxis(w, 1, 0), x),
        Matrix((0,), (2,)),
    ),
    "nested scans": (
        (2, 3, 6, 6),
        lambda w, x, _: lax.scan(lambda x, part: (layers_in_turn(part, x), None), x, w)[0],
        Matrix((2,), (3,)),
    ),
    "loop counter": (
        (3, 6, 6),
        lambda w, x, _: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x),
        STACK,
    ),
    "while": ((6, 6), lambda w, x, _: lax.while_loop(jnp.any, lambda x: x @ w, x), IN_OUT),
    "cond": ((6, 6), lambda w, x, t: lax.cond(t[0] > 0, lambda: x @ w, lambda: x), IN_OUT),
    "jit and remat": ((6, 5), lambda w, x, _: jax.jit(jax.checkpoint(jnp.dot))(x, w), IN_OUT),
    "custom_vjp": ((6, 5), lambda w, x, _: custom_product(w, x), IN_OUT),
    "custom_jvp": ((6, 5), lambda w, x, _: custom_tangent(w, x), IN_OUT),
    "shard_map": ((6, 5), on_a_mesh, IN_OUT),
    "all_to_all": ((6, 4), exchanged, IN_OUT),
    "printed": ((6, 5), printed, IN_OUT),
    "custom_root": ((6, 6), root, IN_OUT),
    "convolution": ((3, 6, 5), lambda w, x, _: convolve(x, w, "WIO"), Matrix((0, 1), (2,))),
    "PyTorch's convolution": (
        (5, 6, 3),
        lambda w, x, _: convolve(x, w, "OIW"),
        Matrix((1, 2), (0,)),
    ),
    "window of 1": ((1, 6, 5), lambda w, x, _: convolve(x, w, "WIO"), Matrix((0, 1), (2,))),
    "grouped convolution": (
        (3, 3, 4),
        lambda w, x, _: convolve(x, w, "WIO", feature_group_count=2),
        Matrix((0, 1), (2,)),
    ),
    "cast": ((6, 5), lambda w, x, _: x @ w.astype(jnp.bfloat16), IN_OUT),
    "masked": ((6, 6), lambda w, x, _: x @ (jnp.tril(w) * np.eye(6)), IN_OUT),
    "pruned": ((6, 5), lambda w, x, t: x @ (w * (abs(w) > t[0])), IN_OUT),
    "quantized": ((6, 5), lambda w, x, t: x @ (w + lax.stop_gradient(round(w * t[0]) - w)), IN_OUT),
    "on a fixed base": ((6, 5), lambda w, x, _: x @ (BASE + w), IN_OUT),
    "partly fixed": ((6, 5), lambda w, x, _: x @ jnp.where(BASE > 0, w, BASE), IN_OUT),
    "beside a fixed part": ((6, 5), lambda w, x, _: x @ jnp.concatenate([w, BASE], 1), IN_OUT),
    "top k": (
        (3, 6, 5),
        lambda w, x, _: jnp.einsum("td,tkdf->tf", x, w[lax.top_k(x[:, :3], 2)[1]]),
        STACK,
    ),
    "picked by a one-hot": (
        (3, 6, 5),
        lambda w, x, t: jnp.einsum("td,tdf->tf", x, jnp.tensordot(jax.nn.one_hot(t, 3), w, 1)),
        STACK,
    ),
    "dropped": ((6, 5), lambda w, x, _: x @ dropped(w), IN_OUT),
    "normalized": ((6, 5), lambda w, x, _: x @ (w / jnp.linalg.norm(w, axis=0)), IN_OUT),
    "standardized": ((6, 5), lambda w, x, _: x @ ((w - w.mean(0)) / w.std(0)), IN_OUT),
    "cut in parts": ((6, 10), lambda w, x, _: (x @ w[:, :5]) * (x @ w[:, 5:]), IN_OUT),
    "strided": ((6, 10), lambda w, x, _: (x @ w[:, ::2]) * (x @ w[:, 1::2]), IN_OUT),
    "permuted": ((6, 5), lambda w, x, _: x @ w[:, np.array([4, 2, 0, 1, 3])], IN_OUT),
    "shared heads": (
        (6, 2, 3),
        lambda w, x, _: jnp.einsum("td,dnh->tnh", x, jnp.repeat(w, 2, axis=1)),
        Matrix((0,), (1, 2)),
    ),
    "joined": ((6, 5), lambda w, x, _: x @ jnp.concatenate([w, 2 * w], 1), IN_OUT),
    "penalized": ((6, 5), lambda w, x, _: x @ w + jnp.sum(w**2), IN_OUT),
    "tied, the first decides": ((5, 6), lambda w, x, _: jnp.tanh(x @ w.T) @ w, OUT_IN),
    "differentiated": ((6, 6), lambda w, x, _: jax.grad(lambda x: jnp.sin(x @ w).sum())(x), IN_OUT),
}

# Not every version of JAX has these.
if hasattr(lax, "pcast"):
    MATRICES["pcast"] = ((6, 5), cast_on_a_mesh, IN_OUT)
if hasattr(lax, "scaled_dot"):
    MATRICES["scaled_dot"] = ((6, 5), lambda w, x, _: lax.scaled_dot(x, w), IN_OUT)
if importlib.util.find_spec("jax.experimental.shard_alike"):
    from jax.experimental.shard_alike import shard_alike

    MATRICES["shard_alike"] = ((6, 6), lambda w, x, _: x @ shard_alike(x.T @ x, w)[1], IN_OUT)


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix(name):
    leaf, layer, expected = MATRICES[name]
    assert read(layer, leaf) == expected


FLAGS = ["jax_remat3", "jax_scan3", "jax_custom_vjp3", "jax_custom_jvp3"]


@pytest.mark.parametrize("flag", [flag for flag in FLAGS if flag in jax.config.values])
def test_high_level_primitives_are_opened(flag, request):
    def block(x, w):
        gate, up = jnp.split(custom_product(w, x), 2, 1)
        return jax.nn.relu(gate) * up, None

    def layer(w, x, _):
        return jax.checkpoint(lambda x: lax.scan(jax.checkpoint(block), x, w)[0])(x)

    before = jax.config.values[flag]
    request.addfinalizer(lambda: jax.config.update(flag, before))
    jax.config.update(flag, True)
    assert read(layer, (3, 6, 12)) == Matrix((1,), (2,), 2)
    assert read(lambda w, x, _: custom_tangent(w, x), (6, 5)) == IN_OUT
    if hasattr(lax, "pcast"):
        assert read(cast_on_a_mesh, (6, 5)) == IN_OUT


OTHERS = {
    "table": ((9, 6), lambda w, x, t: x + w[t], "a table"),
    "take": ((9, 6), lambda w, x, t: x + jnp.take(w, t, 0), "a table"),
    "one row": ((9, 6), lambda w, x, t: x + w[t[0]], "a table"),
    "tied head": ((9, 6), lambda w, x, t: (x + w[t]) @ w.T, "a table"),
    "one-hot": ((9, 6), lambda w, x, t: x + jax.nn.one_hot(t, 9) @ w, "a table"),
    "positions": ((9, 6), lambda w, x, _: x + w[:4], "used only elementwise"),
    "all positions": ((4, 6), lambda w, x, _: x + w[jnp.arange(4)], "a table"),
    "gain": ((4, 6), lambda w, x, _: x * w, "used only elementwise"),
    "class token": ((1, 6), lambda w, x, _: jnp.concatenate([w, x]), "used only elementwise"),
    "A_log": ((6, 3), lambda w, x, _: x[..., None] * -jnp.exp(w), "used only elementwise"),
    "scanned vectors": (
        (3, 6),
        lambda w, x, _: lax.scan(lambda x, gain: (x * (1 + gain), None), x, w)[0],
        "used only elementwise",
    ),
    "one output": ((6, 1), lambda w, x, _: x @ w, "a vector in a product"),
    "scanned gates": (
        (3, 6),
        lambda w, x, _: lax.scan(lambda x, v: (x * (x @ v)[:, None], None), x, w)[0],
        "a vector in a product",
    ),
    "depthwise": (
        (3, 1, 6),
        lambda w, x, _: convolve(x, w, "WIO", feature_group_count=6),
        "a depthwise convolution",
    ),
    "vector": ((6,), lambda w, x, _: x + jnp.fft.fft(w).real, "a vector"),
    "unused": ((6, 6), lambda w, x, _: x, "not used"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_leaf_for_the_fallback(name):
    leaf, layer, reason = OTHERS[name]
    assert read(layer, leaf) == reason


def kernel(w, x, out):
    out[...] = x[...] @ w[...]


UNREADABLE = {
    "pallas_call": lambda w, x, _: pallas.pallas_call(kernel, out_shape=shapes((4, 6)))(w, x),
    "ffi_call": lambda w, x, _: jax.ffi.ffi_call("product", shapes((4, 6)))(w, x),
    "pure_callback": lambda w, x, _: jax.pure_callback(np.dot, shapes((4, 6)), x, w),
    "triangular_solve": lambda w, x, _: lax.linalg.triangular_solve(w, x),
    "joined with an activation": lambda w, x, _: x @ (w + x.T @ x),
    "two roles": lambda w, x, _: x[:, :4] @ w.reshape(4, 9),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_what_cannot_be_read_is_named_and_can_be_overridden(cause):
    with pytest.raises(ValueError, match=rf"(?s)params\['w'\].*{cause}.*overrides="):
        between_two_layers(UNREADABLE[cause], (6, 6))
    _, table = between_two_layers(UNREADABLE[cause], (6, 6), overrides={"w": OUT_IN})
    assert table == {"first": None, "w": OUT_IN, "last": None}


def test_products_that_disagree_are_refused():
    def layer(w, x, _):
        return (x @ w.reshape(6, 5)).sum() + x[:, :2] @ w.reshape(2, 15)

    with pytest.raises(ValueError, match=r"inputs=\(0, 1\).* by one product.*inputs=\(0,\)"):
        between_two_layers(layer, (2, 3, 5))


def test_one_error_lists_every_unreadable_leaf():
    def model(params, x):
        return [jnp.fft.fft(w) @ x for w in params]

    with pytest.raises(ValueError, match=r"(?s)params\['0'\].*fft.*params\['1'\].*fft"):
        ot.trace_matrices(model, shapes([(3, 3), (3, 3)]), shapes((3,)))
