import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import TimeSeriesSplit

import pyro_mcd as mcd
from pyro_mcd.data.folds import first_copies
from pyro_mcd.tuning import plan

SEARCH = {"guide": "dropout", "hidden": (4,), "steps": 3, "ensemble": 1, "compile": False}
SEARCH |= {"likelihood": "gaussian", "lengthscale": 1.0}


@pytest.fixture
def folds(monkeypatch):
    """The first input, in the user's units, on both sides of each fold that a search has made."""
    seen, make = [], plan.validation_folds

    def spy(problem, count, seed):
        made = make(problem, count, seed)
        seen.extend([problem.data.x[side, 0].numpy() for side in fold] for fold in made)
        return made

    monkeypatch.setattr(plan, "validation_folds", spy)
    return seen


def test_copies_stay_on_one_side(folds, line):
    x, y = line(25)
    mcd.fit(np.tile(x, (3, 1)), np.tile(y, 3), **SEARCH)
    assert len(folds) == 4
    for train, held_out in folds:
        assert (len(train), len(held_out)) == (60, 15)
        assert not set(train) & set(held_out)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 1)), min_size=1, max_size=12))
def test_only_inputs_with_one_target_have_copies(rows):
    x, y = torch.tensor(rows).split(1, 1)
    expected = [
        place if (a, 1 - b) in rows else rows.index((a, b)) for place, (a, b) in enumerate(rows)
    ]
    assert first_copies(x, y).tolist() == expected


def test_copies_do_not_make_enough_rows_to_tune_on(line):
    x, y = line(10)
    with pytest.warns(mcd.Notice, match="10 distinct rows are too few"):
        mcd.fit(np.tile(x, (30, 1)), np.tile(y, 30), **SEARCH)


@pytest.mark.parametrize("compared", [False, True])
def test_groups_stay_on_one_side(folds, line, compared):
    x, y = line(90)
    table = pd.DataFrame({"a": np.arange(90) // 9 + x[:, 0] / 100, "who": np.arange(90) // 9})
    if compared:
        mcd.compare(table, y, {"one": SEARCH}, splits=2, groups="who")
    else:
        assert list(mcd.fit(table, y, groups="who", **SEARCH).columns) == ["a"]
    assert len(folds) == (8 if compared else 4)
    assert not any(set(train.round()) & set(held_out.round()) for train, held_out in folds)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["rows", "column", "values", "splitter"])
def test_tuning_holds_out_only_later_rows(folds, line, how):
    x, y = line(90)
    times = np.sort(x[:, 0]) if how in ("rows", "splitter") else x[:, 0].round(1)
    table = pd.DataFrame({"t": times, "b": x[:, 1]})
    if how == "splitter":
        mcd.compare(table, y, {"one": SEARCH}, splits=TimeSeriesSplit(2))
    else:
        mcd.fit(table, y, time_ordered={"rows": True, "column": "t"}.get(how, times), **SEARCH)
    assert len(folds) >= 4
    assert all(train.max() < held_out.min() for train, held_out in folds)
    assert how == "splitter" or folds[0][1].max() == times.max()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": [1] * 29}, "x and groups differ in length"),
        ({"groups": [1] * 29 + [None]}, "groups has a missing value at row 29"),
        ({"time_ordered": list("ab" * 15)}, "numbers or dates"),
        ({"time_ordered": True, "groups": range(30)}, "not both"),
    ],
)
def test_bad_groups_and_times_are_refused(line, options, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.fit(*line(30), **options)


def test_one_group_falls_back_to_random_rows(line):
    with pytest.warns(mcd.Notice, match="one group"):
        assert mcd.fit(*line(30), groups=np.zeros(30), **SEARCH).tuning.folds == 4
