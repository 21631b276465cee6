"""How far one posterior is from another, in function space."""

import numpy as np
import pandas as pd

from pyro_mcd.data.arrays import Array
from pyro_mcd.predictive.prediction import Prediction


def distance(prediction: Prediction, reference: Prediction) -> "pd.Series[float]":
    """Three measures of a prediction against a reference for the same rows, such as NUTS's.

    All are about the function, and leave the observation noise out. For classes the function is
    the vector of probabilities.

    - `mean_error`: the root mean square difference of the means, in the targets' units.
    - `spread_ratio`: the median ratio of the epistemic standard deviations. Below 1 is too sure.
    - `wasserstein`: the mean 1-Wasserstein distance between a row's draws, in the targets' units.
    """
    return pd.Series(summarise_distances(row_distances(prediction, reference)))


def row_distances(prediction: Prediction, reference: Prediction) -> dict[str, Array]:
    if (shape := prediction.mean.shape) != reference.mean.shape:
        raise ValueError(
            f"the predictions must be of the same rows and targets, but have the shapes {shape} "
            f"and {reference.mean.shape}"
        )
    spread = reference.epistemic_std
    return {
        "squared_error": (prediction.mean - reference.mean) ** 2,
        "spread_ratio": prediction.epistemic_std / np.where(spread > 0, spread, np.nan),
        "wasserstein": _wasserstein(prediction.mean_draws(), reference.mean_draws()),
    }


def summarise_distances(rows: dict[str, Array]) -> dict[str, float]:
    return {
        "mean_error": float(np.sqrt(rows["squared_error"].mean())),
        "spread_ratio": float(pd.Series(rows["spread_ratio"].ravel()).median()),
        "wasserstein": float(rows["wasserstein"].mean()),
    }


def _wasserstein(first: Array, second: Array) -> Array:
    """The area between two quantile functions, from samples along axis 0."""
    m, n = len(first), len(second)
    # Levels in units of 1 / (m n), between which both functions are constant.
    levels = np.union1d(np.arange(m + 1) * n, np.arange(n + 1) * m)
    gaps = np.sort(first, 0)[levels[:-1] // n] - np.sort(second, 0)[levels[:-1] // m]
    return np.tensordot(np.diff(levels) / (m * n), np.abs(gaps), 1)
