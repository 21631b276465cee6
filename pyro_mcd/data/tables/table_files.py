"""Tables from CSV, TSV and Parquet files as people save them, and plain CSV back."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_mcd._utils.limits import MAX_COLUMNS, MAX_FILE_BYTES, MAX_NUMBERS, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.writing import replacing
from pyro_mcd.data.tables.cells import TEXT, as_text

SEPARATORS = "\t;|,"  # The comma comes last, since it may be a decimal mark.
_SNIFFED_LINES, _HEAD_ROWS, _CELLS_AT_ONCE = 20, 200, 500_000
_END = "\0end"
_RULE = "-–—= \t\n\u00a0"  # A row of only these is a ruled line, or as good as empty.
_TOTALS = r"(?i)(grand )?(total|totals|sum):?"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")

Row = tuple[int, list[str]]


def read_table(
    path: Path, *, encoding: str = "utf-8-sig", separator: str | None = None
) -> tuple[pd.DataFrame, str | None]:
    """A file's cells under its header's names, and the separator that parted them.

    A text file's cells are text, indexed by line. Titles and empty rows and columns are left out.
    """
    check_limit(f"bytes in {path}", path.stat().st_size, MAX_FILE_BYTES, "split the file")
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path), None
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise ValueError(
            f"{path} is not CSV, TSV or Parquet; unpack it, or save it as one of those"
        )
    try:
        text = path.read_text(encoding=encoding)
        if "\0" in text:
            raise UnicodeError
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as {encoding} text; give its encoding, "
            "as in --encoding cp1252 or --encoding utf-16"
        ) from error
    separator = separator or _sniff(text)
    if len(separator) != 1:
        raise ValueError(f"the separator must be one character, got {separator!r}")
    return _under_header(path, _rows(path, text, separator)), separator


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which keeps it text."""
    table = table.rename(columns=_inert)
    for name in table.select_dtypes(exclude=["number", "bool", "datetime"]):
        table[name] = table[name].astype(object).map(_inert)
    with replacing(path) as partial:
        table.to_csv(partial, index=False, lineterminator="\n")


def _inert(value: object) -> object:
    if not isinstance(value, str) or re.fullmatch(r"[+-]?\d*\.?\d+", value):
        return value
    return f"'{value}" if _FORMULA.match(value) else value


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import ArrowException, parquet

    try:
        size = parquet.read_metadata(path)
        check_limit(f"columns in {path}", size.num_columns, MAX_COLUMNS, "leave some out")
        check_limit(f"cells in {path}", size.num_rows * size.num_columns, MAX_NUMBERS, "split it")
        table = pd.read_parquet(path)
    except ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error
    # An index that has a name was a column once.
    return table.reset_index(drop=not all(table.index.names)).rename(columns=str)


def _sniff(text: str) -> str:
    # The last rows show the separator without the titles that may stand above the header.
    lines = [line for line in text[-(10**6) :].split("\n") if line.strip(" \t,;|")]
    sample = "\n".join(lines[-_SNIFFED_LINES:])
    # What is quoted says nothing about the separator, and misleads the sniffer.
    sample = re.sub(r'"[^"]*"', "x", sample)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff(sample, SEPARATORS).delimiter
    except csv.Error:  # The rows are uneven, which is then reported with its line.
        return max(reversed(SEPARATORS), key=sample.count)


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    """The rows that hold anything, each with the number of its first line."""
    lines = chain(io.StringIO(text if text.endswith("\n") else text + "\n"), [_END])
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if row and row[-1].endswith(_END):
                if row != [_END]:
                    raise csv.Error("a quotation mark is never closed")
            elif "".join(row).strip(_RULE if len(row) > 1 else None):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}") from error


def _under_header(path: Path, rows: Iterator[Row]) -> pd.DataFrame:
    head = list(islice(rows, _HEAD_ROWS))
    if not head:
        raise ValueError(f"{path} is empty")
    # A header is as full as the data, but pandas and R leave their row labels unnamed.
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in head]
    full = np.quantile(filled, 0.75, method="lower")
    start = next(i for i, (_, row) in enumerate(head) if filled[i] + (not row[0].strip()) >= full)
    names = as_text(pd.Series(head[start][1])).tolist()
    check_limit(f"columns in {path}", len(names), MAX_COLUMNS, "leave some out")
    width = max(place for place, name in enumerate(names) if name) + 1
    body, chunks = chain(head[start + 1 :], rows), []
    while chunk := list(islice(body, max(1, _CELLS_AT_ONCE // width))):
        chunks.append(_as_columns(path, chunk, width))
    if not chunks:
        raise ValueError(f"{path} has a header but no rows")
    table = pd.concat(chunks).rename_axis("line")
    if re.fullmatch(_TOTALS, str(table.iloc[-1, 0]).strip()):
        raise ValueError(
            f"{path}, line {table.index[-1]}: this looks like a row of totals; remove it"
        )
    return _named(path, table, names[:width])


def _as_columns(path: Path, rows: list[Row], width: int) -> pd.DataFrame:
    for line, row in rows:
        if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
            raise ValueError(
                f"{path}, line {line}: it has {len(row)} values, but the header has {width} names. "
                "Correct it or, if the columns are parted wrongly, pass --separator."
            )
    lines, cells = zip(*rows, strict=True)
    columns = islice(zip(*cells, strict=False), width)
    return pd.DataFrame(dict(enumerate(columns)), list(lines), dtype=TEXT)


def _named(path: Path, table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    for place in (place for place, name in enumerate(names) if not name):
        used = as_text(table[place]) != ""
        if place == 0 and used.any():
            notify(f"The first column of {path} has no name: it is left out, as row labels.")
        elif used.any():
            raise ValueError(f"{path}, line {used.idxmax()}: a value has no name in the header")
    table = table.set_axis(names, axis=1).drop(columns="", errors="ignore")
    if table.columns.has_duplicates:
        raise ValueError(
            f"{path} repeats the column names {list(table.columns[table.columns.duplicated()])}"
        )
    return table
