import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, LeaveOneGroupOut, TimeSeriesSplit

import pyro_mcd as mcd

GROUPS = np.arange(60) // 10


@pytest.fixture
def compare(line, fixed):
    def compare(x=None, y=None, **options):
        x, y = line(60) if x is None else (x, y)
        return mcd.compare(x, y, ["dropout"], draws=10, **fixed | {"steps": 2} | options)

    return compare


def test_a_gap_is_the_middle_third_of_each_feature(compare, line):
    x, _ = line(60)
    for feature, rows in enumerate(compare(splits=mcd.GapSplit()).test_rows):
        assert sorted(rows) == sorted(x[:, feature].argsort()[20:40])


def test_one_split_gives_no_verdict(line, fixed):
    x, y = line(60)
    table = pd.DataFrame(x, columns=["a", "b", "c"])
    comparison = mcd.compare(table, y, splits=mcd.GapSplit("b"), **fixed)
    assert "one split cannot tell" in comparison.verdict


@pytest.mark.parametrize("splits", [3, LeaveOneGroupOut()])
def test_a_group_stays_on_one_side(compare, splits):
    tests = compare(splits=splits, groups=[f"site {g}" for g in GROUPS]).test_rows
    assert sorted(np.concatenate(tests)) == list(range(60))
    assert all(len(rows) == 10 * len(set(GROUPS[rows])) for rows in tests)


def test_time_ordered_splits_train_on_the_past_alone(compare, line):
    comparison = compare(splits=TimeSeriesSplit(3))
    for fitted, rows in zip(comparison.posteriors["dropout"], comparison.test_rows, strict=True):
        np.testing.assert_allclose(fitted.model.input_centre, line(60)[0][: rows[0]].mean(0))


def test_given_positions_count_the_rows_without_a_target(compare, line):
    x, y = line(60)
    y[[0, 45]] = np.nan
    with pytest.warns(mcd.Notice, match="2 of 60 rows have no target"):
        comparison = compare(pd.DataFrame(x), y, splits=[(range(40), range(40, 50))])
    assert comparison.test_rows[0].tolist() == [40, 41, 42, 43, 44, 46, 47, 48, 49]
    np.testing.assert_allclose(
        comparison.posteriors["dropout"][0].model.input_centre, x[1:40].mean(0)
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"splits": [(range(40), range(30, 60))]}, "also trains on"),
        ({"splits": [(range(40), [60])]}, "outside"),
        ({"splits": []}, "empty"),
        ({"splits": KFold(4), "groups": GROUPS}, "one group on both sides"),
        ({"groups": GROUPS[1:]}, "differ in length"),
        ({"splits": mcd.GapSplit("age")}, "no feature 'age'"),
    ],
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_splits_that_would_mislead_are_refused(compare, options, cause):
    with pytest.raises(ValueError, match=cause):
        compare(**options)


def test_a_range_of_numbers_or_dates_is_held_out(orchard, fixed):
    table = orchard().dropna()
    for splitter, inside in [
        (mcd.RangeSplit("height", low=0.5), table.height >= 0.5),
        (mcd.RangeSplit(0, -0.2, 0.4), table.height.between(-0.2, 0.4)),
        (mcd.RangeSplit("picked", high="2020-03-01"), table.picked <= "2020-03-01"),
    ]:
        (rows,) = mcd.compare(table, "crop", ["dropout"], splits=splitter, **fixed).test_rows
        assert rows.tolist() == np.flatnonzero(inside).tolist()
    with pytest.raises(ValueError, match=r"holds out 0 of \d+ rows; the feature runs from"):
        mcd.compare(table, "crop", splits=mcd.RangeSplit("height", low=99), **fixed)


def test_the_latest_rows_are_held_out(line, fixed):
    x, y = line(50)

    def held_out(**options):
        return [rows.tolist() for rows in mcd.compare(x, y, ["map"], **options).test_rows]

    del (options := dict(fixed))["drop_rate"]
    assert held_out(splits=3, time_ordered=True, **options) == [
        test.tolist() for _, test in TimeSeriesSplit(3).split(x)
    ]
    assert held_out(splits=1, time_ordered=x[:, 1], **options) == [sorted(x[:, 1].argsort()[-10:])]
