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
    """Intervals and sets whose coverage is guaranteed, however wrong the model is.

    The guarantee is on average over new rows, and holds if they are exchangeable with the
    calibration rows, which must have played no part in fitting.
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
        """mean ± c · std, with c set so that each target column is covered at least this often."""
        if self._targets.classes is not None:
            raise ValueError("interval is for numeric targets; a classifier has class_sets")
        prediction = self._predict(x)
        reach = self._threshold(level) * prediction.std
        return prediction.mean - reach, prediction.mean + reach

    def class_sets(self, x: Any, level: float = 0.9) -> Array:
        """Booleans, (rows, classes): a set that holds the true class at least this often."""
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
