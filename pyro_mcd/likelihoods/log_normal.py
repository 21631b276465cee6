"""Positive targets whose errors are in proportion to their size, such as prices."""

from typing import Any

import torch
from torch import Tensor

from pyro_mcd._utils.rows import RowError
from pyro_mcd.likelihoods.densities import LeanLogNormal
from pyro_mcd.likelihoods.heteroscedastic import Heteroscedastic
from pyro_mcd.likelihoods.location_scale import LocationScale


class LogNormal(LocationScale):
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
        spread, self.centre = torch.std_mean(y.log(), 0, correction=0)
        self.unit = spread.where(y.amax(0) > y.amin(0), 1.0)

    def restore_units(self, centre: Tensor, unit: Tensor) -> None:
        pass

    def release_units(self) -> None:
        return None

    def family(self, location: Tensor, scale: Tensor) -> Any:
        return LeanLogNormal(location, scale)


class HeteroscedasticLogNormal(Heteroscedastic, LogNormal):
    """The same, where the network also gives s."""
