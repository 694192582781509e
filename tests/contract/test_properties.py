"""Every optimizer on random trees, dtypes, shapes and scales.

Each example is drawn from a seed of its own, which the test's name gives. So every optimizer meets
other trees, and a failure repeats.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_transforms as ot
from tests.catalog import FEW, OPTIMIZERS, WRAPPERS, each
from tests.helpers import all_finite, compilations, types

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]
STEPS = 40
# The largest power of ten in a gradient, and minus the smallest.
DECADES = 30


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_leaf(rng, row):
    rank = 2 if "matrices" in row.traits else pick(rng, [0, 1, 2, 2])
    shape = tuple(pick(rng, [0, 1, 2, 3, 4, 5, 7]) for _ in range(rank))
    dtype = row.narrowest if "noisy" in row.traits else pick(rng, DTYPES)
    return jax.device_put(rng.standard_normal(shape).astype(dtype))


def random_tree(rng, leaves):
    """`leaves`, nested in tuples, lists and dicts."""
    if len(leaves) == 1:
        return leaves[0]
    cut = rng.integers(1, len(leaves))
    first = random_tree(rng, leaves[:cut])
    second = random_tree(rng, leaves[cut:])
    return pick(rng, [(first, second), [first, second], {"x": first, "y": second}])


def random_gradient(rng, shape, dtype):
    """Entries of one scale or of many, among which may be zeros."""
    shape_of_scales = pick(rng, [(), shape])
    scales = 10.0 ** rng.uniform(-DECADES, DECADES, shape_of_scales)
    is_kept = rng.random(shape) < pick(rng, [0, 0.5, 1, 1])
    values = np.where(is_kept, scales * rng.standard_normal(shape), 0)
    limit = float(jnp.finfo(dtype).max)
    return jax.device_put(np.clip(values, -limit, limit).astype(dtype))


@each(OPTIMIZERS, WRAPPERS, quick=FEW)
@pytest.mark.parametrize("example", range(4))
def test_state_keeps_its_types_and_stays_finite_and_compiles_once(row, example, request):
    rng = np.random.default_rng(zlib.crc32(request.node.name.encode()))
    leaves = [random_leaf(rng, row) for _ in range(rng.integers(1, 5))]
    params = random_tree(rng, leaves)
    gradient_dtypes = jax.tree.map(lambda _: pick(rng, DTYPES), params)
    options = {"matrices": ot.find_matrices(params)} if row.takes("matrices") else {}
    tx = row.build(**options)
    state = tx.init(params)
    expected = types(state)
    update = jax.jit(tx.update)
    with compilations() as compiled:
        for _ in range(STEPS):
            grads = jax.tree.map(
                lambda param, dtype: random_gradient(rng, param.shape, dtype),
                params,
                gradient_dtypes,
            )
            _, state = update(grads, state, params, batch=None)
            assert types(state) == expected
            assert all_finite(state)
    assert len(compiled) == 1
