"""The curvature of a likelihood in the model's outputs.

The last axis of the outputs is the event and the others are examples. Outputs of rank 1 are scalar
events. In a tree of outputs, a named likelihood holds for each leaf, and their losses add up.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from optim_transforms._core.types import PyTree
from optim_transforms._engine import sharding
from optim_transforms._optimizers.curvature import solvers, vectors
from optim_transforms._optimizers.curvature.vectors import Vector

Likelihood: TypeAlias = str | Callable[[PyTree, PyTree], jax.Array]

NAMES = ("categorical", "bernoulli", "gaussian")


class Metric(NamedTuple):
    """Products with M, the Hessian of the mean KL divergence, and with an L where LLᵀ = M."""

    times: Callable[[PyTree], PyTree]
    factor_times: Callable[[PyTree], PyTree]


def metric(likelihood: Likelihood, outputs: Vector, structure: PyTreeDef) -> Metric:
    """The metric at `outputs`, which are the leaves of a tree with that `structure`."""
    if callable(likelihood) and len(outputs) > 1:
        return _from_joint_kl(lambda *sides: likelihood(*map(structure.unflatten, sides)), outputs)

    def on_one_leaf(p: jax.Array, q: jax.Array) -> jax.Array:
        assert callable(likelihood)
        return likelihood(structure.unflatten([p]), structure.unflatten([q]))

    each = [_of_array(on_one_leaf if callable(likelihood) else likelihood, x) for x in outputs]
    return Metric(
        lambda z: [own.times(x) for own, x in zip(each, z, strict=True)],
        lambda z: [own.factor_times(x) for own, x in zip(each, z, strict=True)],
    )


def _of_array(likelihood: Likelihood, outputs: jax.Array) -> Metric:
    if callable(likelihood):
        return _from_kl(likelihood, outputs)
    examples = max(outputs.size // _event_size(outputs), 1)
    if likelihood == "categorical":
        return _categorical(outputs, examples)
    variance: jax.Array | int = 1
    if likelihood == "bernoulli":
        # p(1-p), in the form that keeps its digits where p is near 1.
        variance = jax.nn.sigmoid(outputs) * jax.nn.sigmoid(-outputs)
    return Metric(lambda z: variance / examples * z, lambda z: (variance / examples) ** 0.5 * z)


def _event_size(outputs: jax.Array) -> int:
    return max(outputs.shape[-1], 1) if outputs.ndim > 1 else 1


def _categorical(logits: jax.Array, examples: int) -> Metric:
    if _event_size(logits) == 1:
        raise ValueError(
            f"likelihood='categorical' needs logits of shape (examples, classes), got "
            f"{logits.shape}. For one logit an example, use 'bernoulli'."
        )
    p = jax.nn.softmax(logits)

    def times(z: jax.Array) -> jax.Array:
        return p * (z - jnp.sum(p * z, -1, keepdims=True)) / examples

    def factor_times(z: jax.Array) -> jax.Array:
        scaled = jnp.sqrt(p) * z
        return (scaled - p * jnp.sum(scaled, -1, keepdims=True)) / math.sqrt(examples)

    return Metric(times, factor_times)


def _hessian_of(kl: Callable[[PyTree, PyTree], jax.Array], outputs: PyTree) -> Callable[[Any], Any]:
    def divergence(other: PyTree) -> jax.Array:
        value = kl(outputs, other)
        if jnp.ndim(value):
            raise ValueError(
                f"likelihood must return the mean KL divergence, got shape {jnp.shape(value)}"
            )
        return value

    return jax.linearize(jax.grad(divergence), outputs)[1]


def _from_joint_kl(kl: Callable[[Vector, Vector], jax.Array], outputs: Vector) -> Metric:
    """Nothing tells which entries of several arrays belong to one example, so M is taken whole."""
    times = _hessian_of(kl, outputs)

    def factor_times(z: Vector) -> Vector:
        values, basis = jnp.linalg.eigh(solvers.formed(times, outputs))
        return vectors.unravel(basis @ (jnp.sqrt(jnp.maximum(values, 0)) * vectors.ravel(z)), z)

    return Metric(times, factor_times)


def _from_kl(kl: Callable[[jax.Array, jax.Array], jax.Array], outputs: jax.Array) -> Metric:
    times = _hessian_of(kl, outputs)
    size = _event_size(outputs)

    def by_example(z: jax.Array) -> jax.Array:
        return sharding.replicated(z).reshape(-1, size)

    def column(unit: jax.Array) -> jax.Array:
        # Examples do not interact, so one product gives this column of every example's block.
        units = jnp.tile(unit, outputs.size // size).reshape(outputs.shape)
        return by_example(times(sharding.like(units, outputs)))

    def factor_times(z: jax.Array) -> jax.Array:
        blocks = jax.vmap(column, out_axes=-1)(jnp.eye(size, dtype=outputs.dtype))
        values, basis = jnp.linalg.eigh(blocks)
        weighted = jnp.sqrt(jnp.maximum(values, 0)) * by_example(z)
        return sharding.like(jnp.sum(basis * weighted[:, None, :], -1).reshape(z.shape), z)

    return Metric(times, factor_times)
