"""Positive targets whose errors are in proportion to their size, such as prices."""

from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.rows import RowError
from pyro_mcd.likelihoods.densities import LeanLogNormal
from pyro_mcd.likelihoods.heteroscedastic import Heteroscedastic
from pyro_mcd.likelihoods.location_scale import LocationScale
from pyro_mcd.likelihoods.log_link import LogLink

# No bound takes a scale below this, at which the mean is 1.65 times the median.
HARMLESS_SCALE = 1.0
# The bound by the targets' own spread is at least this, in case they are few and alike.
MODEST_SCALE = 2.0


class LogNormal(LogLink, LocationScale):
    """log y ~ N(f, s²). It is given the user's own targets, and standardises their logarithms."""

    standardises_targets = False
    location_is_mean = False

    def check_targets(self, y: Tensor) -> None:
        if (wrong := y <= 0).any():
            raise RowError(
                f"a log-normal likelihood needs positive targets, but y has {y[wrong][0]:g} at",
                int(wrong.nonzero()[0, 0]),
                ". For targets that can be zero, use 'mixture-density' or, for counts, "
                "'negative-binomial'.",
            )

    def adapt(self, y: Tensor, unit: Tensor) -> None:
        super().adapt(y, unit)
        self.log_largest = None  # It may come from an earlier fit.
        spread, self.centre = torch.std_mean(y.log(), 0, correction=0)
        self.unit = spread.where(y.amax(0) > y.amin(0), 1.0)

    def restore_units(self, centre: Tensor, unit: Tensor) -> None:
        pass

    def family(self, location: Tensor, scale: Tensor) -> Any:
        return LeanLogNormal(self.limited(location), self._supported(location, scale))

    def _supported(self, location: Tensor, scale: Tensor) -> Tensor:
        """The mean has the factor exp(s²/2), from a tail that the training rows never showed.

        So a large s must keep both the mean and two standard deviations below the largest target.
        """
        if self.log_largest is None:
            return scale
        room = (self.log_largest.to(location) - location).clamp_min(2 * HARMLESS_SCALE)
        spread = torch.as_tensor(self.target_unit()).to(location).clamp_min(MODEST_SCALE)
        return scale.minimum(room / 2).minimum((2 * room).sqrt()).minimum(spread)


class HeteroscedasticLogNormal(Heteroscedastic, LogNormal):
    """The same, where the network also gives s."""
