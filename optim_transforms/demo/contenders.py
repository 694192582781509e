"""The optimizers on offer. Each rate is the best of the sweep in benchmarks/time_to_loss.py."""

from functools import partial
from typing import NamedTuple

import optim_transforms as ot
from optim_transforms.demo.training import Recipe


class Contender(NamedTuple):
    """An optimizer's display name, its constructor from a schedule, and its peak rate."""

    title: str
    recipe: Recipe
    rate: float


CONTENDERS = {
    "sgd": Contender("Nesterov SGD", partial(ot.sgd, momentum=0.9, nesterov=True), 0.256),
    "sign_sgd": Contender("Sign descent", ot.sign_sgd, 0.004),
    "adagrad": Contender("AdaGrad", partial(ot.adagrad, initial_accumulator_value=0.0), 0.032),
    "rmsprop": Contender("RMSProp", ot.rmsprop, 0.004),
    "adamw": Contender("AdamW", partial(ot.adamw, b2=0.95, weight_decay=0.1), 0.004),
    "nadam": Contender("NAdam", partial(ot.nadam, b2=0.95), 0.004),
    "muon": Contender("Muon", partial(ot.muon, weight_decay=0.1), 0.016),
    "zolotarev": Contender(
        "Muon, Zolotarev", partial(ot.muon, weight_decay=0.1, coefficients=ot.zolotarev()), 0.016
    ),
    "adamuon": Contender("AdaMuon", partial(ot.adamuon, weight_decay=0.1), 0.008),
    "normuon": Contender("NorMuon", partial(ot.normuon, weight_decay=0.1), 0.008),
}
DEFAULT = ("sgd", "adamw", "muon", "adamuon")
