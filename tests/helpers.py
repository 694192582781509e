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

# For a slow case that is no formula, saved state or pitfall, or that repeats another.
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
    return [pytest.param(x, id=n, marks=[] if n in quick else FULL) for n, x in table.items()]


def normal(seed, *shape, dtype=np.float32):
    return jax.device_put(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def random_like(seed, tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        normal([seed, i], *leaf.shape, dtype=leaf.dtype) for i, leaf in enumerate(leaves)
    )


def grid(*kinds):
    """A mesh of 4 by 2, with one type for both axes or one for each."""
    return jax.make_mesh((4, 2), ("x", "y"), axis_types=(kinds * 2)[:2])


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

    start = params, tx.init(params) if state is None else state
    (params, state), updates = jax.lax.scan(body, start, jnp.arange(steps))
    return params, state, updates


def constant(tx, params, grads, steps):
    return scan(tx, params, lambda p, t: grads, steps)


def first_update(tx, params, grads):
    return jax.jit(lambda p, g: tx.update(g, tx.init(p), p, batch=None)[0])(params, grads)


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
        return start + (end - start) * xp.minimum(xp.asarray(taken, float) / steps, 1)

    return schedule


def relative_error(actual, expected):
    actual, expected = (np.asarray(x).astype(np.complex128) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def types(tree):
    """What a state must keep from step to step."""
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


def all_finite(tree):
    return all(
        np.isfinite(np.asarray(x).astype(np.complex128)).all() for x in jax.tree.leaves(tree)
    )


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each compilation."""
    events = []

    def listen(event, seconds, **_):
        if active and event.endswith("backend_compile_duration"):
            events.append(event)

    active = True
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    active = False


def shapes(tree):
    """A tree of float32 `ShapeDtypeStruct`s, from one of tuples."""
    return jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s, jnp.float32), tree, is_leaf=lambda s: isinstance(s, tuple)
    )


def run(tx, params, grads, steps, state=None, **extra):
    """Jitted steps with one gradient. Returns the parameters, the state and the last update."""

    def body(carry, _):
        updates, state = tx.update(grads, carry[1], carry[0], **extra)
        return (apply(carry[0], updates), state), updates

    start = params, tx.init(params) if state is None else state
    (params, state), updates = jax.lax.scan(body, start, length=steps)
    return params, state, jax.tree.map(lambda u: u[-1], updates)


def last_update(tx, params, grad, steps):
    """With the parameters held."""

    def body(t, carry):
        return tx.update(jnp.full_like(params, grad(t)), carry[1], params)

    return np.float64(jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0])


def assert_follows(tx, reference, *settings):
    """Fifty steps of `tx` on the wavy bowl are those of the float64 loop."""
    x = normal(0, 3, 4, dtype=float)
    updates = scan(tx, x, lambda p, t: wavy_gradient(p, jnp), 50)[2]
    expected = take(reference(np.asarray(x), wavy_gradient, *settings), 50)
    path = np.asarray(x) + np.cumsum(np.asarray(updates), 0)
    np.testing.assert_allclose(path, expected, atol=1e-12)


def by_names(build, *arguments, **options):
    """An optimizer that accepts whatever the names suggest, for trees whose names say nothing."""

    def init(params):
        return build(*arguments, matrices=ot.find_matrices(params), **options).init(params)

    return build(*arguments, **options)._replace(init=init)
