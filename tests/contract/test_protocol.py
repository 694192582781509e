"""The rules that every transformation keeps."""

import inspect

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot
from tests import helpers
from tests.catalog import BLOCKS, EVERY, EXPORTS, FEW, OPTIMIZERS, WRAPPERS, each, tree_for
from tests.helpers import apply, constant, scan, stepper, types

NOT_TRANSFORMATIONS = {
    *("Buffer", "Explanation", "Matrix", "OptimizerState", "actual_params", "explain"),
    *("Quantized", "find_matrices", "trace_matrices", "transfer_rates", "zolotarev"),
    *("make_optimizer", "momentum_at_constant_friction", "polar_express", "transfer_state"),
    *("pytorch.import_state", "pytorch.export_state", "pytorch.one_cycle"),
    *("averaged_params", "layer_decay", "matching", "metrics"),
    *("Comparison", "compare", "Fit", "least_squares", "abstract_state", "warmup_stable_decay"),
}


def test_every_export_has_a_row():
    assert EXPORTS.keys() - NOT_TRANSFORMATIONS == {
        n.split("-")[0] for n in OPTIMIZERS | BLOCKS | WRAPPERS
    }


@each(OPTIMIZERS, BLOCKS, WRAPPERS, quick=EVERY)
def test_protocol_and_stable_state(row):
    tx, params = row.build(), tree_for(row)
    assert list(inspect.signature(tx.init).parameters) == ["params"]
    state = tx.init(params=params)
    leaves = jax.tree.leaves(state)
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)
    assert not any(x.weak_type or jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves)

    def step(params, state):
        return tx.update(updates=params, state=state, params=params, batch=None, unknown="extra")

    before = types(state)
    updates, state = jax.jit(step, donate_argnums=1)(params, state)
    assert types(state) == before
    assert types(updates) == types(params)


@each(OPTIMIZERS, BLOCKS, WRAPPERS)
@pytest.mark.parametrize("empty", [{}, ()], ids=["dict", "tuple"])
def test_tree_with_no_leaves(row, empty):
    tx = row.build()
    assert tx.update(empty, tx.init(empty), empty, batch=None)[0] == empty


@each(OPTIMIZERS, WRAPPERS)
def test_optax_can_map_over_the_buffers(row):
    tx = row.build()
    state = tx.init(tree_for(row))
    marked = optax.tree_map_params(tx, lambda _: None, state)
    left = jax.tree.leaves_with_path(marked)
    assert all(leaf.ndim == 0 or ".spikes." in jax.tree_util.keystr(path) for path, leaf in left)


@each(OPTIMIZERS)
def test_the_count_and_the_rate_are_found_in_a_chain(row):
    params = tree_for(row)
    state = optax.chain(optax.clip(1.0), row.build()).init(params)
    assert isinstance(state[1], ot.OptimizerState)
    assert optax.tree.get(state, "count") == 0
    assert optax.tree.get(state, "last_rate") == 0


@each(OPTIMIZERS, BLOCKS, quick=FEW)
def test_numbers_traced_scalars_and_schedules_are_interchangeable(row):
    params, grads = tree_for(row), tree_for(row, 1)

    def run(settings):
        return constant(row.build(**settings), params, grads, 3)

    schedules = {name: (lambda step, v=value: v) for name, value in row.settings.items()}
    expected = run(row.settings)
    for actual in (run(schedules), jax.jit(run)(row.settings)):
        assert types(actual[1]) == types(expected[1])
        tolerance = 1e-2 if "mu_dtype" in row.fixed else 2e-4
        chex.assert_trees_all_close(actual[2], expected[2], rtol=tolerance, atol=1e-5)


@each(OPTIMIZERS, quick=FEW)
def test_vmap_over_settings_equals_separate_runs(x64, row):
    params, grads = tree_for(row, 0, np.float64), tree_for(row, 1, np.float64)
    sweep = {name: jnp.array([value, value / 2]) for name, value in row.settings.items()}

    def run(settings):
        return constant(row.build(**settings), params, grads, 3)[0]

    together, run = jax.jit(jax.vmap(run))(sweep), jax.jit(run)
    for i in range(2):
        actual, settings = jax.tree.map(lambda x, i=i: x[i], (together, sweep))
        chex.assert_trees_all_close(actual, run(settings), rtol=1e-9)


@each(OPTIMIZERS, WRAPPERS, lacking="rough", quick=FEW)
def test_derivatives_by_gradients_and_settings(x64, row):
    params = tree_for(row, 0, np.float64)
    grads = jax.tree.map(lambda *g: np.stack(g), *(tree_for(row, i, np.float64) for i in (1, 2, 3)))

    # One compiled function gives both the derivative and the values for its finite difference.
    @jax.jit
    @jax.value_and_grad
    def run(inputs):
        grads, logarithms = inputs
        tx = row.build(**jax.tree.map(jnp.exp, logarithms))
        moved = scan(tx, params, lambda p, t: jax.tree.map(lambda g: g[t], grads), 3)[0]
        return optax.tree.vdot(moved, tree_for(row, 4, np.float64))

    logarithms = {name: np.log(value) for name, value in row.settings.items()}
    values, structure = jax.tree.flatten(jax.device_get((grads, logarithms)))
    slopes = jax.tree.leaves(jax.device_get(run(structure.unflatten(values))[1]))
    for index, slope in enumerate(slopes):
        nudge = 1e-6 * np.random.default_rng(index).standard_normal(slope.shape)
        above, below = (
            float(run(structure.unflatten([*values[:index], moved, *values[index + 1 :]]))[0])
            for moved in (values[index] + nudge, values[index] - nudge)
        )
        assert np.sum(slope * nudge) == pytest.approx((above - below) / 2, rel=1e-5, abs=1e-13)


@each(OPTIMIZERS, BLOCKS, WRAPPERS, quick=FEW)
def test_one_export_serves_every_platform_and_gives_the_jitted_step(row):
    tx, params = row.build(), tree_for(row)
    step, arguments = jax.jit(stepper(tx)), (params, tx.init(params), tree_for(row, 1))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(*arguments)
    chex.assert_trees_all_close(
        exported.call(*arguments)[0], step(*arguments)[0], rtol=1e-6, atol=2e-7
    )


@each(OPTIMIZERS, WRAPPERS, quick=FEW)
def test_complex_leaves_keep_their_types(row):
    tx = row.build()
    params = jax.tree.map(jax.lax.complex, tree_for(row), tree_for(row, 1))
    moved, state, _ = constant(tx, params, params, 2)
    assert types(moved) == types(params)
    assert helpers.all_finite((moved, state))
    assert not np.allclose(moved["w"].imag, params["w"].imag)


@each(BLOCKS)
def test_blocks_return_float32_and_pass_none_on(row):
    params = tree_for(row, dtype=jnp.bfloat16) | {"n": jnp.arange(3), "idle": jnp.ones(2)}
    tx, grads = row.build(), params | {"idle": None}
    updates, state = jax.eval_shape(lambda: tx.update(grads, tx.init(params), params, batch=None))
    assert updates["n"] is None
    assert updates["idle"] is None
    assert updates["w"].dtype == jnp.float32
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} <= {"float32", "int32"}


@each(OPTIMIZERS, lacking="noisy")
@pytest.mark.parametrize(
    ("param", "gradient", "expected"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float16", "float32"),
        ("float16", "bfloat16", "float32"),
    ],
)
def test_update_has_the_wider_dtype(row, param, gradient, expected):
    tx, params = row.build(), tree_for(row, dtype=jnp.dtype(param))
    grads = optax.tree.cast(params, gradient)
    updates, _ = jax.eval_shape(lambda: tx.update(grads, tx.init(params), params, batch=None))
    assert updates["w"].dtype == expected


def test_optax_blocks_inside_an_optimizer_work_in_float32(standard_promotion):
    params = {"w": jnp.ones(3, jnp.bfloat16), "n": jnp.arange(3)}
    tx = ot.make_optimizer(1.0, optax.clip_by_global_norm(10.0), optax.scale_by_adam())
    _, state, _ = constant(tx, params, params, 1000)
    assert optax.tree.get(state, "nu")["w"].dtype == jnp.float32
    np.testing.assert_allclose(
        tx.update({"w": jnp.ones(3), "n": None}, state)[0]["w"], -1, rtol=1e-4
    )


def test_a_restored_state_obeys_the_new_settings():
    x = jnp.ones(2)
    _, state = ot.sgd(1.0, 0.9).update(x, ot.sgd(1.0, 0.9).init(x))
    updates, _ = ot.sgd(0.5, 0.25).update(x, state)
    np.testing.assert_array_equal(apply(x, updates), 1 - 0.5 * 1.25)


@pytest.mark.parametrize(
    "tx",
    [
        ot.sgd(0.1, 0.9),
        ot.sgd(0.1, 0.9, accumulator_dtype=jnp.bfloat16),
        ot.adagrad(0.1),
        ot.rmsprop(0.1),
        ot.adamw(0.1),
        ot.adamw(0.1, mu_dtype=jnp.bfloat16, nu_dtype=jnp.bfloat16),
        ot.pytorch.adamw(0.1),
    ],
)
@pytest.mark.parametrize("gradient_dtype", [jnp.float32, jnp.bfloat16])
def test_no_array_sized_temporaries(tx, gradient_dtype):
    params = {"w": jnp.ones((512, 1024))}
    step, state = jax.jit(stepper(tx), donate_argnums=(0, 1)), tx.init(params)
    compiled = step.lower(params, state, optax.tree.cast(params, gradient_dtype)).compile()
    temporary = compiled.memory_analysis().temp_size_in_bytes
    if jax.__version_info__ < (0, 9, 2):
        # That XLA copies each bfloat16 buffer once, a limit that docs/precision.md states.
        temporary -= sum(x.nbytes for x in jax.tree.leaves(state) if x.dtype == jnp.bfloat16)
    assert temporary < params["w"].nbytes / 100
