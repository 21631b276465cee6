"""The values of settings that the user leaves unset."""

from dataclasses import replace
from typing import Any

from pyro_mcd.tuning.problem import Problem
from pyro_mcd.tuning.settings import Settings

LIKELIHOOD_OF_KIND = {
    "real": "gaussian",
    "count": "poisson",
    "class": "categorical",
    "binary": "bernoulli",
}


def with_defaults(given: Settings, problem: Problem) -> Settings:
    defaults: dict[str, Any] = {
        "likelihood": LIKELIHOOD_OF_KIND[problem.kind],
        "lengthscale": 1.0,
        "ensemble": 1,
        "steps": 4000,
        "batch_size": 128,
        "learning_rate": 0.01,
        "kl_warmup": 0.0,
    }
    if given.net is None:
        defaults["hidden"] = (50,)
    if given.has_rates:
        defaults["drop_rate"] = 0.05
    return replace(given, **{k: v for k, v in defaults.items() if getattr(given, k) is None})
