"""Tells a block, which keeps the gradient's sign, from a complete optimizer, which flips it.

No state says which a transformation is: Optax keeps a constant learning rate in an empty one. So
it is tried on a miniature of the parameters.
"""

import jax
import jax.numpy as jnp

from optim_transforms._core import paths
from optim_transforms._core.types import AnyTransformation, PyTree
from optim_transforms._engine import leaves

# A warm-up may begin with a rate of 0.
_STEPS = 2


class Trial:
    """Finds the sign of a transformation, once."""

    def __init__(self, tx: AnyTransformation) -> None:
        self._tx = tx
        self._sign: int | None = None

    def sign(self, params: PyTree) -> int:
        """1 if every output has its gradient's sign, -1 if every one has the other, or else 0."""
        if self._sign is None:
            self._sign = _sign(self._tx, params)
        return self._sign


def _sign(tx: AnyTransformation, params: PyTree) -> int:
    try:
        with jax.ensure_compile_time_eval(), jax.numpy_dtype_promotion("standard"):
            ones = leaves.map_floating(lambda param: jnp.ones((1,) * jnp.ndim(param)), params)
            state = tx.init(ones)
            for _ in range(_STEPS):
                outputs, state = tx.update(ones, state, ones)
            signs = {int(jnp.sign(x).item()) for x in paths.named_leaves(outputs).values()}
    except Exception:
        # It needs the true shapes or more arguments, or a hyperparameter is being traced.
        return 0
    return signs.pop() if len(signs) == 1 else 0
