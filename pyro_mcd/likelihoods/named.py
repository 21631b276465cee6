"""The likelihoods that have a name. It imports no torch, so that the command's help is quick."""

import pkgutil
from typing import Any

# Each class, as "module:name" in this package.
LIKELIHOODS = {
    "gaussian": "gaussian:Gaussian",
    "heteroscedastic": "heteroscedastic:Heteroscedastic",
    "student-t": "student_t:StudentT",
    "heteroscedastic-t": "heteroscedastic:HeteroscedasticT",
    "log-normal": "log_normal:LogNormal",
    "heteroscedastic-log-normal": "log_normal:HeteroscedasticLogNormal",
    "mixture-density": "mixture_density:MixtureDensity",
    "categorical": "classes:Categorical",
    "bernoulli": "classes:Bernoulli",
    "poisson": "poisson:Poisson",
    "negative-binomial": "negative_binomial:NegativeBinomial",
}
LIKELIHOOD_OF_KIND = {
    "real": "gaussian",
    "count": "poisson",
    "class": "categorical",
    "binary": "bernoulli",
}
# No user asks for it by name, but a model file holds it if its search was interrupted.
_STAND_IN = {"any-noise": "any_noise:AnyNoise"}


def likelihood_class(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{(LIKELIHOODS | _STAND_IN)[name]}")


def likelihood_name(likelihood: Any) -> str | None:
    """None for the user's own code, which includes subclasses of ours."""
    names = LIKELIHOODS | _STAND_IN
    return next((name for name in names if type(likelihood) is likelihood_class(name)), None)
