"""Which rows train and which test, in a comparison."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_mcd._utils.checks import check_count
from pyro_mcd.data.arrays import Array, as_array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.folds import grouped_folds, stratified_folds


class Split(NamedTuple):
    train: Array
    test: Array

    @property
    def key(self) -> bytes:
        return np.concatenate([self.train, [-1], self.test]).astype(np.int64).tobytes()


@dataclass(frozen=True)
class GapSplit:
    """A splitter that holds out the middle third of a feature, to test a fit inside a gap.

    Pass it to `compare` as `splits` or as `away`. It makes one split for each feature, and rows
    with equal values stay on one side.

    Args:
        features: the name or position of a column of numbers or dates, or a list of them. By
            default it takes every numeric column that has enough distinct values.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pandas as pd
        >>> x = pd.DataFrame({"age": [20, 30, 40, 50, 60, 70]})
        >>> [(train.tolist(), test.tolist()) for train, test in mcd.GapSplit("age").split(x)]
        [([0, 1, 4, 5], [2, 3])]
    """

    features: int | str | Sequence[int | str] | None = None

    def split(self, x: Any, y: Any = None, groups: Any = None) -> Iterator[Split]:
        """Make the splits, as a scikit-learn splitter does.

        Args:
            x: a table of shape (rows, features).
            y, groups: not used.

        Returns:
            An iterator over a pair (train, test) of row positions for each feature.
        """
        features = [self.features] if isinstance(self.features, int | str) else self.features
        for feature in features or gap_features(x):
            inside = middle_third(feature_values(x, feature))
            if not inside.any():
                raise ValueError(f"the feature {feature!r} has too few distinct values for a gap")
            yield Split(np.flatnonzero(~inside), np.flatnonzero(inside))

    def get_n_splits(self, x: Any, y: Any = None, groups: Any = None) -> int:
        """Count the splits.

        Args:
            x, y, groups: as for `split`.

        Returns:
            The number of features that get a gap.
        """
        return len(list(self.split(x)))


@dataclass(frozen=True)
class RangeSplit:
    """A splitter that holds out the rows whose feature lies in a range, to test extrapolation.

    Pass it to `compare` as `splits` or as `away`.

    Args:
        feature: the name or position of a column of numbers or dates.
        low, high: the ends of the range, which belong to it, in the column's own units. One may be
            left open. With neither, the range is the highest fifth, or for a date the latest.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pandas as pd
        >>> x = pd.DataFrame({"age": [31, 70, 45, 82]})
        >>> [test.tolist() for train, test in mcd.RangeSplit("age", low=65).split(x)]
        [[1, 3]]
    """

    feature: int | str
    low: Any = None
    high: Any = None

    def split(self, x: Any, y: Any = None, groups: Any = None) -> Iterator[Split]:
        """Make the split, as a scikit-learn splitter does.

        Args:
            x: a table of shape (rows, features).
            y, groups: not used.

        Returns:
            An iterator over one pair (train, test) of row positions.
        """
        table = as_table(x)
        values = feature_values(table, self.feature)
        column = table.iloc[:, feature_place(table, self.feature)]
        low = column.min() if self.low is None else self.low
        high = column.max() if self.high is None else self.high
        if isinstance(column.dtype, pd.DatetimeTZDtype):
            low, high = (pd.to_datetime(end, utc=True) for end in (low, high))
        inside = column.between(low, high).to_numpy(bool, na_value=False)
        if self.low is None and self.high is None:
            inside = values > np.nanquantile(values, 0.8)
        if inside.all() or not inside.any():
            raise ValueError(
                f"{self!r} holds out {inside.sum()} of {len(inside)} rows; "
                f"the feature runs from {column.min()} to {column.max()}"
            )
        yield Split(np.flatnonzero(~inside), np.flatnonzero(inside))

    def get_n_splits(self, x: Any, y: Any = None, groups: Any = None) -> int:
        """Count the splits.

        Args:
            x, y, groups: not used.

        Returns:
            The number 1.
        """
        return 1

    def __str__(self) -> str:
        ends = [
            f"{w} {end}" for w, end in (("from", self.low), ("up to", self.high)) if end is not None
        ]
        return (
            f"{self.feature} {' '.join(ends)}" if ends else f"the highest fifth of {self.feature}"
        )


def feature_place(table: pd.DataFrame, feature: int | str) -> int:
    by_name = [str(name) for name in table.columns]
    if feature not in (by_name if isinstance(feature, str) else range(len(by_name))):
        raise ValueError(f"x has no feature {feature!r}; its columns are {by_name}")
    return by_name.index(feature) if isinstance(feature, str) else feature


def feature_values(x: Any, feature: int | str) -> Array:
    table = as_table(x)
    column = table.iloc[:, feature_place(table, feature)]
    if column.dtype.kind == "M":
        column = (column - column.min()).dt.total_seconds()
    if column.dtype.kind not in "iuf":
        raise ValueError(
            f"the feature {feature!r} must be numeric or a date, but holds {column.dtype}"
        )
    return column.to_numpy(np.float64, na_value=np.nan)


def gap_features(x: Any) -> list[int]:
    numeric = [place for place, dtype in enumerate(as_table(x).dtypes) if dtype.kind in "iuf"]
    if not (found := [place for place in numeric if middle_third(feature_values(x, place)).any()]):
        raise ValueError("x has no numeric column with enough distinct values for a gap")
    return found


def middle_third(values: Array) -> Array:
    known = values[~np.isnan(values)]
    if not len(known):
        return np.zeros(len(values), dtype=bool)
    low, high = np.quantile(known, [1 / 3, 2 / 3])
    return (low <= values) & (values <= high) & (known.min() < values) & (values < known.max())


def as_table(x: Any) -> pd.DataFrame:
    if isinstance(x, pd.DataFrame | pd.Series):
        return pd.DataFrame(x)
    if isinstance(x, dict | tuple) or (array := as_array("x", x)).ndim > 2:
        raise ValueError("gaps and distances along a feature need x as one table")
    return pd.DataFrame(array)


def make_splits(splits: Any, data: Dataset, seed: int) -> list[Split]:
    """From a number of folds, a scikit-learn splitter, or pairs of training and test rows."""
    rows, kept, groups = len(data), data.positions, data.dependence.groups
    given = data.given_rows
    if hasattr(splits, "split") and not isinstance(splits, str):
        table = data.table if data.inputs.is_table else np.zeros((rows, 1))
        labels = None if data.targets.layout else data.labels.reshape(rows, -1).squeeze()
        pairs = splits.split(table, labels, groups)
    elif isinstance(splits, Iterable) and not isinstance(splits, str):
        # These positions count the rows that have no target too.
        pairs = [
            [np.flatnonzero(np.isin(kept, side)) for side in _checked(a, b, given)]
            for a, b in splits
        ]
    else:
        pairs = _folds(splits, data, seed)
    if not (made := [_checked(train, test, rows) for train, test in pairs]):
        raise ValueError("splits is empty")
    if groups is not None and any(np.isin(groups[s.test], groups[s.train]).any() for s in made):
        raise ValueError(
            "these splits put one group on both sides; use a splitter such as GroupKFold"
        )
    return made


def _folds(count: Any, data: Dataset, seed: int) -> Iterable[tuple[Array, Array]]:
    groups, times = data.dependence.groups, data.dependence.times
    count = check_count("splits", count, minimum=2 if times is None else 1)
    if times is not None:
        return _latest(times, count)
    if groups is not None:
        if (distinct := len(np.unique(groups))) < count:
            raise ValueError(f"{distinct} groups are too few for {count} splits; ask for fewer")
        folds = grouped_folds(groups, count)
    elif len(data) < 2 * count:
        raise ValueError(f"{len(data)} rows are too few for {count} splits: each needs two to test")
    else:
        folds = stratified_folds(data.y, data.targets.kind, count, seed)
    return [(np.delete(np.arange(len(data)), test), test) for test in folds]


def _latest(times: Array, count: int) -> Iterator[tuple[Array, Array]]:
    """The blocks of `TimeSeriesSplit`, over distinct times; or the last fifth."""
    moments = times.max() + 1
    if not (size := moments // (count + 1 if count > 1 else 5)):
        raise ValueError(f"{moments} distinct times are too few for {count} split(s)")
    for start in range(moments - count * size, moments, size):
        inside = (start <= times) & (times < start + size)
        yield np.flatnonzero(times < start), np.flatnonzero(inside)


def _checked(train: Any, test: Any, rows: int) -> Split:
    sides = [np.asarray(side) for side in (train, test)]
    sides = [np.flatnonzero(s) if s.dtype == bool and len(s) == rows else s for s in sides]
    if not all(s.ndim == 1 and len(s) and s.dtype.kind in "iu" for s in sides):
        raise ValueError("each split must be a pair of row positions, and neither may be empty")
    if not all(0 <= side.min() <= side.max() < rows for side in sides):
        raise ValueError(f"a split has a position outside the {rows} rows")
    if np.isin(sides[0], sides[1]).any():
        raise ValueError("a split tests on rows that it also trains on")
    return Split(*sides)
