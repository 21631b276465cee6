"""Guides that learn their drop rates by the ELBO."""

from collections.abc import Callable, Mapping
from typing import Any

from pyro_mcd.guides.auto import DEFAULT_RATE, AutoDropout
from pyro_mcd.guides.base import DEFAULT_SCALE
from pyro_mcd.guides.factor import Factor
from pyro_mcd.guides.sites import Site

COLLAPSED_RATE = 0.002


class AutoConcreteDropout(AutoDropout):
    """`AutoDropout` with one learned rate per site, starting from `drop_rate`; 0 stays 0.

    With a narrow σ the ELBO rewards a rate by at most log 2 per row, so learned rates tend to
    collapse and the network to overfit. Prefer a rate chosen on validation rows.
    """

    def dropped_factor(self, site: Site, rate: float) -> Factor:
        return Factor(
            site, self._scale, learn_scale=False, drop_rate=rate, learn_rate=rate > 0, kl=self._kl
        )

    def collapsed_rates(self) -> dict[str, float]:
        """The learned rates that have fallen so low that dropout gives next to no uncertainty."""
        learned = {factor.site.name for factor in self._factors() if factor.learn_rate}
        return {s: p for s, p in self.drop_rates().items() if s in learned and p < COLLAPSED_RATE}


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
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(
            model, drop_rate, scale=init_scale, row_dims=row_dims, create_plates=create_plates
        )

    def dropped_factor(self, site: Site, rate: float) -> Factor:
        return Factor(
            site, self._scale, learn_scale=True, drop_rate=rate, learn_rate=rate > 0, kl="exact"
        )

    def bias_factor(self, site: Site) -> Factor:
        return Factor(site, self._scale, learn_scale=True)
