"""Blocks and stacks, from where the parts of a product's result go."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optim_transforms as ot
from optim_transforms import Matrix
from tests.helpers import first_update, normal, shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")

ANGLES = np.ones((5, 1, 2), np.float32)


def read(after, leaf, **others):
    """The routing of `w`, whose axis 0 is summed, if `after` takes its result."""

    def model(p, x):
        y = after(jnp.tensordot(x @ p["first"], p["w"], 1), *(p[name] for name in others))
        return y.reshape(5, -1) @ p["last"][: y.size // 5]

    params = shapes({"first": (3, 6), "w": leaf, "last": (99, 2), **others})
    return ot.trace_matrices(model, params, shapes((5, 3)))["w"]


def heads(x):
    return x.reshape(5, -1, 4)


def halves(x):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * ANGLES - b * ANGLES, b * ANGLES + a * ANGLES], -1)


def attend(q, k, v):
    return jax.nn.dot_product_attention(halves(heads(q)), halves(heads(k)), heads(v))


def in_a_loop(q, k, v):
    q, k, v = halves(heads(q)), heads(k), heads(v)
    each = [jax.nn.softmax(q[:, h] @ k[:, h].T) @ v[:, h] for h in range(q.shape[1])]
    return jnp.stack(each, 1)


def rotated_together(y):
    both, v = jnp.split(heads(y), [4], 1)
    return jax.nn.dot_product_attention(*jnp.split(halves(both), 2, 1), v)


def by_broadcasting(y):
    def head(q, k, v):
        return (jax.nn.softmax((q[:, None] * k).sum(-1))[..., None] * v).sum(1)

    q, k, v = map(heads, jnp.split(y, 3, -1))
    return jnp.stack([head(q[:, h], k[:, h], v[:, h]) for h in range(2)], 1)


def cached(y):
    q, *rest = map(heads, jnp.split(y, 3, -1))
    k, v = (lax.dynamic_update_slice(jnp.zeros((9, 2, 4)), x, (1, 0, 0)) for x in rest)
    return jax.nn.dot_product_attention(q, k, v)


def in_a_kernel(y):
    q, k, v = map(heads, jnp.split(y, 3, -1))
    return jax.ffi.ffi_call("attention", shapes((5, 2, 4)))(halves(q), halves(k), v)


def partly_rotated(q):
    k = heads(jnp.ones((5, 3)) @ np.ones((3, 8)))
    plain = lax.dot_general(q[..., :4], k, (((2,), (2,)), ((1,), (1,))))
    rotated = lax.dot_general(k, halves(q[..., 4:]), (((2,), (2,)), ((1,), (1,))))
    return (plain + rotated.mT).swapaxes(0, 1)


def gated(gate, up):
    return jax.nn.silu(gate) * up


FLAT = {
    "gated": (8, lambda y: gated(*jnp.split(y, 2, -1)), 2),
    "bilinear": (8, lambda y: y[:, :4] * y[:, 4:], 2),
    "glu": (8, jax.nn.glu, 2),
    "cut after a nonlinearity": (8, lambda y: jnp.multiply(*jnp.split(jax.nn.silu(y), 2, 1)), 2),
    "dynamic slices": (
        8,
        lambda y: gated(*(lax.dynamic_slice_in_dim(y, at, 4, 1) for at in (0, -4))),
        2,
    ),
    "mean and spread": (8, lambda y: y[:, :4] + jnp.exp(y[:, 4:]), 2),
    "query, key, value": (24, lambda y: attend(*jnp.split(y, 3, -1)), 3),
    "grouped queries": (24, lambda y: attend(*jnp.split(y, [16, 20], -1)), (16, 4, 4)),
    "cut between heads": (24, lambda y: attend(*jnp.split(heads(y), [4, 5], 1)), (16, 4, 4)),
    "reshaped": (24, lambda y: attend(*y.reshape(5, 3, 2, 4).swapaxes(0, 1)), 3),
    "fused, heads in a loop": (24, lambda y: in_a_loop(*jnp.split(y, 3, -1)), 3),
    "rotated together": (24, rotated_together, 3),
    "attention by broadcasting": (24, by_broadcasting, 3),
    "cached": (24, cached, 3),
    "in a kernel": (24, in_a_kernel, 3),
    "heads in a loop": (8, lambda y: in_a_loop(y, *[jnp.ones((5, 3)) @ np.ones((3, 8))] * 2), 1),
    "one rotated head": (4, lambda y: attend(y, y, y), 1),
    "only rotated": (4, lambda y: halves(heads(y)), 1),
    "interleaved by head": (24, lambda y: attend(*jnp.split(y.reshape(5, 2, 12), 3, -1)), 1),
    "strided": (8, lambda y: gated(y[:, ::2], y[:, 1::2]), 1),
    "rolled": (8, lambda y: jnp.roll(y, 3, 1), 1),
    "reversed": (8, lambda y: y[:, ::-1][:, :1] * y[:, ::-1][:, 1:], 1),
    "padded": (8, lambda y: y[:, :5], 1),
    "cut between tokens": (8, lambda y: jnp.concatenate([y[:2], jnp.exp(y[2:])]), 1),
}


@pytest.mark.parametrize("name", FLAT)
def test_blocks(name):
    outputs, after, blocks = FLAT[name]
    assert read(after, (6, outputs)) == Matrix((0,), (1,), blocks)


INDEXED = {
    "first": ((6, 2, 4), lambda y: gated(y[:, 0], y[:, 1]), Matrix((0,), (1, 2), 2)),
    "last": ((6, 4, 2), lambda y: gated(y[..., 0], y[..., 1]), Matrix((0,), (2, 1), 2)),
    "taken": ((6, 2, 4), lambda y: gated(y.take(0, 1), y.take(1, 1)), Matrix((0,), (1, 2), 2)),
    "added": ((6, 3, 4), lambda y: y[:, 0] + y[:, 1] + y[:, 2], Matrix((0,), (1, 2), 3)),
    "inside the heads": (
        (6, 2, 3, 4),
        lambda y: in_a_loop(*jnp.unstack(y, axis=2)),
        Matrix((0,), (2, 1, 3), 3),
    ),
    "heads, partly rotated": ((6, 2, 8), partly_rotated, Matrix((0,), (1, 2))),
    "heads": ((6, 2, 4), lambda y: in_a_loop(y, y, y), Matrix((0,), (1, 2))),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_axis_that_is_indexed_after_the_product(name):
    leaf, after, expected = INDEXED[name]
    assert read(after, leaf) == expected


def test_the_blocks_of_an_inner_axis_step_as_their_parts():
    leaf, after, _ = INDEXED["last"]
    w = normal(0, *leaf)
    fused = first_update(ot.normuon(0.1, matrices={"*": read(after, leaf)}), w, w)
    parts = list(jnp.unstack(w, axis=2))
    apart = first_update(ot.normuon(0.1, matrices={"*": Matrix((0,), (1,))}), parts, parts)
    np.testing.assert_allclose(fused, jnp.stack(apart, 2), atol=1e-6)


def test_experts_that_all_see_every_token():
    def out(y, wo):
        return jnp.einsum("teh,ehd->ted", jax.nn.gelu(y), wo)

    def gated_out(y, wo):
        return out(gated(*jnp.split(y, 2, -1)), wo)

    def scanned_out(y, wo):
        return lax.map(lambda pair: jnp.matmul(*pair), (y.swapaxes(0, 1), wo))

    def weighted_out(y, wo):
        return jnp.einsum("teh,ehd->td", y * jax.nn.softmax(jnp.ones((5, 3)))[..., None], wo)

    wo = (3, 4, 6)
    assert read(out, (6, 3, 4), wo=wo) == Matrix((0,), (2,))
    assert read(gated_out, (6, 3, 8), wo=wo) == Matrix((0,), (2,), 2)
    assert read(lambda y, wo: gated_out(y.reshape(5, 3, 8), wo), (6, 24), wo=wo).blocks == 6
    assert read(scanned_out, (6, 3, 4), wo=wo) == Matrix((0,), (2,))
    assert read(weighted_out, (6, 3, 4), wo=wo) == Matrix((0,), (2,))
    assert read(lambda y, wo: out(heads(y), wo), (6, 12), wo=wo) == Matrix((0,), (1,), 3)
    joined = read(lambda y, wo: jnp.einsum("teh,ehd->td", y, wo), (6, 3, 4), wo=wo)
    assert joined == Matrix((0,), (1, 2))


def test_a_result_that_a_layer_reads_whole_is_not_cut():
    assert read(lambda y, v: y @ v + gated(y[:, :4], y[:, 4:]), (6, 8), v=(8, 4)).blocks == 1
