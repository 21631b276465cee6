"""Whether one guide scores better than another, or the difference is noise."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pyro_mcd.data.arrays import Array

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A mean over cross-validation splits, its standard error, and its confidence margin."""

    mean: float
    error: float
    margin: float

    @property
    def is_clear(self) -> bool:
        """Whether its confidence interval leaves out zero."""
        return not abs(self.mean) <= self.margin


def across_splits(values: Array, test_sizes: Array, train_sizes: Array) -> Estimate:
    """Combine one mean score, or paired difference, from each split.

    Every split has its own fit, so the spread between splits holds the noise of training as well
    as that of the test rows. Splits share training rows, and the correction of Nadeau and Bengio
    (2003) widens the variance for that from 1/K to 1/K + test rows / training rows.
    """
    from scipy.special import stdtrit

    if (count := len(values)) == 1:
        return Estimate(float(values[0]), np.nan, np.inf)
    overlap = test_sizes.mean() / train_sizes.mean()
    error = float(np.sqrt(values.var(ddof=1) * (1 / count + overlap)))
    margin = error * float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    return Estimate(float(np.average(values, weights=test_sizes)), error, margin)


class Ranking(NamedTuple):
    """The guides by one score, from its mean on each split. `sizes` are as for `across_splits`."""

    by_split: Mapping[str, Array]
    sizes: Array

    def level(self, guide: str) -> Estimate:
        return across_splits(self.by_split[guide], *self.sizes)

    def difference(self, guide: str, other: str) -> Estimate:
        return across_splits(self.by_split[guide] - self.by_split[other], *self.sizes)
