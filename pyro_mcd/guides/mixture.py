"""The guide that learns both its scales and its drop rates."""

from collections.abc import Callable, Mapping
from typing import Any

from pyro_mcd.guides.base import DEFAULT_SCALE
from pyro_mcd.guides.dropout import DEFAULT_RATE, AutoDropout
from pyro_mcd.guides.factor import Factor
from pyro_mcd.guides.roles import SiteRole
from pyro_mcd.guides.sites import Initialiser, Site


class AutoMixture(AutoDropout):
    """The whole family: σ learned per weight, a rate learned per site, and the exact KL.

    Mean-field (p → 0) and dropout (σ → 0) are its limits, and its ELBO is a true bound that can
    stand beside mean-field's.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        drop_rate: float | Mapping[str, float] = DEFAULT_RATE,
        *,
        init_scale: float = DEFAULT_SCALE,
        row_dims: Mapping[str, int | tuple[int, ...]] | None = None,
        roles: Mapping[str, SiteRole] | None = None,
        create_plates: Callable[..., Any] | None = None,
        init_loc_fn: Initialiser | None = None,
    ) -> None:
        super().__init__(
            model,
            drop_rate,
            scale=init_scale,
            row_dims=row_dims,
            roles=roles,
            create_plates=create_plates,
            init_loc_fn=init_loc_fn,
        )

    def dropped_factor(self, site: Site, rate: float) -> Factor:
        return Factor(
            site, self._scale, learn_scale=True, drop_rate=rate, learn_rate=rate > 0, kl="exact"
        )

    def bias_factor(self, site: Site) -> Factor:
        return Factor(site, self._scale, learn_scale=True)
