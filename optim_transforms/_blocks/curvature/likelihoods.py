"""The curvature of a likelihood in the model's outputs.

The last axis of the outputs is the event and the others are examples. Outputs of rank 1 are scalar
events.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optim_transforms._engine import sharding

Likelihood: TypeAlias = str | Callable[[jax.Array, jax.Array], jax.Array]

NAMES = ("categorical", "bernoulli", "gaussian")


class Metric(NamedTuple):
    """Products with M, the Hessian of the mean KL divergence, and with an L where LLᵀ = M."""

    times: Callable[[jax.Array], jax.Array]
    factor_times: Callable[[jax.Array], jax.Array]


def metric(likelihood: Likelihood, outputs: jax.Array) -> Metric:
    """The metric at `outputs`."""
    if callable(likelihood):
        return _from_kl(likelihood, outputs)
    examples = max(outputs.size // _event_size(outputs), 1)
    if likelihood == "categorical":
        return _categorical(outputs, examples)
    # p(1-p), in the form that keeps its digits where p is near 1.
    variance = (
        jax.nn.sigmoid(outputs) * jax.nn.sigmoid(-outputs) if likelihood == "bernoulli" else 1
    )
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


def _from_kl(kl: Callable[[jax.Array, jax.Array], jax.Array], outputs: jax.Array) -> Metric:
    def divergence(other: jax.Array) -> jax.Array:
        value = kl(outputs, other)
        if jnp.ndim(value):
            raise ValueError(
                f"likelihood must return the mean KL divergence, got shape {jnp.shape(value)}"
            )
        return value

    _, times = jax.linearize(jax.grad(divergence), outputs)
    size = _event_size(outputs)

    def by_example(z: jax.Array) -> jax.Array:
        return sharding.replicated(z).reshape(-1, size)

    def column(unit: jax.Array) -> jax.Array:
        # Examples do not interact, so one product gives this column of every example's block.
        units = jnp.tile(unit, outputs.size // size).reshape(outputs.shape)
        return by_example(times(sharding.like(units, outputs)))

    def factor_times(z: jax.Array) -> jax.Array:
        blocks = jax.vmap(column, out_axes=-1)(jnp.eye(size, dtype=outputs.dtype))
        values, vectors = jnp.linalg.eigh(blocks)
        weighted = jnp.sqrt(jnp.maximum(values, 0)) * by_example(z)
        return sharding.like(jnp.sum(vectors * weighted[:, None, :], -1).reshape(z.shape), z)

    return Metric(times, factor_times)
