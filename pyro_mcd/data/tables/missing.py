"""Codes that stand for a missing value, such as -200 in a sensor's log."""

import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd.data.tables.cells import Cells, as_text, typed_table

Codes = tuple[float | str, ...]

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


def without_codes(table: pd.DataFrame, codes: Codes) -> pd.DataFrame:
    """With a gap wherever a cell is one of the codes, as a number or as text."""
    table = table.copy(deep=False)
    for place in range(table.shape[1]) if codes else ():
        cells = table.iloc[:, place]
        if (coded := _is_code(cells, codes)).any():
            # Integers stay integers, which a target needs to be read as classes.
            nullable = cells.convert_dtypes() if cells.dtype.kind in "iu" else cells
            table.isetitem(place, nullable.mask(coded).array)
    return table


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
