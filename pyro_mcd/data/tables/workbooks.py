"""A workbook's sheet as its user sees it."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from pyro_mcd._utils.checks import check_choice
from pyro_mcd._utils.limits import MAX_FILE_BYTES, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.tables.grid import Row, as_table, holds_data, split_header
from pyro_mcd.data.tables.kinds import spells_numbers
from pyro_mcd.data.tables.table_inputs import match_columns

_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_DURATION = re.compile(r"-?PT\d+H\d+M[\d.]+S")

# The top left and the bottom right of a merged cell, as (row, column) counted from 0.
Merge = tuple[tuple[int, int], tuple[int, int]]
# For each line, the merged cells that reach it: their top line, and the columns that they cover.
Merges = dict[int, list[tuple[int, range]]]


def read_sheet(path: Path, name: str | None, wanted: Sequence[str]) -> pd.DataFrame:
    """Its cells as text, except that a fraction stays a number, which has no decimal mark."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as parts:
            size = sum(part.file_size for part in parts.infolist())
        check_limit(f"bytes unpacked from {path}", size, MAX_FILE_BYTES, "split the file")
    with CalamineWorkbook.from_path(path) as book:
        check_choice("sheet", name, (*book.sheet_names, None))
        shown = SheetVisibleEnum.Visible, SheetTypeEnum.WorkSheet
        visible = [each.name for each in book.sheets_metadata if (each.visible, each.typ) == shown]
        if not (name or visible):
            raise ValueError(f"{path} shows no cells; give one of {book.sheet_names} as --sheet")
        sheet = book.get_sheet_by_name(name or visible[0])
    if name or len(visible) == 1:
        return _table(path, sheet, wanted)
    choice = f"Of the sheets {visible}, the first is read; sheet= (--sheet) chooses another."
    try:
        table = _table(path, sheet, wanted)
        match_columns(table, wanted)
        if not (wanted or any(spells_numbers(cells) for _, cells in table.items())):
            raise ValueError("the sheet has no column of numbers, so it may be a cover")
    except ValueError as error:
        raise ValueError(f"{str(error).removesuffix('.')}. {choice}") from error
    notify(choice)
    return table


def _table(path: Path, sheet: CalamineSheet, wanted: Sequence[str]) -> pd.DataFrame:
    merges = _merges(path, sheet)
    names, rows = split_header(path, _filled_down(sheet, merges), wanted)
    # A title or a note is merged across columns too, so only the rows of data are filled that way.
    return as_table(path, names, _filled_across(rows, merges, names), "object")


def _cell(value: Any) -> str | float:
    if isinstance(value, float):
        return str(value).removesuffix(".0") if value.is_integer() else value
    # Calamine leaves a duration of a day or more as the file spells it.
    return str(pd.Timedelta(value) if _ODS_DURATION.fullmatch(str(value)) else value)


def _filled_down(sheet: CalamineSheet, merges: Merges) -> Iterator[Row]:
    values: dict[tuple[int, int], Any] = {}
    for line, cells in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        row = list(map(_cell, cells))
        for top, columns in merges.get(line, ()) if holds_data(row) else ():
            row[columns.start] = values.setdefault((top, columns.start), row[columns.start])
        yield line, row


def _filled_across(rows: Iterator[Row], merges: Merges, names: list[str]) -> Iterator[Row]:
    for line, row in rows:
        for _, columns in merges.get(line, ()):
            for column in range(columns.start + 1, min(columns.stop, len(names))):
                row[column] = row[columns.start] if names[column] else ""
        yield line, row


def _merges(path: Path, sheet: CalamineSheet) -> Merges:
    merges: Merges = defaultdict(list)
    if sheet.start is None or sheet.end is None:
        return merges
    # The rows that calamine gives begin at the first column that is in use.
    (_, first), (last_row, last) = sheet.start, sheet.end
    is_ods = path.suffix.lower() == ".ods"
    found = _ods_merges(path, sheet.name) if is_ods else sheet.merged_cell_ranges or ()
    for (top, left), (bottom, right) in found:
        for row in range(top, min(bottom, last_row) + 1) if first <= left <= last else ():
            merges[row + 1].append((top + 1, range(left - first, right - first + 1)))
    return merges


def _ods_merges(path: Path, name: str) -> Iterator[Merge]:
    """Calamine reports those of Excel's formats only."""

    def count(element: Any, what: str) -> int:
        return int(element.get(f"{_ODS}number-{what}", 1))

    row, sheet = 0, None
    with zipfile.ZipFile(path) as parts, parts.open("content.xml") as content:
        for event, element in iterparse(content, ("start", "end")):
            if event == "start" and element.tag == f"{_ODS}table":
                row, sheet = 0, element.get(f"{_ODS}name")
            elif event == "end" and element.tag == f"{_ODS}table-row":
                column = 0
                for cell in element if sheet == name else ():
                    down, across = count(cell, "rows-spanned"), count(cell, "columns-spanned")
                    if down > 1 or across > 1:
                        yield (row, column), (row + down - 1, column + across - 1)
                    column += count(cell, "columns-repeated")
                row += count(element, "rows-repeated")
                element.clear()
