"""Codes that stand for a missing value, such as -200 in a sensor's log."""

import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd.data.arrays import as_array, is_several
from pyro_mcd.data.tables.cells import Cells, as_text
from pyro_mcd.data.tables.kinds import typed_table

Codes = tuple[float | str, ...]

# The key in the `attrs` of a table from `read_table`.
READ_WITH = "pyro_mcd.missing"
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


def as_codes(missing: Any) -> Codes:
    """From one code or several. Text that spells a number is that number."""
    if missing is None:
        return ()
    is_one = isinstance(missing, str | Mapping) or not isinstance(missing, Iterable)
    codes = [missing] if is_one else list(missing)
    if not all(isinstance(code, str | Real) and not isinstance(code, bool) for code in codes):
        raise ValueError(f"missing must be numbers or words, such as [-200], got {missing!r}")
    texts = (str(code).strip() for code in codes)
    return tuple(float(text) if _NUMBER.fullmatch(text) else text for text in texts)


def codes_read_with(x: Any) -> Codes:
    """Those that `read_table` was given, unless a column that was made since holds one."""
    codes = as_codes(x.attrs.get(READ_WITH)) if isinstance(x, pd.DataFrame) else ()
    return codes if without_codes(x, codes) is x else ()


def without_codes(values: Any, codes: Codes) -> Any:
    """Any x or y, with a gap wherever it holds a code. It is the same object if it holds none."""
    if not codes or values is None:
        return values
    if isinstance(values, Mapping):
        return {key: without_codes(part, codes) for key, part in values.items()}
    if is_several(values):
        return tuple(without_codes(part, codes) for part in values)
    if isinstance(values, pd.DataFrame):
        return _table_without(values, codes)
    if isinstance(values, pd.Series):
        return _column_without(values, codes)
    array = as_array("x", values)
    cells = pd.Series(values if isinstance(values, pd.Categorical) else array.ravel())
    if (gapped := _column_without(cells, codes)) is cells:
        return values
    return gapped.array if array.ndim == 1 else gapped.to_numpy().reshape(array.shape)


def _table_without(table: pd.DataFrame, codes: Codes) -> pd.DataFrame:
    gapped = table
    for place, (_, cells) in enumerate(table.items()):
        if (column := _column_without(cells, codes)) is not cells:
            gapped = table.copy(deep=False) if gapped is table else gapped
            gapped.isetitem(place, column.array)
    return gapped


def _column_without(cells: Cells, codes: Codes) -> Cells:
    if not (coded := _is_code(cells, codes)).any():
        return cells
    # Integers stay integers, which a target needs to be read as classes.
    return (cells.convert_dtypes() if cells.dtype.kind in "iu" else cells).mask(coded)


def typed_without_codes(table: pd.DataFrame, codes: Codes, *how: Any) -> pd.DataFrame:
    """A word must go before its column is typed, but -1,000 is known as a number only after."""
    return without_codes(typed_table(without_codes(table, codes), *how), codes)


def _is_code(cells: Cells, codes: Codes) -> Any:
    numbers = [code for code in codes if isinstance(code, float)]
    if cells.dtype.kind in "iuf":
        # Unlike `isin`, this compares in the column's own precision.
        return np.any([cells.eq(code).fillna(False) for code in numbers], axis=0)
    text = as_text(cells).str.lower()
    words = [code.lower() for code in codes if isinstance(code, str)]
    # With three digits after it, a comma may be a thousands mark.
    plain = text.str.replace(r",(\d\d?|\d{4,})$", r".\1", regex=True)
    spelled = plain.where(plain.str.fullmatch(_NUMBER.pattern, na=False)).astype("Float64")
    return (text.isin(words) | spelled.isin(numbers)).to_numpy(bool)
