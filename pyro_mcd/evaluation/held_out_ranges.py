"""What a comparison's guides do where a range of one feature has no training rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.data.arrays import Array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.evaluation.experiment import Outcomes, run
from pyro_mcd.evaluation.results import Results
from pyro_mcd.evaluation.rows import Row
from pyro_mcd.evaluation.splits import GapSplit, RangeSplit, Split, feature_values
from pyro_mcd.evaluation.weaknesses import FEWEST_ROWS, NO_SPREAD, most_related
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.scores import mean_of

# Folds are taken until they hold out this many rows, of which a fifth or a third are scored.
MAX_FOLDS, ENOUGH_ROWS = 3, 1000
RANGES = "highest fifth", "middle third"


class NoRangeError(ValueError):
    """These rows or splits do not allow it. The message says why."""


class Cut(NamedTuple):
    """A fold less the training rows in a range, and with only the test rows in it."""

    feature: str
    split: Split
    removed: Array


@dataclass(frozen=True, eq=False)
class HeldOutRange:
    """The `results` of fits without a range, beside the comparison's own on the same rows.

    `table` has each score `before` and `after`, and the `growth` of the epistemic spread.
    """

    name: str
    cuts: list[Cut]
    results: Results
    table: pd.DataFrame
    left_out: list[str]


def refit_without_ranges(comparison: Results) -> list[HeldOutRange]:
    """Fit each guide again on some folds, without the end of a feature and without its middle.

    Each fold keeps the settings that it tuned, and its training rows alone choose the feature and
    the range. Only its own test rows are scored, so those have had no say in anything.
    A sampler is left out, since it would take as long again as the whole comparison.
    """
    data, options = comparison.data, comparison.options
    left_out = [n for n, fits in comparison.posteriors.items() if fits[0].convergence is not None]
    if not (guides := [name for name in comparison.posteriors if name not in left_out]):
        raise NoRangeError("a sampler takes too long to be run again unasked")
    by_fold = [_cuts(data, fold) for fold in _folds(comparison)]
    outcomes: Outcomes = {name: [] for name in guides}
    with collected_notices() as notices:
        for number, cuts in enumerate(by_fold):
            rows = {name: _as_tuned(comparison, name, number) for name in guides}
            seeded = options | {"seed": options["seed"] + number}
            found = run(rows, data, [cut.split for cut in cuts], seeded)
            for name in guides:
                outcomes[name] += found[name]
    ranges = []
    for place, name in enumerate(RANGES):
        cuts = [each[place] for each in by_fold]
        own = {guide: each[place :: len(RANGES)] for guide, each in outcomes.items()}
        results = Results(own, rows, data, [cut.split for cut in cuts], options)
        results.notices = list(dict.fromkeys(notices))
        table = _table(comparison, results, np.sort(np.concatenate([c.split.test for c in cuts])))
        ranges.append(HeldOutRange(name, cuts, results, table, left_out))
    return ranges


def _as_tuned(comparison: Results, guide: str, split: int) -> Row:
    row, fit = comparison.rows[guide], comparison.posteriors[guide][split]
    fitter = row.fitter if row.train else replace(row.fitter, settings=fit.settings)
    return replace(row, fitter=fitter, is_checked=False)


def _folds(comparison: Results) -> Iterator[Split]:
    data = comparison.data
    if not data.inputs.is_table or data.targets.layout is not None:
        raise NoRangeError("the inputs are not a table, or the targets are not columns")
    if len(data) < FEWEST_ROWS:
        raise NoRangeError(f"there are fewer than {FEWEST_ROWS} rows")
    # Only then is it known that a split trained on all the other rows.
    if not np.array_equal(np.sort(np.concatenate(comparison.test_rows)), np.sort(data.positions)):
        raise NoRangeError("the splits are not folds that hold out each row once")
    tested = 0
    for rows in comparison.test_rows[:MAX_FOLDS]:
        inside = np.isin(data.positions, rows)
        yield Split(np.flatnonzero(~inside), np.flatnonzero(inside))
        if (tested := tested + len(rows)) >= ENOUGH_ROWS:
            return


def _cuts(data: Dataset, fold: Split) -> list[Cut]:
    training = data.take(fold.train)
    try:
        feature = most_related(training.table, training)
        parts = [next(s.split(training.table)) for s in (RangeSplit(feature), GapSplit(feature))]
    except ValueError as error:
        raise NoRangeError(str(error)) from error
    values, cuts = feature_values(data.table, feature), []
    for name, part in zip(RANGES, parts, strict=True):
        removed = fold.train[part.test]
        low, high = values[removed].min(), values[removed].max()
        if high == np.nanmax(values[fold.train]):  # The end of the range stays open.
            high = np.inf
        test = fold.test[(low <= values[fold.test]) & (values[fold.test] <= high)]
        if not len(test):
            raise NoRangeError(f"a fold tests no row in the {name} of {feature}")
        cuts.append(Cut(feature, Split(fold.train[part.train], test), removed))
    return cuts


def _table(comparison: Results, results: Results, tested: Array) -> pd.DataFrame:
    rows = {}
    for guide, fits in results.posteriors.items():
        # The folds hold out each row once, so their scores line up with the data.
        before = {name: values[tested] for name, values in comparison.scores(guide).items()}
        rows[guide] = {
            f"{name} {when}": mean_of(scores, name)
            for when, scores in (("before", before), ("after", results.scores(guide)))
            for name in ("log_density", "coverage", "accuracy", "confidence")
            if name in scores
        }
        originals = comparison.posteriors[guide][: len(fits)]
        rows[guide]["growth"] = _spread(guide, fits, results) / (
            _spread(guide, originals, results) or np.nan
        )
    return pd.DataFrame.from_dict(rows, orient="index")


def _spread(guide: str, fits: Sequence[Posterior], results: Results) -> float:
    """The epistemic spread of each fit on the rows that the same split of `results` tests."""
    draws, seed = results.options["draws"], results.options["seed"]
    with collected_notices():
        inputs = (results.rows[guide].inputs(results.held_out(n)) for n in range(len(fits)))
        found = [fit.predict(x, draws, seed) for fit, x in zip(fits, inputs, strict=True)]
        epistemic = np.mean(np.concatenate([each.epistemic_std for each in found]) ** 2)
        total = np.mean(np.concatenate([each.std for each in found]) ** 2)
    return float(np.sqrt(epistemic)) * bool(epistemic > NO_SPREAD**2 * total)
