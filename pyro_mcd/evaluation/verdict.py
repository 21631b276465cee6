"""Whether one guide predicts better than another, or the difference is noise."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A mean over cross-validation splits, its standard error, and its confidence margin."""

    mean: float
    error: float
    margin: float


def across_splits(
    values: NDArray[np.float64], test_sizes: NDArray[np.int64], train_sizes: NDArray[np.int64]
) -> Estimate:
    """Combine one mean score, or paired difference, from each split.

    Every split has its own fit, so the spread between splits holds the noise of training as well
    as that of the test rows. Splits share training rows, and the correction of Nadeau and Bengio
    (2003) widens the variance for that from 1/K to 1/K + test rows / training rows.
    """
    from scipy.special import stdtrit

    count = len(values)
    if count == 1:
        return Estimate(float(values[0]), np.nan, np.inf)
    overlap = test_sizes.mean() / train_sizes.mean()
    error = float(np.sqrt(values.var(ddof=1) * (1 / count + overlap)))
    margin = error * float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    return Estimate(float(np.average(values, weights=test_sizes)), error, margin)


def describe_lead(best: str, other: str, difference: Estimate) -> str:
    if np.isnan(difference.error):
        lead = f"{best} leads {other} by {-difference.mean:.3f} nats per row"
        return f"{lead}, but one split cannot tell that from noise."
    size = f"{-difference.mean:.3f} ± {difference.error:.3f} nats per row"
    if -difference.mean <= difference.margin:
        few = -difference.mean > 2 * difference.error
        return f"{best} leads {other} by {size}, which is within noise{' for so few splits' * few}."
    return f"{best} predicts better than {other}, by {size}."
