"""Tables from text files, workbooks and Parquet as people save them, and plain CSV back."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import ArrowException, input_stream, parquet
from python_calamine import CalamineError

from pyro_mcd._utils.limits import MAX_COLUMNS, MAX_FILE_BYTES, MAX_NUMBERS, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.writing import replacing
from pyro_mcd.data.tables.cells import TEXT, Cells
from pyro_mcd.data.tables.grid import HEAD_ROWS, UNNAMED, Row, as_table, holds_data, split_header
from pyro_mcd.data.tables.workbooks import read_sheet

SEPARATORS = "\t;,|"  # The first wins a tie: a comma beside semicolons is a decimal mark.
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_HEAD_CHARACTERS, _CELLS_AT_ONCE = 10**7, 10**5
_END = "\0end"
_FORMULA = re.compile(r"(?![+-]\d*\.?\d+\Z)(?:\s*[=+\-@]|[\t\r])")


def read_cells(
    path: Path, encoding: str, separator: str | None, sheet: str | None, wanted: Sequence[str]
) -> tuple[pd.DataFrame, str | None]:
    """A file's cells under its header's names, and the separator that parted them.

    Except from Parquet, they are yet to be typed, and indexed by line.
    """
    check_limit(f"bytes in {path}", path.stat().st_size, MAX_FILE_BYTES, "split the file")
    if (suffix := path.suffix.lower()) in (".zip", ".xz", ".7z", ".tgz"):
        raise ValueError(f"{path} is an archive; unpack it, and give the table that is in it")
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path), None
        if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            return read_sheet(path, sheet, wanted), None
        with input_stream(path.open("rb"), _CODECS.get(suffix)) as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (ArrowException, CalamineError, OSError, ParseError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as a {suffix} file: {error}") from error
    check_limit(f"bytes unpacked from {path}", len(data), MAX_FILE_BYTES, "split the file")
    try:
        head = io.TextIOWrapper(io.BytesIO(data), encoding).read()[:_HEAD_CHARACTERS]
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as {encoding} text ({error}); give its encoding, "
            "as in --encoding cp1252 or --encoding utf-16"
        ) from error
    separator = separator or _separator(path, head)
    if len(separator) != 1:
        raise ValueError(f"separator must be one character, got {separator!r}")
    lines = io.TextIOWrapper(io.BytesIO(data), encoding)
    names, rows = split_header(path, _rows(path, lines, separator), wanted)
    return as_table(path, names, rows, TEXT), separator


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which keeps it text."""
    table = table.rename(columns=_inert)
    for name in table.select_dtypes(exclude=["number", "bool", "datetime"]):
        table[name] = table[name].astype(object).map(_inert)
    size = 1 + _CELLS_AT_ONCE // table.shape[1]
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        for start in range(0, len(table), size):
            rows = table.iloc[start : start + size].copy()
            for name in rows.select_dtypes(np.float64):
                rows[name] = _digits(rows[name])
            rows.to_csv(file, header=not start, index=False, lineterminator="\n")


def _digits(numbers: Cells) -> Cells:
    """As Python writes them. Arrow is far quicker, and does the same for ordinary fractions."""
    values = numbers.to_numpy(float, na_value=np.nan)
    text = pa.array(values, from_pandas=True).cast("string").to_numpy(zero_copy_only=False)
    unusual = (abs(values) < 1e-4) | (abs(values) >= 1e10) | (values.round() == values)
    text[unusual] = [*map(repr, values[unusual].tolist())]
    return pd.Series(text, numbers.index, object)


def _inert(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _read_parquet(path: Path) -> pd.DataFrame:
    size = parquet.read_metadata(path)
    check_limit(f"columns in {path}", size.num_columns, MAX_COLUMNS, "leave some out")
    check_limit(f"cells in {path}", size.num_rows * size.num_columns, MAX_NUMBERS, "split it")
    table = pd.read_parquet(path)
    # An index is data unless it only numbers the rows.
    if table.index.names == [None] and table.index.dtype.kind != "i":
        table = table.rename_axis(UNNAMED)
    return table.reset_index(drop=not any(table.index.names)).rename(columns=str)


def _separator(path: Path, text: str) -> str:
    # Spaces are common within cells, so they count only between quoted ones, as R writes them.
    marks = SEPARATORS + " " * ('" "' in text)
    agreeing = {mark: _agreeing_rows(text, mark) for mark in marks}
    if not any(agreeing.values()) and _agreeing_rows(text, " ") > 1:
        notify(f"{path} is read as one column. If spaces part its values, pass --separator ' '.")
    return max(agreeing, key=agreeing.__getitem__)


def _agreeing_rows(text: str, separator: str) -> int:
    """How many of the first rows it parts alike. A mark within cells misses the header."""
    widths: Counter[int] = Counter()
    with suppress(ValueError):  # If the separator is right, the fault is reported later.
        rows = (row for _, row in _rows(Path(), io.StringIO(text), separator))
        for row in islice(filter(holds_data, rows), HEAD_ROWS):
            widths[len(row)] += 1
    del widths[1]
    # The header may be one short, as R writes it.
    return max((count + (width - 1 in widths) for width, count in widths.items()), default=0)


def _rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Each row, with the number of its first line."""
    reader, line = csv.reader(chain(lines, [_END]), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if row and row[-1].endswith(_END):
                if row != [_END]:
                    raise csv.Error("a quotation mark is never closed")
            else:
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}") from error
