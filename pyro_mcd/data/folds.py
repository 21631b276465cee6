"""Splitting rows into folds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyro_mcd.likelihoods.base import Kind


def stratified_folds(y: Tensor, kind: Kind, count: int, seed: int) -> list[NDArray[Any]]:
    """Each fold's rows. Taking each class in turn stratifies, however rare a class is."""
    rows = np.random.default_rng(seed).permutation(len(y))
    if kind in ("class", "binary"):
        labels = y.cpu().numpy().reshape(len(y), -1)[rows, 0]
        rows = rows[np.argsort(labels, kind="stable")]
    return [np.sort(rows[fold::count]) for fold in range(count)]
