"""Intervals hold on new groups, later times and wide tables, with no hint from the user."""

import away
import numpy as np
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.reading import read_rows
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.tuning.held_out import neighbour_folds


def folds_of(x, y, scored=400):
    problem = Problem(read_rows(x, y), None, Scaling.unchanged(), like=torch.empty(0))
    return [[side.numpy() for side in fold] for fold in neighbour_folds(problem, scored, seed=0)]


def coverage(posterior, x, y):
    lower, upper = posterior.predict(x, 200).interval(0.9)
    return np.mean((lower <= y) & (y <= upper))


def test_shuffled_groups_are_held_out_whole():
    rng = np.random.default_rng(0)
    group = rng.permutation(np.arange(400) // 10)
    x = np.c_[rng.normal(size=(400, 3)), rng.normal(size=(40, 2))[group]]
    folds = folds_of(x, x[:, 0] + rng.normal(size=400))
    assert [len(held_out) for _, held_out in folds] == [80] * 3
    assert not any(set(group[train]) & set(group[held_out]) for train, held_out in folds)


@pytest.mark.parametrize("run", [100, 1000])
def test_a_series_is_held_out_in_stretches(run):
    walks = np.random.default_rng(0).normal(size=(5 * run, 4)).cumsum(0)
    found = [sorted(held_out) for _, held_out in folds_of(walks[:, 1:], walks[:, 0])]
    assert found == [list(range(start, start + run)) for start in (run, 2 * run, 3 * run)]


@pytest.mark.parametrize(("scored", "folds"), [(400, 0), (40, 3)])
def test_independent_rows_get_more_folds_only_if_few_were_scored(scored, folds):
    x = np.random.default_rng(0).normal(size=(1000, 10))
    assert len(folds_of(x, x.sum(1), scored)) == folds


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*repeats, far from the other values")
@pytest.mark.parametrize("case", ["20 groups of 30", "150 groups of 5", "quick sensors"])
def test_new_groups_and_later_rows_are_covered(case):
    """A table's few groups move its coverage by about three points, so two tables are averaged."""
    tables = (away.REGRESSIONS[case](np.random.default_rng(seed)) for seed in (0, 1))
    assert 0.85 <= np.mean([coverage(mcd.fit(*train), *test) for train, test in tables]) <= 0.96


@pytest.mark.slow
def test_an_estimator_covers_a_table_with_more_columns_than_rows():
    train, test = away.wide(np.random.default_rng(0), rows=200, columns=2000, used=5)
    assert 0.85 <= coverage(mcd.MCDRegressor().fit(*train).posterior_, *test) <= 0.95
