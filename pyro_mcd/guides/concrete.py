"""The guide that learns its drop rates by the ELBO."""

from pyro_mcd._utils.notices import notify
from pyro_mcd.guides.dropout import AutoDropout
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

    def report_on_training(self) -> None:
        if self.collapsed_rates():
            notify(
                f"The guide's drop rates collapsed below {COLLAPSED_RATE}, so it may be "
                "overconfident. guide='dropout' chooses its rates on held-out rows instead."
            )
