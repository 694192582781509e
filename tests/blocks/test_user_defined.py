"""A user's own rule, under `leafwise`, `matrixwise` and `route`."""

import pickle

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optim_transforms as ot
from tests import references as ref
from tests import user_optimizers as users
from tests.helpers import FULL, constant, first_update, normal, ramp, scan, take

RATE = ramp(0.02, 0.002)
ROWS = ot.Buffer(squares=True, shape=lambda shape: (*shape[:-1], 1) if len(shape) > 1 else None)
GRAM = ot.Buffer(lambda shape: jnp.eye(shape[0]), shape=lambda shape: (shape[0], shape[0]))


def total(g, mu):
    return mu + g, {"mu": mu + g}


def by_rows(g, nu):
    return g, {"nu": None if nu is None else nu + jnp.sum(g**2, -1, keepdims=True)}


def gram(g, left):
    return left @ g, {"left": left + g @ g.T}


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (users.adadelta, optax.adadelta, {"rho": 0.8, "eps": 1e-3}),
        (users.adabelief, optax.adabelief, {}),
        (users.adabelief, optax.adabelief, {"b1": 0.5, "b2": 0.9, "eps": 0.1, "eps_root": 1e-3}),
        (users.ademamix, optax.contrib.ademamix, {"b3": ramp(0.9, 0.999), "alpha": ramp(0, 5)}),
    ],
)
def test_gives_the_numbers_of_optax(x64, standard_promotion, ours, theirs, settings):
    x, noise = normal(0, 3, 4, dtype=np.float64), normal(1, 200, 3, 4, dtype=np.float64)
    actual, expected = (
        scan(optax.with_extra_args_support(f(RATE, **settings)), x, lambda x, t: x + noise[t], 200)
        for f in (ours, theirs)
    )
    np.testing.assert_allclose(actual[2], expected[2], rtol=1e-9, atol=1e-14)


def test_a_rule_gets_what_it_names_and_keeps_its_own_defaults():
    def rule(g, *, step, param, late, own=3.0):
        assert (g.dtype, param.dtype, step.shape) == (jnp.float32, jnp.float32, ())
        return g + step + 10 * param + 100 * late + 1000 * own

    tx = ot.leafwise(rule, settings={"late": lambda step: 2.0 * step})
    x, state = jnp.ones(1, jnp.bfloat16), tx.init(jnp.ones(1))
    for expected in (3011, 3212):
        update, state = tx.update(x, state, x)
        assert update == expected
    with pytest.raises(ValueError, match="The rule rule needs the parameters"):
        tx.update(x, state)


@FULL
def test_the_key_depends_on_the_seed_the_path_the_step_and_the_matrix():
    def draws(block, seed):
        params = {"a": {"kernel": jnp.ones((2, 1, 1))}, "b": {"kernel": jnp.ones((2, 1, 1))}}
        options = {"matrices": {"*": ot.Matrix((1,), (2,))}} if block is ot.matrixwise else {}
        tx = block(lambda g, key: jax.random.normal(key, g.shape), seed=seed, **options)
        return np.ravel(jax.tree.leaves(constant(tx, params, params, 2)[2]))

    for block in (ot.leafwise, ot.matrixwise):
        np.testing.assert_array_equal(draws(block, 0), first := draws(block, 0))
        assert len({*first, *draws(block, 1)}) == 16


@pytest.mark.parametrize("stores", [True, False])
def test_a_bfloat16_buffer_is_right_on_average(stores):
    def average(g, mu, store):
        new = mu + 0.001 * (g - mu)
        return (store("mu", new), {}) if stores else (new, {"mu": new})

    tx, ones = ot.leafwise(average, {"mu": ot.Buffer(dtype=jnp.bfloat16)}), jnp.ones(4096)
    _, state, updates = constant(tx, ones, ones, 1000)
    mu = state.buffers["mu"]
    assert mu.dtype == jnp.bfloat16
    assert np.float64(mu).mean() == pytest.approx(1 - 0.999**1000, rel=3e-3)
    assert np.array_equal(updates[-1], np.float32(mu)) == stores


def test_a_buffer_may_be_smaller_or_absent():
    params = {"w": jnp.ones((3, 2)), "b": jnp.ones(2), "n": jnp.arange(2)}
    tx = ot.make_optimizer(0.0, ot.leafwise(by_rows, {"nu": ROWS}))
    nu = optax.tree.get(constant(tx, params, params, 2)[1], "nu")
    chex.assert_trees_all_equal(nu, {"w": jnp.full((3, 1), 4.0), "b": None, "n": None})
    assert [row.bytes for row in ot.explain(tx, params).rows] == [0, 0, 12]


def test_a_scalar_buffer_is_kept_for_each_leaf():
    def largest(g, peak):
        return g, {"peak": jnp.maximum(peak, g.max())}

    tx = ot.leafwise(largest, {"peak": ot.Buffer(2.0, shape=lambda _: ())})
    params = {"a": jnp.arange(4.0), "b": jnp.ones(3)}
    _, state = tx.update(params, tx.init(params))
    assert ot.transfer_state(state, tx, params).buffers == {"peak": {"a": 3, "b": 2}}


def test_only_a_buffer_of_the_leafs_shape_keeps_its_flax_box():
    def rule(g, mu, nu):
        return g, {"mu": mu + g} | by_rows(g, nu)[1]

    params = {"kernel": nn.Partitioned(jnp.ones((4, 2)), ("x", "y"))}
    tx = ot.leafwise(rule, {"mu": ot.Buffer(), "nu": ROWS})
    buffers = tx.update(params, tx.init(params), params)[1].buffers
    assert buffers["mu"]["kernel"].names == ("x", "y")
    np.testing.assert_array_equal(buffers["nu"]["kernel"], np.full((4, 1), 2))


@pytest.mark.parametrize(
    ("shape", "matrix", "stored", "as_matrices"),
    [
        ((3, 5), ot.Matrix((1,), (0,)), (1, 5, 5), lambda x: x.T[None]),
        ((3, 2, 4), ot.Matrix((0,), (2,)), (2, 1, 3, 3), lambda x: x.swapaxes(0, 1)),
        ((4, 6), ot.Matrix((0,), (1,), 3), (3, 4, 4), lambda x: np.stack(np.split(x, 3, 1))),
    ],
)
def test_matrixwise_sees_each_matrix_as_inputs_by_outputs(x64, shape, matrix, stored, as_matrices):
    x, g = ({"w": normal(seed, *shape, dtype=np.float64)} for seed in (0, 1))
    moved, state, _ = constant(users.one_sided_shampoo(0.1, matrices={"w": matrix}), x, g, 3)
    assert optax.tree.get(state, "gram")["w"].shape == stored
    each = (as_matrices(np.asarray(tree["w"])) for tree in (x, g, moved))
    for start, grad, end in zip(*each, strict=True):
        expected = take(ref.one_sided_shampoo(start, lambda _, grad=grad: grad, 0.1), 3)[-1]
        np.testing.assert_allclose(end, expected, atol=1e-9)


def test_matrixwise_stores_a_plain_buffer_like_the_leaf_and_passes_other_leaves():
    params = {"w": normal(0, 2, 3, 4), "bias": normal(1, 4)}
    buffers = {"mu": ot.Buffer(lambda shape: jnp.eye(*shape))}
    tx = ot.matrixwise(total, buffers, matrices={"w": ot.Matrix((2,), (1,))})
    updates, state = tx.update(params, tx.init(params))
    expected = params["w"] + jnp.eye(3, 4)[None]
    chex.assert_trees_all_equal(updates, params | {"w": expected})
    chex.assert_trees_all_equal(state.buffers["mu"], {"w": expected, "bias": None})


def test_a_condition_on_the_step_stays_a_branch():
    tx, stack = (
        users.one_sided_shampoo(0.1, matrices={"": ot.Matrix((1,), (2,))}),
        jnp.ones([2] * 3),
    )
    assert "cond[" in str(jax.make_jaxpr(tx.update)(stack, tx.init(stack)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
@pytest.mark.parametrize(
    ("block", "name", "expected"),
    [
        (ot.leafwise(by_rows, {"nu": ROWS}), "nu", P("x")),
        (ot.matrixwise(gram, {"left": GRAM}, matrices={"": ot.Matrix((1,), (2,))}), "left", P("x")),
    ],
)
def test_a_smaller_buffer_is_sharded_along_the_axes_that_it_shares(kind, block, name, expected):
    mesh, x = jax.make_mesh((4, 2), ("x", "y"), axis_types=(kind, kind)), normal(0, 4, 3, 6)
    sharded, update = (
        jax.device_put(x, NamedSharding(mesh, P("x", None, "y"))),
        jax.jit(block.update),
    )
    for init in (block.init, jax.jit(block.init)):
        result = update(sharded, first := init(sharded))
        for buffer in (first.buffers[name], result[1].buffers[name]):
            assert buffer.sharding.is_equivalent_to(NamedSharding(mesh, expected), buffer.ndim)
    chex.assert_trees_all_close(*jax.device_get((result, update(x, block.init(x)))), atol=1e-5)


def test_route_gives_each_side_its_leaves_and_the_whole_trees_routing():
    # Without its bias, this kernel's axes are ambiguous.
    params = {"layer": {"kernel": jnp.ones((3, 2, 5)), "bias": jnp.ones(5)}}

    def on_matrices(found):
        return ot.matrixwise(lambda u: len(u) * u, matrices=found)

    tx = ot.make_optimizer(1.0, ot.route(on_matrices, optax.scale(7.0)))
    updates = first_update(tx, params, params)["layer"]
    assert (set(np.ravel(updates["kernel"])), set(np.ravel(updates["bias"]))) == ({-6}, {-7})
    assert [row.routing for row in ot.explain(tx, params).rows] == [
        "fallback",
        ot.Matrix((0, 1), (2,)),
    ]


def test_the_state_pickles():
    state = users.adadelta(0.1).init(jnp.ones(2))
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(state)), state)


MU = {"mu": ot.Buffer()}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        *(
            (lambda name=name: ot.leafwise(jnp.sign, {name: ot.Buffer()}), f"'{name}'.*reserved")
            for name in ("param", "step", "key", "store", "count")
        ),
        (lambda: ot.leafwise(jnp.sign, settings={"step": 1.0}), "'step' in settings is reserved"),
        (lambda: ot.leafwise(total, MU, {"mu": 0.9}), "'mu' names both"),
        (lambda: ot.leafwise(total, {"mu": 0.0}), r"buffers\['mu'\] must be a Buffer"),
        (lambda: ot.leafwise(total, ["mu"]), "buffers must be a dict"),
        (lambda: ot.leafwise(total), "total takes 'mu', which is none of"),
        (lambda: ot.leafwise(lambda mu: mu, MU), "the update as its first argument"),
        (lambda: ot.leafwise(None), "rule must be a function"),
        (lambda: ot.leafwise(jnp.sign, seed=-1), "seed must be"),
        (lambda: ot.Buffer(-1.0, squares=True), "initial must be"),
        (lambda: ot.Buffer(shape=(3,)), "shape must be a function"),
        (lambda: ot.Buffer(dtype=jnp.float16), "dtype cannot be float16"),
        (lambda: ot.route(ot.orthogonalize(), ot.scale_by_adam()), "on_matrices must be a func"),
        (lambda: ot.make_optimizer(1.0, then=ot.momentum(0.5)), r"such as then=\[block\]"),
        (lambda: ot.make_optimizer(1.0, then=None), "then must be a list of blocks"),
        (lambda: ot.make_optimizer(1.0, then=[ot.adam]), r"then\[0\] must be a Gradient"),
        (lambda: ot.make_optimizer(1.0, then=[ot.adam(1.0)]).init({}), r"then\[0\] is a complete"),
    ],
)
def test_a_bad_declaration_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("block", [ot.leafwise, ot.matrixwise])
@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g: g, "no new value for the buffer 'mu'"),
        (lambda g: (g, g), "must return"),
        (lambda g: (g, {"mu": g, "nu": g}), "a value for 'nu'"),
        (lambda g: (g, {"mu": g[0]}), r"shape \(2,\) for the buffer 'mu'"),
        (lambda g: (g.T, {"mu": g}), r"shape \(2, 3\) for its output"),
        (lambda g: (None, {"mu": g}), "must give an array for its output"),
        (lambda g: (g, {"mu": 1j * g}), "complex values for the buffer 'mu'"),
        (lambda g, store: (store("mu", g), {"mu": g}), "'mu' twice"),
    ],
)
def test_what_a_rule_returns_is_checked(block, rule, message):
    tx, params = block(rule, MU), {"w": jnp.ones((3, 2))}
    with pytest.raises(ValueError, match=rf"params\['w'\].*{message}"):
        jax.eval_shape(tx.update, params, tx.init(params))


@pytest.mark.parametrize("block", [ot.leafwise, ot.matrixwise])
def test_a_store_inside_a_cond_is_refused(block):
    def rule(g, mu, store, step):
        return jax.lax.cond(step > 1, lambda: store("mu", mu + g), lambda: g)

    tx, params = block(rule, MU), {"w": jnp.ones((3, 2))}
    with pytest.raises(ValueError, match=r"params\['w'\].*'mu' inside a cond"):
        tx.update(params, tx.init(params))
    with pytest.raises(jax.errors.UnexpectedTracerError):
        jax.jit(tx.update)(params, tx.init(params))


def test_the_state_of_another_block_is_refused():
    x = jnp.ones(2)
    with pytest.raises(ValueError, match=r"buffers \['mu'\], but its state holds \['nu'\]"):
        ot.leafwise(total, MU).update(x, ot.leafwise(by_rows, {"nu": ROWS}).init(x))


def test_a_setting_that_the_rule_does_not_take_is_refused():
    with pytest.raises(ValueError, match="takes no 'bata'"):
        ot.leafwise(lambda g, beta=0.9: beta * g, settings={"bata": 0.5})
