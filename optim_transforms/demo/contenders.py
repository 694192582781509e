"""The optimizers on offer, each tuned on the default text."""

from functools import partial

import jax.numpy as jnp

import optim_transforms as ot
from optim_transforms.demo.training import Contender, Recipe


def _tuned(title: str, recipe: Recipe, **settings: float) -> Contender:
    return Contender(title, recipe, settings)


_adamw = partial(ot.adamw, b2=0.95, weight_decay=0.1)
_muon = partial(ot.muon, weight_decay=0.1)
_zolotarev = partial(_muon, coefficients=ot.zolotarev())
_adafactor = partial(ot.adafactor, min_dim_size_to_factor=32)
_schedule_free = partial(ot.schedule_free_adamw, b2=0.95, weight_decay=0.1)

CONTENDERS = {
    "sgd": _tuned("Nesterov SGD", partial(ot.sgd, nesterov=True), rate=0.256, momentum=0.9),
    "sign_sgd": _tuned("Sign descent", ot.sign_sgd, rate=0.004),
    "adagrad": _tuned("AdaGrad", partial(ot.adagrad, initial_accumulator_value=0.0), rate=0.032),
    "rmsprop": _tuned("RMSProp", ot.rmsprop, rate=0.00283, momentum=0.2),
    "adamw": _tuned("AdamW", _adamw, rate=0.004, b1=0.6),
    "nadam": _tuned("NAdam", partial(ot.nadam, b2=0.95), rate=0.00566, b1=0.8),
    "muon": _tuned("Muon", _muon, rate=0.032, momentum=0.6),
    "recipe": _tuned("Muon, our recipe", ot.muon, rate=0.032, momentum=0.8, weight_decay=0.3),
    "zolotarev": _tuned("Muon, Zolotarev", _zolotarev, rate=0.064, momentum=0.8),
    "adamuon": _tuned("AdaMuon", partial(ot.adamuon, weight_decay=0.1), rate=0.0226, momentum=0.8),
    "normuon": _tuned("NorMuon", partial(ot.normuon, weight_decay=0.1), rate=0.032, momentum=0.8),
    "lion": _tuned("Lion", partial(ot.lion, weight_decay=0.1), rate=0.002, b1=0.8, b2=0.8),
    "lamb": _tuned("LAMB", partial(ot.lamb, b2=0.95, weight_decay=0.1), rate=0.0226, b1=0.8),
    "adafactor": _tuned("Adafactor", _adafactor, rate=0.0905, momentum=0.6),
    "schedule_free": Contender(
        "Schedule-free", _schedule_free, {"rate": 0.008, "b1": 0.9}, decays=False
    ),
    "soap": _tuned("SOAP", partial(ot.soap, weight_decay=0.1), rate=0.008, b1=0.5),
}
CONTENDERS |= {
    f"{name}8": CONTENDERS[name]._replace(
        title=f"{CONTENDERS[name].title}, int8",
        recipe=partial(CONTENDERS[name].recipe, **dict.fromkeys(buffers, jnp.int8)),
    )
    for name, buffers in (("adamw", ("mu_dtype", "nu_dtype")), ("muon", ("mu_dtype",)))
}
DEFAULT = ("sgd", "adamw", "recipe", "zolotarev")
