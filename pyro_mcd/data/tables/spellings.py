"""Which labels are one label typed in several ways, as Yes and yes are, but AA and aa are not."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.sparse.linalg import lsqr
from scipy.special import ndtri
from torch import Tensor

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.tables.cells import MISSING, TEXT, Cells, folded

# How often spellings that mean the same may be kept apart by chance.
CHANCE = 1e-3
# A floor on the variance of normal scores, so that one odd row cannot tell two spellings apart.
_LEAST_VARIANCE = 1 / 2
_MOST_SIGNALS, _SOLVER_STEPS = 20, 50
_NAMES = {"Na", "Nan", "Nat"}  # They only look like NA, NaN and NaT.


def label_key(label: str) -> str:
    """What the spellings of one label share. For a gap, it is empty."""
    if label in _NAMES:
        return label
    return "" if label.lower() in MISSING else folded(label)


def one_spelling(cells: Cells, signals: Callable[[], Array] | None = None) -> Cells:
    """Text with its gaps marked, and each label in its commonest spelling.

    Spellings stay apart if they differ in any of the `signals`, which have a row for each cell.
    """
    if cells.dtype != TEXT:
        return cells
    codes, labels = pd.factorize(cells.fillna(""))
    keys = pd.Series([label_key(label) for label in labels], dtype=object)
    commonest_first = np.argsort(-np.bincount(codes), kind="stable")
    usual = pd.Series(labels, dtype=object)[commonest_first].groupby(keys).transform("first")
    usual = usual.sort_index().mask(keys == "", "")
    if signals and not keys.is_unique:
        apart = _told_apart(codes, pd.factorize(keys)[0][codes], signals())
        usual = usual.mask(keys.isin(keys[apart]), labels.to_numpy(object))
    if (merged := (usual != labels.to_numpy(object)) & (usual != "")).any():
        notify(
            f"In {cells.name!r}, labels that differ only in how they were typed count as one, such "
            f"as {labels[merged.argmax()]!r} and {usual[merged.argmax()]!r}. Make the column "
            "categorical (--categorical) to keep them apart."
        )
    return pd.Series(usual.mask(usual == "").to_numpy()[codes], cells.index, TEXT, cells.name)


def with_residuals(y: Tensor, inputs: Array) -> Array:
    """Encoded targets as columns, and what a linear fit leaves of them, where less is hidden."""
    values = pd.DataFrame(y.cpu().numpy().reshape(len(y), -1)[:, :_MOST_SIGNALS])
    if not y.is_floating_point():
        common = values[0].value_counts().index[:_MOST_SIGNALS]
        values = pd.DataFrame({label: values[0] == label for label in common})
    targets = (values - values.mean()).fillna(0).to_numpy(float)
    inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-12)
    fits = [inputs @ lsqr(inputs, each, iter_lim=_SOLVER_STEPS)[0] for each in targets.T]
    return np.c_[targets, targets - np.transpose(fits)]


def _told_apart(spellings: Array, groups: Array, signals: Array) -> Array:
    """The spellings whose rows differ from the other rows of their group, by van der Waerden.

    Ranks are taken among all rows, since a rare label has too few of its own to show anything.
    """
    scores = ndtri(pd.DataFrame(signals).rank() / (len(signals) + 1))
    own, total = np.bincount(spellings)[spellings], np.bincount(groups)[groups]
    means = scores.groupby(spellings).transform("mean")
    variance = ((scores - means) ** 2).groupby(groups).transform("mean")
    variance = np.maximum(variance, scores.var().to_numpy().clip(_LEAST_VARIANCE))
    gaps = ((means - scores.groupby(groups).transform("mean")) ** 2 / variance).max(axis=1)
    tests = len(np.unique(spellings[own < total])) * signals.shape[1]
    return np.unique(spellings[gaps > ndtri(CHANCE / 2 / tests) ** 2 * (1 / own - 1 / total)])
