"""What a column holds: numbers, dates, yes or no, or labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.tables import dates, numerals
from pyro_mcd.data.tables.cells import (
    IF_LABELS,
    LIMIT,
    MISSING,
    NONE,
    TEXT,
    Cells,
    Spelling,
    as_text,
    is_missing,
    matches,
    refuse_unread,
    where,
)

ColumnKind = Literal["number", "boolean", "date", "category"]
_YES_OR_NO = {"true": True, "yes": True, "false": False, "no": False}
_SHORT_YES_OR_NO = {"y": True, "t": True, "1": True, "n": False, "f": False, "0": False}


def typed_table(
    table: pd.DataFrame,
    spelling: Spelling = Spelling(),
    kinds: Mapping[Any, ColumnKind] | None = None,
) -> pd.DataFrame:
    """Each column in the type that `kinds` gives it, or that most of its cells call for."""
    kinds = kinds or {}
    columns = {name: _plainly_typed(table[name], kinds.get(name)) for name in table.columns}
    texts = {name: cells for name, cells in columns.items() if cells.dtype == TEXT}
    present = {name: cells.mask(is_missing(cells)) for name, cells in texts.items()}
    present |= {
        n: numerals.without_unit(c) for n, c in present.items() if kinds.get(n) in (None, "number")
    }
    found = {name: kinds.get(name) or _kind_of_text(present[name], texts[name]) for name in texts}
    # A number that stands among text as a number has no decimal mark, and takes that of the text.
    floats = {name: _are_floats(table[name]) for name, kind in found.items() if kind == "number"}
    written = (present[name][~own] if own.any() else present[name] for name, own in floats.items())
    mark = spelling.decimal or numerals.decimal_mark([*written], spelling)
    spelling = replace(spelling, decimal=mark)
    for name in floats if mark != "." else ():
        present[name] = present[name].mask(floats[name], present[name].str.replace(".", mark))
    parsers = {"number": numerals.read_numbers, "boolean": _read_booleans, "date": dates.read_dates}
    for name, kind in found.items():
        parse, text = parsers.get(kind), present.pop(name)  # Its memory serves the next column.
        columns[name] = parse(text, spelling) if parse else texts[name]
        if kind == "number" and name not in kinds:
            numerals.check_no_labels(text, columns[name], mark)
            numerals.check_no_long_codes(text, columns[name])
    return pd.DataFrame(columns, index=table.index)


def kind_of(cells: Cells) -> ColumnKind:
    """That of a column of `typed_table`."""
    kinds: dict[str, ColumnKind] = {"b": "boolean", "M": "date", "i": "number", "u": "number"}
    return "number" if cells.dtype.kind == "f" else kinds.get(cells.dtype.kind, "category")


def spells_numbers(cells: Cells) -> bool:
    return _kind_of_text(text := as_text(cells), text) == "number"


def check_not_censored(cells: Cells) -> None:
    """Measurements with limits among them, such as <0.5, are neither numbers nor classes."""
    if matches(as_text(cells), LIMIT).any() and spells_numbers(cells):
        spelled_numbers(cells)


def spelled_numbers(cells: Cells) -> Any:
    typed = typed_table(cells.to_frame(), Spelling(), {cells.name: "number"})
    return typed[cells.name].to_numpy(float, na_value=np.nan)


def _plainly_typed(cells: Cells, kind: ColumnKind | None) -> Cells:
    """Text, or a type that needs no parsing and agrees with `kind`."""
    if isinstance(cells.dtype, pd.CategoricalDtype) and kind in (None, "category"):
        return cells
    held = pd.api.types.infer_dtype(cells) if cells.dtype == object else ""
    if held in ("floating", "integer", "mixed-integer-float", "decimal"):
        cells = pd.to_numeric(cells)
    elif isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    elif cells.dtype.kind == "m":
        cells = cells.dt.total_seconds()
    elif cells.dtype.kind == "M":
        times = pd.Series(pd.to_datetime(cells, utc=True))
        cells = times if dates.has_zone(cells) else times.dt.tz_localize(None)
    elif cells.dtype.kind == "c":
        raise ValueError(f"the column {cells.name!r} holds complex numbers")
    own = kind_of(cells)
    if own == "number" and (infinite := np.isinf(cells.to_numpy(float, na_value=np.nan))).any():
        raise ValueError(f"{where(cells, infinite)}, which is not finite")
    agrees = kind in (None, own) or (kind, own) == ("number", "boolean")
    if agrees and own != "category":
        return cells
    text = as_text(cells)
    if kind in (None, "number") and (seconds := dates.read_seconds(text)) is not None:
        if kind is None:
            notify(f"{cells.name!r} is read as times, in seconds. {IF_LABELS}")
        return seconds
    return text


def _are_floats(cells: Cells) -> Any:
    if cells.dtype != object:
        return np.zeros(len(cells), bool)
    return np.array([isinstance(cell, float) for cell in cells], bool)


def _kind_of_text(present: Cells, whole: Cells) -> ColumnKind:
    """`present` lacks whatever in the `whole` column may be a gap."""
    text = present.dropna()
    if text.empty:
        return "category"
    if dates.are_compact(text).all():
        return "date"

    def prevail(fitting: Cells) -> Any:
        """In most rows, or in most of the values, since one mark may fill most rows."""
        return fitting.mean() > 1 / 2 or text[fitting].nunique() > 2 * text[~fitting].nunique()

    if prevail(numerals.are_numbers(text)):
        return "number"
    lower = text.str.lower()
    if lower.isin(_YES_OR_NO).all() or set(lower.unique()) == {"y", "n"}:
        # Beside gaps, None is a third answer.
        is_third = whole.str.lower().isin(NONE).any() and is_missing(whole, MISSING).any()
        return "category" if is_third else "boolean"
    return "date" if prevail(dates.are_dates(lower)) else "category"


def _read_booleans(text: Cells, spelling: Spelling) -> Cells:
    values = (
        text.str.lower().astype("category").map(_YES_OR_NO | _SHORT_YES_OR_NO, na_action="ignore")
    )
    refuse_unread(text, values.isna(), "yes or no")
    return values.astype(object).astype("boolean")
