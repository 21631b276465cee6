"""How one column of a table becomes inputs of a network, as learned from the training rows."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from pyro_mcd._utils.limits import MAX_CATEGORIES, check_limit
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.outliers import ordinary_span
from pyro_mcd.data.tables import cells as spelled
from pyro_mcd.data.tables.cells import Cells, ColumnKind, folded
from pyro_mcd.data.tables.sanity_checks import check_labels, check_range

# In days. A date gets each cycle that its training rows cover twice and can resolve.
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}
FEWEST_IDENTIFIERS = 20
_NO_LABEL = ""


@dataclass(frozen=True)
class Column:
    """The fields after `kind` apply to some kinds only.

    Attributes:
        fill: what replaces a missing number or date: the median.
        span: the lowest and highest training value of a number, apart from outliers.
        flags_missing: whether one more input says that a value was missing.
        cycles: those whose sine and cosine are inputs, for a date.
        levels, shares: a category's labels, "" for none, and the share of the rows that each had.
    """

    name: str
    kind: ColumnKind
    fill: float = 0.0
    span: tuple[float, ...] = ()
    flags_missing: bool = False
    cycles: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()

    @classmethod
    def of(cls, cells: Cells) -> Self:
        name, kind = str(cells.name), spelled.kind_of(cells)
        if kind == "category":
            shares = _label_shares(cells)
            # In an order that does not depend on how the labels are spelled.
            levels = sorted(shares.index, key=lambda level: (folded(level), level))
            return cls(name, kind, levels=tuple(levels), shares=tuple(shares[levels].tolist()))
        values = _as_floats(cells)
        cycles = _cycles(values) if kind == "date" else ()
        span = ordinary_span(values) if kind == "number" else ()
        # A spreadsheet's numbers for 1954 to 2091. Programs count from different years.
        if span and 2e4 <= span[0] <= span[1] <= 7e4 and re.search(r"\bdate|_date|Date|DATE", name):
            notify(f"{name!r} is read as a quantity. If it holds serial dates, save it as dates.")
        return cls(name, kind, float(np.nanmedian(values)), span, bool(cells.isna().any()), cycles)

    @property
    def bounded(self) -> list[bool]:
        """For each input, whether it lies within ±1 already, and so needs no rescaling."""
        if self.kind == "category":
            return [True] * len(self.levels)
        return [False] + [True] * (2 * len(self.cycles) + self.flags_missing)

    def check_range(self, cells: Cells) -> None:
        if self.span:
            check_range(self.name, _as_floats(cells), *self.span)

    def encode(self, cells: Cells) -> Array:
        if self.kind == "category":
            return self._one_hot(cells)
        values = _as_floats(cells)
        missing = np.isnan(values)
        if missing.any() and not self.flags_missing:
            notify(
                f"{self.name!r} is missing in {missing.sum()} row(s), which it never was in "
                "training. Its median stands in, and the uncertainty does not allow for that."
            )
        values = np.where(missing, self.fill, values)
        angles = [2 * np.pi * values / CYCLES[cycle] for cycle in self.cycles]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        return np.column_stack([values, *waves, *[missing] * self.flags_missing])

    def _one_hot(self, cells: Cells) -> Array:
        codes, labels = pd.factorize(spelled.as_text(cells).fillna(_NO_LABEL))
        exact = {level: place for place, level in enumerate(self.levels)}
        alike = Counter(map(folded, self.levels))
        loose = dict.fromkeys(spelled.ANY_MISSING, exact.get(_NO_LABEL, -1))
        loose |= {folded(level): exact[level] for level in exact if alike[folded(level)] == 1}
        places = np.array([exact.get(label, loose.get(folded(label), -1)) for label in labels])
        inputs: Array = (places[codes][:, None] == np.arange(len(self.levels))).astype(float)
        if (unseen := places[codes] < 0).any():
            is_full = len(self.levels) == MAX_CATEGORIES
            which = (
                f"outside its {MAX_CATEGORIES:,} commonest"
                if is_full
                else "that training never saw"
            )
            notify(
                f"{self.name!r} has values {which} in {unseen.sum()} row(s), such as "
                f"{list(labels[places < 0][:3])}. They count as the average of its categories."
            )
            inputs[unseen] = self.shares
        return inputs


def tidied(cells: Cells) -> Cells:
    """Text with its gaps marked and each label in one spelling. A category type stays as it is."""
    if cells.dtype != spelled.TEXT:
        return cells
    check_labels(cells)
    missing = spelled.is_missing(cells, spelled.MISSING)
    return same_spelling(cells.mask(missing if missing.any() else spelled.is_missing(cells)))


def why_useless(cells: Cells) -> str | None:
    """Whether it is "constant", or "identifier-like": text whose labels seldom come again."""
    is_text = cells.dtype == spelled.TEXT
    if cells.nunique(dropna=False) < 2:
        return "constant"
    counts, rows = cells.value_counts(), cells.count()
    if not (is_text or cells.dtype.kind in "iu") or len(counts) <= FEWEST_IDENTIFIERS:
        return None
    sparse = is_text and len(counts) > rows / 3
    if sparse and ((counts == 1).sum() > rows / 2 or len(counts) > MAX_CATEGORIES):
        return "identifier-like"
    if sparse or (not is_text and len(counts) == rows == int(cells.max()) - int(cells.min()) + 1):
        notify(
            f"{cells.name!r} is used as an input, with {len(counts)} different values in {rows} "
            "rows. If it only names or counts the rows, leave it out (--drop)."
        )
    return None


def same_spelling(cells: Cells) -> Cells:
    """Labels that differ only in case or spacing, each in its commonest spelling."""
    counts = cells.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    commonest: dict[str, str] = {}
    spelling = {label: commonest.setdefault(folded(label), label) for label in counts.index}
    if not (merged := {label: usual for label, usual in spelling.items() if label != usual}):
        return cells
    label, usual = next(iter(merged.items()))
    notify(
        f"In {cells.name!r}, labels that differ only in how they were typed count as one, such "
        f"as {label!r} and {usual!r}. Make the column categorical (--categorical) to keep "
        "them apart."
    )
    return cells.map(spelling).astype(cells.dtype)


def _label_shares(cells: Cells) -> Cells:
    """Of a column that the user made categorical, only as many labels as the limit allows."""
    counts = spelled.as_text(cells).fillna(_NO_LABEL).value_counts()
    if cells.dtype != "category":
        remedy = "leave it out (--drop), or make it categorical (--categorical) to keep so many"
        check_limit(f"categories in {cells.name!r}", len(counts), MAX_CATEGORIES, remedy)
    counts = counts.sort_index().nlargest(MAX_CATEGORIES)
    return counts / counts.sum()


def _as_floats(cells: Cells) -> Array:
    if cells.dtype.kind == "M":
        cells = (cells - pd.Timestamp(0).as_unit("s")) / pd.Timedelta(days=1).as_unit("s")
    return cells.to_numpy(np.float64, na_value=np.nan)


def _cycles(days: Array) -> tuple[str, ...]:
    days = np.unique(days[~np.isnan(days)])
    if len(days) < 3:
        return ()
    span, step = days[-1] - days[0], np.median(np.diff(days))
    return tuple(name for name, period in CYCLES.items() if span >= 2 * period > 4 * step)
