"""Every optimizer on random trees, dtypes, shapes and scales."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import strategies as st

import optim_transforms as ot
from tests.catalog import FEW, OPTIMIZERS, WRAPPERS, each
from tests.helpers import all_finite, compilations, types

DTYPES = st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16])
MATRICES = [(3, 2), (1, 4), (0, 3)]


def trees(shapes):
    leaf = st.tuples(st.sampled_from(shapes), DTYPES, DTYPES).map(lambda spec: Spec(*spec))
    pairs = st.tuples(leaf, st.lists(leaf, max_size=2))
    return pairs | st.dictionaries(st.sampled_from("xyz"), pairs | leaf, min_size=1, max_size=2)


class Spec:
    def __init__(self, shape, param_dtype, gradient_dtype):
        self.shape, self.param_dtype, self.gradient_dtype = shape, param_dtype, gradient_dtype

    def __repr__(self):
        return f"Spec({self.shape}, {self.param_dtype.dtype}, {self.gradient_dtype.dtype})"

    def draw(self, rng, dtype, scale):
        limit = float(jnp.finfo(dtype).max)
        values = np.clip(scale * rng.standard_normal(self.shape), -limit, limit)
        return jax.device_put(np.asarray(values).astype(dtype))


@each(OPTIMIZERS, WRAPPERS, quick=FEW)
@hypothesis.settings(max_examples=4, deadline=None, derandomize=True, database=None)
@hypothesis.given(data=st.data())
def test_state_keeps_its_types_and_stays_finite_and_compiles_once(row, data):
    specs = data.draw(trees(MATRICES if "matrices" in row.traits else [*MATRICES, (), (0,), (5,)]))
    exponents = data.draw(st.permutations([-30, 30, *data.draw(st.lists(st.integers(-30, 30)))]))
    rng, tx = np.random.default_rng(0), row.build()
    params = jax.tree.map(lambda s: s.draw(rng, s.param_dtype, 1.0), specs)
    if "noisy" in row.traits:
        params = optax.tree.cast(params, row.narrowest)
    if row.takes("matrices"):
        tx = row.build(matrices=ot.find_matrices(params))
    state = tx.init(params)
    expected = types(state)
    update = jax.jit(lambda grads, state, params: tx.update(grads, state, params, batch=None))
    with compilations() as compiled:
        for exponent in exponents:
            grads = jax.tree.map(
                lambda s, e=exponent: s.draw(rng, s.gradient_dtype, 10.0**e), specs
            )
            _, state = update(grads, state, params)
            assert types(state) == expected
            assert all_finite(state)
    assert len(compiled) == 1
