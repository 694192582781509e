"""The wrappers. Each checks its arguments, and fills one slot of a description of the step."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import optax

from optim_transforms import _xla
from optim_transforms._core import checks
from optim_transforms._core.settings import DECAY, POSITIVE, number, setting
from optim_transforms._core.types import (
    AnyTransformation,
    DType,
    PyTree,
    Scalar,
    ScalarOrSchedule,
    Schedule,
    Transformation,
)
from optim_transforms._engine import protocol
from optim_transforms._engine.declaration import Buffer
from optim_transforms._routing import tables
from optim_transforms._routing.tables import Routing
from optim_transforms._wrappers import step
from optim_transforms._wrappers.accumulation import Accumulation
from optim_transforms._wrappers.average import Average
from optim_transforms._wrappers.description import Description, Slot
from optim_transforms._wrappers.groups import Groups
from optim_transforms._wrappers.guard import FIRST_SCALES, Guard
from optim_transforms._wrappers.monitor import Monitor
from optim_transforms._wrappers.placement import Placement, shapes_of
from optim_transforms._wrappers.rounding import Compensation, StochasticRounding


class Wrapped(optax.GradientTransformationExtraArgs):
    """A transformation that carries its description. One from `_replace` has none."""

    description: Description | None = None


def accumulate(
    tx: AnyTransformation, every: int | Schedule, *, weighted: bool = False
) -> Transformation:
    """Runs `tx` on the mean of every few gradients, and outputs zeros in between.

    The mean is taken in at least float32. Unlike `optax.MultiSteps`, it does not run `tx` on the
    steps in between, so Muon orthogonalizes once. Schedules inside `tx` count real steps. Extra
    arguments are those of the last call: a curvature method sees only the `batch` given then. A
    gradient of `None` counts as zeros. A leaf sits the step out if its last gradient is `None`, and
    its sum is all zeros.

    Args:
        tx: Any transformation.
        every: The number of gradients in a real step, or a schedule of it over real steps, which
            is rounded to the nearest integer.
        weighted: Take a weighted mean, from `update(.., weight=tokens)`. That is the gradient of
            the whole batch when the micro-batches' losses are means over unequal numbers of
            tokens. One of weight 0 is left out even if it is NaN, and if all are, the mean is 0.

    Examples:
        >>> tx = ot.accumulate(ot.sgd(1.0), 2)
        >>> first, state = tx.update(jnp.array([1.0]), tx.init(jnp.zeros(1)))
        >>> second, state = tx.update(jnp.array([5.0]), state)
        >>> print(first, second)
        [0.] [-3.]
    """
    if not callable(every):
        checks.integer("every", every, least=1, traceable=True)
    checks.flags(weighted=weighted)
    return _wrap(tx, "accumulation", Accumulation(setting("every", every, POSITIVE), weighted))


def guarded(
    tx: AnyTransformation,
    *,
    max_norm: ScalarOrSchedule | None = None,
    spikes: ScalarOrSchedule | None = None,
    window: int = 128,
    loss_scale: Scalar | None = None,
    max_skips: int = 100,
) -> Transformation:
    """Skips steps that are not finite, and can clip gradients, skip spikes and scale the loss.

    A step is skipped if its gradient is not finite, or if its loss is not, which you pass to
    `update` as `value=` or `loss=`. It returns zeros and leaves the state of `tx` as it was, so
    schedules count only the steps that are taken. The gradient norm is taken once, in at least
    float32, over the leaves that move in this step. `metrics` reports it, and the number of skips.

    Args:
        tx: Any transformation.
        max_norm: Clips the joint norm of the gradients to this.
        spikes: Also skips a step whose gradient norm or `value` is more than this many standard
            deviations above its recent mean. 6 is a good start.
        window: The number of recent steps for that mean. Judging begins when half are there.
        loss_scale: The first value of a dynamic scale for float16, such as `2**15`. Multiply your
            loss by `metrics(state)["loss_scale"]`, and the guard divides the gradients by it. It
            halves where the loss is finite and the gradient is not, and doubles after 2,000 finite
            gradients.
        max_skips: After this many skips in a row, a spike is let through. A gradient or a loss
            that is not finite never is.

    Examples:
        >>> tx, w = ot.guarded(ot.sgd(1.0), max_norm=1.0), jnp.zeros(2)
        >>> skipped, state = tx.update(jnp.array([jnp.nan, 4.0]), tx.init(w), w)
        >>> clipped, state = tx.update(jnp.array([3.0, 4.0]), state, w)
        >>> print(skipped, clipped, ot.metrics(state)["skipped_steps"])
        [0. 0.] [-0.6 -0.8] 1
    """
    checks.integer("window", window, least=2)
    checks.step("max_skips", max_skips, least=0, traceable=True)
    guard = Guard(
        max_norm=None if max_norm is None else setting("max_norm", max_norm, POSITIVE),
        spikes=None if spikes is None else setting("spikes", spikes, POSITIVE),
        window=window,
        loss_scale=None if loss_scale is None else number("loss_scale", loss_scale, FIRST_SCALES),
        max_skips=max_skips,
    )
    return _wrap(tx, "guard", guard)


def grouped(
    tx: AnyTransformation,
    *,
    rates: Mapping[str, Any] | None = None,
    frozen: Any = (),
    starts: Mapping[str, int] | None = None,
    max_norm: ScalarOrSchedule | None = None,
) -> Transformation:
    """Trains parts of a model at other rates, from a later step, or not at all.

    The keys of the tables are glob patterns over the paths that `explain` prints. In each table
    the first match wins, and the tables are independent of each other. Patterns, masks and Muon's
    routing inside `tx` are those of the whole model, whatever is frozen or late.

    Args:
        tx: A complete optimizer, ours or Optax's.
        rates: A factor on each matching leaf's finished step, its decay included, like the rate
            of a PyTorch group. It is a number, a schedule, or an array that broadcasts to the leaf.
        frozen: Patterns, or a mask as for `add_decayed_weights`. These leaves get a zero update
            and no buffer, here or in the wrappers around this one. Their gradients may be `None`.
        starts: The number of steps for which each matching leaf stays still. Leaves with one start
            share a copy of the state of `tx`, whose bias corrections begin then. Schedules still
            read the run's step.
        max_norm: Clips the joint norm of the gradients of the leaves that move in this step.

    Examples:
        >>> params = {"body": jnp.zeros(1), "embed": jnp.zeros(1), "head": jnp.zeros(1)}
        >>> grads = {"body": jnp.array([4.0]), "embed": jnp.array([99.0]), "head": jnp.array([3.0])}
        >>> tx = ot.grouped(ot.sgd(1.0), rates={"body": 0.5}, frozen="embed", max_norm=1.0)
        >>> print(*tx.update(grads, tx.init(params), params)[0].values())
        [-0.4] [0.] [-0.6]
    """
    return _wrap(tx, "groups", Groups.checked(rates, frozen, starts, max_norm))


def monitored(
    tx: AnyTransformation, *, per_leaf: bool = False, matrices: Routing | None = None
) -> Transformation:
    """Records each step's norms in the state, for `metrics`. It changes no update.

    Args:
        tx: Any transformation.
        per_leaf: Also record the root mean square of each trained leaf, its gradient and its
            update.
        matrices: A table from `trace_matrices` or `find_matrices`. With it, a stack has one such
            figure for each layer or expert.

    Examples:
        >>> tx, w = ot.monitored(ot.sgd(0.5)), jnp.ones(2)
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(w), w)
        >>> print(ot.metrics(state)["update_norm"])
        2.5
    """
    checks.flags(per_leaf=per_leaf)
    tables.check("matrices", matrices)
    if matrices is not None and not per_leaf:
        raise ValueError("matrices= only serves the figures of each leaf. Pass per_leaf=True too.")
    return _wrap(tx, "monitor", Monitor(per_leaf, matrices))


def averaged(
    tx: AnyTransformation, decay: ScalarOrSchedule, *, dtype: DType | None = None
) -> Transformation:
    """Keeps a moving average of the parameters, for `averaged_params`. It changes no update.

    With θₛ the parameters after step s, the average after step t is Σ kₛθₛ / Σ kₛ, where
    kₛ = (1-βₛ) βₛ₊₁..βₜ. So it has no bias towards the start. It moves on the steps that are
    really taken. Frozen leaves have no buffer.

    Args:
        tx: Any transformation.
        decay: β, in [0, 1). The average spans about 1/(1-β) steps.
        dtype: The dtype of the buffer `average`. bfloat16 is rounded stochastically. int8 is
            refused, since its error is larger than the changes that are averaged.

    Examples:
        >>> tx, w = ot.averaged(ot.sgd(3.0), 0.5), jnp.zeros(1)
        >>> state = tx.init(w)
        >>> for _ in range(2):
        ...     updates, state = tx.update(jnp.ones(1), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w, ot.averaged_params(state, w))
        [-6.] [-5.]
    """
    buffer = Buffer(dtype=checks.buffer_dtype("dtype", dtype, takes_int8=False))
    return _wrap(tx, "average", Average(setting("decay", decay, DECAY), buffer))


def compensated(tx: AnyTransformation) -> Transformation:
    """Keeps what rounding drops from each half-precision parameter, and adds it to the next step.

    The run follows the one with float32 master weights, and costs as much: a float32 buffer,
    `compensation`, for each half-precision leaf that is not frozen. Other leaves pass through.

    Args:
        tx: A complete optimizer, or a chain. No later stage of Optax may change the update.

    Examples:
        >>> tx, w = ot.compensated(ot.sgd(2.0**-10)), jnp.ones(1, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(256):
        ...     updates, state = tx.update(jnp.ones_like(w), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w)
        [0.75]
    """
    return _wrap(tx, "rounding", Compensation())


def stochastically_rounded(tx: AnyTransformation, *, seed: int | jax.Array = 0) -> Transformation:
    """Rounds each new half-precision parameter up with probability equal to the fraction dropped.

    That is right on average, with no extra buffer. Our optimizers round so by themselves: this is
    for Optax's, and for a chain with a later stage. The bits depend only on the seed, the step and
    the entry, so replicas stay equal and a restored state continues exactly.

    Args:
        tx: A complete optimizer, or a chain. No later stage of Optax may change the update.
        seed: An integer or a random key, which picks the bits.

    Examples:
        >>> tx, w = ot.stochastically_rounded(optax.sgd(0.001)), jnp.ones(10**5, jnp.bfloat16)
        >>> updates, _ = tx.update(jnp.ones_like(w), tx.init(w), w)
        >>> print(f"{optax.apply_updates(w, updates).mean(dtype=jnp.float32):.3f}")
        0.999
    """
    seed = checks.seed(seed)
    if checks.is_key(seed):
        seed = jax.random.bits(seed, dtype="uint32")
    return _wrap(tx, "rounding", StochasticRounding(seed))


def placed(
    tx: AnyTransformation,
    params: PyTree,
    *,
    shard_over: str | None = None,
    memory_kind: str | None = None,
) -> Transformation:
    """Shards the state of `tx` over a mesh axis, as ZeRO-1 does, or offloads it to the host.

    The state has the structure that `tx` gives it, and the numbers are those of `tx`. Only buffers
    move: counters and metrics stay replicated on the devices. Updates come back sharded like their
    parameters. A buffer in a Flax box gets its sharding as its annotation, so that NNX and trainers
    leave it in place. To restore such a state, give Orbax `abstract_state` as the target.

    Args:
        tx: Any transformation.
        params: The parameters, or a `jax.ShapeDtypeStruct` with a sharding for each.
        shard_over: The name of a mesh axis. Each buffer is also split along it, on an axis that it
            divides. One that has no such axis, or is split along it already, stays as it is.
        memory_kind: `"pinned_host"` keeps the buffers in host memory between steps.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
        >>> w = jnp.ones(64, device=jax.NamedSharding(mesh, jax.P()))
        >>> state = ot.placed(ot.adam(1e-3), w, shard_over="data").init(w)
        >>> print(*optax.tree.get(state, "mu").sharding.spec)
        data
    """
    checks.choice("memory_kind", memory_kind, (None, "device", "pinned_host"))
    if memory_kind == "pinned_host" and not _xla.CAN_OFFLOAD:
        raise ValueError(f"Offloading needs JAX 0.10.2 or newer, got {jax.__version__}")
    return _wrap(tx, "placement", Placement(shapes_of(params), shard_over, memory_kind))


def for_nnx(tx: AnyTransformation) -> Transformation:
    """Lets Flax NNX shard the state of Muon, or of an optimizer with frozen leaves.

    Where a leaf has no buffer, a state holds an empty placeholder inside that leaf's NNX variable.
    `nnx.eval_shape` on a mesh and `nnx.get_partition_spec` cannot handle that. This wrapper puts
    the placeholder in place of the whole variable, and changes no number. `transfer_state` moves a
    saved state into it and out of it.

    Args:
        tx: Any transformation. The wrapper acts on the state of `tx`, and not on what is around it.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, ot.for_nnx(ot.muon(0.1)), wrt=nnx.Param)
        >>> all(map(jax.tree.leaves, nnx.to_flat_state(nnx.state(optimizer)).leaves))
        True
    """
    return _wrap(tx, "for_nnx", True)


def _wrap(tx: AnyTransformation, slot: Slot, wrapper: Any) -> Wrapped:
    """`tx` with one more wrapper. A foreign stage, or a taken slot, begins a new description."""
    checks.transformation("tx", tx)
    description = tx.description if isinstance(tx, Wrapped) else None
    if description is None:
        description = Description(core=optax.with_extra_args_support(tx))
    elif slot == "placement" and description.placement:
        description = Description(core=tx, inner=description)
    elif slot in description.order:
        # The whole state is placed, from outside.
        inner = dataclasses.replace(description, placement=None)
        description = Description(core=_built(inner), inner=inner, placement=description.placement)
    return _built(description.with_slot(slot, wrapper))


def _built(description: Description) -> Wrapped:
    settings = [each for wrapper in description.wrappers.values() for each in wrapper.settings]
    update = functools.partial(step.update, description)
    tx = protocol.transformation(description.init, update, settings)
    if description.placement:
        tx = description.placement.around(tx)
    wrapped = Wrapped(tx.init, tx.update)
    wrapped.description = description
    return wrapped
