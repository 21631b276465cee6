"""Rows that sum up the others. Their numbers show it, and a name only adds to the evidence."""

import re
from contextlib import suppress
from itertools import takewhile
from math import inf, isclose, isfinite
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.rows import row_name
from pyro_mcd.data.arrays import Array, as_array
from pyro_mcd.data.tables.cells import Cells, Spelling, as_text, matches
from pyro_mcd.data.tables.kinds import typed_table

# An unnamed row is a summary if a row of data would match so closely less often than this: with
# all its numbers, or with one sum alone, as in a total that also shows a rate.
CHANCE_OF_ALL, CHANCE_OF_ONE = 1e-3, 1e-5
# A sum alone must also be this many times its largest term.
TOTAL_OVER_TERM = 3
CLOSING_ROWS = 8
_NAMED = re.compile(
    r"(?i)\s*(?:grand |overall )?(?:(?P<sum>totals?|sum)|(?P<mean>average|avg|mean)|(?P<size>count)"
    r"|(?P<median>median)|(?P<min>min|minimum)|(?P<max>max|maximum)|(?P<std>std|sd|stdev))[.:]?\s*"
)


def summary_rows(table: pd.DataFrame, y: Any = None, marks: str = ".,") -> Array:
    """Which rows of a table that is not yet typed, and of its target, sum up the others.

    `marks` are the decimal marks that its text may have, with the likelier first.
    """
    columns, rows = [cells for _, cells in table.items()], len(table)
    labels = [table.index.to_series(), *filter(_is_text, columns)]
    if y is not None and (target := as_array("y", y)).ndim <= 2:
        columns += [cells for _, cells in pd.DataFrame(target).infer_objects().items()]
    parsed = (_numbers(cells, marks) for cells in columns if rows > 2)
    # A column that is constant or counts the rows goes on doing so in a summary.
    numbers = [each for each in parsed if np.isfinite(each).any() and np.ptp(np.diff(each)) != 0]
    found = np.isin(np.arange(rows), max(map(_subtotals, numbers), key=len, default=[]))

    def others(block: list[int]) -> Array:
        return ~found & ~np.isin(np.arange(rows), block)

    ends = [[*range(start, rows)] for start in range(max(2, rows - CLOSING_ROWS), rows)]
    for block in [*ends, [0]] if numbers else ():
        held = (_statistic(numbers, row, others(block), _name(labels, row)) for row in block)
        statistics = [*takewhile(bool, held)]
        if len(statistics) == len(block) and {"sum", "mean", "median"} & {*statistics}:
            found[block] = True
    for values in numbers:
        sizes = np.nan_to_num(np.abs(values)) * ~found
        top = int(sizes.argmax())
        if sizes[top] > TOTAL_OVER_TERM * np.delete(sizes, top).max():
            bar = CHANCE_OF_ONE * (1000 if _name(labels, top) == "sum" else 1)
            found[top] |= _chance(values[top], values[others([top])], "sum") < bar
    if found.any():
        first, more = row_name(table.index, int(found.argmax())), found.sum() - 1
        named = f"{first} and {more} more" if more else first
        notify(f"Set aside as a summary, with the sums or means of other rows: {named}.")
    return found


def _is_text(cells: Cells) -> bool:
    return cells.dtype.kind in "OU" and cells.dtype != "category"


def _numbers(cells: Cells, marks: str) -> Array:
    """With NaN for a word such as Total, and throughout if the column does not hold numbers."""
    if _is_text(cells) and (figures := matches(text := as_text(cells), r".*\d.*")).any():
        if marks[0] == ".":
            with suppress(ValueError):  # Most files need no more than this, which is far quicker.
                return _numbers(text.where(figures).astype("float64[pyarrow]"), marks)
        for mark in marks:
            with suppress(ValueError), collected_notices():
                table = cells.where(figures).to_frame(0)
                return _numbers(typed_table(table, Spelling(mark), {0: "number"})[0], marks)
    values = cells.to_numpy(float, na_value=np.nan) if cells.dtype.kind in "iuf" else np.nan
    return np.where(np.isfinite(values), values, np.full(len(cells), np.nan))


def _name(columns: list[Cells], row: int) -> str | None:
    """The statistic that the row is labelled as, unless other rows have that label too."""
    for cells in columns:
        if (found := _NAMED.fullmatch(str(cells.iloc[row]))) and cells.isin([found[0]]).sum() == 1:
            return found.lastgroup
    return None


def _statistic(numbers: list[Array], row: int, others: Array, named: str | None) -> str | None:
    """That of the `others` which every number in the row is, if any."""
    filled = [values for values in numbers if not np.isnan(values[row])]
    for statistic in filter(None, (named, "sum", "mean")) if filled else ():
        each = (_chance(values[row], values[others], statistic) for values in filled)
        chances = [*takewhile(isfinite, each)]
        if len(chances) == len(filled) and (statistic == named or np.prod(chances) < CHANCE_OF_ALL):
            return statistic
    return None


def _chance(value: float, others: Array, statistic: str) -> float:
    """Roughly how often data would match the statistic so closely, or infinity for no match."""
    if not len(others := others[~np.isnan(others)]):
        return inf
    options = {"ddof": 1} if statistic == "std" else {}
    gap = abs(value - getattr(np, statistic)(others, **options))
    last_digit = 10.0 ** -next((d for d in range(9) if isclose(round(value, d), value)), 9)
    # The terms of a sum may have been rounded since it was taken.
    if not gap <= 0.51 * last_digit + abs(value) * (1e-3 if statistic == "sum" else 1e-6):
        return inf
    if statistic != "sum":
        return float(max(last_digit / max(others.std(), last_digit), np.mean(others == value)))
    over = abs(value) / (np.abs(others).max() or inf)
    if np.isclose(over, (0, 1, 2), 1e-3).any():  # Copying or doubling a term shows nothing.
        return 1.0
    # Round terms, such as prices in hundreds, meet a round number more often.
    step = next((10**d for d in range(9, 0, -1) if not (others % 10**d).any()), last_digit)
    return float(min(1, max(2 * gap, step) / abs(value) / max(over, 1) ** 2))


def _subtotals(values: Array) -> list[int]:
    """The rows that each hold the sum since the last such row, if that goes on to the end."""
    found, total, top = [-1], 0.0, np.nanmax(np.abs(values))
    # Small counts would match by chance.
    for row, value in enumerate(np.nan_to_num(values) if top > 10 else ()):
        if total and isclose(value, total, rel_tol=1e-4):
            found.append(row)
            total = 0.0
        elif abs(total := total + value) > 2 * top:
            break
    is_whole = len(found) > 2 and found[-1] >= len(values) - 2 and np.diff(found).max() > 3
    return found[1:] if is_whole else []
