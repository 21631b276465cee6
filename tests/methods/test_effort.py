"""High effort: trained members and chains as one posterior."""

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer import Predictive
from scipy import stats
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets
from pyro_mcd.methods import effort
from pyro_mcd.methods.sampling import mclmc
from pyro_mcd.methods.sampling.potentials import NetworkPotential

# Too few rows to tune on, so the two kinds of member get their own networks without a search.
ROWS = 18
TRAINED = {"effort": "high", "steps": 500, "ensemble": 1}
SHORT = TRAINED | {"chains": 2, "samples": 50, "thinning": 8}
pytestmark = pytest.mark.filterwarnings("ignore:.*too few to tune")


def kinds(posterior):
    return [record.mode == "mclmc" for record in posterior.records]


@pytest.fixture(scope="module", autouse=True)
def _short_starts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(NetworkPotential.START, "steps", 500)
        yield


@pytest.fixture(scope="module")
def mixed(line):
    with pytest.warns(mcd.Notice, match="too few to tune"):
        return mcd.fit(*line(ROWS), **SHORT)


def test_it_mixes_two_networks_and_saves_them(mixed, line, tmp_path):
    x, y = line(200, seed=1)
    assert kinds(mixed) == [False] + [True] * 4
    assert len({model.weight_count for model, _ in mixed.members}) == 2
    mixed.save(tmp_path / "model")
    first, loaded = mixed.predict(x, 60), mcd.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(x, 60).log_prob(y), first.log_prob(y))
    assert repr(loaded) == repr(mixed)
    assert np.sqrt(np.mean((first.mean - y) ** 2)) < 0.7 * y.std()
    lower, upper = first.interval(0.8)
    np.testing.assert_allclose(first.pit(upper) - first.pit(lower), 0.8, atol=1e-6)


@pytest.mark.slow
def test_its_exports_hold_every_member(mixed, line):
    x, y = line(4, seed=1)
    prediction, rows = mixed.predict(x, 600), mixed.encode(x)
    model, guide = mixed.to_pyro()
    groups = datasets(mixed.to_arviz(x, y, draws=600, weights=True))
    for draws in (
        mixed.sample_functions(600)(rows).numpy(),
        Predictive(model, guide=guide, num_samples=600, parallel=True)(rows)["mean"].numpy(),
        groups["posterior"]["mean"].values,
    ):
        errors = draws.reshape(600, 4).mean(0) - prediction.mean
        assert (abs(errors) < 0.25 * prediction.epistemic_std).all()
        np.testing.assert_allclose(draws.reshape(600, 4).std(0), prediction.epistemic_std, 0.25)
    last = list(mixed.members[-1].model.sites)[-1]  # The trained member's network is less deep.
    assert (groups["posterior"][last].values[0].any(-1)).sum() == 480


@pytest.mark.slow
def test_it_trains_further_and_takes_other_curvature(mixed, line):
    further = mixed.train_further(*line(200), steps=500)
    curved = mixed.with_curvature(*line(ROWS), curvature_scale=5.0)
    assert kinds(further) == kinds(curved) == kinds(mixed)
    spreads = [p.predict(line(50, 1)[0]).epistemic_std.mean() for p in (further, mixed, curved)]
    assert 2 * spreads[0] < spreads[1] < spreads[2]


@pytest.mark.slow
def test_a_failed_chain_is_left_out(line, monkeypatch):
    run_chains = mclmc.run_chains

    def spoiled(*arguments):
        sampled = run_chains(*arguments)
        sampled.draws[0] = 0
        return sampled

    monkeypatch.setattr(mclmc, "run_chains", spoiled)
    x, y = line(60)
    y[3] = 1e6  # It must not count against the sound chain.
    with pytest.warns(mcd.Notice, match="1 of 2 chains|far from the others"):
        posterior = mcd.fit(x, y, hidden=(8,), likelihood="student-t", **SHORT)
    assert kinds(posterior) == [False, True, True]


@pytest.mark.slow
def test_an_interrupted_fit_keeps_its_trained_members_and_resumes(
    mixed, line, tmp_path, monkeypatch
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    (x, y), options = line(ROWS), SHORT | {"checkpoint": tmp_path / "checkpoint"}
    with monkeypatch.context() as patch, pytest.warns(mcd.Notice, match="after 500 steps"):  # noqa: PT031
        patch.setattr(mclmc, "_take_round", interrupt)
        assert kinds(mcd.fit(x, y, **options)) == [False]
    np.testing.assert_array_equal(mcd.fit(x, y, **options).predict(x).mean, mixed.predict(x).mean)


@pytest.mark.parametrize("about", ["groups", "sample_weight", "size"])
def test_rows_that_cannot_be_sampled_get_more_members(line, about):
    x, y = line(4000 if about == "size" else ROWS)
    rows = {} if about == "size" else {about: 0.5 + np.arange(ROWS) % 3}
    fixed = {"hidden": (4,), "drop_rate": 0.1, "lengthscale": 1.0, "likelihood": mcd.Gaussian(0.2)}
    posterior = mcd.fit(x, y, effort="high", steps=2, curvature=False, **fixed, **rows)
    assert kinds(posterior) == [False] * 12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
@pytest.mark.parametrize("likelihood", [None, "log-normal", "poisson", "categorical"])
def test_it_takes_a_table_with_text_gaps_and_unknown_cells(line, likelihood, monkeypatch):
    monkeypatch.setattr(effort, "FAILED_NATS", np.inf)  # These chains are very short.
    x, signal = line(60)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "c": np.where(x[:, 2] > 0, "up", "down")})
    table.loc[::7, "a"] = np.nan
    y = signal > 0 if likelihood == "categorical" else np.ceil(np.exp(signal / 3 + 1))
    posterior = mcd.fit(table, y, likelihood=likelihood, **SHORT)
    table.loc[0, "b"], table.loc[1, "c"] = np.nan, "new"
    prediction = posterior.predict(table)
    assert kinds(posterior) == [False] + [True] * 4
    assert prediction.log_prob(y).mean() > posterior.predict(table[::-1]).log_prob(y).mean() + 0.5
    if likelihood != "categorical":
        lower, upper = prediction.interval()
        assert ((lower <= y) & (y <= upper)).mean() > 0.8


@pytest.mark.slow
def test_the_chains_ignore_useless_columns(line):
    x, y = line(400)
    x = np.c_[x, np.random.default_rng(1).normal(size=(400, 30))]
    posterior = mcd.fit(x[:150], y[:150], **SHORT | {"thinning": 40})
    functions = posterior.sample_functions(60)(posterior.encode(x[150:])).numpy()
    assert kinds(posterior) == [False] + [True] * 4
    assert np.std(functions[12:].mean(0) - y[150:]) < 0.65  # The noise is 0.5.


@pytest.mark.slow
def test_the_chains_put_no_peaks_on_a_targets_few_values(line):
    x, signal = line(900)
    y = np.clip(np.round(signal / 3 + np.random.default_rng(1).normal(0, 0.25, 900)), -1, 1)
    posterior = mcd.fit(x[:300], y[:300], **SHORT | {"thinning": 100})
    terms = datasets(posterior.to_arviz(x[300:], y[300:], draws=60))["log_likelihood"]["y"]
    assert kinds(posterior) == [False] + [True] * 4
    assert np.quantile(terms, 0.9) < stats.norm(0, 0.15).logpdf(0)  # Half the noise of rounding.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*far from the others")
@pytest.mark.parametrize("has_outlier", [False, True])
def test_the_chains_of_a_rating_take_heavy_tails_only_for_an_outlier(line, has_outlier):
    x, signal = line(300)
    y = np.clip(np.round(signal), -3, 3)
    y[0] = 1e6 if has_outlier else y[0]
    posterior = mcd.fit(x, y, hidden=(8,), **SHORT)
    noise = posterior.members[-1].model.likelihood
    assert kinds(posterior)[-1]
    assert noise.tolerates_outliers == has_outlier
    assert np.abs(posterior.predict(x[1:]).mean - y[1:]).mean() < 0.6


@pytest.mark.parametrize("own", [{"guide": "dropout"}, {"net": nn.Linear(3, 1)}, {"model": print}])
def test_what_it_could_not_keep_is_refused(line, own):
    with pytest.raises(ValueError, match=f"cannot keep your {next(iter(own))}"):
        mcd.fit(*line(ROWS), effort="high", **own)


def test_chains_that_were_asked_for_are_never_left_out(line):
    with pytest.raises(ValueError, match="whole numbers as sample_weight"):
        mcd.fit(*line(ROWS), sample_weight=np.full(ROWS, 0.5), **SHORT)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
def test_it_is_a_row_of_a_comparison_and_an_estimator(line, monkeypatch):
    monkeypatch.setattr(effort, "MOST_THINNING", effort.LEAST_THINNING)
    monkeypatch.setattr(effort, "SAMPLES", 10)
    x, y = line(ROWS)
    comparison = mcd.compare(x, y, {"high": {"effort": "high"}}, splits=2, steps=500)
    assert "high" in str(comparison)
    regressor = mcd.MCDRegressor(effort="high", steps=500).fit(x, y)
    for posterior in (*comparison.posteriors["high"], regressor.posterior_):
        assert kinds(posterior)[:5] == [False] * 4 + [True]
        assert posterior.settings.hidden == (64, 64)
    assert regressor.score(*line(100, seed=1)) > 0.7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not converged")
def test_learned_scales_give_the_exact_posterior_of_a_linear_model(line):
    x, y = line(5)
    variances = np.geomspace(1e-3, 1e4, 2000)
    design, logs, means = np.c_[x, np.ones(5)], [], []
    for variance in variances:
        prior = np.diag([variance] * 3 + [1])
        covariance = design @ prior @ design.T + np.eye(5)
        logs.append(stats.multivariate_normal(cov=covariance).logpdf(y))
        means.append(prior @ design.T @ np.linalg.solve(covariance, y))
    weights = np.exp(logs) * stats.invgamma(1, scale=2 / 3).pdf(variances) * variances
    model = {"hidden": (), "likelihood": mcd.Gaussian(tau=1.0), "standardise": False}
    posterior = mcd.fit(x, y, guide="mclmc", lengthscale="learned", thinning=10, **model)
    expected = torch.tensor(np.average(means, 0, weights)).float()
    torch.testing.assert_close(posterior.guide.values.mean((0, 1)), expected, atol=0.06, rtol=0)


@pytest.mark.filterwarnings("ignore:y holds")
def test_the_chains_see_repeated_values_spread_to_their_neighbours(line, monkeypatch):
    seen = []

    def stop(self, settings, problems, run):
        seen.append(problems[0].data.y.numpy())
        raise KeyboardInterrupt

    monkeypatch.setattr(type(effort.MCLMC), "fit_each", stop)
    x, smooth = line(ROWS)
    tiers = np.resize([1.0, 2.0, 10.0], ROWS)
    with pytest.warns(mcd.Notice):
        mcd.fit(x, np.c_[tiers, smooth], **SHORT)
    moved = abs(seen[0][:, 0] - tiers) / np.resize([1, 1, 8], ROWS)
    assert 0 < moved.min() < 0.3 < moved.max() <= 0.5
    np.testing.assert_allclose(seen[0][:, 1], smooth, rtol=1e-6)
