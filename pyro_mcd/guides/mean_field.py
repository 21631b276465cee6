"""The mean-field Gaussian guide."""

from collections.abc import Callable
from typing import Any

from pyro_mcd._utils.checks import check_positive
from pyro_mcd.guides.base import DEFAULT_SCALE, LATENT_SCALE, RowGuide
from pyro_mcd.guides.factor import Factor
from pyro_mcd.guides.sites import Initialiser, Site


class AutoMeanField(RowGuide):
    """An independent Gaussian for every weight: the row mixture with p = 0 and σ learned.

    Unlike Pyro's `AutoNormal`, it has an analytic KL and starts where `AutoDropout` starts.

    Args:
        model: a Pyro model, hand-written or a `PyroModule`.
        init_scale: the starting value of every σ. By default it is 0.001 for a network's weights
            and biases, and 0.1 for other latent variables.
        create_plates, init_loc_fn: as for Pyro's autoguides.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_scale: float | None = None,
        create_plates: Callable[..., Any] | None = None,
        init_loc_fn: Initialiser | None = None,
    ) -> None:
        super().__init__(model, create_plates, init_loc_fn)
        self._scale = init_scale if init_scale is None else check_positive("init_scale", init_scale)
        self._setup_if_declared()

    def make_factors(self, sites: list[Site]) -> list[Factor]:
        return [Factor(site, self._scale or _start(site), learn_scale=True) for site in sites]


def _start(site: Site) -> float:
    return LATENT_SCALE if site.role == "latent" else DEFAULT_SCALE
