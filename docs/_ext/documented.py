"""What the reference shows. `tests/docs` holds the docstrings of all of it to their signatures."""

import inspect
import pkgutil

import pyro_mcd

# Classes that have no public name, but that a public method returns.
RETURNED = ("pyro_mcd.posterior.conformal.Conformal",)
NAMES = (*(f"pyro_mcd.{name}" for name in pyro_mcd.__all__), *RETURNED)
# Only the library calls their constructors.
NOT_CONSTRUCTED = (
    *(f"pyro_mcd.{name}" for name in ("Bayesian", "Posterior", "Prediction", "Comparison", "Site")),
    *RETURNED,
)

_GUIDE = "distributions", "drop_rates", "forward", "median", "quantiles", "setup", "summary"
# Most methods of these classes serve the library, so those that serve the user are listed.
_ONLY = {
    "AutoConcreteDropout": (*_GUIDE, "collapsed_rates", "rescale"),
    "AutoDropout": (*_GUIDE, "rescale"),
    "AutoFamily": _GUIDE,
    "AutoMeanField": _GUIDE,
    "AutoMixture": (*_GUIDE, "rescale"),
    "BNN": ("forward", "summary"),
    "Comparison": ("distances", "reference", "report", "scores", "to_arviz"),
    "Family": ("forward",),
    "Site": ("row_dim", "row_shape"),
    "RowMixture": ("entropy", "log_prob", "mean", "quantile", "rsample", "separation", "variance"),
}


def members(name: str) -> list[str]:
    """The methods and properties to show for a name. By default, all that its class defines."""
    cls = pkgutil.resolve_name(name)
    if not isinstance(cls, type) or issubclass(cls, pyro_mcd.Likelihood):
        return []
    if cls.__name__ in _ONLY:
        return sorted(_ONLY[cls.__name__])
    return [
        key
        for key, value in vars(cls).items()
        if (inspect.isfunction(value) or isinstance(value, property) or _is_documented_maker(value))
        and not key.startswith("_")
        and ":meta private:" not in (value.__doc__ or "")
    ]


def _is_documented_maker(value: object) -> bool:
    return isinstance(value, classmethod) and bool(value.__func__.__doc__)
