"""Runs as users save them: real trees, nested wrappers, and three formats.

Run as a module, it records the runs that have no fixture yet, and changes none.
"""

import pickle
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization

import optim_transforms as ot

FOLDER = Path(__file__).parent / "fixtures" / "runs"
# An odd number, so that an accumulator is saved between two real steps.
CALLS = 7


def wave(phase, *shape):
    """Values that no random generator's change can alter."""
    values = np.sin(phase + np.arange(1, np.prod(shape) + 1, dtype=float) ** 2)
    return jnp.asarray(values.round(2).reshape(shape), jnp.float32)


def dense(*shape):
    return {"kernel": wave(len(shape), *shape), "bias": wave(0, *shape[:-2], shape[-1])}


def network(dtype=jnp.float32):
    """A table, a convolution, a stack of layers and a head."""
    layers = {
        "embed": {"embedding": wave(1, 5, 4)},
        "conv": {"kernel": wave(2, 3, 3, 2, 4), "bias": wave(3, 4)},
        "layers": dense(2, 4, 4),
        "head": dense(4, 3),
    }
    return optax.tree.cast(layers, dtype)


def half_network():
    return network(jnp.bfloat16)


def boxed_network():
    return jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), network())


def mlp():
    return {"Dense_0": dense(3, 4), "Dense_1": dense(4, 4), "Dense_2": dense(4, 2)}


def from_pytorch():
    return {"up.weight": wave(0, 8, 4), "down.weight": wave(1, 4, 8)}


def depthwise():
    return network() | {"dwconv": {"kernel": wave(4, 3, 3, 1, 4), "bias": wave(5, 4)}}


def users():
    return network() | {"users": wave(4, 6, 4)}


def stages():
    return {f"stage_{s}": {f"block_{b}": wave(s + b, 2) for b in range(2)} for s in range(2)}


def float8():
    return {"w": wave(0, 4).astype(jnp.float8_e4m3fn)}


def rate(step):
    return 0.1 / (1 + step)


WRAPPERS = {
    "for_nnx": ot.for_nnx,
    "accumulate": lambda tx: ot.accumulate(tx, 2),
    "weighted": lambda tx: ot.accumulate(tx, 2, weighted=True),
    "guarded": lambda tx: ot.guarded(tx, max_norm=2.0, spikes=50, window=4, loss_scale=4),
    "monitored": lambda tx: ot.monitored(tx, per_leaf=True),
    "compensated": ot.compensated,
    "stochastic": ot.stochastically_rounded,
    "averaged": lambda tx: ot.averaged(tx, 0.5),
    "frozen": lambda tx: ot.grouped(tx, rates={"head/*": rate}, frozen="embed/*"),
    "late": lambda tx: ot.grouped(tx, frozen="embed/*", starts={"conv/*": 2, "head/*": 5}),
}


def nested(order, tx=None):
    """The wrappers that `order` names, outermost first."""
    if tx is None:
        tx = ot.adamw(rate)
    for name in reversed(order.split()):
        tx = WRAPPERS[name](tx)
    return tx


class Run(NamedTuple):
    """A run that was saved after `CALLS` calls.

    Attributes:
        params: Builds the parameters.
        call: Builds the optimizer from them, as the release that saved the run was called.
        continues: Whether the steps after the checkpoint were right, and so must stay.
        upgraded: For a call that is refused now, what the changelog puts in its place.
        moved: Whether the changelog's step moves the state with `transfer_state`.
        discard: What that transfer leaves behind.
        extra: The other arguments of `update`.
        formats: The formats besides msgpack.
    """

    params: Any
    call: Any
    continues: bool = True
    upgraded: Any = None
    moved: bool = False
    discard: tuple = ()
    extra: dict = {}  # noqa: RUF012
    formats: tuple = ()


def by_names(function, params, **options):
    return function(rate, matrices=ot.find_matrices(params, **options))


def _refused(params, call, upgraded, **options):
    return Run(params, call, upgraded=upgraded, **options)


def _moved(params, call, upgraded, **options):
    return Run(params, call, continues=False, upgraded=upgraded, moved=True, **options)


def _with_unused_setting():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ot.make_optimizer(rate, ot.leafwise(lambda g: g, settings={"b1": 0.9}))


BOTH = ("pickle", "orbax")
MANUAL = "accumulate guarded monitored compensated averaged late"
INT8 = {"mu_dtype": jnp.int8, "nu_dtype": jnp.bfloat16}
STAGES = ["stage_0/block_*", "stage_1/block_*"]
LATE = {"starts": {"head/*": 2}}
RUNS = {
    "adamw": Run(network, lambda p: ot.adamw(rate), formats=BOTH),
    "adamw-int8": Run(
        lambda: {"w": wave(0, 64, 64)}, lambda p: ot.adamw(rate, **INT8), formats=BOTH
    ),
    "muon": Run(network, lambda p: ot.muon(rate, weight_decay=0.1), formats=BOTH),
    "normuon-linen": Run(boxed_network, lambda p: ot.normuon(rate), formats=("orbax",)),
    "adamuon-late": Run(network, lambda p: nested("late", ot.adamuon(rate))),
    # SOAP's bases are not unique at a low rank, so its steps differ from machine to machine.
    "soap-frozen": Run(network, lambda p: nested("frozen", ot.soap(rate)), continues=False),
    "optax-late": Run(
        network, lambda p: nested("guarded late", optax.adam(0.1)), formats=("pickle",)
    ),
    "manual": Run(network, lambda p: nested(MANUAL, ot.muon(rate)), formats=BOTH),
    "manual-linen": Run(boxed_network, lambda p: nested(MANUAL)),
    "manual-bfloat16": Run(half_network, lambda p: nested(MANUAL), formats=("pickle",)),
    "manual-placed": Run(network, lambda p: ot.for_nnx(ot.placed(nested(MANUAL), p))),
    "weighted": Run(network, lambda p: nested("weighted guarded frozen"), extra={"weight": 3.0}),
    "stochastic-bfloat16": Run(half_network, lambda p: nested("guarded stochastic frozen")),
    "twice": Run(network, lambda p: nested("accumulate accumulate late frozen")),
    "compensated-outside": Run(network, lambda p: nested("compensated accumulate guarded")),
    "plain-bfloat16": Run(half_network, lambda p: ot.adamw(rate), continues=False),
}
# Orders that took wrong steps. Their states hold counts of calls, or sums that are unscaled.
RUNS |= {
    order.replace(" ", "-"): Run(network, lambda p, order=order: nested(order), continues=False)
    for order in (
        "guarded accumulate",
        "averaged monitored guarded accumulate",
        "frozen stochastic averaged monitored guarded accumulate",
        "late monitored averaged compensated",
    )
}
REFUSED = {
    "names-mlp": _refused(mlp, lambda p: ot.muon(rate), lambda p: by_names(ot.muon, p)),
    "names-depthwise": _refused(depthwise, lambda p: ot.muon(rate), lambda p: by_names(ot.muon, p)),
    "names-users": _refused(users, lambda p: ot.adamuon(rate), lambda p: by_names(ot.adamuon, p)),
    "names-pytorch": _refused(
        from_pytorch, lambda p: ot.normuon(rate), lambda p: by_names(ot.normuon, p)
    ),
    "names-overrides": _refused(
        users,
        lambda p: ot.muon(rate, matrices={"conv/*": None}),
        lambda p: by_names(ot.muon, p, overrides={"conv/*": None}),
    ),
    "langevin-seed": _refused(
        mlp, lambda p: ot.langevin(rate, 0.01), lambda p: ot.langevin(rate, 0.01, seed=0)
    ),
    "langevin-bfloat16": _moved(
        half_network,
        lambda p: ot.langevin(rate, 0.01, seed=0),
        lambda p: ot.compensated(ot.langevin(rate, 0.01, seed=0)),
    ),
    "fallback-without-rate": _moved(
        network,
        lambda p: ot.muon(rate, fallback=ot.scale_by_adam()),
        lambda p: ot.muon(rate, fallback=ot.adam(rate)),
    ),
    "optimizer-as-block": _moved(
        mlp,
        lambda p: ot.make_optimizer(rate, optax.chain(optax.clip(1.0), ot.adam(1.0))),
        lambda p: ot.make_optimizer(rate, optax.clip(1.0), ot.scale_by_adam()),
    ),
    "unused-weight": _moved(
        mlp,
        lambda p: nested("accumulate"),
        lambda p: nested("weighted"),
        extra={"weight": 3.0},
        discard=("gradient_sum",),
    ),
    "mask-of-a-name": _refused(
        mlp,
        lambda p: ot.adamw(rate, mask=lambda name: "bias" not in name),
        lambda p: ot.adamw(rate, mask=ot.matching("*", exclude="*bias")),
        continues=False,
    ),
    "frozen-of-a-name": _moved(
        network,
        lambda p: ot.grouped(ot.adamw(rate), frozen=lambda path: "embed" in path),
        lambda p: ot.grouped(ot.adamw(rate), frozen="embed/*"),
    ),
    "shadowed-rate": _refused(
        network,
        lambda p: ot.grouped(ot.adamw(rate), rates={"*": 0.1, "head/*": 1.0}),
        lambda p: ot.grouped(ot.adamw(rate), rates={"head/*": 1.0, "*": 0.1}),
        continues=False,
    ),
    "shadowed-start": _moved(
        network,
        lambda p: ot.grouped(ot.adamw(rate), starts={"*/*": 1, "head/*": 2}),
        lambda p: ot.grouped(ot.adamw(rate), starts={"*/*": 1}),
    ),
    "shadowed-override": _refused(
        network,
        lambda p: ot.muon(rate, matrices={"conv/*": None, "conv/k*": None}),
        lambda p: ot.muon(rate, matrices={"conv/*": None}),
    ),
    "stages": _refused(
        stages,
        lambda p: ot.grouped(ot.adamw(rate), rates=ot.layer_decay(p, 0.5, STAGES)),
        lambda p: ot.grouped(ot.adamw(rate), rates={"stage_0/*": 0.25, "stage_1/*": 0.5}),
        continues=False,
    ),
    "fractions-of-the-run": _refused(
        mlp,
        lambda p: ot.adamw(ot.warmup_stable_decay(0.1, 100, 0.1, 0.2)),
        lambda p: ot.adamw(ot.warmup_stable_decay(0.1, 100, 10, 20)),
        continues=False,
    ),
    "unused-setting": _refused(
        mlp,
        lambda p: _with_unused_setting(),
        lambda p: ot.make_optimizer(rate, ot.leafwise(lambda g: g)),
    ),
    "positional-maximize": _refused(
        mlp,
        lambda p: ot.pytorch.rmsprop(rate, 0.99, 1e-8, 0, 0, False, True),
        lambda p: ot.pytorch.rmsprop(rate, maximize=True),
    ),
    "float8": _refused(float8, lambda p: ot.adamw(rate), lambda p: ot.adamw(rate), continues=False),
    "starts-around-guard": _moved(
        network,
        lambda p: ot.grouped(ot.guarded(ot.adamw(rate)), **LATE),
        lambda p: ot.guarded(ot.grouped(ot.adamw(rate), **LATE)),
    ),
    "starts-around-accumulate": _moved(
        network,
        lambda p: ot.grouped(nested("accumulate"), **LATE),
        lambda p: nested("accumulate", ot.grouped(ot.adamw(rate), **LATE)),
        discard=("gradient_sum",),
    ),
    "starts-around-apply_if_finite": _moved(
        network,
        lambda p: ot.grouped(optax.apply_if_finite(ot.adamw(rate), 5), **LATE),
        lambda p: ot.guarded(ot.grouped(ot.adamw(rate), **LATE)),
    ),
    "starts-behind-a-chain": _moved(
        network,
        lambda p: ot.guarded(optax.chain(optax.clip(9.0), ot.grouped(ot.adamw(rate), **LATE))),
        lambda p: ot.guarded(ot.grouped(optax.chain(optax.clip(9.0), ot.adamw(rate)), **LATE)),
    ),
    "guard-behind-a-chain": _moved(
        network,
        lambda p: nested("averaged", optax.chain(nested("guarded"))),
        lambda p: nested("guarded averaged"),
    ),
    "around-multisteps": _moved(
        network,
        lambda p: nested("averaged", optax.MultiSteps(ot.adamw(rate), 2)),
        lambda p: nested("averaged accumulate"),
        discard=("acc_grads",),
    ),
    "factor-after-rounding": _moved(
        half_network,
        lambda p: ot.grouped(optax.chain(optax.clip(9.0), nested("compensated")), rates={"*": 0.5}),
        lambda p: ot.compensated(
            ot.grouped(optax.chain(optax.clip(9.0), ot.adamw(rate)), rates={"*": 0.5})
        ),
    ),
}
RUNS |= REFUSED


def gradient(params, call):
    return jax.tree.map(lambda x: wave(call, *x.shape).astype(x.dtype), params)


def train(tx, params, state, calls, extra):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    for call in calls:
        params, state = step(params, state, gradient(params, call))
    return params, state


def save_with_orbax(name, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / f"{name}.orbax", state)
    # Orbax only looks for this file, and writes the folder's absolute path into it.
    (FOLDER / f"{name}.orbax" / "commit_success.txt").write_text("")


def record(name, run):
    params = run.params()
    tx = run.call(params)
    params, state = train(tx, params, tx.init(params), range(CALLS), run.extra)
    later, _ = train(tx, params, state, range(CALLS, 2 * CALLS), run.extra)
    saved = {"params": params, "state": state, "later": later}
    (FOLDER / f"{name}.msgpack").write_bytes(serialization.to_bytes(saved))
    if "pickle" in run.formats:
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(jax.device_get(state)))
    if "orbax" in run.formats:
        save_with_orbax(name, state)


class Module(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(5, 4, rngs=rngs)
        self.conv = nnx.Conv(2, 4, (3, 3), rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)
        nnx.update(self, gradient(nnx.state(self), 0))


NNX_RUNS = {"nnx": MANUAL, "nnx-for_nnx": f"for_nnx {MANUAL}"}


def nnx_run(name):
    model = Module()
    return model, nnx.Optimizer(model, nested(NNX_RUNS[name], ot.muon(rate)), wrt=nnx.Param)


def train_nnx(model, optimizer, calls):
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    for call in calls:
        step(model, optimizer, gradient(nnx.state(model), call))
    return jax.tree.leaves(nnx.state(model))


def record_nnx(name):
    run = nnx_run(name)
    train_nnx(*run, range(CALLS))
    save_with_orbax(name, nnx.state(run))
    saved = {"leaves": jax.tree.leaves(nnx.state(run))}
    saved["later"] = train_nnx(*run, range(CALLS, 2 * CALLS))
    (FOLDER / f"{name}.msgpack").write_bytes(serialization.to_bytes(saved))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in [*RUNS, *NNX_RUNS]:
        if (FOLDER / f"{name}.msgpack").exists():
            continue
        if name in RUNS:
            record(name, RUNS[name])
        else:
            record_nnx(name)
