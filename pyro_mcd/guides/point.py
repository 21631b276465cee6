"""The point estimate that the other guides are compared with."""

from collections.abc import Callable
from typing import Any

from pyro_mcd.guides.base import RowGuide
from pyro_mcd.guides.factor import Factor
from pyro_mcd.guides.sites import Site

POINT_SCALE = 1e-12


class AutoPoint(RowGuide):
    """The MAP estimate: the row mixture with p = 0 and a σ that is lost in rounding."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__(model)
        self._setup_if_declared()

    def make_factors(self, sites: list[Site]) -> list[Factor]:
        # Against any other prior the KL is sampled, and a tiny σ would swamp its gradient.
        scales = (POINT_SCALE * site.has_gaussian_prior for site in sites)
        return [Factor(s, scale, learn_scale=False) for s, scale in zip(sites, scales, strict=True)]
