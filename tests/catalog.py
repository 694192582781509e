"""One row for every optimizer, block and wrapper. The contract tests run over these tables."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest

import optim_transforms as ot
from tests import user_optimizers as users
from tests.helpers import normal, rows_of

EXPORTS = {name: getattr(ot, name) for name in ot.__all__ if name != "pytorch"}
EXPORTS |= {f"pytorch.{name}": getattr(ot.pytorch, name) for name in ot.pytorch.__all__}


def _floating_leaves(params):
    return [x for x in jax.tree.leaves(params) if jnp.issubdtype(x.dtype, jnp.inexact)]


def model(params, batch):
    """Two outputs that depend on every floating leaf, for any tree."""
    with jax.numpy_dtype_promotion("standard"):
        leaves = _floating_leaves(params)
        curved = sum(jnp.sum(jnp.sin(jnp.real(x))) for x in leaves)
        linear = 0.1 * sum(jnp.sum(jnp.real(x)) for x in leaves)
        return jnp.stack([curved, linear])


def loss(params, batch):
    with jax.numpy_dtype_promotion("standard"):
        leaves = _floating_leaves(params)
        return sum(jnp.sum(jnp.real(x * jnp.conj(x)) + jnp.cos(jnp.real(x))) for x in leaves)


class Row(NamedTuple):
    """A constructor, its real-valued settings, and its other arguments."""

    function: Any
    settings: dict
    fixed: dict = {}  # noqa: RUF012
    traits: str = ""

    def build(self, **changes):
        return self.function(**self.settings | self.fixed | changes)

    def at_rate(self, rate, **changes):
        name_of_rate = next(iter(self.settings))
        return self.build(**{name_of_rate: rate} | changes)

    @property
    def narrowest(self):
        """The narrowest dtype of parameters that it takes. Rounding would heat a sampler."""
        return jnp.float32 if "noisy" in self.traits else jnp.bfloat16

    def takes(self, argument):
        return argument in inspect.signature(self.function).parameters


def _pair(function):
    """Makes each of `betas` a setting of its own."""

    @functools.wraps(function)
    def build(beta1=0.9, beta2=0.999, **others):
        return function(betas=(beta1, beta2), **others)

    return build


RATE, LR = {"learning_rate": 0.1}, {"lr": 0.1}
ADAM = RATE | {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "eps_root": 1e-4}
MUON = RATE | {"momentum": 0.9, "weight_decay": 0.1}
BETAS = LR | {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.1}
RMSPROP = RATE | {"decay": 0.9, "eps": 1e-3, "initial_scale": 0.1}
HALF = {"mu_dtype": jnp.bfloat16, "nu_dtype": jnp.bfloat16}

# The traits, by which a contract picks its rows:
#   adaptive    Its steps have a size of their own.
#   bufferless  It keeps no array for a parameter.
#   curvature   It differentiates a model or a loss itself.
#   follows     A buffer follows the parameters, and so moves without a gradient.
#   global      It mixes a leaf's entries.
#   matrices    It allows no other leaf.
#   noisy       It adds noise to each step.
#   relative    Its steps are in proportion to the parameters, and need them.
#   rough       It is not differentiable.
#   users       It is not in the package, and its rule's settings have no range.
#   zeros       It takes a None gradient for zeros.
OPTIMIZERS = {
    "sgd": Row(ot.sgd, RATE, {}, "bufferless"),
    "sgd-momentum": Row(ot.sgd, RATE | {"momentum": 0.9}),
    "sgd-nesterov": Row(ot.sgd, RATE | {"momentum": 0.9}, {"nesterov": True}),
    "sign_sgd": Row(ot.sign_sgd, RATE, {}, "adaptive rough bufferless"),
    "heavy_ball": Row(ot.heavy_ball, RATE | {"momentum": 0.9}),
    "nesterov": Row(ot.nesterov, RATE | {"momentum": 0.9}),
    "leapfrog": Row(ot.leapfrog, {"step_size": 0.1, "friction": 0.5}),
    "langevin": Row(ot.langevin, RATE | {"temperature": 0.01}, {"seed": 0}, "noisy bufferless"),
    "adagrad": Row(
        ot.adagrad, RATE | {"initial_accumulator_value": 0.1, "eps": 1e-3}, {}, "adaptive"
    ),
    "rmsprop": Row(ot.rmsprop, RMSPROP, {}, "adaptive"),
    "rmsprop-all": Row(
        ot.rmsprop,
        RMSPROP | {"momentum": 0.5},
        {"centered": True, "nesterov": True, "bias_correction": True},
    ),
    "adam": Row(ot.adam, ADAM, {}, "adaptive"),
    "adamw": Row(ot.adamw, ADAM | {"weight_decay": 0.1}, {}, "adaptive"),
    "adamw-bfloat16": Row(ot.adamw, ADAM | {"weight_decay": 0.1}, HALF, "adaptive rough"),
    "nadam": Row(ot.nadam, ADAM, {}, "adaptive"),
    "lion": Row(ot.lion, RATE | {"b1": 0.8, "b2": 0.9, "weight_decay": 0.1}, {}, "adaptive rough"),
    "lamb": Row(ot.lamb, ADAM | {"weight_decay": 0.1}, {}, "adaptive global relative"),
    "adafactor": Row(
        ot.adafactor,
        RATE
        | {"decay_rate": 0.8, "decay_offset": 0.5, "clipping_threshold": 0.9, "eps": 1e-3}
        | {"momentum": 0.5, "weight_decay_rate": 0.01},
        {"min_dim_size_to_factor": 2, "dtype_momentum": None},
        "adaptive global",
    ),
    "schedule_free_adamw": Row(
        ot.schedule_free_adamw,
        RATE | {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "weight_decay": 0.1, "weight_lr_power": 2.0},
        {},
        "adaptive",
    ),
    "soap": Row(
        ot.soap,
        RATE | {"b1": 0.8, "b2": 0.9, "eps": 0.1, "weight_decay": 0.1},
        {"every": 2},
        "global rough",
    ),
    "muon": Row(ot.muon, MUON, {}, "adaptive global"),
    "muon-zolotarev": Row(
        ot.muon, MUON, {"coefficients": ot.zolotarev(), "cautious": True}, "adaptive global"
    ),
    "muon-hold_idle": Row(ot.muon, MUON, {"hold_idle": True}, "adaptive global"),
    "adamuon": Row(ot.adamuon, MUON | {"eps": 1e-3}, {}, "adaptive global"),
    "normuon": Row(ot.normuon, MUON | {"b2": 0.9, "eps": 1e-3}, {}, "adaptive global"),
    "natural_gradient": Row(
        ot.natural_gradient,
        RATE | {"damping": 0.5, "momentum": 0.5, "max_kl": 0.01},
        {"model": model, "likelihood": "gaussian"},
        "global curvature",
    ),
    "newton": Row(
        ot.newton,
        RATE | {"damping": 0.1},
        {"loss": loss, "solver": "cg"},
        "global curvature bufferless",
    ),
    "gauss_newton": Row(
        ot.gauss_newton,
        RATE | {"damping": 0.5},
        {"residuals": model, "corrections": 1},
        "global curvature rough bufferless",
    ),
    "natural_gradient-adaptive": Row(
        ot.natural_gradient,
        RATE | {"damping": 0.5},
        {"model": model, "likelihood": "gaussian", "adaptive": True, "loss": loss},
        "global curvature rough bufferless",
    ),
    "pytorch.sgd": Row(
        ot.pytorch.sgd, LR | {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}
    ),
    "pytorch.adagrad": Row(
        ot.pytorch.adagrad,
        LR | {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.1, "eps": 1e-3},
        {},
        "adaptive",
    ),
    "pytorch.rmsprop": Row(
        ot.pytorch.rmsprop,
        LR | {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.5},
        {"centered": True},
        "adaptive",
    ),
    "pytorch.adam": Row(_pair(ot.pytorch.adam), BETAS, {"amsgrad": True}, "adaptive"),
    "pytorch.adamw": Row(_pair(ot.pytorch.adamw), BETAS, {"maximize": True}, "adaptive"),
    "pytorch.nadam": Row(_pair(ot.pytorch.nadam), BETAS | {"momentum_decay": 0.1}, {}, "adaptive"),
    "pytorch.muon": Row(
        ot.pytorch.muon,
        LR | {"weight_decay": 0.1, "momentum": 0.9, "eps": 1e-7},
        {},
        "adaptive global matrices",
    ),
    "leafwise-adadelta": Row(users.adadelta, RATE | {"rho": 0.9, "eps": 0.1}, {}, "users adaptive"),
    "leafwise-adabelief": Row(users.adabelief, ADAM, {}, "users adaptive"),
    "leafwise-cautious": Row(
        users.cautious_adamw,
        RATE | {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "weight_decay": 0.1},
        {},
        "users adaptive global",
    ),
    "leafwise-ademamix": Row(
        users.ademamix,
        RATE | {"b1": 0.8, "b2": 0.9, "b3": 0.95, "alpha": 2.0, "eps": 1e-3},
        {},
        "users adaptive",
    ),
    "matrixwise-shampoo": Row(
        users.one_sided_shampoo, RATE | {"b2": 0.9, "eps": 0.1}, {}, "users global rough"
    ),
    "route-rows": Row(
        users.row_muon, RATE | {"momentum": 0.9, "shrink": 0.01}, {}, "users adaptive global"
    ),
}

BLOCKS = {
    "momentum": Row(ot.momentum, {"decay": 0.9, "dampening": 0.1}),
    "first_moment": Row(ot.first_moment, {"decay": 0.9}),
    "second_moment": Row(ot.second_moment, {"decay": 0.9, "initial": 0.1}),
    "sum_of_squares": Row(ot.sum_of_squares, {"initial": 0.1}),
    "running_max": Row(ot.running_max, {}),
    "bias_correction": Row(ot.bias_correction, {"decay": 0.9}),
    "parallel": Row(lambda: ot.parallel(jnp.add, optax.identity(), ot.first_moment(0.9)), {}),
    "divide_by_root": Row(
        ot.divide_by_root,
        {"eps": 1e-3, "eps_root": 1e-3},
        {"numerator": optax.identity(), "denominator": ot.second_moment(0.9)},
    ),
    "scale_by_rms": Row(ot.scale_by_rms, {"decay": 0.9, "eps": 1e-3, "initial_scale": 0.1}),
    "scale_by_rss": Row(ot.scale_by_rss, {"initial_accumulator_value": 0.1, "eps": 1e-3}),
    "scale_by_adam": Row(ot.scale_by_adam, {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "eps_root": 1e-3}),
    "add_decayed_weights": Row(ot.add_decayed_weights, {"weight_decay": 0.1}),
    "decoupled_weight_decay": Row(ot.decoupled_weight_decay, {"rate": 0.1}),
    "orthogonalize": Row(ot.orthogonalize, {}),
    "scale_by_inverse_fisher": Row(
        ot.scale_by_inverse_fisher,
        {"damping": 0.5},
        {"model": model, "likelihood": "gaussian", "solver": "sample_space"},
        "curvature",
    ),
    "scale_by_inverse_hessian": Row(
        ot.scale_by_inverse_hessian, {"damping": 0.1}, {"loss": loss}, "curvature"
    ),
}


def _weighted(**settings):
    tx = ot.accumulate(ot.adamw(**settings), 2, weighted=True)
    return tx._replace(update=functools.partial(tx.update, weight=3))


def _placed(**settings):
    """`placed` for whichever tree a contract test brings."""
    tx = ot.adamw(**settings)
    wrapper = None

    def shape_of(x):
        if not isinstance(x, jax.Array):
            return x
        sharding = None if isinstance(x, jax.core.Tracer) else x.sharding
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    def place_for(tree):
        nonlocal wrapper
        wrapper = ot.placed(tx, jax.tree.map(shape_of, tree))

    def init(params):
        place_for(params)
        return wrapper.init(params)

    def update(updates, state, params=None, **extra):
        if wrapper is None:
            place_for(updates if params is None else params)
        return wrapper.update(updates, state, params, **extra)

    return tx._replace(init=init, update=update)


WRAPPERS = {
    "accumulate": Row(lambda **s: ot.accumulate(ot.adamw(**s), 2), RATE),
    "compensated": Row(lambda **s: ot.compensated(ot.adamw(**s)), RATE),
    "stochastically_rounded": Row(lambda **s: ot.stochastically_rounded(ot.adamw(**s)), RATE),
    "accumulate-weighted": Row(_weighted, RATE, traits="zeros"),
    "averaged": Row(
        lambda decay, **s: ot.averaged(ot.adamw(**s), decay, dtype=jnp.bfloat16),
        RATE | {"decay": 0.9},
        traits="follows",
    ),
    "monitored": Row(lambda **s: ot.monitored(ot.adamw(**s)), RATE, traits="global"),
    "grouped": Row(
        lambda factor, max_norm, **s: ot.grouped(
            ot.adamw(**s), rates={"*": factor}, max_norm=max_norm
        ),
        RATE | {"factor": 0.5, "max_norm": 2.0},
        traits="global",
    ),
    "guarded": Row(lambda **s: ot.guarded(ot.adamw(**s)), RATE, traits="global"),
    "guarded-all": Row(
        lambda max_norm, spikes, **s: ot.guarded(
            ot.adamw(**s), max_norm=max_norm, spikes=spikes, window=4, loss_scale=2
        ),
        RATE | {"max_norm": 2.0, "spikes": 1e3},
        traits="global",
    ),
    "monitored-per_leaf": Row(
        lambda **s: ot.monitored(ot.adamw(**s), per_leaf=True), RATE, traits="global"
    ),
    "placed": Row(_placed, RATE),
    "for_nnx": Row(lambda **s: ot.for_nnx(ot.adamw(**s)), RATE),
    "grouped-late": Row(lambda **s: ot.grouped(ot.adamw(**s), starts={"*": 1}), RATE),
}


# One row for each path through the engine. The others meet most contracts only under `--full`.
REPRESENTATIVES = {
    "nesterov",  # a shared scalar, with the learning rate inside the block
    "langevin",  # a random key, and no buffer
    "adamw",  # branches, and a mask
    "adafactor",  # buffers of their own shapes, and blocks after the learning rate
    "soap",  # a rule for one matrix
    "muon",  # routing, and stacks
    "newton",  # the whole model at once
    "pytorch.adam",  # complex numbers as pairs
    "leafwise-adadelta",  # a user's rule
    "first_moment",  # a block alone
    *("accumulate", "compensated", "grouped-late"),  # the ways in which a wrapper cuts the tree
}
# For the contracts that compile a program or two for each row.
FEW = {"nesterov", "adamw", "muon"}
EVERY = {*OPTIMIZERS, *BLOCKS, *WRAPPERS}


def each(*tables, having="", lacking="", taking=None, quick=REPRESENTATIVES):
    """Parametrizes a test's `row` over the tables, or over the optimizers.

    Without `--full`, only the rows in `quick` run.
    """

    def is_wanted(row):
        traits = set(row.traits.split())
        if not traits.issuperset(having.split()):
            return False
        if not traits.isdisjoint(lacking.split()):
            return False
        return taking is None or row.takes(taking)

    rows = {}
    for table in tables or [OPTIMIZERS]:
        rows |= {name: row for name, row in table.items() if is_wanted(row)}
    assert rows.keys() & quick
    return pytest.mark.parametrize("row", rows_of(rows, *quick))


def tree_for(row, seed=0, dtype=jnp.float32):
    """A small tree of a matrix and, where the row allows one, a vector."""
    other = (3, 4) if "matrices" in row.traits else (4,)
    return {"w": normal([seed, 0], 3, 4, dtype=dtype), "v": normal([seed, 1], *other, dtype=dtype)}
