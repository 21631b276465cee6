"""The mean-field Gaussian guide."""

from collections.abc import Callable
from typing import Any

from pyro_mcd._utils.checks import check_positive
from pyro_mcd.guides.base import DEFAULT_SCALE, RowGuide
from pyro_mcd.guides.factor import Factor
from pyro_mcd.guides.sites import Site


class AutoMeanField(RowGuide):
    """An independent Gaussian for every weight: the row mixture with p = 0 and σ learned.

    Unlike Pyro's `AutoNormal`, it has an analytic KL and starts where `AutoDropout` starts.

    Args:
        model: a Pyro model, hand-written or a `PyroModule`.
        init_scale: the starting value of every σ.
        create_plates: as for Pyro's autoguides, for latent sites in subsampled plates.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_scale: float = DEFAULT_SCALE,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, create_plates)
        self._scale = check_positive("init_scale", init_scale)
        self._setup_if_declared()

    def make_factors(self, sites: list[Site]) -> list[Factor]:
        return [Factor(site, self._scale, learn_scale=True) for site in sites]
