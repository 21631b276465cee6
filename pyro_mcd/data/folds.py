"""Splitting rows into folds."""

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_mcd.data.arrays import Array
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.batch import Batch, parts


def stratified_folds(y: Tensor, kind: Kind, count: int, seed: int) -> list[Array]:
    """Each fold's rows. Taking each class in turn stratifies, however rare a class is."""
    rows = np.random.default_rng(seed).permutation(len(y))
    if kind in ("class", "binary") and y.dim() <= 1 + (kind == "binary"):
        labels = y.cpu().numpy().reshape(len(y), -1)[rows, 0]
        rows = rows[np.argsort(labels, kind="stable")]
    return [np.sort(rows[fold::count]) for fold in range(count)]


def grouped_folds(groups: Array, count: int) -> list[Array]:
    """Each fold's rows: whole groups, in folds as even as they allow."""
    from sklearn.model_selection import GroupKFold

    return [held_out for _, held_out in GroupKFold(count).split(groups, groups=groups)]


def first_copies(x: Batch, y: Tensor) -> Array:
    """For each row, the position of the first that it is a copy of; usually its own.

    Inputs that occur with several targets are repeated measurements, and none of them is a copy.
    """
    tables = [part.reshape(len(y), -1).cpu().numpy() for part in parts(x)]
    hashes = {place: [hash(row.tobytes()) for row in table] for place, table in enumerate(tables)}
    inputs = pd.DataFrame(hashes).groupby(list(hashes), sort=False).ngroup().to_numpy()
    first = np.unique(inputs, return_index=True)[1][inputs]
    targets = y.reshape(len(y), -1).cpu().numpy()
    varies = np.isin(inputs, inputs[(targets != targets[first]).any(1)])
    return np.where(varies, np.arange(len(y)), first)
