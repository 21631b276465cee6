"""Positive targets whose errors are in proportion to their size, such as prices."""

from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.rows import RowError
from pyro_mcd.likelihoods.densities import LeanLogNormal
from pyro_mcd.likelihoods.heteroscedastic import Heteroscedastic
from pyro_mcd.likelihoods.location_scale import LocationScale
from pyro_mcd.likelihoods.log_link import LogLink

# A predicted scale may always reach this, at which the mean is about seven times the median.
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
        return LeanLogNormal(self.limited(location), scale)


class HeteroscedasticLogNormal(Heteroscedastic, LogNormal):
    """The same, where the network also gives s.

    The mean has the factor exp(s²/2). So s exceeds its learned level only up to the spread of
    all the targets' logarithms, or a modest scale, and while the mean is below the largest target.
    """

    def family(self, location: Tensor, scale: Tensor) -> Any:
        if self.log_largest is not None:
            unit = torch.as_tensor(self.target_unit()).to(location)
            level, room = self.noise().to(location) * unit, self.log_largest.to(location) - location
            variance = (2 * room).minimum(unit.clamp_min(MODEST_SCALE).square())
            scale = scale.minimum(variance.maximum(level.square()).sqrt())
        return super().family(location, scale)
