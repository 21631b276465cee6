"""Arrays, tensors and pandas objects to checked NumPy arrays."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from pyro_mcd._utils.rows import RowError

Array = NDArray[Any]


def as_array(name: str, values: Any) -> Array:
    """`values` as an array with at least one row."""
    if isinstance(values, torch.Tensor):
        if values.layout != torch.strided:
            raise TypeError(f"{name} is sparse; pass {name}.to_dense()")
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    elif np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked (missing) values")
    elif hasattr(values, "toarray"):
        raise TypeError(f"{name} is sparse; pass {name}.toarray()")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: its rows differ in length") from error
    if array.ndim == 0:
        hint = "; for a file or a dict, make a DataFrame" * isinstance(
            values, str | dict | PathLike
        )
        raise ValueError(f"{name} must have one entry per row, got {type(values).__name__}{hint}")
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    return array


def is_several(x: Any) -> bool:
    if isinstance(x, Mapping):
        return bool(x)
    return isinstance(x, tuple) and bool(x) and all(hasattr(part, "shape") for part in x)


def is_more_than_numbers(x: Any) -> bool:
    """Whether it is a DataFrame with labels, dates or gaps."""
    is_frame = isinstance(x, pd.DataFrame)
    return is_frame and (any(t.kind not in "biuf" for t in x.dtypes) or x.isna().any(axis=None))


def column_names(values: Any) -> tuple[str, ...] | None:
    if isinstance(values, pd.DataFrame):
        return tuple(map(str, values.columns))
    if isinstance(values, pd.Series) and values.name is not None:
        return (str(values.name),)
    return None


def in_fitted_order(name: str, values: Any, fitted: Sequence[str] | None) -> Any:
    """A DataFrame's columns, matched by name to those that were fitted."""
    if fitted is None or not isinstance(values, pd.DataFrame):
        return values
    given = list(map(str, values.columns))
    if given == list(fitted):
        return values
    if missing := [column for column in fitted if column not in given]:
        raise ValueError(f"{name} lacks the columns {missing}, which the model was fitted on")
    if repeated := [column for column in fitted if given.count(column) + fitted.count(column) > 2]:
        raise ValueError(f"{name} cannot be matched by name: the columns {repeated} are repeated")
    return values.iloc[:, [given.index(column) for column in fitted]]


def as_numbers(
    name: str, array: Array, columns: Sequence[str] | None, *, may_lack: bool = False
) -> Array:
    """Finite floats, and NaN if it `may_lack` some, or an error that points at the first other."""
    if array.dtype.kind in "mMc":
        raise ValueError(f"{name} must hold real numbers, got {array.dtype}")
    numbers = array
    if array.dtype.kind in "OUST":
        flat = pd.Series(array.ravel(), dtype=object)
        flat = flat.where(flat.map(lambda v: isinstance(v, int | float | np.number | np.bool_)))
        numbers = flat.to_numpy(dtype=np.float64, na_value=np.nan).reshape(array.shape)
    elif array.dtype != np.float32:
        numbers = array.astype(np.float64, copy=False)
    finite = np.isfinite(numbers) | pd.isna(array) if may_lack else np.isfinite(numbers)
    if not finite.all():
        place = tuple(map(int, np.unravel_index(finite.argmin(), finite.shape)))
        where = ""
        if array.ndim == 2 and (columns or array.shape[1] > 1):
            where = f", column {columns[place[1]]!r}" if columns else f", column {place[1]}"
        value = array[place].item() if isinstance(array[place], np.generic) else array[place]
        missing = isinstance(value, float) or pd.isna(value)
        fault = "missing or non-finite (NaN or inf)" if missing else "non-numeric"
        details = f"{where}: {value!r} ({(~finite).sum()} in all)"
        raise RowError(f"{name} has a {fault} value at", place[0], details)
    return numbers


def index_of(values: Any) -> pd.Index | None:
    return values.index if isinstance(values, pd.DataFrame | pd.Series) else None


def check_same_rows(y: Any, rows: int, index: pd.Index | None, name: str = "y") -> None:
    """`y` must pair up with an x that has this many rows and, if it had one, this index."""
    if (count := len(as_array(name, y))) != rows:
        raise ValueError(
            f"x and {name} differ in length: x has {rows} rows and {name} has {count} rows"
        )
    own = index_of(y)
    if own is not None and index is not None and not own.equals(index) and set(own) == set(index):
        raise ValueError(
            f"x and {name} have the same index in different orders, and rows are paired by "
            f"position. Pass {name}.loc[x.index] to pair them by index, or {name}.to_numpy()."
        )
