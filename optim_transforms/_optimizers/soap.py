"""SOAP: Adam in the eigenbases of each matrix's gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_transforms import _xla
from optim_transforms._blocks.moments import next_weight
from optim_transforms._blocks.route import checked_fallback, matrix_optimizer
from optim_transforms._blocks.stateless import add_decayed_weights, scale_by_rate
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, Setting, Time, setting
from optim_transforms._core.states import SoapState
from optim_transforms._core.types import (
    AnyTransformation,
    Mask,
    Scalar,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._engine.block import build
from optim_transforms._engine.declaration import Buffer, Declaration, Shape
from optim_transforms._numerics import elementwise
from optim_transforms._numerics.elementwise import divide, moving_average, root
from optim_transforms._numerics.products import full
from optim_transforms._optimizers.adam import default_fallback, scale_by_adam
from optim_transforms._routing.tables import Finder, Routing

_SIDES = ("left", "right")

# A side that is not rotated has `None` for its basis.
Basis = jax.Array | None
Sides = list[jax.Array | None]
# The bases, and Adam's two moments in them.
Rotated = tuple[Sides, jax.Array, jax.Array]


def soap(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.95,
    *,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    every: int = 10,
    max_side: int = 8192,
    matrices: Routing | None = None,
    layout: str | None = None,
    fallback: AnyTransformation | None = None,
    mask: Mask = None,
) -> Transformation:
    """SOAP: Adam in the eigenbases of each matrix's gradients; another optimizer for the rest.

    A and B follow the eigenvectors of moving averages of GGᵀ and GᵀG. N is Adam's direction for
    AᵀGB, clipped to ±1/√(1-β₂), and W ← W - η (ANBᵀ + λW) (Vyas et al., arXiv 2409.11321). The
    first call only finds the bases, so N is 0. Pass it the whole model: it routes as `muon` does.

    It takes few steps, but each is dear. An m × n matrix has 2mn + 2m² + 2n² numbers of state,
    which is three times Adam's for a square one, and a step takes six matrix products.

    Args:
        learning_rate: η.
        b1: The decay of the first moment, in [0, 1).
        b2: β₂, the decay of the second moment and of both Gram matrices, in [0, 1).
        eps: Added to the root of the second moment.
        weight_decay: λ, for the matrices only.
        every: The number of steps between two refreshes of the bases, each a QR factorization.
        max_side: A longer side of a matrix is not rotated, and has no buffers.
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`.
        layout: As for `find_matrices`.
        fallback: A complete optimizer for the other leaves. The default is Adam with the same
            rate, decays and eps, and no weight decay.
        mask: Which matrices decay, as for `add_decayed_weights`. It is written for the whole model.

    Examples:
        >>> tx, grads = ot.soap(1.0, eps=1e-3), jnp.diag(jnp.array([100.0, 1.0]))
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> print(jnp.diag(tx.update(grads, state)[0]).round(2))
        [-1. -1.]
    """
    rate = setting("learning_rate", learning_rate)
    eps = setting("eps", eps)
    decays = setting("b1", b1, DECAY), setting("b2", b2, DECAY)
    checks.step("every", every, least=1, traceable=True)
    checks.integer("max_side", max_side, least=0)
    if fallback is None:
        fallback = default_fallback(scale_by_adam(*decays, eps), rate)
    else:
        fallback = checked_fallback(fallback)

    def on_matrices(found: Routing, decay: Transformation) -> Transformation:
        direction = _scale_by_soap(found, *decays, eps, every, max_side)
        return optax.chain(direction, decay, scale_by_rate(rate))

    return matrix_optimizer(
        rate,
        on_matrices,
        fallback,
        decay_for=functools.partial(add_decayed_weights, weight_decay),
        mask=mask,
        matrices=matrices,
        layout=layout,
    )


def _scale_by_soap(
    found: Routing, b1: Setting, b2: Setting, eps: Setting, every: int | jax.Array, max_side: int
) -> Transformation:
    """Outputs ANBᵀ, where N is Adam's direction for AᵀGB. The first call only finds A and B."""

    def square(axis: int, matrix: Shape) -> Shape | None:
        return (matrix[axis],) * 2 if 0 < matrix[axis] <= max_side and all(matrix) else None

    def weights(time: Time, mu_weight: jax.Array, nu_weight: jax.Array) -> dict[str, Scalar]:
        return {
            name: jnp.where(time.taken > 0, next_weight(old, decay(time)), old)
            for name, old, decay in (("mu_weight", mu_weight, b1), ("nu_weight", nu_weight, b2))
        }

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
        g = elementwise.bounded_norm(g)
        bases = [held[f"{side}_basis"] for side in _SIDES]
        h = jnp.where(step > 0, _rotate(g, *bases), 0)
        mu = moving_average(held["rotated_mu"], h, b1)
        nu = moving_average(held["rotated_nu"], elementwise.abs_square(h), b2)
        mean = divide(mu, mu_weight)
        spread = root(divide(nu, nu_weight)) + eps
        # A refresh can turn M into entries where V is 0, so |N| is clipped to 1/√(1-β₂).
        clipped = divide(mean, jnp.maximum(spread, jnp.abs(mean) * (1 - b2) ** 0.5))
        output = _rotate_back(jnp.where(spread == 0, 0, clipped), *bases)

        # This follows the step, so that no gradient picks its own basis.
        grams = [
            None if held[side] is None else moving_average(held[side], full(x, x.conj().T), b2)
            for side, x in zip(_SIDES, (g, g.conj().T), strict=True)
        ]
        # The rounding of a basis leaks into a row that has had no gradient, and Adam would lift it.
        for axis, gram in enumerate(grams):
            if gram is not None:
                output = jnp.where(jnp.expand_dims(jnp.all(gram == 0, 1), 1 - axis), 0, output)
        # `step` is one scalar for all matrices, so the other steps do not pay for a refresh.
        branch = jnp.where(step == 0, 1, 2 * (step % every == 0))
        bases, mu, nu = jax.lax.switch(branch, (_keep, _find, _refresh), grams, bases, mu, nu)
        new = dict(zip(names, (*grams, *bases), strict=True))
        return elementwise.keep_non_finite(output, g), new | {"rotated_mu": mu, "rotated_nu": nu}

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
            scalars=("mu_weight", "nu_weight"),
            advance=weights,
            statistics=tuple(buffers),
            per_matrix=True,
            routing=Finder.of(found),
            title="SOAP",
        )
    )


def _keep(grams: Sides, bases: Sides, mu: jax.Array, nu: jax.Array) -> Rotated:
    return bases, mu, nu


def _find(grams: Sides, bases: Sides, mu: jax.Array, nu: jax.Array) -> Rotated:
    return [None if gram is None else _eigenvectors(gram) for gram in grams], mu, nu


def _refresh(grams: Sides, bases: Sides, mu: jax.Array, nu: jax.Array) -> Rotated:
    new = list(bases)
    for axis, (gram, basis) in enumerate(zip(grams, bases, strict=True)):
        if gram is not None and basis is not None:
            new[axis], order = _power_iteration(gram, basis)
            nu = jnp.take(nu, order, axis)
    unrotated = _rotate_back(mu, *bases)
    return new, _rotate(unrotated, *new), nu


def _rotate(x: jax.Array, left: Basis, right: Basis) -> jax.Array:
    """AᴴXB."""
    x = x if left is None else full(left.conj().T, x)
    return x if right is None else full(x, right)


def _rotate_back(x: jax.Array, left: Basis, right: Basis) -> jax.Array:
    """AXBᴴ."""
    x = x if left is None else full(left, x)
    return x if right is None else full(x, right.conj().T)


def _eigenvectors(gram: jax.Array) -> jax.Array:
    """The eigenvectors of a Gram matrix, largest first. For zeros they are the identity."""
    unit, is_zero = _normalized(gram)
    return jnp.where(is_zero, unit, _eigh(unit)[:, ::-1])


def _power_iteration(gram: jax.Array, basis: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The basis after one step of power iteration, and the old place of each of its columns."""
    pushed = full(_normalized(gram)[0], basis)
    order = jnp.argsort(-jax.lax.stop_gradient(jnp.sum(basis.conj() * pushed, 0).real))
    return _qr(pushed[:, order]), order


def _normalized(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    unit, peak = elementwise.unit_peak(gram, (0, 1))
    return jnp.where(peak == 0, jnp.eye(len(gram), dtype=gram.dtype), unit), peak == 0


# JAX's own derivatives of these two are NaN wherever the basis is not unique, as at a low rank.
# Ours hold such directions still.


@jax.custom_jvp
def _eigh(gram: jax.Array) -> jax.Array:
    return _xla.unbatched_on_cpu(lambda x: jnp.linalg.eigh(x)[1], gram)


@_eigh.defjvp
def _eigh_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    basis = _eigh(*primals)
    values = jnp.diag(_rotate(primals[0], basis, basis)).real
    gaps = values[None] - values[:, None]
    weights = elementwise.reciprocal(jnp.where(_is_noise(gaps, values), 0, gaps))
    return basis, full(basis, weights.astype(basis.dtype) * _rotate(tangents[0], basis, basis))


@jax.custom_jvp
def _qr(matrix: jax.Array) -> jax.Array:
    return _xla.unbatched_on_cpu(lambda x: jnp.linalg.qr(x)[0], matrix)


@_qr.defjvp
def _qr_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    q = _qr(*primals)
    r, change = (_rotate(x, q, None) for x in (*primals, *tangents))
    is_free = _is_noise(jnp.diag(r), r)[None]
    regular = jnp.where(is_free, jnp.eye(len(r), dtype=r.dtype), r)
    turn = jnp.tril(jnp.where(is_free, 0, jax.lax.linalg.triangular_solve(regular, change)), -1)
    return q, full(q, turn - turn.conj().T)


def _is_noise(x: jax.Array, beside: jax.Array) -> jax.Array:
    return jnp.abs(x) <= 4 * len(beside) * jnp.finfo(x.dtype).eps * jnp.max(jnp.abs(beside))
