"""A file's columns as inputs and a target, in the ways that the command line's flags allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.tables import cells
from pyro_mcd.data.tables.grid import UNNAMED
from pyro_mcd.data.tables.kinds import kind_of
from pyro_mcd.data.tables.missing import READ_WITH, Codes, typed_without_codes, without_codes
from pyro_mcd.data.tables.spellings import label_key, one_spelling
from pyro_mcd.data.tables.summaries import summary_rows
from pyro_mcd.data.tables.table_files import read_cells
from pyro_mcd.data.tables.table_inputs import TableInputs, match_columns, plainly_encoded


@dataclass(frozen=True)
class TableFile:
    path: Path
    encoding: str = "utf-8-sig"
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    sheet: str | None = None
    missing: Codes = ()

    def for_fitting(
        self,
        target: str,
        drop: Sequence[str] = (),
        categorical: Sequence[str] = (),
        numeric: Sequence[str] = (),
    ) -> tuple[pd.DataFrame, "pd.Series[Any]"]:
        table, spelling = self._read([target])
        (target,), drop = _named(table, [target]), _named(table, drop)
        if target in drop:
            raise ValueError(f"the target {target!r} cannot be dropped")
        x = self._typed(table, spelling, drop, categorical, numeric)
        y = x.pop(target)
        if kind_of(y) == "date":
            raise ValueError(f"the target {target!r} holds dates; it must hold numbers or labels")
        if kind_of(y) == "number" or y.dtype == "category":
            return x, y
        # Yes and no keep their words, and beside them, none is a third class.
        words = cells.as_text(without_codes(table[target], self.missing)).loc[y.index]
        if _has_na_as_code(words):
            raise ValueError(
                f"the target {target!r} holds NA among other codes of two letters. Pass "
                f"--categorical {target!r} if it is a class, or --missing NA if it marks a gap."
            )
        words = words.mask(y.isna() & ~words.str.lower().isin(cells.NONE))
        return x, one_spelling(words, lambda: plainly_encoded(x))

    def whole(self, categorical: Sequence[str], numeric: Sequence[str]) -> pd.DataFrame:
        typed = self._typed(*self._read([*categorical, *numeric]), (), categorical, numeric)
        if self.missing:
            typed.attrs[READ_WITH] = list(self.missing)
        return typed

    def _typed(
        self,
        table: pd.DataFrame,
        spelling: cells.Spelling,
        drop: Sequence[str],
        categorical: Sequence[str],
        numeric: Sequence[str],
    ) -> pd.DataFrame:
        categorical, numeric = _named(table, categorical), _named(table, numeric)
        kinds: dict[str, Any] = dict.fromkeys(categorical, "category")
        table = without_codes(table, self.missing)
        marks = spelling.decimal or (",." if spelling.semicolons else ".,")
        table = table[~summary_rows(table.astype(kinds), marks=marks)]
        kinds = dict.fromkeys(numeric, "number") | kinds
        if UNNAMED in table and UNNAMED not in kinds and _numbers_rows(table[UNNAMED]):
            notify(f"The unnamed first column of {self.path} numbers the rows, and is left out.")
            drop = [*drop, UNNAMED]
        typed = typed_without_codes(table.drop(columns=[*drop]), self.missing, spelling, kinds)
        for name in set(numeric) & set(typed):
            typed[name] = typed[name].astype(float)
        for name in set(categorical) & set(typed):
            typed[name] = _categories(typed[name])
        # Where some columns hold numbers, a row of dashes has no labels either.
        dashes = table.isin(["", *cells.DASHES]).all(axis=1) & typed.isna().any(axis=1)
        return typed.mask(dashes, axis=0) if dashes.any() else typed

    def for_predicting(
        self, inputs: Inputs, copied: Sequence[str] = ()
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The model's inputs, and the columns that are to be `copied`, as they stand."""
        table, spelling = self._read(inputs.names or ())
        kept = table.iloc[:, match_columns(table, copied)].reset_index(drop=True)
        if table.index[-1] - table.index[0] >= len(table):
            notify(f"{self.path} has more lines than rows. A line without data gets no output.")
        codes = *self.missing, *inputs.missing
        if isinstance(inputs, TableInputs):
            return replace(inputs, missing=codes).read(table, spelling), kept
        # A model that was fitted on an array has no names, and takes the other columns in order.
        table = table.drop(columns=[UNNAMED, *kept.columns], errors="ignore")
        return typed_without_codes(table, codes, spelling, dict.fromkeys(table, "number")), kept

    def _read(self, wanted: Sequence[str]) -> tuple[pd.DataFrame, cells.Spelling]:
        separator = "\t" if self.separator in ("tab", r"\t") else self.separator
        table, separator = read_cells(self.path, self.encoding, separator, self.sheet, wanted)
        return table, cells.Spelling(self.decimal, self.date_order, semicolons=separator == ";")


def _named(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [table.columns[place] for place in match_columns(table, names)]


def _numbers_rows(column: cells.Cells) -> bool:
    """As pandas and R do: with distinct whole numbers that start low, which years do not."""
    text = cells.as_text(column)
    is_whole = cells.matches(text, r"\d{1,15}").all() and text.is_unique
    return bool(is_whole and text.astype("int64").min() <= len(text))


def _has_na_as_code(text: cells.Cells) -> bool:
    """Whether NA stands among other two-letter codes, as for Namibia or North America."""
    labels = set(text.dropna().unique()) - {""}
    return "NA" in labels and len(labels) > 2 and all(len(c) == 2 and c.isupper() for c in labels)


def _categories(column: cells.Cells) -> cells.Cells:
    text = cells.as_text(column)
    gaps = {label for label in text.dropna().unique() if not label_key(label)}
    return text.mask(text.isin({""} if _has_na_as_code(text) else gaps)).astype("category")
