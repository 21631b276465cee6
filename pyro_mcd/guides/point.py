"""The point estimate that the other guides are compared with."""

from collections.abc import Callable
from typing import Any

from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.row_family import RowFamily
from pyro_mcd.guides.sites import Site

POINT_SCALE = 1e-12


class AutoPoint(AutoFamily):
    """The MAP estimate: the row mixture with p = 0 and a σ that is lost in rounding."""

    is_point = True

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__(model, _point)


def _point(site: Site) -> RowFamily:
    # Against any other prior the KL is sampled, and a tiny σ would swamp its gradient.
    return RowFamily(site, POINT_SCALE * site.has_gaussian_prior)
