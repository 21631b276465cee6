"""Labels that are written as a one among zeros."""

from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd.data.arrays import Array, as_array
from pyro_mcd.models.layout import IGNORED


def hot_places(y: Array, axis: int) -> Array | None:
    """Where the one is along this axis, if each has just one. All NaN is a missing label."""
    gaps = pd.isna(y)
    filled = np.where(gaps, 2, y) if gaps.any() else y
    ones, unknown = filled == 1, gaps.all(axis)
    is_hot = (ones | (filled == 0)).all(axis) & (ones.sum(axis) == 1)
    return np.where(unknown, IGNORED, ones.argmax(axis)) if (is_hot | unknown).all() else None


def one_hot_axis(y: Array, class_axis: int | None = None) -> int | None:
    """Torch puts classes after the rows, and token models put them last."""
    axes = (class_axis,) if class_axis else (1, -1)
    wide = (axis for axis in axes if abs(axis) < y.ndim and y.shape[axis] > 1)
    return next((axis for axis in wide if hot_places(y, axis) is not None), None)


def class_indices(y: Any, classes: Array) -> Array | None:
    """None for plain labels. A DataFrame's columns are matched by name, if they name classes."""
    array, known = as_array("y", y), pd.Index(list(map(str, classes)))
    names = list(map(str, y.columns)) if isinstance(y, pd.DataFrame) else []
    is_named = known.isin(names).any()
    # `get_dummies` makes just one column of rows that all have the same label.
    if array.ndim != 2 or (array.shape[1] == 1 and not (is_named and array.dtype == bool)):
        return None
    indices = known.get_indexer(pd.Index(names)) if is_named else np.arange(len(classes))
    if len(indices) != array.shape[1] or (indices < 0).any():
        raise ValueError(
            f"y has the columns {names or array.shape[1]}, but the model takes one column of "
            f"labels, or a one-hot column for each of the classes {classes.tolist()}"
        )
    if (places := hot_places(array, 1)) is None:
        raise ValueError(
            "y has several columns, but some row is not a single one among zeros. For several "
            "yes-or-no columns, fit with likelihood='bernoulli'."
        )
    return np.where(places < 0, IGNORED, indices[places.clip(0)])
