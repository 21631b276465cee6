"""Split-conformal intervals and class sets."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.checks import check_fraction
from pyro_mcd._utils.turns import in_turn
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
        self._calibration = predict(x)
        check_same_rows(y, len(self._calibration), index_of(x))
        encoded, observed, _ = self._calibration.masks(y)
        self._y = encoded.double().where(observed, math.nan)
        self._factors: dict[float, Tensor] = {}

    def interval(self, x: Any, level: float = 0.9) -> tuple[Array, Array]:
        r"""Give each new row's interval, scaled about its median, if the targets are numbers.

        With m for a row's predictive median, and l and u for its quantiles at this level, the
        interval and a row's score are

        .. math::

            [m - c \, (m - l), \; m + c \, (u - m)]

            \max \left( \frac{m - y}{m - l}, \frac{y - m}{u - m} \right)

        Each target column has its own c. Positive targets are scaled in their logarithm, and
        counts get whole numbers. No interval leaves the values that the likelihood can give.

        Args:
            x: the new rows.
            level: the least probability with which the interval holds the target.

        Returns:
            The pair (lower, upper), each an array shaped like the targets.
        """
        if self._targets.classes is not None:
            raise ValueError("interval is for numeric targets; a classifier has class_sets")
        counts = self._targets.kind == "count"
        if check_fraction("level", level) not in self._factors:
            scores = _Quantiles.of(self._calibration, level, counts).scores(self._y)
            self._factors[level] = torch.stack([_threshold(column, level) for column in scores.T])
        ends = _Quantiles.of(self._predict(x), level, counts).scaled(self._factors[level])
        lower, upper = (self._targets.like_targets(end).numpy() for end in ends)
        return lower, upper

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
        codes = self._y.flatten()
        rows = np.flatnonzero(~codes.isnan())
        scores = -self._calibration.probs[rows, codes[rows].long()]
        return -self._predict(x).probs <= float(_threshold(torch.from_numpy(scores), level))


class _Quantiles(NamedTuple):
    """Each element's median and its distances to the two quantiles, and the ends of its support.

    Where the support has only a lower end, the first three are logarithms of the distance from it.
    """

    median: Tensor
    below: Tensor
    above: Tensor
    lowest: Tensor
    highest: Tensor
    counts: bool

    @classmethod
    def of(cls, prediction: Prediction, level: float, counts: bool) -> Self:
        levels = (1 - level) / 2, 0.5, (1 + level) / 2
        with in_turn():
            lower, median, upper, lowest, highest = prediction.passes.by_element(
                lambda mixture: [*map(mixture.quantile, levels), *mixture.support()]
            )
        own = cls(median, lower, upper, lowest, highest, counts)
        lower, median, upper = map(own._linked, (lower, median, upper))
        # A count stands for all that rounds to it, so its quantiles are never at its median.
        below, above = (
            (gap + counts / 2).clamp_min(1e-300) for gap in (median - lower, upper - median)
        )
        return own._replace(median=median, below=below, above=above)

    @property
    def _in_logs(self) -> Tensor:
        return self.lowest.isfinite() & self.highest.isinf() & (not self.counts)

    def _linked(self, y: Tensor) -> Tensor:
        return torch.where(self._in_logs, (y - self.lowest).clamp(1e-300, 1e300).log(), y)

    def scores(self, y: Tensor) -> Tensor:
        error = self._linked(y) - self.median
        return torch.maximum(-error / self.below, error / self.above)

    def scaled(self, factor: Tensor) -> list[Tensor]:
        ends = [self.median - factor * self.below, self.median + factor * self.above]
        if self.counts:  # The margin keeps a count whose score ties with the threshold.
            ends = [(ends[0] - 1e-9).ceil() + 0.0, (ends[1] + 1e-9).floor()]
        ends = [torch.where(self._in_logs, self.lowest + end.exp(), end) for end in ends]
        return [end.clamp(self.lowest, self.highest) for end in ends]


def _threshold(scores: Tensor, level: float) -> Tensor:
    scores = scores[~scores.isnan()]
    rank = max(1, math.ceil((len(scores) + 1) * check_fraction("level", level) - 1e-9))
    if rank > len(scores):
        needed = math.ceil(level / (1 - level) - 1e-9)
        raise ValueError(f"a level of {level} needs {needed} calibration rows, got {len(scores)}")
    return scores.kthvalue(rank).values
