"""Scoring held-out rows in groups of neighbours, since those share their errors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.models.batch import Batch, parts
from pyro_mcd.predictive.joint import over_draws
from pyro_mcd.predictive.prediction import Prediction

GROUP_SIZE = 10
# A joint score holds several numbers for each draw and row, so it takes this many groups at a time.
GROUPS_AT_ONCE = 100
# Of a row that has more numbers, such as an image, this many say where it lies.
MOST_COORDINATES = 1000


def neighbour_groups(x: Batch) -> list[Array]:
    """Each row's position once, in groups of about ten that lie close together.

    The standardised rows are cut in two, again and again, across the line between two far ones.
    """
    flat = [part.reshape(len(part), -1) for part in parts(x)]
    points = torch.cat([f[:, :: -(-f.shape[1] // MOST_COORDINATES)].double() for f in flat], 1)
    spread = points.std(0, correction=0)
    points = ((points - points.mean(0)) / spread.where(spread > 0, math.inf)).cpu()
    groups, waiting = [], [torch.arange(len(points))]
    while waiting:
        rows = waiting.pop()
        if (count := round(len(rows) / GROUP_SIZE)) <= 1:
            groups.append(rows.sort().values.numpy())
            continue
        own = points[rows]
        first = _furthest(own, own.mean(0))
        order = (own @ (_furthest(own, first) - first)).argsort(stable=True)
        waiting += rows[order].tensor_split([len(rows) * (count // 2) // count])
    return groups


def _furthest(points: Tensor, origin: Tensor) -> Tensor:
    return points[(points - origin).square().sum(1).argmax()]


class JointScores(NamedTuple):
    """Each row's log density with its share of what its group adds; and the gain from more draws.

    That gain is of all the draws over half of them. A mean of finitely many draws errs low, so a
    gain means that more of them would raise the score.
    """

    by_row: Array
    gain: float


def joint_scores(
    predict: Callable[[Dataset], Prediction], whole: Prediction, test: Dataset, singly: Array
) -> JointScores:
    """`whole` is the prediction of all the `test` rows, and `singly` their own log densities."""
    is_scored = ~np.isnan(singly)
    groups, by_row, gain = neighbour_groups(test.x), np.zeros(len(test)), 0.0
    for start in range(0, len(groups), GROUPS_AT_ONCE):
        some = groups[start : start + GROUPS_AT_ONCE]
        order = (rows := np.concatenate(some)).argsort()
        rows, labels = rows[order], np.arange(len(some)).repeat([*map(len, some)])[order]
        part = test.take(rows)
        prediction = predict(part) if len(rows) < len(test) else whole
        terms = prediction.joint_terms(part.labels, labels)
        totals = over_draws(terms)
        own = np.nan_to_num(singly[rows], nan=0, neginf=0)
        added = totals.numpy() - np.bincount(labels, own)
        by_row[rows] = own + (added / np.bincount(labels, is_scored[rows]).clip(1))[labels]
        if terms.shape[1] > 1:
            halves = (over_draws(terms[:, ::2]) + over_draws(terms[:, 1::2])) / 2
            gain += float((totals - halves).nansum())
    return JointScores(np.where(is_scored, by_row, np.nan), gain / max(1, is_scored.sum()))
