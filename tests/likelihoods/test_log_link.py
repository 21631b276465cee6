"""Counts and log-normal targets far from the training rows."""

import numpy as np
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.likelihoods.base import as_likelihood

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 10, (150, 1))
LOGS = 4 - 0.5 * X[:, 0]
TARGETS = {"poisson": RNG.poisson(np.exp(LOGS)), "log-normal": RNG.lognormal(LOGS, 0.3)}
TRAINING = {"hidden": (8,), "drop_rate": (0, 0.01), "steps": 200, "learning_rate": 0.05}

pytestmark = pytest.mark.filterwarnings("ignore:y holds")


@pytest.fixture(scope="module", params=TARGETS)
def falling(request, quick_fit):
    y = TARGETS[request.param]
    return quick_fit(X, y, likelihood=request.param, curvature_prior="evidence", **TRAINING), y


def test_a_falling_trend_goes_on_down(falling):
    means = falling[0].predict([[10.0], [15], [30], [100]]).mean
    assert means[0] == pytest.approx(np.exp(-1), rel=0.5)
    assert (np.diff(means) < 0).all()


def test_a_rising_trend_is_followed_but_not_to_any_size(falling, tmp_path):
    (posterior, y), far = falling, [[-1.0], [-30], [-1e4]]
    prediction = posterior.predict(far, 2000)
    assert prediction.mean[0] == pytest.approx(np.exp(4.5), rel=0.3)
    assert prediction.mean[1] < 11 * y.max()
    assert prediction.mean[2] < 3 * y.max()
    samples, upper = prediction.sample(), prediction.interval(0.8)[1]
    np.testing.assert_allclose(samples.mean(0), prediction.mean, 0.05)
    np.testing.assert_allclose((samples > upper).mean(0), 0.1, atol=0.03)
    posterior.save(tmp_path / "model")
    assert (mcd.load(tmp_path / "model").predict(far, 2000).mean == prediction.mean).all()


def test_the_ceiling_needs_no_curvature_and_follows_further_training(quick_fit):
    y = TARGETS["log-normal"]
    plain = quick_fit(X, y, likelihood="log-normal", guide="dropout", **TRAINING)
    assert np.median(plain.predict([[-1e3]]).sample()) == pytest.approx(10 * y.max(), rel=0.1)
    further = plain.train_further(X, 1000 * y, steps=200, learning_rate=0.05)
    assert np.median(further.predict([[2.0]]).sample()) == pytest.approx(1000 * np.exp(3), rel=0.5)


def test_a_predicted_scale_cannot_carry_the_mean_beyond_the_targets():
    likelihood, y = as_likelihood("heteroscedastic-log-normal"), torch.tensor([[1.0], [1e3]])
    likelihood.adapt(y, torch.ones(1))
    outputs = torch.tensor([[-3.0, 50], [0, 50], [0, 0]])
    free = likelihood(outputs)
    likelihood.limit_to(y)
    limited = likelihood(outputs)
    assert free.mean[:2].min() > 1e30
    assert limited.scale[0].item() == pytest.approx(np.log(1e3) / 2)
    assert (limited.loc + 2 * limited.scale)[1].exp().item() == pytest.approx(1e3, rel=1e-4)
    assert limited.scale[2] == free.scale[2]


@pytest.mark.parametrize("name", ["log-normal", "heteroscedastic-log-normal"])
def test_wide_noise_keeps_the_mean_of_targets_that_have_a_ceiling(name, quick_fit, rng):
    """Their logarithms have a long tail downwards only, which a log-normal would mirror."""
    x = rng.uniform(0, 1, (400, 1))
    y = np.exp(x[:, 0] - rng.exponential(3.5, 400))
    posterior = quick_fit(x, y, likelihood=name, guide="dropout", **TRAINING)
    assert posterior.predict(x).mean.mean() == pytest.approx(y.mean(), rel=0.6)
