"""A classifier's accuracy as it declines its most doubtful rows."""

import numpy as np
import pandas as pd

from pyro_mcd.data.arrays import Array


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
