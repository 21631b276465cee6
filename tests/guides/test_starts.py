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


GROUPS = torch.arange(200) % 10


def counts(log_rate):
    """A model with effects, an intercept and a site between 0 and 1,000, whose priors are vague."""

    def model(x, y=None):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 1000.0))
        bounded = pyro.sample("bounded", dist.Uniform(0.0, 1000.0))
        with pyro.plate("groups", 10):
            effects = pyro.sample("effects", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson((intercept + log_rate(bounded, effects, x)).exp()), obs=y)

    return model


def non_centred(scale, effects, x):
    return scale * effects[x.long()]


def change_point(time, effects, x):
    return effects[x.long()] + (x - time / 100).sigmoid()


@pytest.mark.parametrize(
    ("log_rate", "low", "high"), [(non_centred, 0.99, 1.01), (change_point, 200, 800)]
)
def test_a_vague_site_starts_at_one_only_if_it_multiplies_effects(log_rate, low, high):
    guide = mcd.AutoMeanField(counts(log_rate)).setup(GROUPS, torch.ones(200))
    assert low < guide.median()["bounded"] < high


def test_effects_start_where_their_vague_centre_does():
    def model():
        pyro.sample("effect", dist.Normal(pyro.sample("centre", dist.Normal(0.0, 1000.0)), 1.0))
        pyro.sample("y", dist.Normal(0.0, 1.0), obs=torch.zeros(()))

    assert abs(mcd.AutoMeanField(model).setup().median()["effect"]) < 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_non_centred_scale_is_found_under_a_vague_prior(seed, rng):
    effects = 0.5 * rng.normal(size=10)
    y = rng.poisson(np.exp(2 + effects[GROUPS]))
    posterior = mcd.fit(GROUPS, y, model=counts(non_centred), guide="mean-field", seed=seed)
    assert float(posterior.guide.median()["bounded"]) == pytest.approx(effects.std(), rel=0.5)
