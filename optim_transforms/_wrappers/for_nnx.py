"""A state that Flax NNX can shard: it has no box around nothing."""

from typing import Any

import jax
import optax

from optim_transforms._core import checks, paths
from optim_transforms._core.types import AnyTransformation, PyTree, Transformation
from optim_transforms._engine import protocol


def for_nnx(tx: AnyTransformation) -> Transformation:
    """Lets Flax NNX shard the state of Muon, or of an optimizer with frozen leaves.

    Where a leaf has no buffer, a state holds an empty placeholder inside that leaf's NNX variable.
    `nnx.eval_shape` on a mesh and `nnx.get_partition_spec` cannot handle that. This wrapper puts
    the placeholder in place of the whole variable, and changes no number. `transfer_state` moves a
    saved state into it and out of it.

    Args:
        tx: Any transformation. Put this wrapper around all the others.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, ot.for_nnx(ot.muon(0.1)), wrt=nnx.Param)
        >>> all(map(jax.tree.leaves, nnx.to_flat_state(nnx.state(optimizer)).leaves))
        True
    """
    checks.transformation("tx", tx)
    inner = optax.with_extra_args_support(tx)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        model = protocol.read_refs(updates if params is None else params)
        # `nnx.Optimizer` takes every box off before it calls `update`.
        if paths.find(paths.is_box, model):
            state = _with_empty_boxes(state, jax.eval_shape(lambda: inner.init(model)))
        outputs, state = inner.update(updates, state, params, **extra)
        return outputs, _without_empty_boxes(state)

    return optax.GradientTransformationExtraArgs(
        lambda params: _without_empty_boxes(inner.init(params)), update
    )


def _without_empty_boxes(state: Any) -> Any:
    return jax.tree.map(paths.unboxed, state, is_leaf=paths.is_empty_box)


def _with_empty_boxes(state: Any, template: Any) -> Any:
    nodes = jax.tree.leaves_with_path(template, is_leaf=paths.is_empty_box)
    boxes = {path: node for path, node in nodes if paths.is_empty_box(node)}
    return jax.tree.map_with_path(
        lambda path, node: boxes.get(path, node),
        state,
        is_leaf=lambda node: node is None or paths.is_masked(node),
    )
