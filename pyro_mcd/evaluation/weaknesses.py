"""Checks for the ways in which both families are known to fail."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.folds import stratified_folds
from pyro_mcd.evaluation.distance import NO_SPREAD
from pyro_mcd.evaluation.experiment import set_up
from pyro_mcd.evaluation.results import Results
from pyro_mcd.evaluation.rows import Guides, named
from pyro_mcd.evaluation.splits import (
    RangeSplit,
    Split,
    as_table,
    feature_place,
    feature_values,
    gap_features,
    make_splits,
    middle_third,
)
from pyro_mcd.posterior.posterior import Posterior

FOLDS, FEWER_ROWS, FEWEST_ROWS = 5, 4, 40
STDS_AWAY = 3.0
# A check passes if the spread grows by this factor, and in every repeat grows at all.
GROWTH = 1.2
CHECKS = "less data", "gap", "far away"


def check_uncertainty(
    x: Any,
    y: Any,
    guides: Guides = ("dropout", "mean-field"),
    *,
    feature: int | str | None = None,
    repeats: int = 2,
    draws: int = 500,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Check whether each guide's epistemic uncertainty grows where it should.

    Each check measures the spread on held-out rows under a harder condition, and divides it by the
    spread of a fit to all the other rows. There are three checks:

    - "less data" fits a quarter of the rows. An exact posterior gives a ratio of up to about 2.
    - "gap" fits without the middle third of `feature`, and predicts the held-out rows inside it.
    - "far away" keeps the fit, and moves `feature` three standard deviations beyond its range.

    Args:
        x, y: the rows and their targets. `x` must be one table, with at least 40 rows.
        guides, draws, seed, n_jobs, progress, options: as for `compare`.
        feature: the name or position of a column of numbers or dates. By default it is the numeric
            column that is most correlated with a target.
        repeats: how many different fifths of the rows to hold out. Each costs three fits.

    Returns:
        A DataFrame with a row for each guide and check. `ratio` is the geometric mean over the
        repeats, `lowest` and `highest` are their extremes, and `feature` names the column. A check
        has `passed` if its ratio is at least 1.2, and is above 1 in every repeat. A guide with no
        epistemic spread has no ratio.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> table = mcd.check_uncertainty(x, y, ["gp"])
        >>> table.loc["gp", "passed"].to_dict()
        {'less data': True, 'gap': True, 'far away': True}
    """
    if check_count("repeats", repeats) > FOLDS:
        raise ValueError(f"repeats can be at most {FOLDS}, got {repeats}")
    methods, data = set_up(named(guides), options, x, y)
    if len(data) < FEWEST_ROWS:
        raise ValueError(f"these checks need at least {FEWEST_ROWS} rows, got {len(data)}")
    table = as_table(data.table)
    feature = most_related(table, data) if feature is None else feature
    name: Any = table.columns[feature] if isinstance(feature, int) else feature
    values = feature_values(table, str(name))
    place, far = feature_place(table, str(name)), _beyond(values)
    if (column := table.iloc[:, place]).dtype.kind == "M":
        far = (column.min() + pd.to_timedelta(far.round(), "s")).to_numpy()
    inside, splits = middle_third(values), []
    for test in stratified_folds(data.y, data.targets.kind, FOLDS, seed)[:repeats]:
        train = np.delete(np.arange(len(data)), test)
        if not inside[test].any():
            raise ValueError(f"the feature {name!r} has too few distinct values for a gap")
        fewer = train[stratified_folds(data.y[train], data.targets.kind, FEWER_ROWS, seed)[0]]
        splits += [Split(rows, test) for rows in (train, fewer, train[~inside[train]])]
    how = {"draws": draws, "level": 0.9, "seed": seed, "n_jobs": n_jobs, "progress": progress}
    comparison = Results.of(methods, data, how, splits)

    def spread(posterior: Posterior, rows: pd.DataFrame) -> float:
        prediction = posterior.predict(rows, draws, seed)
        own, whole = (np.mean(s**2) ** 0.5 for s in (prediction.epistemic_std, prediction.std))
        return float(own) * bool(own > NO_SPREAD * whole)

    def ratios(fits: Sequence[Posterior], test: Array) -> list[float]:
        (whole, fewer, gapped), rows = fits, table.iloc[test]
        within, moved = rows[inside[test]], rows.copy()
        moved.isetitem(place, far[test])
        pairs = [(fewer, rows, rows), (gapped, within, within), (whole, moved, rows)]
        with collected_notices():
            return [
                spread(fit, hard) / (spread(whole, easy) or np.nan) for fit, hard, easy in pairs
            ]

    by_guide = {
        guide: np.array([ratios(fits[i : i + 3], splits[i].test) for i in range(0, len(fits), 3)])
        for guide, fits in comparison.posteriors.items()
    }
    return _table(by_guide, list(methods)).assign(feature=name)


def without_a_range(comparison: Results) -> Results:
    """As if `away` had named the feature that is most related to the target.

    A sampler is left out, since it is too slow to be run again unasked.
    """
    data, rows = comparison.data, comparison.rows
    if not data.inputs.is_table or data.targets.layout is not None or len(data) < FEWEST_ROWS:
        raise ValueError(f"the data are not a table of at least {FEWEST_ROWS} rows")
    guides = {n: rows[n] for n, fits in comparison.posteriors.items() if not fits[0].convergence}
    if not guides:
        raise ValueError("a sampler takes too long to be run again unasked")
    options = comparison.options | {"away": RangeSplit(most_related(data.table, data))}
    with collected_notices():  # The results keep them.
        return Results.of(guides, data, options, make_splits(options["away"], data, 0))


def most_related(table: pd.DataFrame, data: Dataset) -> str:
    y = data.y.numpy()
    targets = pd.get_dummies(y, dtype=float) if y.ndim == 1 else pd.DataFrame(y)
    targets = targets.loc[:, targets.nunique() > 1]

    def strength(place: int) -> float:
        return targets.corrwith(pd.Series(feature_values(table, place))).abs().max()

    return str(table.columns[max(gap_features(table), key=strength)])


def _beyond(values: Array) -> Array:
    """Each value, moved well past the nearer end of their range."""
    margin = STDS_AWAY * np.nanstd(values)
    low, high = np.nanmin(values) - margin, np.nanmax(values) + margin
    return np.where(values < np.nanmedian(values), low, high)


def _table(ratios: Mapping[str, Array], guides: Sequence[str]) -> pd.DataFrame:
    rows = []
    for guide in guides:
        # A guide that diverged has no ratios, and passes nothing.
        by_check = ratios.get(guide, np.full((1, len(CHECKS)), np.nan)).T
        for check, values in zip(CHECKS, by_check, strict=True):
            ratio, lowest = values.prod() ** (1 / len(values)), values.min()
            passed = bool(ratio >= GROWTH and lowest > 1)
            rows.append((guide, check, ratio, lowest, values.max(), passed))
    columns = ["guide", "check", "ratio", "lowest", "highest", "passed"]
    return pd.DataFrame(rows, columns=columns).set_index(columns[:2])
