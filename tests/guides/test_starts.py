"""Where a latent site starts."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_mcd as mcd


def start_of(prior):
    return mcd.AutoMeanField(lambda: pyro.sample("site", prior)).setup().median()["site"]


@pytest.mark.parametrize(
    "prior",
    [
        dist.Gamma(0.001, 0.001),
        dist.Gamma(0.001, 100.0),
        dist.InverseGamma(0.001, 0.001),
        dist.LogNormal(0.0, 100.0),
        dist.Beta(0.001, 0.001),
        dist.Gamma(torch.tensor([0.01, 5.0]), 0.01).to_event(1),
        dist.Dirichlet(torch.full((2,), 0.001)),
    ],
    ids=str,
)
def test_a_vague_prior_starts_at_no_extreme(prior):
    assert start_of(prior).log().abs().max() < 7.01


@pytest.mark.parametrize(
    ("prior", "median"), [(dist.LogNormal(-20.0, 0.1), np.exp(-20)), (dist.Beta(100.0, 1e9), 1e-7)]
)
def test_a_prior_that_means_an_extreme_starts_there(prior, median):
    assert float(start_of(prior)) == pytest.approx(median, rel=0.2)


@pytest.mark.parametrize("guide", ["mean-field", pytest.param(None, marks=pytest.mark.slow)])
def test_a_precision_with_a_vague_prior_has_its_conjugate_posterior(guide, rng):
    def model(x, y=None):
        precision = pyro.sample("precision", dist.Gamma(0.001, 0.001))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x, precision**-0.5), obs=y)

    x, errors = rng.normal(size=50), 0.2 * rng.normal(size=50)
    prediction = mcd.fit(x, x + errors, model=model, guide=guide).predict(x[:1], 500)
    exact = stats.t(50, x[0], np.sqrt(np.mean(errors**2)))
    assert np.ravel(prediction.interval(0.9)) == pytest.approx(exact.interval(0.9), abs=0.01)
