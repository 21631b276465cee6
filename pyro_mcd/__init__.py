"""MC dropout as an explicit Pyro guide: train it by SVI, compare it, and check it in ArviZ."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, so that the command line's help does not wait for torch.
_HOMES = {
    "family.row_mixture": ["RowMixture"],
    "family.proposition": ["mixture_entropy", "mixture_kl", "mixture_kl_as_printed"],
    "family.weight_decay": ["WeightDecay"],
    "guides.auto": ["AutoDropout", "AutoMeanField"],
    "guides.learned": ["AutoConcreteDropout", "AutoMixture"],
    "models.bnn": ["BNN"],
    "models.likelihoods": ["Gaussian", "Likelihood", "StudentT"],
    "predictive.prediction": ["Prediction"],
    "posterior.fit": ["fit"],
    "posterior.posterior": ["Posterior"],
    "diagnostics.compare": ["compare"],
    "diagnostics.comparison": ["Comparison"],
    "diagnostics.loo": ["loo"],
    "diagnostics.plots": [
        "plot_bands",
        "plot_calibration",
        "plot_comparison",
        "plot_pit",
        "plot_ppc",
        "plot_training",
    ],
    "notices": ["DivergenceError", "Notice"],
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
