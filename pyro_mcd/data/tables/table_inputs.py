"""The form of inputs that are a table with named columns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mcd._utils.limits import MAX_COLUMNS, MAX_NUMBERS, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import as_array
from pyro_mcd.data.tables.cells import Spelling, as_text, folded, typed_table
from pyro_mcd.data.tables.columns import Column, tidied, why_useless
from pyro_mcd.data.tables.missing import Codes, typed_without_codes
from pyro_mcd.data.tables.sanity_checks import check_per_cent

_TO_KEEP = " To use one, make it categorical (--categorical), or remove any words around numbers."
_REMEDIES = {"constant": "", "identifier-like": _TO_KEEP}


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
        """From training rows that have been through `checked_table`."""
        tidy = {name: tidied(table[name]) for name in table}
        reasons = {name: why_useless(cells) for name, cells in tidy.items()}
        groups = {why: [n for n in tidy if reasons[n] == why] for why in _REMEDIES}
        said = [f"The {w} columns {n} are left out.{_REMEDIES[w]}" for w, n in groups.items() if n]
        if all(reasons.values()):
            raise ValueError(" ".join(["x has no column to learn from.", *said]))
        for notice in said:
            notify(notice)
        columns = tuple(Column.of(tidy[name]) for name, reason in reasons.items() if not reason)
        inputs = cls(columns, tuple(table.columns))
        remedy = "leave out columns with many categories"
        check_limit("inputs after encoding", len(inputs.bounded), MAX_COLUMNS, remedy)
        return inputs

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def bounded(self) -> list[bool]:
        return [flag for column in self.columns for flag in column.bounded]

    def read(self, x: Any, spelling: Spelling = Spelling()) -> pd.DataFrame:  # noqa: B008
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
        for name, usual in ((c.name, c.fill) for c in self.columns if c.kind == "number"):
            if table[name].dtype.kind not in "biuf":
                check_per_cent(as_text(table[name]), typed[name], usual)
        return typed

    def encode(self, x: Any, *, is_new: bool = True) -> Tensor:
        table, width = self.read(x), len(self.bounded)
        check_limit("rows × inputs", len(table) * width, MAX_NUMBERS, "take the rows in parts")
        inputs, done = np.empty((len(table), width)), 0
        for column in self.columns:
            if is_new:
                column.check_range(table[column.name])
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


def checked_table(x: pd.DataFrame) -> pd.DataFrame:
    """With names that are distinct text, and each column in its proper type."""
    check_limit("columns", x.shape[1], MAX_COLUMNS, "pass a numeric array instead")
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
