import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyro_mcd as mcd

QUICK = {"hidden": (8,), "steps": 30, "draws": 20, "learning_rate": 0.1}


@pytest.mark.slow
@parametrize_with_checks([mcd.MCDRegressor(**QUICK), mcd.MCDClassifier(**QUICK)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("labels", [(0.0, 1.0), (10, 30)])
def test_a_classifier_with_an_open_likelihood_still_classifies(line, labels):
    x, y = line()
    y = np.where(y > 0, *labels)
    assert mcd.MCDClassifier(likelihood=None, **QUICK).fit(x, y).score(x, y) > 0.8


def test_a_pipeline_gives_the_posteriors_spread(line):
    x, y = line()
    pipeline = make_pipeline(StandardScaler(), mcd.MCDRegressor(**QUICK)).fit(x, y)
    mean, std = pipeline.predict(x, return_std=True)
    np.testing.assert_array_equal(mean, pipeline.predict(x))
    expected = pipeline[-1].posterior_.predict(pipeline[0].transform(x), draws=2000)
    assert std.mean() == pytest.approx(expected.std.mean(), rel=0.1)
    assert pipeline.score(x, y) > 0.9


@pytest.mark.parametrize("n_jobs", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_grid_search_finds_the_better_setting(line, n_jobs):
    x, y = line()
    labels = np.where(y > 0, "up", "down")
    grid = {"lengthscale": [1000.0, 1.0], "guide": ["dropout", "mean-field"]}
    search = GridSearchCV(mcd.MCDClassifier(**QUICK), grid, cv=2, n_jobs=n_jobs).fit(x, labels)
    assert search.best_params_["lengthscale"] == 1
    assert search.best_score_ > 0.8
    np.testing.assert_array_equal(
        search.classes_[search.predict_proba(x).argmax(1)], search.predict(x)
    )


def test_categories_may_come_encoded_and_sparse_or_as_they_are(orchard):
    table = orchard(120)
    x, y = table[["kind", "watered"]], table.crop
    group_means = y.groupby([x.kind, x.watered]).transform("mean")
    regressor = mcd.MCDRegressor(**QUICK | {"steps": 200})
    for estimator in (make_pipeline(OneHotEncoder(), regressor), regressor):
        assert np.std(estimator.fit(x, y).predict(x) - group_means) < 0.5
    classifier = mcd.MCDClassifier(**QUICK).fit(table.drop(columns="watered"), x.watered)
    assert classifier.predict_proba(table.drop(columns="watered")[:3]).shape == (3, 2)


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
def test_a_gap_may_fall_in_any_fold(line, form):
    x, y = line(60)
    x[7, 1] = np.nan
    with pytest.warns(mcd.Notice, match="counts as unknown"):
        scores = cross_val_score(mcd.MCDRegressor(**QUICK), form(x), y, cv=3, error_score="raise")
    assert scores.min() > 0.7


def test_one_number_is_the_weight_of_every_row(line):
    x, y = line(20)
    one, each = (mcd.MCDRegressor(**QUICK).fit(x, y, weight) for weight in (2, [2] * 20))
    assert one.posterior_.model.data_size == 40
    np.testing.assert_array_equal(one.predict(x), each.predict(x))
