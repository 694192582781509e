"""The optimizers on offer. Each rate is the best of the sweep in benchmarks/time_to_loss.py."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp

import optim_transforms as ot
from optim_transforms.demo.training import Recipe


class Contender(NamedTuple):
    """An optimizer's display name, its constructor from a schedule, and its peak rate."""

    title: str
    recipe: Recipe
    rate: float
    is_schedule_free: bool = False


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
    "lion": Contender("Lion", partial(ot.lion, weight_decay=0.1), 0.001),
    "lamb": Contender("LAMB", partial(ot.lamb, b2=0.95, weight_decay=0.1), 0.016),
    "adafactor": Contender("Adafactor", partial(ot.adafactor, min_dim_size_to_factor=32), 0.064),
    "schedule_free": Contender(
        "Schedule-free",
        partial(ot.schedule_free_adamw, b2=0.95, weight_decay=0.1),
        0.008,
        True,
    ),
    "soap": Contender("SOAP", partial(ot.soap, b1=0.9, weight_decay=0.1), 0.008),
}
CONTENDERS |= {
    f"{name}8": CONTENDERS[name]._replace(
        title=f"{CONTENDERS[name].title}, int8",
        recipe=partial(CONTENDERS[name].recipe, **dict.fromkeys(buffers, jnp.int8)),
    )
    for name, buffers in (("adamw", ("mu_dtype", "nu_dtype")), ("muon", ("mu_dtype",)))
}
DEFAULT = ("sgd", "adamw", "muon", "adamuon")
