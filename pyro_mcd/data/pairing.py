"""Inputs with their targets and weights, however those were given."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.rows import RowError
from pyro_mcd.data.arrays import Array, as_array, as_numbers, check_same_rows, is_several
from pyro_mcd.data.tables.missing import Codes, without_codes
from pyro_mcd.data.tables.summaries import summary_rows
from pyro_mcd.data.tables.table_inputs import match_columns

# Weights below this on average have probably been normalised.
LEAST_MEAN_WEIGHT = 0.1


def split_off(x: Any, named: Any) -> tuple[Any, Any]:
    """If `named` is a column's name, or a list of them: the rest of `x`, and those columns."""
    if not isinstance(x, pd.DataFrame):
        return x, named
    if isinstance(named, str):
        (place,) = match_columns(x, [named])
        return x.drop(columns=x.columns[place]), x.iloc[:, place]
    listed = isinstance(named, list) and 0 < len(named) != len(x)
    if listed and all(isinstance(name, str) and name in x.columns for name in named):
        return x.drop(columns=named), x[named]
    return x, named


def without_target(x: Any, y: Any) -> Any:
    """`x`, less the columns that are `y` itself."""
    if not (isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)):
        return x
    own: Any = y.items() if y.ndim == 2 else [(y.name, y)]
    same = [name for name, column in own if name in x.columns and column.equals(x[name])]
    if not 0 < len(same) < x.shape[1]:
        return x
    notify(f"x holds the target, {same}, which is left out of the inputs.")
    return x.drop(columns=same)


def rows_of(values: Any, rows: Array | slice) -> Any:
    """Of anything that may be given as x or y, in its own type if that says more than an array."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.iloc[rows]
    if isinstance(values, Mapping):
        return {key: rows_of(part, rows) for key, part in values.items()}
    if is_several(values):
        return tuple(rows_of(part, rows) for part in values)
    return (values if isinstance(values, ExtensionArray) else as_array("x", values))[rows]


def checked_weights(weights: Any, count: int, index: pd.Index | None) -> Array | None:
    """For `count` rows with this index. A single number is the weight of each."""
    if weights is None:
        return None
    weights = np.full(count, weights) if isinstance(weights, Real) else weights
    check_same_rows(weights, count, index, "sample_weight")
    weights = as_numbers("sample_weight", as_array("sample_weight", weights), None)
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must be one number per row, but has shape {weights.shape}")
    if (weights < 0).any():
        raise RowError("sample_weight is negative at", (weights < 0).argmax(), "")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    if (total := weights.sum()) < LEAST_MEAN_WEIGHT * (rows := np.count_nonzero(weights)):
        notify(
            f"sample_weight says how many times each row counts, so these {rows} rows count as "
            f"{total:.3g}, and the prior may outweigh them. If the weights are only relative, "
            "divide them by their mean."
        )
    return np.asarray(weights, np.float64)


def has_targets(y: Any, among: Array) -> Array:
    """Which of the rows that this mask keeps have some of their target."""
    missing = among & pd.isna(as_array("y", y)).reshape(len(among), -1).all(1)
    if missing.sum() == among.sum():
        raise ValueError("y is missing in every row")
    if missing.any():
        notify(f"{missing.sum()} of {among.sum()} rows have no target, and are set aside.")
    return np.asarray(among & ~missing)


def labelled(x: Any, y: Any, missing: Codes = ()) -> tuple[Any, Any]:
    """Rows to score a fitted model on, taken as `fit` takes them."""
    x, y = split_off(x, y)
    y = without_codes(y, missing)
    if y is None or not isinstance(x, pd.DataFrame):
        return x, y
    check_same_rows(y, len(x), x.index)
    kept = np.flatnonzero(has_targets(y, ~summary_rows(x, y)))
    return x.iloc[kept], rows_of(y, kept)
