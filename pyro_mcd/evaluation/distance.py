"""How far one posterior is from another, in function space."""

import numpy as np
import pandas as pd

from pyro_mcd.data.arrays import Array
from pyro_mcd.predictive.prediction import Prediction


def distance(prediction: Prediction, reference: Prediction) -> "pd.Series[float]":
    r"""Measure how far a prediction is from a reference for the same rows, such as that of NUTS.

    The measures are about the function, and leave the observation noise out. For classes, the
    function is the vector of probabilities. With μ for a row's mean, σ for its epistemic standard
    deviation, Q for the quantile function of its draws, and a star for the reference, they are

    .. math::

        \text{mean error} = \sqrt{\mathrm{mean} \, (\mu - \mu^*)^2}

        \text{spread ratio} = \mathrm{median} \, (\sigma / \sigma^*)

        \text{Wasserstein} = \mathrm{mean} \int_0^1 |Q(u) - Q^*(u)| \, du

    Args:
        prediction: the `Prediction` to judge.
        reference: the `Prediction` of the same rows that is taken for the truth.

    Returns:
        A Series of three numbers. `mean_error` and `wasserstein` are in the targets' units, and 0
        is best. `spread_ratio` is best at 1, and below 1 the prediction is too sure.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
        >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
        >>> exact = mcd.fit(x, y, guide="gp").predict(x)
        >>> print(mcd.distance(posterior.predict(x), exact)["mean_error"] < 0.3)
        True
        >>> mcd.distance(exact, exact).to_dict()
        {'mean_error': 0.0, 'spread_ratio': 1.0, 'wasserstein': 0.0}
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
