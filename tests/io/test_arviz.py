"""Run against both generations of ArviZ by `.ci/run`."""

import arviz
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from scipy import special

import pyro_mcd as mcd
from pyro_mcd._utils import arviz_versions

HOSTILE = r"$\broken{$ <b>"


@pytest.fixture(scope="module")
def table(line):
    x, y = line(40)
    return pd.DataFrame(x, columns=["a", HOSTILE, "c"]), pd.Series(100 * y + 1e4, name=HOSTILE)


@pytest.fixture(scope="module")
def posterior(quick_fit, table):
    return quick_fit(*table, guide="dropout")


def test_groups_are_named_and_in_the_users_units(posterior, table):
    x, y = table
    data, prediction = posterior.to_arviz(x, y, draws=200), posterior.predict(x, draws=200)
    for group in ("posterior_predictive", "prior_predictive", "log_likelihood"):
        assert dict(data[group]["y"].sizes) == {"chain": 1, "draw": 200, "row": 40}
    np.testing.assert_array_equal(data["observed_data"]["y"], y)
    np.testing.assert_array_equal(data["constant_data"]["x"].sel(feature="c"), x["c"])
    np.testing.assert_allclose(data["posterior"]["mean"].mean(["chain", "draw"]), prediction.mean)
    pointwise = special.logsumexp(data["log_likelihood"]["y"].values[0], 0) - np.log(200)
    np.testing.assert_allclose(pointwise, prediction.log_prob(y))
    assert data["prior_predictive"]["y"].std() > 2 * data["posterior_predictive"]["y"].std()
    assert list(data["posterior"].data_vars) == ["mean"]


def test_weights_come_on_request_and_are_the_draws_own(quick_fit, line):
    x, y = line()
    group = quick_fit(x, y, guide="dropout", hidden=(), standardise=False).to_arviz(
        x, weights=True
    )["posterior"]
    outputs = group["net.0.weight"].values[0, :, 0] @ x.T + group["net.0.bias"].values[0]
    np.testing.assert_allclose(outputs, group["mean"].values[0], atol=1e-5)


@pytest.mark.parametrize(
    ("likelihood", "make_y"),
    [
        ("student-t", lambda y: pd.DataFrame({"u": y, "v/w": -y})),
        ("categorical", lambda y: np.where(y > 1e4, "é", "no")),
        ("bernoulli", lambda y: y > 1e4),
        ("poisson", lambda y: (y / 1000).astype(int)),
    ],
)
def test_netcdf_round_trip_and_predictive_check(quick_fit, table, tmp_path, likelihood, make_y):
    x, y = table[0], make_y(table[1])
    data = quick_fit(x, y, likelihood=likelihood).to_arviz(x, y, draws=20, weights=True)
    data.to_netcdf(str(tmp_path / "data.nc"))
    loaded = arviz.from_netcdf(str(tmp_path / "data.nc"))
    groups = arviz_versions.datasets(loaded)
    for name, dataset in arviz_versions.datasets(data).items():
        assert groups[name].identical(dataset)
    assert any(axes.has_data() for axes in mcd.plot_ppc(loaded).axes)
    if likelihood == "student-t":
        assert any(axes.has_data() for axes in mcd.plot_pit(loaded).axes)


def test_loo_counts_a_non_finite_k_as_a_failure(posterior, table, monkeypatch):
    data = posterior.to_arviz(*table)
    with pytest.warns(mcd.Notice, match="unreliable"):
        result = mcd.loo(data)
    assert result.log_density < posterior.predict(table[0]).log_prob(table[1]).mean()
    k = np.tile([0.1, np.nan, 0.9, 0.2], 10)
    monkeypatch.setattr(arviz_versions, "pointwise_loo", lambda _: (np.zeros(40), k))
    with pytest.warns(mcd.Notice, match="50.0% of the rows"):
        mcd.loo(data)


def test_plots_draw_and_keep_users_names_as_text(posterior, table, fixed):
    data = posterior.to_arviz(*table, draws=50)
    guides = {HOSTILE: "dropout", "_other": "mean-field"}
    comparison = mcd.compare(*table, guides, splits=2, draws=20, **fixed)
    for figure in [
        mcd.plot_ppc(data),
        mcd.plot_pit(data),
        mcd.plot_bands(posterior, *table, feature=HOSTILE),
        mcd.plot_calibration(comparison),
        mcd.plot_training(comparison),
        mcd.plot_comparison(comparison),
    ]:
        figure.canvas.draw()
        assert any("broken{" in text.get_text() for text in figure.findobj(Text))
    assert "<b>" not in comparison._repr_html_()
    pooled = comparison.to_arviz("_other", draws=5)
    np.testing.assert_array_equal(pooled["observed_data"]["y"], table[1])


def test_an_ensembles_draws_are_exchangeable(quick_fit, line):
    x, y = line(20)
    posterior = quick_fit(x, y, guide="dropout", ensemble=4, steps=2, drop_rate=0.0)
    data = posterior.to_arviz(x, y, draws=500, weights=True)
    assert arviz.ess(data, var_names=["mean"])["mean"].median() > 350
    groups = arviz_versions.datasets(data)
    means, terms = groups["posterior"]["mean"].values[0], groups["log_likelihood"]["y"].values[0]
    # Every variable is shuffled alike, so a draw's log-likelihood is still that of its own mean.
    own = posterior.predict(x, 500)
    places = [np.abs(own.mean_draws() - mean).sum(1).argmin() for mean in means[:20]]
    np.testing.assert_allclose(terms[:20], own.log_likelihoods(y)[places])
