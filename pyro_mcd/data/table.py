"""A numeric table from a CSV file, as people save them."""

import csv
import io
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_mcd.checks import check_choice
from pyro_mcd.notices import notify

SEPARATORS = "\t;|,"  # The comma comes last, since it may be a decimal mark.
_PLAIN = r"[+-]?(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:[eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+(?:[{mark}]\d*)?"
_GROUP_MARKS = {".": ", '\u00a0\u202f", ",": ". '\u00a0\u202f"}


def read_table(
    path: Path, *, encoding: str = "utf-8-sig", decimal: str | None = None
) -> pd.DataFrame:
    """The file's numbers, under its header's names. Titles and empty rows and columns are left out.

    Args:
        path: a file with one header row, and any common separator.
        encoding: its text encoding.
        decimal: "." or ",". Without it the numbers must show which they use.
    """
    try:
        text = path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as {encoding} text; give its encoding, as in --encoding cp1252"
        ) from error
    rows, separator = _split(path, text)
    cells = _under_header(path, rows)
    stacked = cells.stack(future_stack=True).str.replace("\u2212", "-")
    assert isinstance(stacked, pd.Series)
    decimal = decimal or _decimal_mark(path, stacked.dropna(), separator)
    check_choice("decimal", decimal, ".,")
    if not (readable := _is_number(stacked, decimal)).all():
        (line, column), value = stacked[~readable].index[0], stacked[~readable].iloc[0]
        fault = "is empty" if pd.isna(value) else f"holds {value!r}, which is not a number"
        raise ValueError(
            f"{path}, line {line}: the column {column!r} {fault} ({(~readable).sum()} in all)"
        )
    plain = stacked.str.replace(f"[{_GROUP_MARKS[decimal]}]", "", regex=True)
    numbers = plain.str.replace(decimal, ".").to_numpy(dtype=object).astype(np.float64)
    return pd.DataFrame(numbers.reshape(cells.shape), columns=cells.columns)


def find_column(table: pd.DataFrame, name: str) -> str:
    """The column called `name`, in any letter case if that leaves no doubt."""
    if name in table:
        return name
    matches = [column for column in table if str(column).casefold() == name.strip().casefold()]
    if len(matches) != 1:
        raise ValueError(f"there is no column {name!r}; the columns are {list(table.columns)}")
    return str(matches[0])


def _split(path: Path, text: str) -> tuple[pd.DataFrame, str]:
    """The cells as text, indexed by line number."""
    lines = text.split("\n")
    # The last rows show the separator without the titles that may stand above the header.
    sample = "\n".join([line for line in lines if line.strip(" \t,;|")][-20:])
    if not sample:
        raise ValueError(f"{path} is empty")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        separator = sniffer.sniff(sample, SEPARATORS).delimiter
    except csv.Error:
        separator = ","  # Uneven rows are then reported with their line.
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    by_line = {}
    try:
        for row in reader:
            by_line[reader.line_num] = [cell.strip() or None for cell in row]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from error
    columns = zip_longest(*by_line.values())
    rows = pd.DataFrame(dict(enumerate(columns)), index=list(by_line), dtype=object)
    return rows.dropna(how="all"), separator


def _under_header(path: Path, rows: pd.DataFrame) -> pd.DataFrame:
    # A header is as wide as the data, but pandas and R leave their row labels unnamed.
    width = rows.notna().sum(axis=1)
    is_full = width + rows[0].isna() >= max(2, width.median())
    if not is_full.any():
        raise ValueError(f"{path} has no columns parted by commas, semicolons or tabs")
    rows = rows.loc[is_full.idxmax() :].dropna(axis=1, how="all")
    names, cells = rows.iloc[0], rows.iloc[1:]
    if cells.empty:
        raise ValueError(f"{path} has a header but no rows")
    if pd.isna(names.iloc[0]):
        notify(
            f"The first column of {path} has no name, so it is taken as row labels and left out."
        )
        names, cells = names.iloc[1:], cells.iloc[:, 1:]
    if (unnamed := cells.loc[:, names.isna()].notna().any(axis=1)).any():
        raise ValueError(f"{path}, line {unnamed.idxmax()}: a value has no name in the header")
    if names.duplicated().any():
        raise ValueError(f"{path} repeats the column names {list(names[names.duplicated()])}")
    return cells.set_axis(list(names), axis=1)


def _is_number(cells: "pd.Series[str]", mark: str) -> "pd.Series[bool]":
    pattern = f"{_PLAIN}|{_GROUPED}".format(mark=mark, groups=_GROUP_MARKS[mark])
    return cells.str.fullmatch(f"(?:{pattern})", na=False).astype(bool)


def _decimal_mark(path: Path, cells: "pd.Series[str]", separator: str) -> str:
    point, comma = _is_number(cells, "."), _is_number(cells, ",")
    if (point != comma).any():
        return "." if point.sum() >= comma.sum() else ","
    # Only numbers such as 1.234 are left. A point is a decimal unless semicolons put it in doubt.
    doubtful = cells[point & cells.str.contains("[.,]" if separator == ";" else ",")]
    if len(doubtful):
        raise ValueError(
            f"{path}, line {doubtful.index[0][0]}: {doubtful.iloc[0]!r} could have a decimal or a "
            "thousands mark; say which is the decimal mark, with --decimal . or --decimal ,"
        )
    return "."
