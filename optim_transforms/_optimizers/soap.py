"""SOAP."""

import optax

from optim_transforms._blocks.adaptive import scale_by_adam
from optim_transforms._blocks.route import route
from optim_transforms._blocks.scaling import scale_by_rate
from optim_transforms._blocks.soap import rotated_adam
from optim_transforms._blocks.weight_decay import add_decayed_weights
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, setting
from optim_transforms._core.types import AnyTransformation, ScalarOrSchedule, Transformation
from optim_transforms._engine.optimizer import optimizer_with_rate_inside
from optim_transforms._routing.find import Routing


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
        matrices: Overrides for `find_matrices`.
        layout: As for `find_matrices`.
        fallback: A complete optimizer for the other leaves. The default is Adam with the same
            rate, decays and eps, and no weight decay.

    Examples:
        >>> tx, grads = ot.soap(1.0, eps=1e-3), jnp.diag(jnp.array([100.0, 1.0]))
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> print(jnp.diag(tx.update(grads, state)[0]).round(2))
        [-1. -1.]
    """
    rate, eps = setting("learning_rate", learning_rate), setting("eps", eps)
    decays, decay = (
        (setting("b1", b1, DECAY), setting("b2", b2, DECAY)),
        add_decayed_weights(weight_decay),
    )
    checks.integer("every", every, least=1, traceable=True)
    checks.integer("max_side", max_side, least=0)
    if fallback is None:
        fallback = optax.chain(scale_by_adam(*decays, eps), scale_by_rate(rate))
    checks.transformation("fallback", fallback)

    def for_matrices(found: Routing) -> Transformation:
        return optax.chain(
            rotated_adam(found, *decays, eps, every, max_side), decay, scale_by_rate(rate)
        )

    return optimizer_with_rate_inside(
        rate, route(for_matrices, fallback, matrices=matrices, layout=layout)
    )
