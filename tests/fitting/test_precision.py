"""Numbers that float32 cannot hold."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro_models import one_share
from scipy import special, stats

import pyro_mcd as mcd

RNG = np.random.default_rng(0)
SECONDS = RNG.uniform(0, 100, (60, 1))
RISE = SECONDS[:, 0] / 10 + 0.1 * RNG.normal(size=60)


@pytest.mark.parametrize("share", [0.3, 2e-7, 3e-8])
def test_millions_of_trials_have_their_true_log_probability(share, rng):
    count = np.full(8, 20_000_000.0)
    y = rng.binomial(20_000_000, share, 8)
    shares = rng.beta(y.sum() + 1, count.sum() - y.sum(), 20)
    exact = special.logsumexp(stats.binom.logpmf(y, count, shares[:, None]), 0) - np.log(20)
    posterior = mcd.as_posterior(one_share, {"share": shares}, count, y)
    assert posterior.predict(count, 20).log_prob(y) == pytest.approx(exact, abs=1e-3)


@pytest.mark.filterwarnings("ignore:Training ended before")
def test_an_interval_of_millions_of_trials_is_exact():
    count = np.full(2, 20_000_000.0)
    posterior = mcd.fit(count, [6_000_000, 6_001_000], model=one_share, guide="laplace", steps=5)
    prediction = posterior.predict(count, 4)
    shares = prediction.mean_draws() / count
    upper = prediction.interval(0.9)[1]
    below, at = (stats.binom.cdf(k, count, shares).mean(0) for k in (upper - 1, upper))
    assert (below < 0.95).all()
    assert (at >= 0.95).all()


def test_a_model_keeps_the_differences_of_large_numbers(tmp_path, monkeypatch):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(torch.zeros(1), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(1e9 + (x - 1.7e9) @ (scale @ slope)[None], 0.1), obs=y)

    monkeypatch.setattr("pyro_mcd.tuning.plan.MODEL_STEPS", 5)
    scale, x, y = torch.ones(1), 1.7e9 + SECONDS, 1e9 + RISE
    mcd.fit(x, y, model=model, guide="laplace").save(tmp_path / "file")
    posterior = mcd.load(tmp_path / "file", model=model)
    line = SECONDS @ np.linalg.lstsq(SECONDS, RISE, rcond=None)[0]
    assert posterior.predict(x, 4).mean - 1e9 == pytest.approx(line, abs=1e-3)
    whole, guide = posterior.to_pyro()
    drawn = Predictive(whole, guide=guide, num_samples=4, parallel=True)(posterior.encode(x))
    assert drawn["mean"].mean(0).flatten().numpy() - 1e9 == pytest.approx(line, abs=0.1)
    assert torch.get_default_dtype() == torch.float32


def test_a_networks_exports_keep_the_differences_of_large_targets(quick_fit):
    found = []
    for offset in (0, 1e9):
        posterior = quick_fit(SECONDS, offset + RISE)
        rows, (whole, guide) = posterior.encode(SECONDS), posterior.to_pyro()
        pyro.set_rng_seed(0)
        drawn = Predictive(whole, guide=guide, num_samples=3, parallel=True)(rows)["mean"]
        outputs = torch.cat([drawn.flatten(), posterior.mean_network()(rows).flatten()])
        found.append(outputs.detach().double() - offset)
    torch.testing.assert_close(*found, atol=1e-2, rtol=0)


def test_a_models_plates_do_not_collide_with_those_around_it():
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x), dim=-2), pyro.plate("column", 2, dim=-1):
            pyro.sample("y", dist.Normal(x * slope, 0.01), obs=y)

    x = torch.randn(5, 2)
    whole, guide = mcd.as_posterior(model, {"slope": torch.full((4,), 2.0)}, x, 2 * x).to_pyro()
    drawn = Predictive(whole, guide=guide, num_samples=3, parallel=True)(x)["y"]
    torch.testing.assert_close(drawn.float(), 2 * x.expand(3, 5, 2), atol=0.05, rtol=0)
