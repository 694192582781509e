"""Adam in the eigenbases of each matrix's gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optim_transforms._blocks.bias import next_weight
from optim_transforms._core.settings import Setting, Time
from optim_transforms._core.states import SoapState
from optim_transforms._core.types import Scalar, Transformation
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Shape, SharedScalar, Unit
from optim_transforms._numerics import eigenbasis, elementwise
from optim_transforms._numerics.elementwise import divide, moving_average, root
from optim_transforms._routing.find import Routing

_SIDES = ("left", "right")


def rotated_adam(
    found: Routing, b1: Setting, b2: Setting, eps: Setting, every: Any, max_side: int
) -> Transformation:
    """Outputs ANBᵀ, where N is Adam's direction for AᵀGB. The first call only finds A and B."""

    def square(axis: int, matrix: Shape) -> Shape | None:
        return (matrix[axis],) * 2 if 0 < matrix[axis] <= max_side and all(matrix) else None

    def weight(decay: Setting, old: jax.Array, time: Time) -> Scalar:
        return jnp.where(time.taken > 0, next_weight(old, decay(time)), old)

    def rule(
        g: jax.Array,
        step: jax.Array,
        b1: Scalar,
        b2: Scalar,
        eps: Scalar,
        mu_weight: jax.Array,
        nu_weight: jax.Array,
        **held: Any,
    ) -> Any:
        g, bases = elementwise.bounded_norm(g), [held[f"{side}_basis"] for side in _SIDES]
        h = jnp.where(step > 0, eigenbasis.into(g, *bases), 0)
        mu = moving_average(held["rotated_mu"], h, b1)
        nu = moving_average(held["rotated_nu"], elementwise.abs_square(h), b2)
        mean, spread = divide(mu, mu_weight), root(divide(nu, nu_weight)) + eps
        # A refresh can turn M into entries where V is 0, so |N| is clipped to 1/√(1-β₂).
        direction = divide(mean, jnp.maximum(spread, jnp.abs(mean) * (1 - b2) ** 0.5))
        output = elementwise.keep_non_finite(eigenbasis.out_of(direction, *bases), g)

        # This follows the step, so that no gradient picks its own basis.
        grams = [
            None
            if held[side] is None
            else moving_average(held[side], eigenbasis.product(x, x.conj().T), b2)
            for side, x in zip(_SIDES, (g, g.conj().T), strict=True)
        ]
        # `step` is one scalar for all matrices, so the other steps do not pay for a refresh.
        branch = jnp.where(step == 0, 1, 2 * (step % every == 0))
        bases, mu, nu = jax.lax.switch(branch, (_keep, _find, _refresh), grams, bases, mu, nu)
        new = dict(zip(names, (*grams, *bases), strict=True))
        return output, new | {"rotated_mu": mu, "rotated_nu": nu}

    names = [*_SIDES, *(f"{side}_basis" for side in _SIDES)]
    buffers = {"rotated_mu": Buffer(), "rotated_nu": Buffer(squares=True)}
    for axis, side in enumerate(_SIDES):
        shape = functools.partial(square, axis)
        buffers[side] = Buffer(shape=shape)
        buffers[f"{side}_basis"] = Buffer(lambda shape: jnp.eye(shape[0]), shape=shape)
    return build(
        Declaration(
            rule,
            SoapState,
            buffers,
            {"b1": b1, "b2": b2, "eps": eps},
            scalars={
                "mu_weight": SharedScalar(functools.partial(weight, b1), is_cumulative=True),
                "nu_weight": SharedScalar(functools.partial(weight, b2), is_cumulative=True),
            },
            statistics=tuple(buffers),
            unit=Unit.MATRIX,
            routing=lambda _: found,
            title="SOAP",
        )
    )


def _keep(grams: list[Any], bases: list[Any], mu: jax.Array, nu: jax.Array) -> Any:
    return bases, mu, nu


def _find(grams: list[Any], bases: list[Any], mu: jax.Array, nu: jax.Array) -> Any:
    return [None if gram is None else eigenbasis.eigenvectors(gram) for gram in grams], mu, nu


def _refresh(grams: list[Any], bases: list[Any], mu: jax.Array, nu: jax.Array) -> Any:
    new = list(bases)
    for axis, (gram, basis) in enumerate(zip(grams, bases, strict=True)):
        if gram is not None:
            new[axis], order = eigenbasis.refreshed(gram, basis)
            nu = jnp.take(nu, order, axis)
    return new, eigenbasis.into(eigenbasis.out_of(mu, *bases), *new), nu
