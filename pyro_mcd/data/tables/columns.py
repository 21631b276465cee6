"""How one column of a table becomes inputs of a network, as learned from the training rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from pyro_mcd._utils.limits import MAX_CATEGORIES
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.outliers import ordinary_span
from pyro_mcd.data.tables.cells import (
    ANY_MISSING,
    FEW_VALUES,
    TEXT,
    Cells,
    as_text,
    folded,
    matches,
    where,
)
from pyro_mcd.data.tables.dates import has_zone
from pyro_mcd.data.tables.kinds import ColumnKind, kind_of
from pyro_mcd.data.tables.spellings import label_key

# In days. A date gets each cycle that its training rows cover twice and can resolve.
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}
# A new value is far if it lies this many training ranges beyond that range.
RANGES_AWAY = 5
# A column's quantiles are kept at these values of a standard normal, and interpolated between them.
SCORES = np.linspace(-3, 3, 41)
# A new label's effect has about 1 + this / (n − 1) times the variance of those of n known labels.
# Half is the error of their mean and spread, and half widens a 90% interval as Student's t does.
NEW_LABEL_VARIANCE = 4.0
_NO_LABEL = ""


@dataclass(frozen=True)
class Column:
    """The fields after `kind` apply to some kinds only.

    Attributes:
        fill: what replaces a missing number or date: the median.
        span: the lowest and highest training value of a number, apart from outliers.
        quantiles: those at `SCORES` of a number or a date that had no gaps, apart from outliers.
        flags_missing: whether one more input says that a value was missing.
        cycles: those whose sine and cosine are inputs, for a date.
        levels, shares: a category's labels, "" for none, and the share of the rows that each had.
        pools: whether one more input stands for all the labels that are not among the levels.
        zoned: whether its dates have a time zone, or None if that is not known.
    """

    name: str
    kind: ColumnKind
    fill: float = 0.0
    span: tuple[float, ...] = ()
    flags_missing: bool = False
    cycles: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    pools: bool = False
    zoned: bool | None = None
    quantiles: tuple[float, ...] = ()

    @classmethod
    def of(cls, cells: Cells) -> Self:
        name, kind = str(cells.name), kind_of(cells)
        if kind == "category":
            return cls._of_labels(cells)
        values = _as_floats(cells)
        cycles = _cycles(values) if kind == "date" else ()
        span = ordinary_span(values) if kind == "number" else ()
        fill, has_gaps = float(np.nanmedian(values)), bool(cells.isna().any())
        quantiles = () if has_gaps else _quantiles(values.clip(*span) if span else values)
        zoned = has_zone(cells)
        return cls(name, kind, fill, span, has_gaps, cycles, zoned=zoned, quantiles=quantiles)

    @classmethod
    def _of_labels(cls, cells: Cells) -> Self:
        """A long tail of labels that come once is pooled, unless the user made them categories."""
        counts = as_text(cells).fillna(_NO_LABEL).value_counts().sort_index()
        is_text = cells.dtype == TEXT
        has_tail = (counts == 1).sum() > FEW_VALUES and len(counts) > cells.count() / 3
        own = counts[counts > 1] if is_text and has_tail else counts
        if pools := len(own) < len(counts) or len(own) > MAX_CATEGORIES:
            own = own.nlargest(MAX_CATEGORIES - 1)
        # The order does not depend on spelling, not even on whether gaps are blank or marked by ?.
        first = ANY_MISSING if is_text and _NO_LABEL not in counts else ()
        levels = sorted(own.index, key=lambda each: (each.lower() not in first, folded(each), each))
        shares = tuple((own[levels] / own.sum()).tolist())
        return cls(str(cells.name), "category", levels=tuple(levels), shares=shares, pools=pools)

    @property
    def bounded(self) -> list[bool]:
        """For each input, whether it lies within ±1 already, and so needs no rescaling."""
        if self.kind == "category":
            return [True] * (len(self.levels) + self.pools)
        return [False] + [True] * (2 * len(self.cycles) + self.flags_missing)

    def check_range(self, cells: Cells) -> None:
        if not self.span:
            return
        values, (low, high) = _as_floats(cells), self.span
        margin = RANGES_AWAY * (high - low)
        if (far := (values < low - margin) | (values > high + margin)).any():
            notify(
                f"{self.name!r} is far outside its training range of {low:g} to {high:g} in "
                f"{far.sum()} row(s), as with {values[far][0]:g}. Is it in the same units?"
            )

    def check_reading(self, given: Cells, typed: Cells) -> None:
        """New cells may be clear among themselves, and yet in doubt beside the training rows."""
        if self.kind == "date" and self.zoned == (not has_zone(typed)) and typed.count():
            new, old = ("no", "one") if self.zoned else ("a", "none")
            raise ValueError(
                f"{self.name!r} has {new} time zone, but it had {old} in training. Write the "
                "times as they were then; in pandas, Series.dt.tz_localize adds or removes a zone."
            )
        if not self.span or given.dtype.kind in "biufm":
            return
        if not given.astype(TEXT).str.contains("[%:]", na=False).any():
            return
        text, numbers, (low, high) = as_text(given), _as_floats(typed), self.span
        outside = (numbers < low) | (numbers > high)
        # 37% may mean 37, and a time of two parts may mean minutes and seconds, here or before.
        for pattern, factor, possible, advice in [
            (".*%.*", 100, self.fill > 2, "Leave out the % sign, and write it on that scale."),
            (r"\d+:\d+", 1 / 60, outside, "Write it with hours, minutes and seconds."),
            (r"\d+:\d+:.*", 60, outside & (low > 3600), "Fit with times of three parts."),
        ]:
            if (rows := matches(text, pattern).to_numpy()).any():
                ratio = np.median(numbers[rows]) / (self.fill or np.inf)
                if 0.1 < ratio * factor < 10 and not 0.1 < ratio < 10 and (rows & possible).any():
                    raise ValueError(
                        f"{where(text, rows)}, which is read as {numbers[rows][0]:g}, but the "
                        f"training values were about {self.fill:g}. {advice}"
                    )

    def encode(self, cells: Cells) -> Array:
        """An `unknown` cell gets the median, or the average of the labels."""
        if self.kind != "category":
            return self._of_numbers(_as_floats(cells))
        places, slots = self.places(cells), [*range(len(self.levels)), *[-1] * self.pools]
        inputs: Array = (places[:, None] == slots).astype(float)
        if not self.pools:
            inputs[places < 0] = self.shares
        return inputs

    def unknown(self, cells: Cells) -> Array:
        """Which cells are gaps or labels of a kind that training never had."""
        if self.flags_missing or self.pools:
            return np.zeros(len(cells), bool)
        return self.places(cells) < 0 if self.kind == "category" else cells.isna().to_numpy()

    def new_labels(self, cells: Cells) -> Array:
        """Which of the `unknown` cells are not gaps."""
        return self.unknown(cells) & cells.notna().to_numpy()

    def report_unknown(self, cells: Cells, outcome: str) -> None:
        if not (unknown := self.unknown(cells)).any():
            return
        rows = f"in {unknown.sum()} row(s)"
        if new := list(as_text(cells[self.new_labels(cells)]).unique()[:3]):
            what = f"has values that training never saw {rows}, such as {new}"
        else:
            what = f"is missing {rows}, which it never was in training"
        notify(f"{self.name!r} {what}. {outcome}")

    def fills(self, count: int, rng: np.random.Generator, is_new_label: bool) -> Array:
        """The inputs of `count` values, spread evenly over the training rows', in random order."""
        levels = (rng.permutation(count) + 0.5) / count
        if self.kind != "category":
            scores = torch.special.ndtri(torch.from_numpy(levels)).numpy()
            return self._of_numbers(np.interp(scores, SCORES, self.quantiles))
        shares = np.array(self.shares)
        inputs: Array = np.eye(len(shares))[shares.cumsum().searchsorted(levels)]
        if is_new_label and len(shares) > 1:
            # It may lie between the known labels or beyond them, so a Gaussian blurs each of those.
            blur = rng.normal(size=inputs.shape) * np.sqrt(shares)
            blur -= shares * blur.sum(1, keepdims=True)
            inputs += (blur - blur.mean(0)) * (
                NEW_LABEL_VARIANCE / (1 / (shares @ shares) - 1)
            ) ** 0.5
        return inputs

    def _of_numbers(self, values: Array) -> Array:
        missing = np.isnan(values)
        values = np.where(missing, self.fill, values)
        angles = [2 * np.pi * values / CYCLES[cycle] for cycle in self.cycles]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        return np.column_stack([values, *waves, *[missing] * self.flags_missing])

    def places(self, cells: Cells) -> Array:
        """Where each cell is among the levels, in any spelling that leaves no doubt, or else -1."""
        codes, labels = pd.factorize(as_text(cells).fillna(_NO_LABEL))
        exact = {level: place for place, level in enumerate(self.levels)}
        alike = Counter(map(label_key, self.levels))
        loose = {label_key(level): exact[level] for level in exact if alike[label_key(level)] == 1}
        loose = dict.fromkeys(ANY_MISSING, exact.get(_NO_LABEL, -1)) | loose
        known = [exact.get(label, loose.get(label_key(label), -1)) for label in labels]
        return np.take(known, codes)


def _as_floats(cells: Cells) -> Array:
    if cells.dtype.kind == "M":
        epoch = pd.Timestamp(0, tz=cells.dt.tz).as_unit("s")
        cells = (cells - epoch) / pd.Timedelta(days=1).as_unit("s")
    return cells.to_numpy(np.float64, na_value=np.nan)


def _quantiles(values: Array) -> tuple[float, ...]:
    return tuple(np.quantile(values, torch.special.ndtr(torch.from_numpy(SCORES)).numpy()).tolist())


def _cycles(days: Array) -> tuple[str, ...]:
    days = np.unique(days[~np.isnan(days)])
    if len(days) < 3:
        return ()
    span, step = days[-1] - days[0], np.median(np.diff(days))
    return tuple(name for name, period in CYCLES.items() if span >= 2 * period > 4 * step)
