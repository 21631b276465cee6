"""New labels, and gaps in columns that had none, are integrated over."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import BayesianRidge
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.data.tables.columns import Column
from pyro_mcd.predictive import passes

pytestmark = pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")

EFFECTS = 2 * stats.norm.ppf((np.arange(12) + 0.5) / 12)
LINEAR = {"hidden": (), "drop_rate": 0.0001, "steps": 200, "learning_rate": 0.1}


def sales(rows, seed):
    rng = np.random.default_rng(seed)
    age, shop = rng.normal(size=rows), rng.permutation(rows) % 12
    size = stats.norm.ppf((rng.permutation(rows) + 0.5) / rows)
    y = 2 * size + age + EFFECTS[shop] + 0.3 * rng.normal(size=rows)
    return pd.DataFrame({"size": size, "age": age, "shop": [f"shop {n}" for n in shop], "y": y})


TRAINING, NEW = sales(200, 0), sales(200, 1)
MIXED = NEW[:6].assign(
    size=[np.nan, 1, 0, np.nan, -1, 2], shop=["shop 1", "new", "shop 2", None, "shop 3", "new"]
)


def covered(prediction, y):
    lower, upper = prediction.interval()
    return np.mean((lower <= y) & (y <= upper))


@pytest.fixture(scope="module")
def linear(quick_fit):
    return quick_fit(TRAINING, "y", **LINEAR)


@pytest.fixture(scope="module", params=["curvature", "gp", "mclmc", "estimator"])
def posterior(request, linear):
    sampler = {"hidden": (), "lengthscale": 1.0, "likelihood": "gaussian", "chains": 2}
    options = {
        "gp": {"guide": "gp"},
        "mclmc": {"guide": "mclmc", "samples": 20, **sampler},
        "estimator": {"guide": BayesianRidge()},
    }.get(request.param)
    return mcd.fit(TRAINING, "y", **options) if options else linear


@pytest.mark.parametrize("column", ["size", "shop"])
def test_a_gap_adds_the_variance_of_its_column(posterior, column):
    with pytest.warns(mcd.Notice, match=f"'{column}' is missing in 200 row.*counts as unknown"):
        prediction = posterior.predict(NEW.assign(**{column: None}), 100)
    assert prediction.std.mean() == pytest.approx(2, rel=0.1)
    assert covered(prediction, NEW.y) == pytest.approx(0.9, abs=0.06)
    assert prediction.log_prob(NEW.y).mean() == pytest.approx(-stats.norm(0, 2).entropy(), abs=0.2)


def test_known_rows_are_untouched_and_no_row_depends_on_the_others(posterior, monkeypatch):
    def results(rows):
        prediction = posterior.predict(rows, 20)
        return np.c_[prediction.to_frame(), prediction.log_prob(rows.y)]

    whole = results(MIXED)
    np.testing.assert_allclose(whole[[2, 4]], results(MIXED.iloc[[2, 4]]), 1e-4, 1e-4)
    np.testing.assert_allclose(whole[[5, 3]], results(MIXED.iloc[[5, 3]]), 1e-4, 1e-4)
    monkeypatch.setattr(passes, "FILLED_NUMBERS", 1)
    np.testing.assert_allclose(whole, results(MIXED), 1e-4, 1e-4)


def test_a_row_that_is_unknown_alone_is_scored_jointly_as_it_is_alone(posterior):
    prediction = posterior.predict(MIXED, 20)
    joint = prediction.joint_log_prob(MIXED.y, groups=range(6))
    np.testing.assert_allclose(joint, prediction.log_prob(MIXED.y), 1e-6)


@pytest.fixture(scope="module")
def twins():
    """Two columns that always agree, so the curvature is wide wherever they do not."""
    rows = TRAINING[["size", "age"]].assign(twin=TRAINING["size"], y=2 * TRAINING["size"])
    model = {"hidden": (), "lengthscale": 0.3, "likelihood": mcd.Gaussian(tau=10.0)}
    return mcd.fit(rows, "y", guide="laplace", steps=600, **model)


def test_the_curvature_does_not_count_a_gap_again(twins):
    rows = pd.DataFrame({"size": [-0.5, 0, 0.5], "age": 0.0, "twin": np.nan})
    below, above = (twins.predict(rows.assign(twin=value)).mean for value in (-0.5, 0.5))
    np.testing.assert_allclose(twins.predict(rows).epistemic_std, abs(above - below), 0.2)


def test_a_gap_does_not_hide_that_the_known_cells_are_far(twins):
    rows = pd.DataFrame({"size": 3.0, "twin": -3.0, "age": [0, np.nan]})
    known, unknown = twins.predict(rows).std
    assert unknown == pytest.approx(known, rel=0.02)


def test_new_labels_are_covered_even_if_few_are_known():
    """Over many sets of six known effects. Their own range would hold only five in seven."""
    rng, column = np.random.default_rng(0), Column.of(pd.Series([*"abcdef"] * 5, dtype="category"))
    effects = column.fills(1000, rng, is_new_label=True) @ rng.normal(size=(6, 2000))
    lower, upper = np.quantile(effects, [0.05, 0.95], axis=0)
    assert np.mean(stats.norm.cdf(upper) - stats.norm.cdf(lower)) == pytest.approx(0.9, abs=0.04)


def test_rows_share_a_new_labels_effect_and_nothing_else(linear):
    rows = NEW[:5].assign(shop=["new", "new", "other", None, None])
    with pytest.warns(mcd.Notice, match=r"never saw.*'new', 'other'"):
        correlations = np.corrcoef(linear.predict(rows).mean_draws().T)
    assert correlations[0, 1] > 0.95
    assert abs(correlations[0, 2]) < 0.2 > abs(correlations[3, 4])


@pytest.mark.parametrize("likelihood", ["heteroscedastic", "log-normal"])
def test_samples_moments_and_intervals_agree(quick_fit, likelihood):
    table = TRAINING.assign(y=np.exp(TRAINING.y / 8))
    fitted = quick_fit(table, "y", likelihood=likelihood, ensemble=2, steps=100, learning_rate=0.05)
    prediction = fitted.predict(MIXED[:2], 2000)
    samples, (lower, upper) = prediction.sample(), prediction.interval(0.8)
    np.testing.assert_allclose(samples.mean(0), prediction.mean, 0.03)
    np.testing.assert_allclose([(samples < lower).mean(0), (samples > upper).mean(0)], 0.1, 0, 0.03)


def test_class_probabilities_are_averaged_over_the_column(quick_fit):
    fitted = quick_fit(TRAINING.assign(y=TRAINING.y > 1), "y", **LINEAR)
    row = pd.DataFrame({"size": [np.nan], "age": 0.0, "shop": "shop 4"})
    each = fitted.predict(TRAINING.assign(age=0.0, shop="shop 4"), 50).probs
    np.testing.assert_allclose(fitted.predict(row).probs[0], each.mean(0), atol=0.03)


def test_a_network_with_a_sequence_for_each_row_is_widened_too(quick_fit):
    net = nn.Sequential(nn.Linear(14, 6), nn.Unflatten(1, (2, 3)))
    y = TRAINING["size"].to_numpy()[:, None, None] * np.ones((2, 3))
    fitted = quick_fit(TRAINING.drop(columns="y"), y, net=net, steps=200, learning_rate=0.05)
    lower, upper = fitted.predict(MIXED, 40).interval()
    np.testing.assert_allclose((upper - lower)[[0, 3]], 2 * 1.645, 0.3)


def test_a_file_and_a_pickle_predict_the_same(linear, tmp_path):
    linear.save(tmp_path / "model")
    prediction = linear.predict(MIXED, 20)
    np.testing.assert_array_equal(
        mcd.load(tmp_path / "model").predict(MIXED, 20).std, prediction.std
    )
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(prediction)).sample(), prediction.sample()
    )


def test_a_regressor_fitted_to_an_array_allows_for_gaps():
    x, y = TRAINING[["size", "age"]].to_numpy(), 2 * TRAINING["size"] + TRAINING.age
    regressor = mcd.MCDRegressor(**LINEAR, draws=100, random_state=0).fit(x, y)
    mean, std = regressor.predict([[np.nan, 1.0], [1.0, np.nan]], return_std=True)
    np.testing.assert_allclose(std, [2, 1] * x.std(0), 0.1)
    np.testing.assert_allclose(mean, [1, 2] + [2, 1] * x.mean(0), atol=0.1)


def test_encode_takes_one_typical_value(linear):
    with pytest.warns(mcd.Notice, match="stands in"):
        size, _, *shops = linear.encode(MIXED)[3].tolist()
    assert size == pytest.approx(TRAINING["size"].median())
    assert sorted(shops) == pytest.approx(sorted(TRAINING.shop.value_counts(normalize=True)))
