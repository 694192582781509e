"""Who runs in the race of time_to_loss.py, and which of their settings are searched."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import optax

import optim_transforms as ot
from benchmarks.search import Axes
from optim_transforms.demo.contenders import CONTENDERS
from optim_transforms.demo.training import Contender

RATES = [float(f"{1e-3 * 2 ** (half / 2):.3g}") for half in range(-10, 25)]
MOMENTA = [0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.965, 0.975]
_MOMENTUM_NAMES = ("momentum", "b1", "beta")


class Entrant(NamedTuple):
    """A contender at its first guess, and the axes along which to search."""

    start: Contender
    axes: Axes


def by_rate_and_momentum(start: Contender) -> Entrant:
    """An entrant with those two axes, or with the rate alone if it has no momentum."""
    momenta = {name: MOMENTA for name in _MOMENTUM_NAMES if name in start.settings}
    return Entrant(start, momenta | {"rate": RATES})


def _guess(name: str, rate: float, **fixed: Any) -> Contender:
    """The demo's optimizer with its tuning undone. RMSProp and Adafactor have no momentum."""
    contender, momentum = CONTENDERS[name], 0.0 if name in ("rmsprop", "adafactor") else 0.9
    momenta = {key: momentum for key in _MOMENTUM_NAMES if key in contender.settings}
    return contender._replace(recipe=partial(contender.recipe, **fixed)).at(rate=rate, **momenta)


# Optax's Muon gets the scaling, the decay and the fallback that ours has.
_optax_muon = partial(optax.contrib.muon, consistent_rms=0.2, weight_decay=0.1, adam_b2=0.95)

# Each first rate is the best power of 2 at the optimizer's default momentum.
_FIRST_GUESSES = {
    "adamw": _guess("adamw", 0.004),
    "muon": _guess("muon", 0.016),
    "optax.contrib.muon": Contender("Optax's Muon", _optax_muon, {"rate": 0.016, "beta": 0.9}),
    "optax.contrib.muon, 3 iterations": Contender(
        "Optax's Muon", partial(_optax_muon, ns_steps=3), {"rate": 0.016, "beta": 0.9}
    ),
    "zolotarev": _guess("zolotarev", 0.016),
    "zolotarev(1)": _guess("muon", 0.016, coefficients=ot.zolotarev(1)),
    "normuon": _guess("normuon", 0.008),
    "adamuon": _guess("adamuon", 0.008),
    "adamuon, no sign": _guess("adamuon", 0.008, sign=False),
    "soap": _guess("soap", 0.008),
    "schedule_free": _guess("schedule_free", 0.008),
    "nadam": _guess("nadam", 0.004),
    "adafactor": _guess("adafactor", 0.064),
    "rmsprop": _guess("rmsprop", 0.004),
    "lamb": _guess("lamb", 0.016),
    "lion": _guess("lion", 0.001),
    "sgd": _guess("sgd", 0.256),
    "sign_sgd": _guess("sign_sgd", 0.004),
    "adagrad": _guess("adagrad", 0.032),
}
FIELD = {name: by_rate_and_momentum(start) for name, start in _FIRST_GUESSES.items()}
# Lion's momentum has two decays.
FIELD["lion"] = Entrant(FIELD["lion"].start.at(b2=0.9), FIELD["lion"].axes | {"b2": MOMENTA})


def _averaged(tx: Any, average: Any) -> Any:
    return tx if average is None else ot.averaged(tx, average)


def _any_muon(
    schedule: Any,
    variant: str,
    lower: str,
    fallback_rate: Any,
    fallback_b1: Any,
    fallback_b2: Any,
    average: Any,
    **settings: Any,
) -> Any:
    recipes = {"muon": ot.muon, "normuon": ot.normuon, "adamuon": partial(ot.adamuon, sign=False)}
    fallback = ot.adam(lambda step: fallback_rate * schedule(step), fallback_b1, fallback_b2)
    one_pole = ot.zolotarev(1, float(lower))
    tx = recipes[variant](schedule, coefficients=one_pole, fallback=fallback, **settings)
    return _averaged(tx, average)


def _any_adamw(
    schedule: Any,
    b1: Any,
    b2: Any,
    nesterov: bool,
    weight_decay: Any,
    cautious: bool,
    fallback_rate: Any,
    fallback_b1: Any,
    fallback_b2: Any,
    average: Any,
) -> Any:
    """AdamW with settings of their own for the leaves that Muon gives to its fallback."""
    matrices = optax.chain(
        ot.scale_by_adam(b1, b2, nesterov=nesterov),
        ot.add_decayed_weights(weight_decay, cautious=cautious),
    )
    others = optax.chain(ot.scale_by_adam(fallback_b1, fallback_b2), optax.scale(fallback_rate))
    return _averaged(ot.make_optimizer(schedule, ot.route(lambda _: matrices, others)), average)


def _any_optax_muon(
    schedule: Any,
    fallback_rate: Any,
    fallback_b1: Any,
    fallback_b2: Any,
    average: Any,
    **settings: Any,
) -> Any:
    fallback = {"adam_b1": fallback_b1, "adam_b2": fallback_b2}
    fallback["adam_learning_rate"] = lambda step: fallback_rate * schedule(step)
    return _averaged(_optax_muon(schedule, **fallback, **settings), average)


class Refinement(NamedTuple):
    """A wider search that goes on from the best settings of an entrant in `FIELD`."""

    parent: str
    recipe: Callable[..., Any]
    steps: int
    options: dict[str, tuple[Any, list[Any]]]  # the first value, and the axis

    def entrant(self, tuned: Contender) -> Entrant:
        first = {name: value for name, (value, _) in self.options.items()}
        axes = {name: axis for name, (_, axis) in self.options.items()}
        start = tuned._replace(recipe=self.recipe).at(**first)
        return Entrant(start, axes | by_rate_and_momentum(tuned).axes)


_B2 = (0.95, [0.8, 0.85, 0.9, 0.93, 0.95, 0.975, 0.99, 0.995, 0.999])
_SHARED = {
    "fallback_rate": (1.0, [2 ** (half / 2) for half in range(-8, 11)]),
    "fallback_b1": (0.8, MOMENTA),
    "fallback_b2": _B2,
    "weight_decay": (0.1, [0.0, 0.025, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8, 1.6]),
    "average": (None, [None, 0.9]),
}
_OFF, _ON = (False, [False, True]), (True, [False, True])
# Each is searched near the length at which it races. Our Muon keeps one pole, the cheapest form, so
# that a lower loss means fewer seconds.
REFINEMENTS = {
    "adamw, refined": Refinement(
        "adamw", _any_adamw, 400, _SHARED | {"b2": _B2, "nesterov": _OFF, "cautious": _OFF}
    ),
    "optax.contrib.muon, refined": Refinement(
        "optax.contrib.muon", _any_optax_muon, 200, _SHARED | {"nesterov": _ON}
    ),
    "muon, refined": Refinement(
        "zolotarev(1)",
        _any_muon,
        200,
        _SHARED
        | {
            "variant": ("muon", ["muon", "normuon", "adamuon"]),
            "lower": ("1e-3", ["1e-2", "1e-3", "1e-4"]),
            "nesterov": _ON,
            "cautious": _OFF,
        },
    ),
}
