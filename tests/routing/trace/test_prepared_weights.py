"""Weights that are summed, mixed or multiplied before they meet an activation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optim_transforms as ot
from optim_transforms import Matrix
from tests.helpers import shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")

IN_OUT, OUT_IN, STACK = Matrix((0,), (1,)), Matrix((1,), (0,)), Matrix((1,), (2,))
R = np.ones((6, 6), np.float32)


def trace(layer, leaf, batch, *, is_last=False, **options):
    """`layer(w, h, p)` after two layers, and before a head unless it `is_last`."""

    def model(p, x):
        y = layer(p["w"], jnp.tanh(jnp.tanh(x @ p["first"]) @ p["before"]), p)
        return y if is_last else jnp.tanh(y) @ p["last"]

    params = {"first": (3, 6), "before": (6, 6), "w": leaf, "last": (6, 2)}
    params |= {"gain": (6,), "shares": (4,), "router": (6, 4), "square": (6, 6)}
    return ot.trace_matrices(model, shapes(params), shapes((batch, 3)), **options)


def gates(h, p):
    return jax.nn.softmax(h @ p["router"])


def each(h, w):
    return jnp.einsum("bd,bdf->bf", h, w)


@jax.custom_jvp
def binarized(w):
    return jnp.where(w > 0, 1.0, -1.0)


binarized.defjvps(lambda tangent, _, w: tangent)

READ = {
    "summed": ((4, 6, 6), lambda w, h, p: h @ w.sum(0), STACK),
    "averaged": ((6, 4, 6), lambda w, h, p: h @ w.mean(1).T, Matrix((2,), (0,))),
    "summed by einsum": ((4, 6, 6), lambda w, h, p: jnp.einsum("td,edf->tf", h, w), STACK),
    "the largest": ((4, 6, 6), lambda w, h, p: h @ w.max(0), STACK),
    "accumulated": ((6, 6), lambda w, h, p: h @ jnp.cumsum(w, 0), IN_OUT),
    "sorted": ((6, 6), lambda w, h, p: h @ jnp.sort(w, 0), IN_OUT),
    "binarized": ((6, 6), lambda w, h, p: h @ binarized(w), IN_OUT),
    "gain after": ((6, 6), lambda w, h, p: h @ (w @ jnp.diag(p["gain"])), IN_OUT),
    "gain before": ((6, 6), lambda w, h, p: h @ jnp.tanh(jnp.diag(p["gain"]) @ w), IN_OUT),
    "gain by einsum": ((6, 6), lambda w, h, p: h @ jnp.einsum("df,f->df", w, p["gain"]), IN_OUT),
    "turned before": ((6, 6), lambda w, h, p: h @ (R @ w), IN_OUT),
    "turned after": ((6, 6), lambda w, h, p: h @ (w @ R), IN_OUT),
    "turned twice": ((6, 6), lambda w, h, p: h @ (R + R @ w @ R).T, OUT_IN),
    "turned like its input": ((6, 6), lambda w, h, p: (h @ R) @ (R.T @ w), IN_OUT),
    "widened": ((2, 6), lambda w, h, p: h @ (R[:, :2] @ w), IN_OUT),
    "permuted": ((6, 6), lambda w, h, p: h @ (jax.nn.one_hot(np.arange(6), 6) @ w), IN_OUT),
    "a turned stack": ((4, 6, 6), lambda w, h, p: h @ (w @ R)[2], STACK),
    "mixed by gates": (
        (4, 6, 6),
        lambda w, h, p: each(h, jnp.einsum("be,edf->bdf", gates(h, p), w)),
        STACK,
    ),
    "mixed by broadcasting": (
        (4, 6, 6),
        lambda w, h, p: each(h, (gates(h, p)[..., None, None] * w).sum(1)),
        STACK,
    ),
    "each mixture on every example": (
        (4, 6, 6),
        lambda w, h, p: (h @ jnp.tensordot(gates(h, p), w, 1)).mean(0),
        STACK,
    ),
    "mixed by shares": ((4, 6, 6), lambda w, h, p: h @ jnp.tensordot(p["shares"], w, 1), STACK),
    "mixed afterwards": (
        (4, 6, 6),
        lambda w, h, p: jnp.einsum("bef,be->bf", jnp.einsum("bd,edf->bef", h, w), gates(h, p)),
        STACK,
    ),
    "mixed by one einsum": (
        (4, 6, 6),
        lambda w, h, p: jnp.einsum("be,bd,edf->bf", gates(h, p), h, w),
        STACK,
    ),
    "mixed in the product": (
        (4, 6, 6),
        lambda w, h, p: jnp.einsum("bed,edf->bf", gates(h, p)[..., None] * h[:, None], w),
        STACK,
    ),
    "a product by broadcasting": ((6, 6), lambda w, h, p: (h[..., None] * w).sum(1), IN_OUT),
    "modulated": ((6, 6), lambda w, h, p: each(h, h[..., None] * w), IN_OUT),
}


@pytest.mark.parametrize("name", READ)
def test_a_prepared_weight_is_read_at_any_batch_size(name):
    leaf, layer, expected = READ[name]
    for batch in (1, 6):
        table = trace(layer, leaf, batch)
        assert (table["w"], table["before"], table["last"]) == (expected, IN_OUT, None)
    head = trace(layer, leaf, 5, is_last=True)
    assert (head.roles["w"], head["before"]) == ("output", IN_OUT)


def delta(h):
    return h[:, :, None] * h[:, None]


REFUSED = {
    "a delta": ((6, 6), lambda w, h, p: each(h, w + delta(h)), "joined with an activation"),
    "two deltas": (
        (6, 6),
        lambda w, h, p: each(h, jnp.tanh(w + delta(h)) - delta(h)),
        "joined with an activation",
    ),
    "a gate for each entry": (
        (6, 6),
        lambda w, h, p: (h[:, None] @ (w * delta(h)))[:, 0],
        "joined with an activation",
    ),
    "bilinear": (
        (4, 6, 6),
        lambda w, h, p: each(h, jnp.einsum("be,edf->bdf", h @ p["router"], w)),
        "two products",
    ),
    "two factors": ((6, 6), lambda w, h, p: h @ (w @ p["square"]), "multiplied by"),
    "a bent factor": ((6, 6), lambda w, h, p: h @ (jnp.tanh(w) @ p["square"]), "multiplied by"),
    "unknown after a sum": ((4, 6, 6), lambda w, h, p: h @ jnp.fft.fft(w.sum(0)).real, "fft"),
    "unknown after a turn": ((6, 6), lambda w, h, p: h @ jnp.fft.fft(R @ w).real, "fft"),
    "unknown after a mixture": (
        (4, 6, 6),
        lambda w, h, p: each(h, jnp.fft.fft(jnp.tensordot(gates(h, p), w, 1)).real),
        "fft",
    ),
    "unknown after a delta": (
        (6, 6),
        lambda w, h, p: each(h, jnp.fft.fft(w + delta(h)).real),
        "joined with an activation",
    ),
    "unknown after a scale": ((6, 6), lambda w, h, p: h @ jnp.linalg.inv(R + w * h.mean()), "lu"),
    "partly replaced": ((6, 6), lambda w, h, p: h @ w.at[0].set(h[0]), "joined with an activation"),
    "only backward": (
        (6, 6),
        lambda w, h, p: jax.vjp(lambda z: z @ w, jnp.zeros(h.shape))[1](h)[0],
        "backward pass",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_weight_that_cannot_be_read_is_refused_at_any_batch_size(name):
    leaf, layer, cause = REFUSED[name]
    for batch in (1, 5):
        with pytest.raises(ValueError, match=rf"params\['w'\].*{cause}"):
            trace(layer, leaf, batch)


@pytest.mark.parametrize("name", ["a delta", "bilinear", "two factors"])
def test_a_head_is_never_refused_for_its_axes(name):
    leaf, layer, _ = REFUSED[name]
    table = trace(layer, leaf, 5, is_last=True)
    assert (table.roles["w"], table["before"]) == ("output", IN_OUT)


def test_a_head_in_chunks_of_the_vocabulary():
    def head(w, h, p):
        chunks = jnp.moveaxis(w.reshape(6, 3, 4), 1, 0)
        return lax.map(lambda chunk: jax.nn.logsumexp(h @ chunk, 1), chunks)

    table = trace(head, (6, 12), 5, is_last=True)
    assert (table.roles["w"], table["before"]) == ("output", IN_OUT)


@pytest.mark.parametrize("turn", [lambda r, w: r @ w, lambda r, w: w @ r], ids=["before", "after"])
def test_a_factor_that_may_be_an_input_is_refused(turn):
    def model(p, x, r):
        return jnp.tanh(x @ p[0]) @ turn(r, p[1]) @ p[2]

    with pytest.raises(ValueError, match=r"params\['1'\].*may be an input"):
        ot.trace_matrices(model, shapes([(3, 3)] * 3), *shapes([(5, 3), (3, 3)]))


def test_a_prepared_weight_straight_after_a_linear_input_layer():
    params = shapes([(6, 6)] * 3)
    table = ot.trace_matrices(lambda p, x: x @ p[0] @ (p[1] @ R) @ p[2], params, shapes((6, 6)))
    assert [*table.values()] == [None, IN_OUT, None]


def test_an_exponential_between_prepared_weights_is_no_attention():
    def model(params, x):
        for w in params:
            x = jnp.exp(x @ (R @ w))
        return x

    table = ot.trace_matrices(model, shapes([(6, 6)] * 4), shapes((5, 6)))
    assert [*table.values()] == [None, IN_OUT, IN_OUT, None]


def test_two_towers_end_before_their_results_are_compared():
    def model(p, images, texts):
        return (jnp.tanh(images @ p[0]) @ p[1]) @ (texts @ p[2]).T

    table = ot.trace_matrices(model, shapes([(3, 3)] * 3), *shapes([(3, 3)] * 2))
    assert [*table.roles.values()] == ["input", "output", "output"]


def test_one_query_with_shared_keys_is_attention():
    def model(p, x):
        h = x @ p["first"]
        query = jnp.einsum("bi,ihd->bhd", h[:, -1], p["query"]) + p["bias"]
        return jax.nn.softmax(query @ h.mT) @ h @ p["last"]

    params = shapes({"first": (3, 4), "query": (4, 2, 4), "bias": (2, 4), "last": (4, 2)})
    table = ot.trace_matrices(model, params, shapes((2, 5, 3)))
    assert table == dict.fromkeys(params) | {"query": Matrix((0,), (1, 2))}


def test_attention_on_the_inputs_keeps_its_input_layers():
    def model(p, x):
        return jax.nn.softmax((x @ p[0]) @ (x @ p[1]).T) @ (x @ p[2]) @ p[3] @ p[4]

    params, x = shapes([(3, 3)] * 5), jnp.ones((3, 3))
    for table in (
        ot.trace_matrices(model, params, x),
        ot.trace_matrices(lambda p: model(p, x), params),
    ):
        assert [*table.roles.values()] == ["input"] * 3 + ["hidden", "output"]


@pytest.mark.parametrize("batch", [1, 2])
def test_positions_and_rates_of_decay_are_no_weights(batch):
    def model(p, x):
        h = x @ p["first"] + p["positions"]
        h += jax.nn.softmax(h @ h.mT) @ h
        step, b, c = jnp.split(h @ p["select"], [4, 7], -1)

        def recur(state, now):
            step, b, c = now
            state = jnp.exp(step[..., None] * -jnp.exp(p["decay"])) * state + b[:, None]
            return state, jnp.einsum("bdn,bn->bd", state, c)

        steps = [each.swapaxes(0, 1) for each in (step, b, c)]
        y = lax.scan(recur, jnp.zeros((batch, 4, 3)), steps)[1].sum(0)
        return (y + jnp.einsum("bt,btd->bd", jax.nn.softmax(h.sum(-1)), h)) @ p["last"]

    params = {"first": (2, 4), "positions": (5, 4), "select": (4, 10), "decay": (4, 3)}
    table = ot.trace_matrices(model, shapes(params | {"last": (4, 2)}), shapes((batch, 5, 2)))
    assert {name: matrix for name, matrix in table.items() if matrix} == {
        "select": Matrix((0,), (1,), (4, 3, 3))
    }
