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
from pyro_mcd.data.tables import cells as spelled
from pyro_mcd.data.tables.cells import Cells, ColumnKind, folded
from pyro_mcd.data.tables.sanity_checks import check_labels, check_range, check_serial_dates

# In days. A date gets each cycle that its training rows cover twice and can resolve.
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}
FEWEST_IDENTIFIERS = 20
_IDENTIFYING_WORDS = {"id", "uuid", "key", "index", "no", "nr", "number"}
_NO_LABEL = ""


@dataclass(frozen=True)
class Column:
    """The fields after `kind` apply to some kinds only.

    Attributes:
        fill: what replaces a missing number or date: the median.
        span: the lowest and highest training value of a number.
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
        from sklearn.impute import SimpleImputer

        name, kind = str(cells.name), spelled.kind_of(cells)
        if kind == "category":
            counts = _level_counts(cells)
            remedy = "group the rare ones, or leave the column out"
            check_limit(f"categories in {name!r}", len(counts), MAX_CATEGORIES, remedy)
            shares = tuple(count / len(cells) for count in counts.values())
            return cls(name, kind, levels=tuple(counts), shares=shares)
        values = _as_floats(cells)
        if kind == "number":
            check_serial_dates(name, values)
        (fill,) = SimpleImputer(strategy="median").fit(values[:, None]).statistics_
        cycles = _cycles(values) if kind == "date" else ()
        span = (float(np.nanmin(values)), float(np.nanmax(values))) if kind == "number" else ()
        return cls(name, kind, float(fill), span, bool(np.isnan(values).any()), cycles)

    @property
    def bounded(self) -> list[bool]:
        """For each input, whether it lies within ±1 already, and so needs no rescaling."""
        if self.kind == "category":
            return [True] * len(self.levels)
        return [False] + [True] * (2 * len(self.cycles) + self.flags_missing)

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
        if self.span:
            check_range(self.name, values, *self.span)
        values = np.where(missing, self.fill, values)
        angles = [2 * np.pi * values / CYCLES[cycle] for cycle in self.cycles]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        return np.column_stack([values, *waves, *[missing] * self.flags_missing])

    def _one_hot(self, cells: Cells) -> Array:
        from sklearn.preprocessing import OneHotEncoder

        codes, labels = pd.factorize(spelled.as_text(cells).fillna(_NO_LABEL))
        exact = {level: place for place, level in enumerate(self.levels)}
        alike = Counter(map(folded, self.levels))
        loose = {
            folded(level): place for level, place in exact.items() if alike[folded(level)] == 1
        }
        nothing = dict.fromkeys(
            spelled.MISSING | spelled.MISSING_OR_LABEL, exact.get(_NO_LABEL, -1)
        )
        loose = nothing | loose
        places = np.array([exact.get(label, loose.get(folded(label), -1)) for label in labels])
        known = [np.arange(len(self.levels))]
        encoder = OneHotEncoder(categories=known, handle_unknown="ignore", sparse_output=False)
        inputs: Array = encoder.fit_transform(places[codes][:, None])
        if (unseen := places[codes] < 0).any():
            notify(
                f"{self.name!r} has values that training never saw in {unseen.sum()} row(s), such "
                f"as {list(labels[places < 0][:3])}. They count as the average of its categories."
            )
            inputs[unseen] = self.shares
        return inputs


def why_useless(cells: Cells) -> str | None:
    """Whether a column is "constant" or "identifier-like". The category type vouches for one."""
    kind = spelled.kind_of(cells)
    declared = isinstance(cells.dtype, pd.CategoricalDtype)
    if kind == "category" and not declared:
        cells = cells.mask(spelled.is_missing(cells, spelled.MISSING))
        alike = cells.map({label: folded(label) for label in cells.dropna().unique()})
        if alike.nunique(dropna=False) < 2:
            same_spelling(cells)  # Its notice says why labels such as AA and aa are constant.
        cells = alike
    if cells.nunique(dropna=False) < 2:
        return "constant"
    known = cells.dropna()
    if (
        declared
        or kind in ("date", "boolean")
        or (distinct := known.nunique()) <= FEWEST_IDENTIFIERS
    ):
        return None
    if kind == "category":
        return "identifier-like" if distinct > len(known) / 3 else None
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(cells.name))
    named = bool(words) and words[-1].lower() in _IDENTIFYING_WORDS and distinct > len(known) / 4
    # It counts the rows, or did before some of them were held out.
    counts = distinct == len(cells) and 0 <= known.min() <= 10 and known.max() < 2.5 * distinct
    return "identifier-like" if cells.dtype.kind in "iu" and (named or counts) else None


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
        f"as {label!r} and {usual!r}. Make the column categorical to keep them apart."
    )
    return cells.map(spelling).astype(cells.dtype)


def _level_counts(cells: Cells) -> dict[str, int]:
    """In an order that does not depend on how the labels are spelled."""
    text = spelled.as_text(cells)
    if not isinstance(cells.dtype, pd.CategoricalDtype):
        check_labels(text)
        missing = spelled.is_missing(text, spelled.MISSING)
        text = same_spelling(text.mask(missing if missing.any() else spelled.is_missing(text)))
    counts = text.fillna(_NO_LABEL).value_counts()
    return {
        level: int(counts[level]) for level in sorted(counts.index, key=lambda k: (folded(k), k))
    }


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
