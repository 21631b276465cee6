"""Which rows train and which test, in a comparison."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_mcd._utils.checks import check_count
from pyro_mcd.data.arrays import Array, as_array, check_same_rows, index_of
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.folds import stratified_folds


class Split(NamedTuple):
    train: Array
    test: Array


@dataclass(frozen=True)
class GapSplit:
    """A splitter that holds out the middle third of a feature, once for each of `features`.

        compare(x, y, splits=GapSplit())            # every numeric column in turn
        compare(x, y, splits=GapSplit("age"))

    Features are names or positions. Rows with equal values stay on one side.
    """

    features: int | str | Sequence[int | str] | None = None

    def split(self, x: Any, y: Any = None, groups: Any = None) -> Iterator[Split]:
        features = [self.features] if isinstance(self.features, int | str) else self.features
        for feature in features or gap_features(x):
            inside = middle_third(feature_values(x, feature))
            if not inside.any():
                raise ValueError(f"the feature {feature!r} has too few distinct values for a gap")
            yield Split(np.flatnonzero(~inside), np.flatnonzero(inside))

    def get_n_splits(self, x: Any, y: Any = None, groups: Any = None) -> int:
        return len(list(self.split(x)))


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


def make_splits(splits: Any, x: Any, data: Dataset, groups: Any, seed: int) -> list[Split]:
    """From a number of folds, a scikit-learn splitter, or pairs of training and test rows."""
    rows, kept = len(data), data.positions
    given = rows if data.kept is None else len(x)
    if groups is not None:
        check_same_rows(groups, given, index_of(x), "groups")
        if (groups := pd.factorize(as_array("groups", groups).ravel()[kept])[0]).min() < 0:
            raise ValueError(f"groups has a missing value at row {kept[groups.argmin()]}")
    if hasattr(splits, "split") and not isinstance(splits, str):
        table = data.table if data.inputs.is_table else np.zeros((rows, 1))
        pairs = splits.split(table, data.labels.reshape(rows, -1).squeeze(), groups)
    elif isinstance(splits, Iterable) and not isinstance(splits, str):
        # These positions count the rows that have no target too.
        pairs = [
            [np.flatnonzero(np.isin(kept, side)) for side in _checked(a, b, given)]
            for a, b in splits
        ]
    else:
        pairs = _folds(check_count("splits", splits, minimum=2), data, groups, seed)
    if not (made := [_checked(train, test, rows) for train, test in pairs]):
        raise ValueError("splits is empty")
    if groups is not None and any(np.isin(groups[s.test], groups[s.train]).any() for s in made):
        raise ValueError(
            "these splits put one group on both sides; use a splitter such as GroupKFold"
        )
    return made


def _folds(count: int, data: Dataset, groups: Any, seed: int) -> Iterable[tuple[Array, Array]]:
    everything = np.arange(len(data))
    if groups is not None:
        from sklearn.model_selection import GroupKFold

        if (distinct := len(np.unique(groups))) < count:
            raise ValueError(f"{distinct} groups are too few for {count} splits; ask for fewer")
        return GroupKFold(count).split(everything, groups=groups)
    if len(data) < 2 * count:
        raise ValueError(f"{len(data)} rows are too few for {count} splits: each needs two to test")
    folds = stratified_folds(data.y, data.targets.kind, count, seed)
    return [(np.delete(everything, test), test) for test in folds]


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
