"""The table within a file's rows: below any titles, under its header, and above any notes."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd._utils.limits import MAX_COLUMNS, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.tables.cells import ANY_MISSING, as_text

HEAD_ROWS, _CELLS_AT_ONCE = 200, 200_000
UNNAMED = "Unnamed: 0"  # As pandas calls a first column that has no name.
# One or two dashes are a gap, so a ruled line has a longer run.
_NO_DATA = re.compile(r"[\s\0]*|(?=[-–—=\s\0]*[-–—=]{3})[-–—=\s\0]*")
_NOTE = re.compile(r"(?i)\s*(?:(?:data )?(?:source|note)s?:|[#*©] )")
_YEAR = re.compile(r"(?:19|20)\d\d")
_FORMS = {"number": r"\W*\d[\d.,'’\s]*(?:[eE][-+]?\d+)?\W*", "figures": r"\W*\d.*"}

# The number of a line, and its cells. They are text, except for a workbook's fractions.
Row = tuple[int, list[Any]]
TextRows = Sequence[list[str]]


def split_header(
    path: Path, rows: Iterator[Row], wanted: Sequence[str]
) -> tuple[list[str], Iterator[Row]]:
    """The columns' names, with "" for a column that has none, and the rows of data."""
    rows, ahead = tee(rows)
    head = list(islice((row for row in ahead if holds_data(row[1])), HEAD_ROWS))
    if not head:
        raise ValueError(f"{path} is empty")
    texts = [[str(cell).strip() for cell in row] for _, row in head]
    start = _header_place([line for line, _ in head], texts)
    names, below = as_text(pd.Series(texts[start])).tolist(), texts[start + 1 :]
    check_limit(f"columns in {path}", len(names), MAX_COLUMNS, "leave some out")
    line = head[start][0]
    # A line that has several of the names that are wanted is the header, whatever it looks like.
    if _is_data(names, below) and not (len(wanted) > 1 and set(wanted) <= set(names)):
        if not _are_names(names, below):
            raise ValueError(
                f"{path} has no header: line {line}, {_shown(names)}, is like the rows below it. "
                "Add a line of names or, if these are the names, put a word before each number."
            )
        notify(f"The columns of {path} are named {_shown(names)}. If that is data, add a header.")
    if start:
        first, last = head[0][0], head[start - 1][0]
        lines = f"line {first}" if start == 1 else f"lines {first} to {last}"
        notify(
            f"{path} is read from its header on line {line}, {_shown(names)}. That "
            f"skips {lines}, beginning {_shown(texts[0])}."
        )
    longer = [row for row in below if len(row) == len(names) + 1]
    if 2 * len(longer) > len(below) and any(row[-1] for row in longer):
        names.insert(0, "")  # R's write.table gives its row labels no cell in the header.
    width = max(place for place, name in enumerate(names) if name) + 1
    body = (row for row in rows if row[0] > line)
    if width == 1:
        return names[:1], _with_gaps(body)
    return names[:width], _above_notes(path, (row for row in body if holds_data(row[1])), width)


def holds_data(row: list[Any]) -> bool:
    """Unless it is empty, or a ruled line."""
    if row and str(row[0])[-1:].isalnum():  # Most rows show it at once.
        return True
    return not _NO_DATA.fullmatch("\0".join(map(str, row)))


def as_table(path: Path, names: list[str], rows: Iterator[Row], dtype: str) -> pd.DataFrame:
    """Indexed by line. Only the first column may hold values without a name."""
    chunks, size = [], max(1, _CELLS_AT_ONCE // len(names))
    while len(chunk := _as_columns(path, islice(rows, size), len(names), dtype)):
        chunks.append(chunk)
    if not chunks:
        raise ValueError(f"{path} has a header but no rows")
    table = pd.concat(chunks).rename_axis("line")
    for place in (place for place, name in enumerate(names) if not name):
        if not (used := as_text(table[place]) != "").any():
            del table[place]
        elif place:
            raise ValueError(f"{path}, line {used.idxmax()}: a value has no name in the header")
    table = table.rename(columns=lambda place: names[place] or UNNAMED)
    if repeated := list(table.columns[table.columns.duplicated()]):
        raise ValueError(f"{path} repeats the column names {repeated}")
    return table


def _header_place(lines: Sequence[int], rows: TextRows) -> int:
    """The first row that is as full as the data, unless it is data under a header one short."""
    filled = [sum(map(bool, row)) for row in rows]
    full = np.quantile(filled, 0.75, method="lower")
    # An empty first cell counts, because pandas and R leave their row labels unnamed.
    start = next(i for i, row in enumerate(rows) if filled[i] + (not row[0]) >= full)
    if not start or lines[start - 1] + 1 != lines[start]:
        return start
    # A title in a spreadsheet is one cell, with empty ones beside it.
    may_be_header = filled[start - 1] >= max(full - 1, min(2, len(rows[start - 1])))
    return start - 1 if may_be_header and _is_data(rows[start], rows[start + 1 :]) else start


def _form(cell: str) -> str:
    return next((form for form, shape in _FORMS.items() if re.fullmatch(shape, cell)), "word")


def _size(cell: str) -> str:
    """What tells a wavelength or a year from the numbers below it."""
    return "year" if _YEAR.fullmatch(cell) else re.sub(r"[.,].*", ".", re.sub(r"-?\d", "9", cell))


def _likeness(row: list[str], below: TextRows, trait: Callable[[str], str]) -> dict[int, float]:
    """For the place of each cell that has values below it, the share of them with its trait."""
    shares = {}
    for place, cell in enumerate(row):
        column = (other[place] for other in below if place < len(other))
        traits = [trait(each) for each in column if each.lower() not in ANY_MISSING]
        if traits and cell.lower() not in ANY_MISSING:
            shares[place] = traits.count(trait(cell)) / len(traits)
    return shares


def _is_data(row: list[str], below: TextRows) -> bool:
    """Whether every cell has its column's form, and some are figures or half of them recur."""
    if min((shares := _likeness(row, below, _form)).values(), default=0) <= 1 / 4:
        return False
    recurring = sum(map(bool, _likeness(row, below, str).values()))
    return any(_form(row[place]) != "word" for place in shares) or 2 * recurring >= len(shares)


def _are_names(names: list[str], below: TextRows) -> bool:
    """Whether its numbers are a long, even scale, or are in order and unlike those below them."""
    figures = {place: name for place, name in enumerate(names) if _form(name) != "word"}
    steps = np.diff(pd.to_numeric([*figures.values()], errors="coerce"))
    if len(steps) > 2 and np.ptp(steps) < abs(steps[0]) / 10:
        return True
    # Any two numbers are in some order, so two must be years, or pandas's 0 and 1.
    in_order = abs(np.sign(steps).sum()) == len(steps) > 1
    is_scale = in_order or names[-2:] == ["0", "1"] or any(map(_YEAR.fullmatch, names))
    shares = _likeness(names, below, _size)
    return is_scale and all(shares.get(place, 0) < 1 / 20 for place in figures)


def _with_gaps(rows: Iterator[Row]) -> Iterator[Row]:
    """In a table of one column, an empty line is a gap if a row follows it."""
    blank: list[Row] = []
    for line, row in rows:
        if not row:
            blank.append((line, [""]))
        elif holds_data(row) or not "".join(row).strip():
            yield from (*blank, (line, row))
            blank = []


def _shown(cells: Sequence[str]) -> str:
    return repr(", ".join(filter(None, cells))[:60])


def _above_notes(path: Path, rows: Iterator[Row], width: int) -> Iterator[Row]:
    """Without the last lines, if they are a sentence with no separator or marked as a note."""
    notes: list[Row] = []
    for line, row in rows:
        first = str(row[0])
        sentence = len(row) == 1 and re.search(r"[^\W\d]\S* +\S", first)
        runs_on = bool(notes) and not any(row[1:])
        notes.append((line, row))
        is_note = sentence or runs_on or _NOTE.match(first)
        if not is_note or (len(row) >= width and _is_filled(row[1:width])):
            yield from notes
            notes = []
    if notes:
        notify(f"{path} is read up to the note on line {notes[0][0]}, {notes[0][1][0][:60]!r}.")


def _is_filled(cells: list[Any]) -> bool:
    return all(cells) or any(_form(str(cell)) == "number" for cell in cells)


def _as_columns(path: Path, rows: Iterator[Row], width: int, dtype: str) -> pd.DataFrame:
    """The cells go into one list, since many lists that live on keep the garbage collector busy."""
    lines: list[int] = []
    cells: list[Any] = []
    for line, row in rows:
        if len(row) != width and (len(row) < width or "".join(map(str, row[width:])).strip()):
            raise ValueError(
                f"{path}, line {line}: it has {len(row)} values, but the header has {width} names. "
                "Correct it, delete it if it is a note, or pass --separator if that is in doubt."
            )
        lines.append(line)
        cells += row[:width]
    columns = {place: cells[place::width] for place in range(width)}
    return pd.DataFrame(columns, np.array(lines, np.int64), dtype=dtype)
