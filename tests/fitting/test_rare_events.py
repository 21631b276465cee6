"""Rates and shares that rest on a few events, or on none, and so have skewed posteriors."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from pyro_models import one_share
from scipy import stats

import pyro_mcd as mcd

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr("pyro_mcd.tuning.plan.MODEL_STEPS", 100)


@pytest.mark.parametrize(
    ("rows", "trials", "events"),
    [(10, 1e4, 0), pytest.param(8, 2e7, 5, marks=SLOW), pytest.param(5000, 1e4, 2, marks=SLOW)],
)
def test_a_rare_share_has_its_conjugate_mean_and_density(rows, trials, events):
    x, y = np.full(rows, trials), 1 * (np.arange(rows) < events)
    prediction = mcd.fit(x, y, model=one_share, guide="mean-field").predict(x[:2], 1000)
    exact = stats.betabinom(int(trials), 1 + events, 1 + rows * trials - events)
    assert prediction.mean == pytest.approx(exact.mean(), rel=0.2)
    assert prediction.log_prob([0, 1]) == pytest.approx(exact.logpmf([0, 1]), abs=0.2)


@pytest.mark.parametrize("groups", [6, pytest.param(200, marks=SLOW)])
def test_mean_field_reaches_its_optimum_for_groups_with_no_events(groups):
    def model(x, y=None):
        with pyro.plate("groups", groups):
            rate = pyro.sample("rate", dist.Gamma(0.5, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson(1e4 * rate[x.long()]), obs=y)

    y = np.arange(groups) % 3
    loc, log_scale = mcd.fit(
        np.arange(groups), y, model=model, guide="mean-field"
    ).guide.parameters()
    # The log-normal that is nearest to Gamma(a, b) has σ² = 1 / a, and the same mean.
    shape = 0.5 + y
    np.testing.assert_allclose(log_scale.detach().exp(), shape**-0.5, rtol=0.05)
    errors = (loc.detach().numpy() - np.log(shape / 10_001) + 0.5 / shape) * shape**0.5
    assert abs(errors).max() < 0.3


def test_laplace_is_refused_where_the_mode_is_at_an_edge():
    with pytest.raises(ValueError, match=r"\['share'\] far from the bulk"):
        mcd.fit(np.full(2, 100), [0, 0], model=one_share, guide="laplace")
