"""`transfer_rates`: the factors that carry a learning rate to a wider or deeper model."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optim_transforms._compare.task import OptimizerFunction, with_matrices
from optim_transforms._compare.trainer import Loss
from optim_transforms._core import checks
from optim_transforms._core.matrix import Matrix
from optim_transforms._core.types import Batch, PyTree
from optim_transforms._scale_up import model
from optim_transforms._scale_up.counterparts import counterparts
from optim_transforms._scale_up.model import Leaf
from optim_transforms._scale_up.step_rules import Orthogonalized, StepRule, step_rules


def transfer_rates(
    optimizer: OptimizerFunction,
    loss: Loss | tuple[Loss, Loss],
    small: PyTree,
    large: PyTree,
    batch: Batch,
) -> dict[str, float | jax.Array]:
    """The factors with which a learning rate that was tuned on `small` suits `large`.

    Both models are traced, and nothing is computed. Where a layer has m times the inputs, an output
    layer gets 1/m, and so does a hidden one under Adam and its kin. An orthogonalized matrix gets
    the factor that keeps its step's spectral norm in proportion to √(outputs/inputs) (Yang et al.,
    arXiv 2310.17813). Tables, input layers and vectors get 1. A matrix whose product is added to
    the residual stream is also divided by the growth in the number of such additions.

    Args:
        optimizer: A function from a learning-rate schedule to a transformation, as in `compare`:
            Adam or its kin, ours or Optax's, or one of our Muon family. If it has a `matrices`
            argument with no value yet, it gets the table of `large`.
        loss: `loss(params, batch)`, or a pair of such functions, for `small` and for `large`.
        small: The parameters of the model that was tuned, or their shapes.
        large: Those of a wider or deeper model of the same design.
        batch: A batch, or its shapes.

    Returns:
        A factor for each trained leaf of `large`, to pass as `grouped(rates=)`. It is an array only
        for a fused matrix whose blocks grow differently.

    Raises:
        ValueError: A leaf has no counterpart in the other model, or the optimizer has no rule.

    Examples:
        >>> def loss(layers, x):
        ...     for weight in layers:
        ...         x = jnp.tanh(x @ weight)
        ...     return jnp.mean(x**2)
        >>> small = [jnp.ones((3, 8)), jnp.ones((8, 8)), jnp.ones((8, 2))]
        >>> large = [jnp.ones((3, 32)), jnp.ones((32, 32)), jnp.ones((32, 2))]
        >>> ot.transfer_rates(ot.adamw, loss, small, large, jnp.ones(3))
        {'0': 1.0, '1': 0.25, '2': 0.25}
        >>> ot.transfer_rates(ot.muon, loss, small, large, jnp.ones(3))
        {'0': 1.0, '1': 0.5, '2': 0.25}
    """
    if not callable(optimizer):
        raise ValueError(
            "optimizer must be a function from a learning rate to a transformation, such as "
            f"ot.adamw or partial(ot.muon, momentum=0.9), got a {type(optimizer).__name__}."
        )
    small_loss, large_loss = _checked_losses(loss)
    tuned = _read("small", small_loss, small, batch)
    target = _read("large", large_loss, large, batch)
    matches = counterparts(tuned.leaves, target.leaves)

    tx = with_matrices(optimizer, lambda: target.matrices)(lambda _: 1e-3)
    checks.transformation("The optimizer", tx)
    rules = step_rules(tx, target.trained, _title(optimizer))

    factors = {}
    for leaf in target.leaves:
        if leaf.name in rules:
            depth = tuned.additions / target.additions if leaf.is_added else 1.0
            factors[leaf.name] = _factor(rules[leaf.name], matches[leaf.name], leaf, depth)
    return factors


def _factor(rule: StepRule, small: Leaf, large: Leaf, depth: float) -> float | jax.Array:
    if isinstance(rule, Orthogonalized):
        return _spectral_factor(rule, small, large, depth)
    if large.role in ("hidden", "output"):
        return depth * math.prod(small.inputs) / math.prod(large.inputs)
    return depth


def _spectral_factor(
    rule: Orthogonalized, small: Leaf, large: Leaf, depth: float
) -> float | jax.Array:
    """The factor of each block that keeps its step in proportion to √(outputs/inputs)."""

    def wanted_over_given(inputs: int, outputs: int) -> float:
        return math.sqrt(outputs / inputs) / float(rule.scaling(inputs, outputs))

    matrix = rule.matrix
    large_inputs = math.prod(large.shape[axis] for axis in matrix.inputs)
    large_outputs = math.prod(large.shape[axis] for axis in matrix.outputs)
    large_blocks = _sizes(matrix.blocks, large_outputs)
    small_inputs = round(large_inputs * math.prod(small.inputs) / math.prod(large.inputs))
    small_blocks = _sizes(small.blocks, math.prod(small.outputs))
    if len(small_blocks) != len(large_blocks) or large_outputs != math.prod(large.outputs):
        # The optimizer's table is not the traced one, so its blocks are taken to shrink alike.
        shrinkage = math.prod(small.outputs) / math.prod(large.outputs)
        small_blocks = [math.ceil(size * shrinkage) for size in large_blocks]
    factors = [
        depth * wanted_over_given(large_inputs, wide) / wanted_over_given(small_inputs, narrow)
        for narrow, wide in zip(small_blocks, large_blocks, strict=True)
    ]
    if np.allclose(factors, factors[0], rtol=1e-9, atol=0):
        return factors[0]
    return _along_outputs(np.repeat(factors, large_blocks), matrix, large.shape)


def _sizes(blocks: int | tuple[int, ...], outputs: int) -> Sequence[int]:
    """The number of outputs of each block."""
    return blocks if isinstance(blocks, tuple) else [outputs // blocks] * blocks


def _along_outputs(values: np.ndarray, matrix: Matrix, shape: tuple[int, ...]) -> jax.Array:
    """One value for each output, in an array that broadcasts to `shape`."""
    others = [1] * (len(shape) - len(matrix.outputs))
    array = values.reshape(*(shape[axis] for axis in matrix.outputs), *others)
    return jnp.asarray(np.moveaxis(array, range(len(matrix.outputs)), matrix.outputs), "float32")


def _checked_losses(loss: Loss | tuple[Loss, Loss]) -> tuple[Loss, Loss]:
    pair = (loss, loss) if callable(loss) else loss
    if not isinstance(pair, Sequence) or len(pair) != 2 or not all(map(callable, pair)):
        raise ValueError(f"loss must be a function (params, batch) or a pair of them, got {loss!r}")
    return pair


def _read(argument: str, loss: Loss, params: PyTree, batch: Batch) -> model.Model:
    try:
        return model.read(loss, params, batch)
    except Exception as error:
        error.add_note(
            f"transfer_rates was tracing the {argument} model. If the two need their own losses, "
            "pass loss=(small_loss, large_loss). A loss is only traced, so one with plain "
            "products can stand in for a custom kernel."
        )
        raise


def _title(optimizer: OptimizerFunction) -> str:
    function = optimizer.func if isinstance(optimizer, functools.partial) else optimizer
    name = getattr(function, "__name__", "<lambda>")
    return "this optimizer" if name == "<lambda>" else name
