"""A classifier's accuracy as it declines its most doubtful rows."""

from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array, as_array
from pyro_mcd.data.tables.missing import without_codes
from pyro_mcd.data.targets import Targets


def abstention_curve(doubt: Array, correct: Array) -> pd.DataFrame:
    order = np.argsort(doubt, kind="stable")
    answered = np.arange(1, len(order) + 1)
    curve = {
        "abstained": 1 - answered / len(order),
        "accuracy": correct[order].cumsum() / answered,
        "threshold": doubt[order],
    }
    # No threshold can part rows that are equally in doubt.
    table = pd.DataFrame(curve).drop_duplicates("threshold", keep="last")
    return table[::-1].reset_index(drop=True)


def without_unseen(y: Any, targets: Targets, answers: int) -> tuple[Any, Array]:
    """`y` with a known class in place of each unseen one, and which of the answers those are."""
    assert targets.classes is not None
    labels = as_array("y", without_codes(y, targets.missing))
    cells = pd.Series(labels.ravel())
    unseen = ~(cells.isna() | cells.isin([*targets.classes, targets.ignore_index])).to_numpy()
    # One-hot rows and yes-or-no columns cannot name another class.
    has_names = targets.kind == "class" or targets.columns == 1
    if not (has_names and len(cells) == answers and labels.dtype != bool and unseen.any()):
        return y, np.zeros(answers, bool)
    if not cells.isin(targets.classes).any():
        raise ValueError(
            f"no label of y is one of the model's classes, such as {targets.classes[:5].tolist()}"
        )
    notify(
        f"y has {unseen.sum()} labels that are none of the model's classes, such as "
        f"{cells[unseen].unique()[:5].tolist()}. Any answer to them counts as wrong."
    )
    return np.where(unseen.reshape(labels.shape), targets.classes[0], labels), unseen
