"""One step's linear system: what every curvature block sets up before it solves."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_transforms._core import checks, dtypes, freezing, paths
from optim_transforms._core.settings import Setting
from optim_transforms._core.types import Batch, PyTree, Scalar, Transformation
from optim_transforms._engine import leaves, protocol, sharding
from optim_transforms._optimizers.curvature import operators, solvers
from optim_transforms._optimizers.curvature.vectors import Vector

SOLVERS = ("auto", "dense", "cg", "sample_space")


class Subspace:
    """The leaves that have a gradient, as one real vector. The others are held constant."""

    def __init__(self, gradients: PyTree) -> None:
        self._names = list(paths.named_leaves(gradients))
        self.dtype = dtypes.scalar_dtype(gradients)
        self.size = optax.tree.size(gradients)

    def take(self, tree: PyTree) -> Vector:
        named = paths.named_leaves(tree)
        return [jnp.asarray(leaves.split_complex(named[name]), self.dtype) for name in self._names]

    def put(self, vector: Vector, tree: PyTree) -> PyTree:
        named = paths.named_leaves(tree)

        def restore(name: str, array: jax.Array) -> jax.Array:
            joined = leaves.join_complex(array, named[name]).astype(dtypes.dtype_of(named[name]))
            return sharding.like(joined, named[name])

        pairs = zip(self._names, vector, strict=True)
        return paths.replace_leaves(tree, {name: restore(name, array) for name, array in pairs})


Model = Callable[[PyTree, Batch], PyTree]


class Method(NamedTuple):
    """A user's function, the matrix that it defines, and how to solve with that."""

    function: Model
    curvature_of: Callable[..., operators.Curvature]
    solver: str
    max_iterations: int | jax.Array


class System:
    """The gradient and the curvature at the parameters, over the leaves that have a gradient."""

    def __init__(
        self,
        method: Method,
        updates: PyTree,
        params: PyTree,
        extra: Mapping[str, Any],
        saved: Mapping[str, PyTree],
    ) -> None:
        leaves.require_params(params, "A curvature method")
        _refuse_hidden(params)
        if "batch" not in extra:
            raise ValueError(
                "A curvature method needs its data: call update(grads, state, params, batch=x)."
            )
        aligned = leaves.align(updates, params, saved)
        for leaf in aligned.leaves:
            if leaf.update is None:
                continue
            for name in saved:
                leaves.check_stored(leaf.name, name, leaf.buffers[name], leaf.update.shape)
        self._method = method
        self.updates = aligned.tree(leaf.update for leaf in aligned.leaves)
        self.space = Subspace(self.updates)
        if self.space.size:
            # Curvature computed in half precision would be mostly rounding.
            self._params, self._batch = dtypes.widen_half((params, extra["batch"]))
            self.point = self.space.take(self._params)
            self.matrix = method.curvature_of(self.at(method.function), self.point)
            self.gradient = self.matrix.rescale(self.space.take(self.updates))

    def at(self, function: Model) -> Callable[[Vector], PyTree]:
        """A user's function of the parameters and the batch, as one of the vector."""
        return lambda point: function(self.space.put(point, self._params), self._batch)

    def inverse(self, damping: Scalar) -> Callable[[Vector], solvers.Solution]:
        """The function that solves with C + δI. The matrix is factored once."""
        _, _, name, max_iterations = self._method
        damped = solvers.damped(self.matrix.times, damping)
        solver = operators.pick_solver(name, self.matrix, self.point, damping, max_iterations)
        return lambda target: solvers.solve(solver, damped, target)


def transformation(
    method: Method,
    init: Callable[[PyTree], PyTree],
    update: Callable[..., Any],
    settings: Iterable[Setting],
) -> Transformation:
    """`protocol.transformation`, with every product in full precision, the model's own included."""
    checks.integer("max_iterations", method.max_iterations, least=1, traceable=True)

    def checked_init(params: PyTree) -> PyTree:
        _refuse_hidden(params)
        return init(params)

    def exact_update(*arguments: Any) -> Any:
        # A GPU or TPU would multiply in TF32 or bfloat16, whose errors the solve amplifies.
        with jax.default_matmul_precision("highest"):
            return update(*arguments)

    return protocol.transformation(checked_init, exact_update, settings)


def _refuse_hidden(params: PyTree) -> None:
    absent = freezing.hidden_leaves(params)
    if absent:
        raise ValueError(
            f"A curvature method calls the whole model, but grouped's frozen= or starts= hides "
            f"{paths.label(min(absent))} from it. To freeze a leaf, give it a None gradient."
        )
    hidden = set(paths.every_name(params)) - set(paths.flatten_with_names(params)[0])
    if hidden:
        raise ValueError(
            f"A curvature method calls the model, but optax.masked or optax.partition hides "
            f"{paths.label(min(hidden))} from it. To freeze a leaf, give it a None gradient, or "
            "close over it in the model and leave it out of params."
        )
