"""Checking the rows on which a posterior is to be trained further."""

from collections.abc import Callable

import numpy as np

from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.rows import row_name, rows_among
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.reports import far_rows, report_far_cells
from pyro_mcd.methods.base import Fit
from pyro_mcd.models.bnn import BNN
from pyro_mcd.predictive.prediction import Prediction

# A row that scores this far below the usual one is as ten standard deviations of Gaussian noise.
LOST_NATS = 50.0
USUAL_ROWS, DRAWS = 200, 5


def checked_new_rows(data: Dataset, fit: Fit, predict: Callable[..., Prediction]) -> Dataset:
    """With the checks of `fit`, and without the outliers that the posterior cannot explain.

    `fit` meets those by choosing its units and its likelihood, but both are fixed by now.
    """
    if not fit.members:  # The GP, which goes on to refuse.
        return data
    if isinstance(model := fit.members[0].model, BNN):
        with rows_among(data.row_labels):
            model.likelihood.check_targets(data.y)
    unexplained = _unexplained_rows(data, predict)
    report_far_cells(data, all_kept=not len(unexplained))
    if not len(unexplained):
        return data
    notify(
        f"The posterior cannot explain {len(unexplained)} such row(s), which are set aside. The "
        f"first is {row_name(data.row_labels, unexplained[0])}. If they are right, fit again."
    )
    return data.take(np.delete(np.arange(len(data)), unexplained))


def _unexplained_rows(data: Dataset, predict: Callable[..., Prediction]) -> Array:
    if data.epochs is not None or not len(suspects := far_rows(data)):
        return np.arange(0)

    def log_densities(rows: Array) -> Array:
        """Under single draws, as in training: their mixture is wide enough for any far input."""
        some = data.take(rows)
        with collected_notices():  # Reading the rows has given them.
            each = [predict(some.rows, 1, seed).log_prob(some.labels) for seed in range(DRAWS)]
        return np.median(each, axis=0)

    others = np.delete(np.arange(len(data)), suspects)[:USUAL_ROWS]
    usual = np.median(log_densities(others if len(others) else suspects))
    return suspects[log_densities(suspects) < usual - LOST_NATS]
