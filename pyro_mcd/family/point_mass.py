"""All the probability on one value."""

from collections.abc import Sequence

import pyro.distributions as dist
from torch import Tensor

from pyro_mcd.family.noise import Noise


class PointMass(dist.Delta):
    """Pyro's `Delta`, with the methods of this package's other distributions."""

    def draw(self, noise: Noise, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.v.expand((*sample_shape, *self.v.shape))

    def quantile(self, level: float) -> Tensor:
        return self.v
