import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyro_mcd as mcd
from pyro_mcd._utils import arviz_versions

ONE_SPLIT = [(range(40), range(40, 70))]


def test_a_regressor_scores_as_by_hand_and_is_left_unfitted(line, fixed):
    (x, y), ridge = line(70), make_pipeline(StandardScaler(), BayesianRidge())
    guides = {"ours": {"guide": "dropout"}, "ridge": ridge}
    row = mcd.compare(x, y, guides, splits=ONE_SPLIT, **fixed).table.loc["ridge"]
    assert not hasattr(ridge[-1], "coef_")
    normal = stats.norm(*ridge.fit(x[:40], y[:40]).predict(x[40:], return_std=True))
    assert row.log_density == pytest.approx(normal.logpdf(y[40:]).mean())
    assert row.joint_log_density == pytest.approx(row.log_density)
    weighted = mcd.compare(x, y, ridge, splits=ONE_SPLIT, sample_weight=1 + (y > 0)).table.iloc[0]
    assert weighted.joint_log_density == pytest.approx(weighted.log_density)
    assert row.width == pytest.approx(np.diff(normal.interval(0.9), axis=0).mean())


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_scores_as_by_hand_and_a_seed_repeats_it(line, classes):
    x, y = line(70)
    labels = np.array(["low", "high", "extreme"])[np.digitize(y, [0, 2][: classes - 1])]
    guides = [LogisticRegression(), RandomForestClassifier(5)]
    first, second = (mcd.compare(x, labels, guides, splits=ONE_SPLIT).table for _ in range(2))
    expected = log_loss(labels[40:], guides[0].fit(x[:40], labels[:40]).predict_proba(x[40:]))
    assert first.log_density["LogisticRegression"] == pytest.approx(-expected, rel=1e-3)
    assert np.isfinite(first.log_density).all()
    assert first.log_density.equals(second.log_density)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
def test_an_estimator_reads_a_table_and_is_in_the_report_but_has_no_distance(orchard):
    comparison = mcd.compare(orchard(), "crop", [BayesianRidge(), "gp"], splits=2)
    assert comparison.table.rmse["BayesianRidge"] < 0.2
    assert comparison.distances().empty
    assert "<h3>BayesianRidge</h3>" in comparison.report().html


@pytest.mark.parametrize(
    ("estimator", "is_class", "cause"),
    [
        (LinearRegression(), False, "return_std"),
        (BayesianRidge(), True, "needs predict_proba"),
        (BayesianRidge, False, "an instance"),
    ],
)
def test_an_estimator_without_probabilities_is_refused(line, estimator, is_class, cause):
    x, y = line()
    with pytest.raises((TypeError, ValueError), match=cause):
        mcd.compare(x, y > 0 if is_class else y, [estimator])


def regression(x, y=None):
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ slopes, noise), obs=y)


@pytest.mark.slow
def test_a_dict_of_draws_is_a_posterior_with_chains_that_saves(line, tmp_path):
    (x, y), rng = line(10), np.random.default_rng(0)
    draws = {"slopes": rng.normal(size=(2, 150, 3)), "noise": 1 + rng.random((2, 150)), "other": 0}
    mcd.as_posterior(regression, draws, x, y).save(tmp_path / "draws.safetensors")
    posterior = mcd.load(tmp_path / "draws.safetensors", model=regression)
    prediction, means = posterior.predict(x, 300), draws["slopes"] @ x.T
    density = stats.norm(means, draws["noise"][..., None]).pdf(y).mean((0, 1))
    np.testing.assert_allclose(prediction.log_prob(y), np.log(density), rtol=1e-4)
    assert posterior.convergence.converged
    own, given = (mcd.distance(prediction, each) for each in (prediction, means))
    assert own.reference_error == pytest.approx(given.reference_error, rel=1e-4)
    exported = arviz_versions.datasets(posterior.to_arviz(x[:2], draws=20))["posterior"]
    assert exported["slopes"].shape == (2, 10, 3)


@pytest.mark.parametrize(
    ("draws", "cause"),
    [
        ({"slopes": np.ones((9, 3))}, r"lack the model's sites \['noise'\]"),
        ({"slopes": np.ones((3, 9)), "noise": np.ones(9)}, r"has the shape \(3,\)"),
        ({"slopes": np.ones((9, 3)), "noise": np.ones(8)}, "same chains and draws"),
        ({"slopes": np.ones((9, 3)), "noise": -np.ones(9)}, "outside its support"),
        ({"slopes": np.ones((9, 3)) * np.inf, "noise": np.ones(9)}, "not all finite"),
    ],
)
def test_draws_that_do_not_fit_the_model_are_refused(line, draws, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.as_posterior(regression, draws, *line(10))
