"""`find_matrices`: the user's overrides first, then names, module types and shapes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp

from optim_transforms._core import dtypes, paths, patterns
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import PyTree
from optim_transforms._routing import equinox, names
from optim_transforms._routing.axes import check_fits
from optim_transforms._routing.kernels import Kernels

Routing: TypeAlias = Mapping[str, Matrix | None]

# Tables have the same layout in every framework, and PyTorch reads their rows as outputs.
_BY_ROWS = Matrix(inputs=(1,), outputs=(0,))


def find_matrices(params: PyTree, overrides: Routing | None = None) -> dict[str, Matrix | None]:
    """Says for each leaf whether Muon takes it, and along which axes.

    Dense layers, convolutions and attention are matrices, also when stacked by `scan` or `vmap`.
    Embeddings, output heads, biases and gains are not. A head is known only by its name, such as
    `head`, `lm_head`, `logits` or `classifier`: any other needs an override.

    Args:
        params: Parameters, or their shapes, from Flax, Equinox, Haiku or plain containers.
        overrides: Maps glob patterns over the paths to a `Matrix` or `None`. The first match wins.

    Returns:
        One entry for each leaf, in order, under its path joined by "/". `None` means the fallback.

    Raises:
        ValueError: A pattern matches nothing, a `Matrix` does not fit its leaf, or the axes of a
            leaf of rank 3 or more are ambiguous.

    Examples:
        >>> params = {"embedding": jnp.ones((9, 4)), "qkv": jnp.ones((4, 12))}
        >>> ot.find_matrices(params, {"qkv": ot.Matrix((0,), (1,), blocks=3)})
        {'embedding': None, 'qkv': Matrix(inputs=(0,), outputs=(1,), blocks=3)}
    """
    return _classify(params, overrides, by_role=True)


def _classify(
    params: PyTree, overrides: Routing | None, *, by_role: bool
) -> dict[str, Matrix | None]:
    """`find_matrices`. Without `by_role` every leaf of rank 2 is a matrix, as in PyTorch."""
    _check_overrides(overrides)
    leaves = paths.named_leaves(params)
    chosen = (
        patterns.look_up("matrices", overrides or {}, paths.every_name(params)) if leaves else {}
    )
    shapes = {
        names.split(name): jnp.shape(leaf)
        for name, leaf in leaves.items()
        if dtypes.is_floating(leaf)
    }
    # A frozen leaf is not routed, but it still tells what its neighbours are.
    absent = paths.absent_leaves(params).items()
    shapes |= {names.split(name): shape for name, shape in absent if shape is not None}
    kernels, shared = Kernels(shapes), names.common_length(shapes)

    def decide(name: str, leaf: Any, parent: Any) -> Matrix | None:
        if not dtypes.is_floating(leaf):
            return None
        parts, shape = names.split(name), jnp.shape(leaf)
        if name in chosen:
            if (matrix := chosen[name]) is not None:
                check_fits(matrix, name, shape)
            return matrix
        rank = len(shape)
        any_role = rank == 2 and not by_role
        if rank < 2 or (names.is_head(parts, shared) and not any_role):
            return None
        if equinox.is_layer(parent):
            return equinox.layout(parent, parts[-1], rank) or (_BY_ROWS if any_role else None)
        if names.is_bias_or_gain(parts) or names.is_table(parts, rank):
            return _BY_ROWS if any_role else None
        if rank == 2:
            return Matrix(inputs=(0,), outputs=(1,))
        if parts[-1] in ("kernel", "w") and (matrix := kernels.layout(parts)):
            return matrix
        raise ValueError(
            f"{paths.label(name)} has shape {shape}, and its axes are ambiguous. Pass matrices="
            f"{{{name!r}: Matrix(inputs=({rank - 2},), outputs=({rank - 1},))}}, or None for the "
            "fallback. That entry reads it as a stack of matrices: if it is one layer, with a "
            "window or with heads, list all of its input axes and all of its output axes."
        )

    return {
        name: decide(name, leaf, parent)
        for (name, leaf), parent in zip(leaves.items(), equinox.parents(params), strict=True)
    }


def finder(overrides: Routing | None, *, by_role: bool = True) -> Callable[[PyTree], Routing]:
    """The function that routes a tree. The overrides are checked now."""
    _check_overrides(overrides)
    return lambda params: _classify(params, overrides, by_role=by_role)


def _check_overrides(overrides: Any) -> None:
    if overrides is not None and not (
        isinstance(overrides, Mapping)
        and all(isinstance(k, str) and isinstance(v, Matrix | None) for k, v in overrides.items())
    ):
        raise ValueError(
            "matrices must map glob patterns to a Matrix or None, such as {'output/*': None}, "
            f"got {overrides!r}"
        )
