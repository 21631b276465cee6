"""The form of inputs that are a table with named columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd._utils.limits import MAX_COLUMNS, MAX_NUMBERS, check_limit
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd.data.arrays import Array, as_array
from pyro_mcd.data.tables.cells import FEW_VALUES, TEXT, Cells, Spelling, folded, matches, where
from pyro_mcd.data.tables.columns import Column
from pyro_mcd.data.tables.kinds import typed_table
from pyro_mcd.data.tables.missing import Codes, typed_without_codes
from pyro_mcd.data.tables.spellings import one_spelling, with_residuals
from pyro_mcd.data.tables.unknown import UnknownCells

ENCODED_NUMBERS = 2**22
_NEVER_REPEAT = "since no label repeats. To use one, make it categorical (--categorical)."
_ORDINAL, _QUANTITY = r"\d+(?:st|nd|rd|th)", r"(?:[A-Z]{3} )?[+-]?\d[\d.,:]* ?[^\d.,]{0,16}"


@dataclass(frozen=True)
class TableInputs:
    """The `columns` that are used, the names of all that were `given`, and `missing` codes."""

    columns: tuple[Column, ...]
    given: tuple[str, ...]
    missing: Codes = ()

    is_table: ClassVar[bool] = True
    are_real: ClassVar[bool] = True

    @classmethod
    def of(cls, table: pd.DataFrame, y: Tensor | None = None) -> Self:
        """From training rows that have been through `checked_table`, and their encoded targets."""
        signals = None if y is None else cache(lambda: with_residuals(y, plainly_encoded(table)))
        tidy = [one_spelling(cells, signals) for _, cells in table.items()]
        columns = [column for cells in tidy if (column := _column_of(cells))]
        inputs = cls(tuple(columns), tuple(table.columns))
        constant = [cells.name for cells in tidy if cells.nunique(dropna=False) < 2]
        varied = table.columns.difference([*inputs.names, *constant], sort=False).tolist()
        said = [f"The constant columns {constant} are left out."] * bool(constant)
        said += [f"The columns {varied} are left out, {_NEVER_REPEAT}"] * bool(varied)
        if not columns:
            raise ValueError(" ".join(["x has no column to learn from.", *said]))
        for notice in said:
            notify(notice)
        remedy = "leave out columns with many categories"
        check_limit("inputs after encoding", len(inputs.bounded), MAX_COLUMNS, remedy)
        return inputs

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def bounded(self) -> list[bool]:
        return [flag for column in self.columns for flag in column.bounded]

    def read(self, x: Any, spelling: Spelling = Spelling()) -> pd.DataFrame:
        """The columns that are used, matched by name and in their fitted types."""
        if isinstance(x, pd.Series) and len(self.given) == 1 and x.name is not None:
            x = x.to_frame()
        if not isinstance(x, pd.DataFrame):
            x = self._by_position(x)
        if not len(x):
            raise ValueError("x is empty: it has no rows")
        table = x.iloc[:, match_columns(x, self.names)].set_axis(list(self.names), axis=1)
        kinds = {column.name: column.kind for column in self.columns}
        typed = typed_without_codes(table, self.missing, spelling, kinds)
        for column in self.columns:
            column.check_reading(table[column.name], typed[column.name])
        return typed

    def check_learnable(self, x: Any) -> None:
        """Further training cannot add an input, so it refuses rows that would need one."""
        remedy = "for which the model has no input. To learn from it, call fit on all the rows."
        with collected_notices():
            table = self.read(x)
        for column in (each for each in self.columns if each.levels and not each.pools):
            cells = table[column.name].astype(object).fillna("")
            if (new := column.places(cells) < 0).any():
                raise ValueError(f"{where(cells, new)}, a label {remedy}")
        unused = set(self.given) - set(self.names) if isinstance(x, pd.DataFrame) else ()
        for name, cells in x.items() if unused else ():
            # Labels that never repeat are as useless as they were.
            repeats = name in unused and (cells.dtype.kind != "O" or cells.nunique() < len(x) / 2)
            if repeats and cells.nunique() > 1:
                raise ValueError(f"{name!r} now varies, and is a column {remedy}")

    def encode(self, x: Any, *, is_new: bool = True) -> Tensor:
        outcome = "Its median or the average of its labels stands in, with no added uncertainty."
        return self.encoded(self._checked(self.read(x), is_new, outcome))

    def encode_for_draws(self, x: Any, draws: int, seed: int) -> tuple["Encoded", UnknownCells]:
        outcome = "Such a cell counts as unknown, which widens its row's prediction."
        table = self._checked(self.read(x), True, outcome)
        return Encoded(self, table), UnknownCells(self.columns, table, self.encoded, draws, seed)

    def _checked(self, table: pd.DataFrame, is_new: bool, if_unknown: str) -> pd.DataFrame:
        numbers = len(table) * len(self.bounded)
        check_limit("rows × inputs", numbers, MAX_NUMBERS, "take fewer rows or columns")
        for column in self.columns:
            if is_new:
                column.check_range(table[column.name])
            column.report_unknown(table[column.name], if_unknown)
        return table

    def encoded(self, table: pd.DataFrame) -> Tensor:
        """The inputs of rows that have been `read`."""
        inputs, done = np.empty((len(table), len(self.bounded))), 0
        for column in self.columns:
            part = column.encode(table[column.name])
            inputs[:, done : (done := done + part.shape[1])] = part
        return torch.from_numpy(inputs)

    def example(self) -> Tensor:
        return torch.from_numpy(np.random.default_rng(0).random((2, len(self.bounded))))

    def _by_position(self, x: Any) -> pd.DataFrame:
        array = as_array("x", x)
        if (array.shape[1:] or (1,)) != (len(self.given),):
            hint = "; pass a single row as a table of one row" * (array.shape == (len(self.given),))
            raise ValueError(
                f"x has shape {array.shape}, but the model was fitted on {len(self.given)} "
                f"columns{hint}"
            )
        return pd.DataFrame(array, columns=list(self.given))


@dataclass(frozen=True, eq=False)
class Encoded:
    """A `table`'s inputs, some rows at a time, since its labels take far more memory as numbers."""

    inputs: TableInputs
    table: pd.DataFrame

    def __iter__(self) -> Iterator[Tensor]:
        size = 1 + ENCODED_NUMBERS // len(self.inputs.bounded)
        for start in range(0, len(self.table), size):
            yield self.inputs.encoded(self.table.iloc[start : start + size])


def _column_of(cells: Cells) -> Column | None:
    """None if its inputs would be the same in every row."""
    name, distinct = str(cells.name), cells.nunique(dropna=False)
    if distinct < 2 or ((column := Column.of(cells)).pools and not column.levels):
        return None
    if column.pools:
        notify(f"Of the {distinct:,} labels in {name!r}, the rarest share one input.")
    mixed = cells.dtype == TEXT and matches(cells, _QUANTITY) & ~matches(cells, _ORDINAL)
    if np.mean(mixed) > 1 / 2:
        notify(
            f"{where(cells, mixed)}. These look like quantities, but are read as labels, because "
            "the column has other units or words too. To use numbers, give them all one unit."
        )
    # A spreadsheet's numbers for 1954 to 2091. Programs count from different years.
    if column.span and 2e4 <= column.fill <= 7e4 and re.search(r"\bdate|_date|Date|DATE", name):
        notify(f"{name!r} is read as a quantity. If it holds serial dates, save it as dates.")
    if cells.dtype.kind in "iu" and FEW_VALUES < distinct == len(cells) == np.ptp(column.span) + 1:
        notify(f"{name!r} is used as an input. If it only counts the rows, leave it out (--drop).")
    return column


def plainly_encoded(table: pd.DataFrame) -> Array:
    """A constant, and the inputs that a typed table gives if nothing tells its spellings apart."""
    with collected_notices():
        tidy = (one_spelling(cells) for _, cells in table.items())
        parts = [column.encode(cells) for cells in tidy if (column := _column_of(cells))]
    return np.column_stack([np.ones(len(table)), *parts])


def checked_table(x: pd.DataFrame) -> pd.DataFrame:
    """With names that are distinct text, and each column in its proper type."""
    check_limit("columns", x.shape[1], MAX_COLUMNS, "leave some out")
    if x.empty:
        raise ValueError(f"x is empty: its shape is {x.shape}")
    x = x.set_axis(list(map(str, x.columns)), axis=1)
    if x.columns.has_duplicates:
        raise ValueError(f"x has repeated column names: {list(x.columns[x.columns.duplicated()])}")
    return typed_table(x)


def match_columns(table: pd.DataFrame, names: Sequence[str]) -> list[int]:
    """Where each name is among the table's, in any case and spacing if that leaves no doubt."""
    exact: dict[str, list[int]] = defaultdict(list)
    loose: dict[str, list[int]] = defaultdict(list)
    wanted = set(names)
    for place, name in enumerate(map(str, table.columns)):
        exact[name].append(place)
        loose[folded(name)] += [place] * (name not in wanted)
    places = {name: exact[name] or loose[folded(name)] for name in names}
    if missing := [name for name, found in places.items() if not found]:
        raise ValueError(
            f"the table lacks the columns {missing}; it has {list(table.columns)[:40]}"
        )
    if repeated := [name for name, found in places.items() if len(found) > 1]:
        raise ValueError(f"the columns {repeated} are repeated, so cannot be matched by name")
    return [places[name][0] for name in names]
