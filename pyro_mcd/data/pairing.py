"""A table and its target, however the two were given."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array, as_array, check_same_rows, index_of, is_several
from pyro_mcd.data.tables.missing import Codes, without_codes
from pyro_mcd.data.tables.table_inputs import match_columns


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


def rows_of(values: Any, rows: Array) -> Any:
    """Of anything that may be given as x or y, in its own type if that says more than an array."""
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.iloc[rows]
    if isinstance(values, Mapping):
        return {key: rows_of(part, rows) for key, part in values.items()}
    if is_several(values):
        return tuple(rows_of(part, rows) for part in values)
    return (values if isinstance(values, ExtensionArray) else as_array("x", values))[rows]


def known_targets(y: Any) -> tuple[Any, Array | None]:
    """The rows that have some of their target and, unless that is all of them, their positions."""
    values = as_array("y", y)
    if not (missing := pd.isna(values).reshape(len(values), -1).all(1)).any():
        return y, None
    if missing.all():
        raise ValueError("y is missing in every row")
    notify(f"{missing.sum()} of {len(values)} rows have no target, and are set aside.")
    kept = np.flatnonzero(~missing)
    return rows_of(y, kept), kept


def with_targets(table: pd.DataFrame, y: Any) -> tuple[pd.DataFrame, Any, Array | None]:
    check_same_rows(y, len(table), index_of(table))
    y, kept = known_targets(y)
    return table if kept is None else table.iloc[kept], y, kept


def labelled(x: Any, y: Any, missing: Codes = ()) -> tuple[Any, Any]:
    """Rows to score a fitted model on, taken as `fit` takes them."""
    x, y = split_off(x, y)
    y = without_codes(y, missing)
    return with_targets(x, y)[:2] if isinstance(x, pd.DataFrame) and y is not None else (x, y)
