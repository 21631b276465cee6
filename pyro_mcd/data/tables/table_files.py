"""Tables from text files, workbooks and Parquet as people save them, and plain CSV back."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import ArrowException, input_stream, parquet
from python_calamine import CalamineError, CalamineWorkbook

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.limits import MAX_COLUMNS, MAX_FILE_BYTES, MAX_NUMBERS, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.writing import replacing
from pyro_mcd.data.tables.cells import TEXT, as_text

SEPARATORS = "\t;,|"  # The first wins a tie: a comma beside semicolons is a decimal mark.
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_HEAD_ROWS, _CELLS_AT_ONCE = 200, 500_000
_END = "\0end"
_RULE = "-–—= \t\n\u00a0"  # A row of only these is a ruled line, or as good as empty.
_NOTE = re.compile(r"(?i)\s*(?:(?:data )?(?:source|note)s?:|[#*©] )")
_FORMULA = re.compile(r"(?![+-]\d*\.?\d+\Z)(?:\s*[=+\-@]|[\t\r])")

Row = tuple[int, list[str]]


def read_cells(
    path: Path, encoding: str, separator: str | None, decimal: str | None, sheet: str | None
) -> tuple[pd.DataFrame, str | None]:
    """A file's cells under its header's names, and the separator that parted them.

    Except from Parquet, they are text, indexed by line. Row labels have the name "".
    """
    check_limit(f"bytes in {path}", path.stat().st_size, MAX_FILE_BYTES, "split the file")
    if (suffix := path.suffix.lower()) in (".zip", ".xz", ".7z", ".tgz"):
        raise ValueError(f"{path} is an archive; unpack it, and give the table that is in it")
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path), None
        if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            return _under_header(path, _sheet_rows(path, sheet, decimal or ".")), None
        with input_stream(path.open("rb"), _CODECS.get(suffix)) as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (ArrowException, CalamineError, OSError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as a {suffix} file: {error}") from error
    check_limit(f"bytes unpacked from {path}", len(data), MAX_FILE_BYTES, "split the file")
    try:
        if "\0" in (text := io.TextIOWrapper(io.BytesIO(data), encoding).read()):
            raise UnicodeError("it holds a NUL character")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as {encoding} text ({error}); give its encoding, "
            "as in --encoding cp1252 or --encoding utf-16"
        ) from error
    del data
    separator = separator or max(SEPARATORS, key=lambda mark: _agreeing_rows(text, mark))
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
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _read_parquet(path: Path) -> pd.DataFrame:
    size = parquet.read_metadata(path)
    check_limit(f"columns in {path}", size.num_columns, MAX_COLUMNS, "leave some out")
    check_limit(f"cells in {path}", size.num_rows * size.num_columns, MAX_NUMBERS, "split it")
    table = pd.read_parquet(path)
    # An index that has a name was a column once.
    return table.reset_index(drop=not all(table.index.names)).rename(columns=str)


def _sheet_rows(path: Path, sheet: str | None, decimal: str) -> Iterator[Row]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as parts:
            size = sum(part.file_size for part in parts.infolist())
        check_limit(f"bytes unpacked from {path}", size, MAX_FILE_BYTES, "split the file")
    with CalamineWorkbook.from_path(path) as book:
        check_choice("--sheet", sheet, (*book.sheet_names, None))
        if sheet is None and len(book.sheet_names) > 1:
            notify(f"Of the sheets {book.sheet_names}, the first is read. --sheet chooses another.")
        cells = book.get_sheet_by_name(sheet or book.sheet_names[0])
    for line, values in enumerate(cells.iter_rows() if cells.height else (), 1):
        row = [_spelled(v, decimal) if isinstance(v, float) else str(v) for v in values]
        if "".join(row).strip(_RULE):
            yield line, row


def _spelled(number: float, decimal: str) -> str:
    """With one more zero, 1.234 cannot pass for a thousand."""
    return re.sub(r"\.\d{3}$", r"\g<0>0", str(number).removesuffix(".0")).replace(".", decimal)


def _agreeing_rows(text: str, separator: str) -> int:
    """How many of the first rows it parts alike. A mark within cells misses the header."""
    widths: Counter[int] = Counter()
    with suppress(ValueError):  # If the separator is right, the fault is reported later.
        for _, row in islice(_rows(Path(), text[: 10**7], separator), _HEAD_ROWS):
            widths[len(row)] += 1
    return max((count for width, count in widths.items() if width > 1), default=0)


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
    body, chunks = _above_notes(path, chain(head[start + 1 :], rows), width), []
    while chunk := list(islice(body, max(1, _CELLS_AT_ONCE // width))):
        chunks.append(_as_columns(path, chunk, width))
    if not chunks:
        raise ValueError(f"{path} has a header but no rows")
    return _named(path, pd.concat(chunks).rename_axis("line"), names[:width])


def _above_notes(path: Path, rows: Iterator[Row], width: int) -> Iterator[Row]:
    """Without the last lines, if they are a sentence with no separator or marked as a note."""
    notes: list[Row] = []
    for line, row in rows:
        sentence = len(row) == 1 and re.search(r"[^\W\d]\S* +\S", row[0])
        runs_on = bool(notes) and not any(row[1:])
        notes.append((line, row))
        if not (sentence or runs_on or _NOTE.match(row[0])) or sum(map(bool, row)) >= width:
            yield from notes
            notes = []
    if notes:
        notify(f"{path} is read up to the note on line {notes[0][0]}, {notes[0][1][0][:60]!r}.")


def _as_columns(path: Path, rows: list[Row], width: int) -> pd.DataFrame:
    for line, row in rows:
        if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
            raise ValueError(
                f"{path}, line {line}: it has {len(row)} values, but the header has {width} names. "
                "Correct it, delete it if it is a note, or pass --separator if that is in doubt."
            )
    lines, cells = zip(*rows, strict=True)
    columns = islice(zip(*cells, strict=False), width)
    return pd.DataFrame(dict(enumerate(columns)), list(lines), dtype=TEXT)


def _named(path: Path, table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    for place in (place for place, name in enumerate(names) if not name):
        if not (used := as_text(table[place]) != "").any():
            del table[place]
        elif place:
            raise ValueError(f"{path}, line {used.idxmax()}: a value has no name in the header")
    table = table.rename(columns=dict(enumerate(names)))
    if repeated := list(table.columns[table.columns.duplicated()]):
        raise ValueError(f"{path} repeats the column names {repeated}")
    return table
