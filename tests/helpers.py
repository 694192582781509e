"""Small loops and comparisons that many tests share."""

import contextlib
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_transforms as ot

# For a slow case, which plain `pytest` leaves to `--full`. Each formula keeps a quick one.
FULL = pytest.mark.full
# The memory kind for a test of `placed`. Older JAX has no offload, and `placed` refuses it there.
HOST = "pinned_host" if jax.__version_info__ >= (0, 10, 2) else "device"
# "gpu" or "tpu", if tests/simulation.py stands in for one.
SIMULATED = os.environ.get("SIMULATE")


def platform():
    """That of the tests that are marked `accelerator`."""
    return SIMULATED or jax.default_backend()


def rows_of(table, *quick):
    """A dict's values for `parametrize`. Only those that `quick` names run without `--full`."""
    rows = []
    for name, value in table.items():
        marks = [] if name in quick else [FULL]
        rows.append(pytest.param(value, id=name, marks=marks))
    return rows


def normal(seed, *shape, dtype=np.float32):
    values = np.random.default_rng(seed).standard_normal(shape)
    return jax.device_put(values.astype(dtype))


def random_like(seed, tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        normal([seed, i], *leaf.shape, dtype=leaf.dtype) for i, leaf in enumerate(leaves)
    )


def grid(*kinds):
    """A mesh of 4 by 2, with one type for both axes or one for each."""
    if len(kinds) == 1:
        kinds = kinds * 2
    return jax.make_mesh((4, 2), ("x", "y"), axis_types=kinds)


def apply(params, updates):
    """`optax.apply_updates`, which strict promotion does not cover."""
    with jax.numpy_dtype_promotion("standard"):
        return optax.apply_updates(params, updates)


def stepper(tx):
    """`step(params, state, grads)`. Every optimizer gets a batch, and most ignore it."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, batch=None)
        return apply(params, updates), state

    return step


def scan(tx, params, grad, steps, state=None):
    """Trains with `grad(params, t)`. Returns the last parameters and state, and all updates."""

    def body(carry, t):
        params, state = carry
        updates, state = tx.update(grad(params, t), state, params, batch=None)
        return (apply(params, updates), state), updates

    if state is None:
        state = tx.init(params)
    (params, state), updates = jax.lax.scan(body, (params, state), jnp.arange(steps))
    return params, state, updates


def constant(tx, params, grads, steps):
    """`scan` with one gradient."""
    return scan(tx, params, lambda p, t: grads, steps)


def first_update(tx, params, grads):
    def from_a_new_state(params, grads):
        updates, _ = tx.update(grads, tx.init(params), params, batch=None)
        return updates

    return jax.jit(from_a_new_state)(params, grads)


def take(iterator, count):
    return np.stack(list(itertools.islice(iterator, count)))


def wavy_gradient(x, xp=np):
    """The gradient of a smooth bowl with ripples, in NumPy or in JAX."""
    slope = np.linspace(0.5, 2.0, x.size).reshape(x.shape).astype(x.dtype)
    return slope * x + 0.3 * xp.sin(2 * x)


def ramp(start, end, steps=150):
    """A schedule that gives the same float64 values to NumPy loops and to JAX."""

    def schedule(taken):
        xp = np if isinstance(taken, int) else jnp
        progress = xp.minimum(xp.asarray(taken, float) / steps, 1)
        return start + (end - start) * progress

    return schedule


def _widest(array):
    return np.asarray(array).astype(np.complex128)


def relative_error(actual, expected):
    difference = _widest(actual) - _widest(expected)
    return np.linalg.norm(difference) / np.linalg.norm(_widest(expected))


def types(tree):
    """What a state must keep from step to step."""
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


def all_finite(tree):
    return all(np.isfinite(_widest(leaf)).all() for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each compilation."""
    events = []

    def listen(event, seconds, **_):
        if active and event.endswith("backend_compile_duration"):
            events.append(event)

    active = True
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        active = False


def shapes(tree):
    """A tree of float32 `ShapeDtypeStruct`s, from one of tuples."""
    return jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, jnp.float32), tree, is_leaf=lambda s: isinstance(s, tuple)
    )


def run(tx, params, grads, steps, state=None, **extra):
    """Jitted steps with one gradient. Returns the parameters, the state and the last update."""

    def body(carry, _):
        params, state = carry
        updates, state = tx.update(grads, state, params, **extra)
        return (apply(params, updates), state), updates

    if state is None:
        state = tx.init(params)
    (params, state), updates = jax.lax.scan(body, (params, state), length=steps)
    return params, state, jax.tree.map(lambda stacked: stacked[-1], updates)


def last_update(tx, params, grad, steps):
    """The last of `steps` updates of an array that is held, whose gradient is `grad(t)`."""

    def body(t, carry):
        _, state = carry
        return tx.update(jnp.full_like(params, grad(t)), state, params)

    update, _ = jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))
    return np.float64(update)


def assert_follows(tx, reference, *settings):
    """Fifty steps of `tx` on the wavy bowl are those of the float64 loop."""
    start = normal(0, 3, 4, dtype=float)
    _, _, updates = scan(tx, start, lambda p, t: wavy_gradient(p, jnp), 50)
    path = np.asarray(start) + np.cumsum(np.asarray(updates), 0)
    expected = take(reference(np.asarray(start), wavy_gradient, *settings), 50)
    np.testing.assert_allclose(path, expected, atol=1e-12)


def by_names(build, *arguments, **options):
    """An optimizer that accepts whatever the names suggest, for trees whose names say nothing."""

    def init(params):
        accepting = build(*arguments, matrices=ot.find_matrices(params), **options)
        return accepting.init(params)

    return build(*arguments, **options)._replace(init=init)
