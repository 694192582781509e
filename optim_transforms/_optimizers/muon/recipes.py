"""Muon and its adaptive variants."""

from collections.abc import Callable, Sequence
from functools import partial

import optax

from optim_transforms._blocks.branches import divide_by_root
from optim_transforms._blocks.moments import first_moment, second_moment
from optim_transforms._blocks.route import checked_fallback, matrix_optimizer
from optim_transforms._blocks.stateless import add_decayed_weights, scale_by_rate, scale_by_sign
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, setting
from optim_transforms._core.types import (
    AnyTransformation,
    DType,
    Mask,
    ScalarOrSchedule,
    Transformation,
)
from optim_transforms._optimizers.adam import default_fallback, scale_by_adam
from optim_transforms._optimizers.muon.blocks import (
    chain_holding_idle,
    checked_scaling,
    orthogonalize_routed,
    scale_by_shape,
    scale_to_rms,
    second_moment_by_neuron,
)
from optim_transforms._optimizers.muon.polar_factor import Coefficients, checked
from optim_transforms._routing.tables import Finder, Routing


def muon(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.95,
    *,
    nesterov: bool = True,
    weight_decay: ScalarOrSchedule = 0.0,
    scaling: str | Callable[[int, int], float] = "match_adamw",
    coefficients: Coefficients | None = None,
    matrices: Routing | None = None,
    fallback: AnyTransformation | None = None,
    mu_dtype: DType | None = None,
    cautious: bool = False,
    layout: str | None = None,
    matmul_dtype: DType | None = None,
    hold_idle: bool = True,
    mask: Mask = None,
) -> Transformation:
    """Muon: momentum, orthogonalized, for the hidden matrices; another optimizer for the rest.

    M ← βM + (1-β) G; N = βM + (1-β) G; W ← W - η (s·NS(N) + λW), where NS is `orthogonalize`
    (Jordan et al., 2024). Pass it the whole model, and the table of `trace_matrices`. Without
    one, it reads the names as `find_matrices` does, and refuses a leaf that they leave in doubt.

    Args:
        learning_rate: η.
        momentum: β, in [0, 1).
        nesterov: Without it, N = M.
        weight_decay: λ, for the matrices only.
        scaling: `"match_adamw"` sets s = 0.2 √max(inputs, outputs), so that AdamW's η and λ carry
            over. `"width"` sets s = √max(1, outputs/inputs), as Jordan does. A function
            `scaling(inputs, outputs)` gives s itself.
        coefficients: As for `orthogonalize`. `zolotarev()` is the fastest on a CPU.
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`.
        fallback: A complete optimizer for the other leaves. The default is Adam with the same
            rate, b1 0.9, b2 0.95 and no decay.
        mu_dtype: The dtype of M, and of the default fallback's first moment.
        cautious: Decay only the entries that the step shrinks anyway, as `add_decayed_weights` can.
        layout: `"pytorch"` or `"maxtext"`, if the tree has that framework's names and axes.
        matmul_dtype: As for `orthogonalize`. By default a GPU or TPU multiplies in 16 bits.
        hold_idle: A matrix whose gradient is exactly zero, such as an expert with no tokens, gets
            only its weight decay in that step. Its buffers go on as usual. Without this, it takes
            full steps along its momentum until that underflows.
        mask: Which matrices decay, as for `add_decayed_weights`. It is written for the whole model.

    Examples:
        >>> params = {"kernel": jnp.zeros((25, 25)), "bias": jnp.zeros(25)}
        >>> grads = {"kernel": 1e6 * jnp.eye(25), "bias": jnp.ones(25)}
        >>> tx = ot.muon(1.0)
        >>> updates, _ = tx.update(grads, tx.init(params), params)
        >>> print(f"{updates['kernel'][0, 0]:.1f} {updates['bias'][0]:.1f}")
        -0.7 -1.0
    """
    factor = checked_scaling(scaling)
    return _muon_family(
        learning_rate,
        _momentum(momentum, nesterov, mu_dtype),
        lambda found: [scale_by_shape(found, factor)],
        is_adaptive=False,
        decay_for=partial(add_decayed_weights, weight_decay, cautious=cautious),
        mask=mask,
        coefficients=coefficients,
        matmul_dtype=matmul_dtype,
        hold_idle=hold_idle,
        matrices=matrices,
        layout=layout,
        fallback=_fallback(fallback, learning_rate, mu_dtype),
    )


def adamuon(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.95,
    *,
    nesterov: bool = True,
    weight_decay: ScalarOrSchedule = 0.0,
    coefficients: Coefficients | None = None,
    matrices: Routing | None = None,
    fallback: AnyTransformation | None = None,
    mu_dtype: DType | None = None,
    sign: bool = True,
    eps: ScalarOrSchedule = 1e-8,
    nu_dtype: DType | None = None,
    cautious: bool = False,
    layout: str | None = None,
    matmul_dtype: DType | None = None,
    hold_idle: bool = True,
    scaling: str | Callable[[int, int], float] = "match_adamw",
    mask: Mask = None,
) -> Transformation:
    """AdaMuon: `muon` with a second moment for each entry of the orthogonalized update.

    O = NS(sign(N)); V ← βV + (1-β) O²; the direction is O/(√V + ε), scaled in each matrix to an
    RMS of s/√max(inputs, outputs), which is 0.2 by default (arXiv 2507.11005).

    Args:
        learning_rate: η.
        momentum: β, in [0, 1).
        nesterov: Without it, N = M.
        weight_decay: λ, for the matrices only.
        coefficients: How to orthogonalize, as for `orthogonalize`.
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`.
        fallback: A complete optimizer for the other leaves, as for `muon`.
        mu_dtype: The dtype of M, and of the default fallback's first moment.
        sign: Without it, O = NS(N).
        eps: ε.
        nu_dtype: The dtype of V, and of the default fallback's second moment.
        cautious: Decay only the entries that the step shrinks anyway.
        layout: `"pytorch"` or `"maxtext"`, if the tree has that framework's names and axes.
        matmul_dtype: The format of the large products, as for `orthogonalize`.
        hold_idle: A matrix whose gradient is exactly zero gets only its weight decay.
        scaling: s, as for `muon`.
        mask: Which matrices decay, as for `muon`.

    Examples:
        >>> tx, grads = ot.adamuon(1.0), jnp.array([[1.0, 2.0], [3.0, -4.0]])
        >>> print(tx.update(grads, tx.init(grads))[0].round(3))
        [[-0.2 -0.2]
         [-0.2  0.2]]
    """
    checks.flags(sign=sign)
    factor = checked_scaling(scaling)
    decay = setting("momentum", momentum, DECAY)
    nu = second_moment(decay, dtype=checks.buffer_dtype("nu_dtype", nu_dtype))
    by_entry = divide_by_root(optax.identity(), nu, eps=eps)
    return _muon_family(
        learning_rate,
        optax.chain(
            _momentum(decay, nesterov, mu_dtype), scale_by_sign() if sign else optax.identity()
        ),
        lambda found: [by_entry, scale_to_rms(found, factor)],
        decay_for=partial(add_decayed_weights, weight_decay, cautious=cautious),
        mask=mask,
        coefficients=coefficients,
        matmul_dtype=matmul_dtype,
        hold_idle=hold_idle,
        matrices=matrices,
        layout=layout,
        fallback=_fallback(fallback, learning_rate, mu_dtype, nu_dtype),
    )


def normuon(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.95,
    *,
    nesterov: bool = True,
    weight_decay: ScalarOrSchedule = 0.0,
    coefficients: Coefficients | None = None,
    matrices: Routing | None = None,
    fallback: AnyTransformation | None = None,
    mu_dtype: DType | None = None,
    b2: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-8,
    cautious: bool = False,
    layout: str | None = None,
    matmul_dtype: DType | None = None,
    hold_idle: bool = True,
    scaling: str | Callable[[int, int], float] = "match_adamw",
    mask: Mask = None,
) -> Transformation:
    """NorMuon: `muon` with one second moment for each output neuron, at almost no extra memory.

    O = NS(N); v ← β₂v + (1-β₂) mean(O²); the direction is O/(√v + ε), scaled in each matrix to an
    RMS of s/√max(inputs, outputs), which is 0.2 by default (arXiv 2510.05491).

    Args:
        learning_rate: η.
        momentum: β, in [0, 1).
        nesterov: Without it, N = M.
        weight_decay: λ, for the matrices only.
        coefficients: How to orthogonalize, as for `orthogonalize`.
        matrices: A table from `trace_matrices`, or overrides for `find_matrices`.
        fallback: A complete optimizer for the other leaves, as for `muon`.
        mu_dtype: The dtype of M, and of the default fallback's first moment.
        b2: β₂, in [0, 1).
        eps: ε.
        cautious: Decay only the entries that the step shrinks anyway.
        layout: `"pytorch"` or `"maxtext"`, if the tree has that framework's names and axes.
        matmul_dtype: The format of the large products, as for `orthogonalize`.
        hold_idle: A matrix whose gradient is exactly zero gets only its weight decay.
        scaling: s, as for `muon`.
        mask: Which matrices decay, as for `muon`.

    Examples:
        >>> print(ot.explain(ot.normuon(1e-3), jnp.zeros((8, 3))).rows[0].bytes)  # mu and nu
        108
    """
    factor = checked_scaling(scaling)
    decay = setting("b2", b2, DECAY)
    eps = setting("eps", eps)

    def by_neuron(found: Routing) -> list[Transformation]:
        nu = second_moment_by_neuron(found, decay)
        return [
            divide_by_root(optax.identity(), nu, eps=eps),
            scale_to_rms(found, factor),
        ]

    return _muon_family(
        learning_rate,
        _momentum(momentum, nesterov, mu_dtype),
        by_neuron,
        decay_for=partial(add_decayed_weights, weight_decay, cautious=cautious),
        mask=mask,
        coefficients=coefficients,
        matmul_dtype=matmul_dtype,
        hold_idle=hold_idle,
        matrices=matrices,
        layout=layout,
        fallback=_fallback(fallback, learning_rate, mu_dtype),
    )


def _muon_family(
    learning_rate: ScalarOrSchedule,
    before: AnyTransformation,
    after: Callable[[Routing], Sequence[AnyTransformation]],
    *,
    decay_for: Callable[[Mask], Transformation],
    mask: Mask,
    coefficients: Coefficients | None,
    matmul_dtype: DType | None,
    hold_idle: bool,
    is_adaptive: bool = True,
    matrices: Routing | None,
    layout: str | None,
    fallback: AnyTransformation,
) -> Transformation:
    rate = setting("learning_rate", learning_rate)
    function = checked("coefficients", coefficients)
    dtype = checks.matmul_dtype(matmul_dtype)
    checks.flags(hold_idle=hold_idle)

    def on_matrices(found: Routing, decay: Transformation) -> Transformation:
        direction = [before, orthogonalize_routed(Finder.of(found), function, dtype), *after(found)]
        rest = [decay, scale_by_rate(rate)]
        # XLA joins a constant scale with the rate, and a step keeps its bits only if it still can.
        if not is_adaptive:
            rest.insert(0, direction.pop())
        if hold_idle:
            return chain_holding_idle(found, direction, rest)
        return optax.chain(*direction, *rest)

    return matrix_optimizer(
        rate,
        on_matrices,
        fallback,
        decay_for=decay_for,
        mask=mask,
        matrices=matrices,
        layout=layout,
    )


def _momentum(decay: ScalarOrSchedule, nesterov: bool, mu_dtype: DType | None) -> Transformation:
    dtype = checks.buffer_dtype("mu_dtype", mu_dtype)
    return first_moment(setting("momentum", decay, DECAY), nesterov=nesterov, dtype=dtype)


def _fallback(
    given: AnyTransformation | None,
    learning_rate: ScalarOrSchedule,
    mu_dtype: DType | None,
    nu_dtype: DType | None = None,
) -> AnyTransformation:
    if given is not None:
        return checked_fallback(given)
    direction = scale_by_adam(0.9, 0.95, mu_dtype=mu_dtype, nu_dtype=nu_dtype)
    return default_fallback(direction, setting("learning_rate", learning_rate))
