"""Split-conformal intervals and class sets."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pyro_mcd._utils.checks import check_fraction
from pyro_mcd.data.arrays import Array, check_same_rows, index_of
from pyro_mcd.data.targets import Targets
from pyro_mcd.predictive.prediction import Prediction


class Conformal:
    r"""Intervals and sets of classes whose coverage is guaranteed, however wrong the model is.

    You get one from `Posterior.conformal`. The guarantee is on average over new rows, and holds if
    they are exchangeable with the calibration rows, which must have played no part in fitting.

    Each of the n calibration rows gets a score. The threshold c is the k-th smallest score, where

    .. math::

        k = \lceil (n + 1) \cdot \mathrm{level} \rceil

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> x = np.linspace(-2, 2, 100)[:, None]
        >>> y = np.where(x[:, 0] > 0, "warm", "cold")
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.05), lengthscale=1.0, steps=200)
        >>> posterior = mcd.fit(x, y, guide="dropout", **settings)
        >>> x_new = np.random.default_rng(0).uniform(-2, 2, size=(100, 1))
        >>> conformal = posterior.conformal(x_new, np.where(x_new[:, 0] > 0, "warm", "cold"))
        >>> conformal.class_sets([[-2.0], [2.0]], level=0.9).tolist()
        [[True, False], [False, True]]
    """

    def __init__(
        self, predict: Callable[[Any], Prediction], targets: Targets, x: Any, y: Any
    ) -> None:
        if targets.kind == "binary" and targets.columns > 1:
            raise ValueError("conformal class sets need a single column of labels")
        if targets.layout is not None:
            raise ValueError(
                "conformal sets need exchangeable targets, which pixels and tokens are not"
            )
        self._predict, self._targets = predict, targets
        prediction, observed = predict(x), targets.encode(y).numpy()
        check_same_rows(y, len(prediction), index_of(x))
        if targets.classes is None:
            mean = prediction.mean
            scores = np.abs(observed.reshape(mean.shape) - mean) / prediction.std
        else:
            rows = np.flatnonzero(observed.ravel() >= 0)
            scores = -prediction.probs[rows, observed.ravel()[rows].astype(int)]
        self._scores = np.sort(scores, axis=0)

    def interval(self, x: Any, level: float = 0.9) -> tuple[Array, Array]:
        """Give the interval mean ± c · std for each new row, if the targets are numbers.

        A row's score is its absolute error over its std, and each target column has its own c.

        Args:
            x: the new rows.
            level: the least probability with which the interval holds the target.

        Returns:
            The pair (lower, upper), each an array shaped like the targets.
        """
        if self._targets.classes is not None:
            raise ValueError("interval is for numeric targets; a classifier has class_sets")
        prediction = self._predict(x)
        reach = self._threshold(level) * prediction.std
        return prediction.mean - reach, prediction.mean + reach

    def class_sets(self, x: Any, level: float = 0.9) -> Array:
        """Give the set of classes whose probability is at least −c, for each new row.

        A row's score is minus the probability of its true class.

        Args:
            x: the new rows.
            level: the least probability with which the set holds the true class.

        Returns:
            Booleans of shape (rows, classes), in the order of `Posterior.classes`.
        """
        if self._targets.classes is None:
            raise ValueError("class_sets is for classifiers; a regression has interval")
        return -self._predict(x).probs <= self._threshold(level)

    def _threshold(self, level: float) -> Array:
        rows = len(self._scores)
        rank = max(1, math.ceil((rows + 1) * check_fraction("level", level) - 1e-9))
        if rank > rows:
            needed = math.ceil(level / (1 - level) - 1e-9)
            raise ValueError(f"a level of {level} needs {needed} calibration rows, got {rows}")
        return self._scores[rank - 1]
