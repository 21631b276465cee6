"""A file's columns as inputs and a target, in the ways that the command line's flags allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_mcd._utils.notices import notify
from pyro_mcd.data.dataset import Inputs
from pyro_mcd.data.tables import cells
from pyro_mcd.data.tables.columns import same_spelling
from pyro_mcd.data.tables.missing import READ_WITH, Codes, typed_without_codes
from pyro_mcd.data.tables.sanity_checks import check_labels, has_na_as_code, rows_above_summaries
from pyro_mcd.data.tables.table_files import read_cells
from pyro_mcd.data.tables.table_inputs import TableInputs, match_columns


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
        table, spelling = self._read()
        ((target,), drop, categorical, numeric) = (
            _named(table, names) for names in ([target], drop, categorical, numeric)
        )
        if target in drop:
            raise ValueError(f"the target {target!r} cannot be dropped")
        typed = self._typed(table, spelling, drop, categorical, numeric)
        y = typed.pop(target)
        if cells.kind_of(y) == "date":
            raise ValueError(f"the target {target!r} holds dates; it must hold numbers or labels")
        if cells.kind_of(y) != "number" and target not in categorical:
            check_labels(cells.as_text(y))
            words = table[target].iloc[: len(y)].mask(y.isna())  # Yes and no keep their words.
            y = same_spelling(_labels(words))
        return typed, y

    def whole(self, categorical: Sequence[str], numeric: Sequence[str]) -> pd.DataFrame:
        table, spelling = self._read()
        typed = self._typed(table, spelling, (), _named(table, categorical), _named(table, numeric))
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
        if "" in table:
            notify(f"The first column of {self.path} has no name: it is left out, as row labels.")
        table = table.iloc[: rows_above_summaries(table, categorical)]
        table = table.drop(columns=["", *drop], errors="ignore")
        kinds: dict[str, cells.ColumnKind] = dict.fromkeys(numeric, "number")
        kinds |= dict.fromkeys(categorical, "category")
        typed = typed_without_codes(table, self.missing, spelling, kinds)
        for name in set(numeric) & set(typed):
            typed[name] = typed[name].astype(float)
        for name in set(categorical) & set(typed):
            typed[name] = _labels(typed[name], declared=True).astype("category")
        return typed

    def for_predicting(
        self, inputs: Inputs, copied: Sequence[str] = ()
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The model's inputs, and the columns that are to be `copied`, as they stand."""
        table, spelling = self._read()
        kept = table.iloc[:, match_columns(table, copied)].reset_index(drop=True)
        codes = *self.missing, *inputs.missing
        if isinstance(inputs, TableInputs):
            return replace(inputs, missing=codes).read(table, spelling), kept
        # A model that was fitted on an array has no names, and takes the other columns in order.
        table = table.drop(columns=["", *kept.columns], errors="ignore")
        return typed_without_codes(table, codes, spelling, dict.fromkeys(table, "number")), kept

    def _read(self) -> tuple[pd.DataFrame, cells.Spelling]:
        separator = "\t" if self.separator in ("tab", r"\t") else self.separator
        table, separator = read_cells(self.path, self.encoding, separator, self.sheet)
        return table, cells.Spelling(self.decimal, self.date_order, semicolons=separator == ";")


def _named(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [table.columns[place] for place in match_columns(table, names)]


def _labels(column: cells.Cells, *, declared: bool = False) -> cells.Cells:
    text = cells.as_text(column)
    words = {""} if declared and has_na_as_code(text) else cells.MISSING
    return text.mask(cells.is_missing(text, words))
