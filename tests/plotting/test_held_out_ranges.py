import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd.evaluation.held_out_ranges import NoRangeError, refit_without_ranges

HALVES = [(range(30), range(30, 60)), (range(30, 60), range(30))]


def test_held_out_rows_choose_nothing_and_are_scored_before_and_after(fixed):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(60, 2)), columns=["a", "b"])
    y = np.where(x.index < 30, x.a, 5 * x.b) + 0.1 * rng.normal(size=60)
    options = fixed | {"splits": HALVES, "draws": 20, "standardise": False}
    comparison = mcd.compare(x, y, ["dropout"], **options)
    end, middle = refit_without_ranges(comparison)

    for held_out in (end, middle):
        # Over all the rows, b is the more correlated by far.
        assert [cut.feature for cut in held_out.cuts] == ["a", "b"]
        for cut, (train, test) in zip(held_out.cuts, HALVES, strict=True):
            assert {*cut.split.train, *cut.removed} == set(train)
            assert set(cut.split.test) <= set(test)
            kept, tested = (x[cut.feature][rows] for rows in cut.split)
            assert not kept.between(tested.min(), tested.max()).any()
        for fit in held_out.results.posteriors["dropout"]:
            assert repr(fit) == repr(comparison.posteriors["dropout"][0])
            assert not fit.standardised["x"]
    assert x.a[end.cuts[0].split.test].min() > x.a[:30].quantile(0.8)
    rows, table = np.concatenate(end.results.test_rows), end.table.loc["dropout"]
    before = comparison.scores("dropout")["log_density"][rows].mean()
    assert table["log_density before"] == pytest.approx(before)
    assert table["log_density after"] == pytest.approx(end.results.table.log_density.item())


def test_splits_whose_training_rows_are_unknown_are_not_fitted_again(line, fixed):
    comparison = mcd.compare(*line(60), ["dropout"], splits=1, time_ordered=True, draws=5, **fixed)
    with pytest.raises(NoRangeError, match="not folds"):
        refit_without_ranges(comparison)


@pytest.mark.slow
def test_tuned_settings_are_kept_and_curvature_is_seen_to_widen():
    x = np.random.default_rng(0).uniform(-2, 2, 150)
    y = np.sin(2 * x) + x + 0.05 * np.random.default_rng(1).normal(size=150)
    options = {"hidden": (20,), "steps": 100, "likelihood": "gaussian", "lengthscale": 1.0}
    comparison = mcd.compare(x, y, ["dropout+curvature", "map"], splits=2, **options)
    end, _ = refit_without_ranges(comparison)
    for guide, fits in end.results.posteriors.items():
        assert [repr(fit) for fit in fits] == [repr(fit) for fit in comparison.posteriors[guide]]
        assert [fit.tuning for fit in fits] == [None, None]
    assert end.table.growth["dropout+curvature"] > 1.2
    assert np.isnan(end.table.growth["map"])
