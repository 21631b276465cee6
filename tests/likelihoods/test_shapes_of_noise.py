"""The log-normal, negative-binomial and mixture-density likelihoods, all the way through."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.curvature.fisher import Fisher
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.predictive.mixture import Mixture

REAL = "log-normal", "heteroscedastic-log-normal", "mixture-density"
ALL = *REAL, "negative-binomial"
FIXED = {"hidden": (16,), "drop_rate": (0, 0.001), "lengthscale": 1.0, "ensemble": 1}


def rows(name, count, seed=0):
    """Inputs, targets, and the targets' true log density."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count, 2))
    if name == "mixture-density":
        y = 50 + 10 * (x[:, 0] + rng.choice([-1, 1], count) + 0.2 * rng.normal(size=count))
        modes = [stats.norm(50 + 10 * (x[:, 0] + side), 2).pdf(y) for side in (-1, 1)]
        return x, y, np.log(np.mean(modes, 0))
    if name == "negative-binomial":
        truth = stats.nbinom(1.5, 1.5 / (1.5 + np.exp(3 + x[:, 0])))
        y = truth.rvs(random_state=rng)
        return x, y, truth.logpmf(y)
    truth = stats.lognorm(1, scale=1e5 * np.exp(x[:, 0]))
    y = truth.rvs(random_state=rng)
    return x, y, truth.logpdf(y)


@pytest.fixture(scope="module", params=ALL)
def fitted(request):
    x, y, _ = rows(request.param, 500)
    prior = {"curvature_prior": "evidence"}
    return request.param, mcd.fit(x, y, likelihood=request.param, steps=800, **FIXED, **prior)


def test_it_comes_near_the_true_density_in_the_users_units(fitted):
    name, posterior = fitted
    x, y, truth = rows(name, 600, seed=1)
    prediction = posterior.predict(x, draws=40)
    assert prediction.log_prob(y).mean() == pytest.approx(truth.mean(), abs=0.15)
    lower, upper = prediction.interval(0.9)
    assert 0.86 < np.mean((lower <= y) & (y <= upper)) < 0.96
    assert lower.min() >= 0


def test_its_density_cdf_quantiles_moments_and_samples_agree(fitted):
    name, posterior = fitted
    one = posterior.predict([[0.3, 0.0]], draws=8)
    (lower,), (upper,) = one.interval(0.8)
    counts = name == "negative-binomial"
    grid = np.arange(lower, upper + 1) if counts else np.linspace(lower, upper, 400)
    density = np.exp(posterior.predict([[0.3, 0.0]] * len(grid), draws=8).log_prob(grid))
    if counts:
        assert density[1:-1].sum() < 0.8 <= density.sum()
    else:
        assert integrate.simpson(density, x=grid) == pytest.approx(0.8, abs=1e-3)
        assert one.pit([lower]) == pytest.approx(0.1)
    samples = posterior.predict([[0.3, 0.0]] * 5000, draws=8).sample()
    assert samples.mean() == pytest.approx(one.mean[0], rel=0.03)
    assert samples.std() == pytest.approx(one.std[0], rel=0.1)


def test_it_saves_draws_functions_and_widens_far_away(fitted, tmp_path):
    _, posterior = fitted
    x = np.array([[0.0, 0.0], [8.0, -8.0]])
    prediction = posterior.predict(x, draws=20)
    posterior.save(tmp_path / "model")
    assert mcd.load(tmp_path / "model").predict(x, 20).to_frame().equals(prediction.to_frame())
    functions = posterior.sample_functions(20)(torch.tensor(x))
    np.testing.assert_allclose(functions[:, 0], prediction.mean_draws()[:, 0], rtol=1e-3)
    near, far = prediction.epistemic_std / np.abs(prediction.mean)
    assert far > 3 * near


@pytest.mark.parametrize("name", ["log-normal", "negative-binomial"])
def test_the_fisher_information_is_the_variance_of_the_score(name):
    likelihood, output = as_likelihood(name), torch.tensor([[0.7]]).double()
    outputs = output.repeat(100_000, 1).requires_grad_()
    observation = likelihood(outputs)
    (scores,) = torch.autograd.grad(observation.log_prob(observation.sample()).sum(), outputs)
    root = Fisher(likelihood, output).root_times(torch.ones(1, 1))
    assert root.item() ** 2 == pytest.approx(scores.var().item(), rel=0.04)


def test_a_log_normal_quantile_is_exact_however_wide_it_is():
    likelihood = as_likelihood("log-normal")
    likelihood.scale_noise(30.0)
    with torch.no_grad():
        observation = likelihood(torch.zeros(1, 1, 1).double())
    expected = stats.lognorm(observation.scale.item()).ppf(0.05)
    assert Mixture([observation]).quantile(0.05).item() == pytest.approx(expected, rel=1e-6)


def test_a_target_that_is_not_positive_is_refused_or_has_no_density(quick_fit):
    x, y, _ = rows("log-normal", 30)
    posterior = quick_fit(x, y, likelihood="log-normal")
    y[7] = 0
    for train in (
        lambda: quick_fit(x, y, likelihood="log-normal"),
        lambda: posterior.train_further(x, y),
    ):
        with pytest.raises(ValueError, match="needs positive targets, but y has 0 at row 7"):
            train()
    assert posterior.predict(x).log_prob(y)[7] == -np.inf


def test_one_odd_row_costs_a_mixture_density_little():
    """All the other components are narrow here, and would give the row about −112."""
    likelihood, output = as_likelihood("mixture-density"), torch.zeros(1, 13).double()
    with torch.no_grad(), likelihood.warming_up(torch.tensor(0.0)):
        observation, scale = likelihood(output), likelihood.noise().item()
    y = np.array([0, 1, 15]) * scale
    expected = np.log(
        0.999 * stats.norm.pdf(y, 0, scale) + 0.001 * stats.norm.pdf(y, 0, 10 * scale)
    )
    np.testing.assert_allclose(observation.log_prob(torch.tensor(y)[:, None])[:, 0], expected, 1e-5)
    assert expected[-1] > -11


def test_a_rounded_target_earns_no_spikes():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 2)), rng.integers(3, size=300).astype(float)
    posterior = mcd.fit(x, y, likelihood="mixture-density", steps=500, **FIXED)
    assert posterior.predict(x, 20).log_prob(y).mean() < -0.9  # A mass of a third scores -1.1.


@pytest.mark.parametrize("name", ALL)
def test_few_rows_several_columns_and_dense_targets(quick_fit, name):
    x, y, _ = rows(name, 24)
    both = np.column_stack([y, y[::-1]])
    for count in (5, 24):
        prediction = quick_fit(x[:count], both[:count], likelihood=name).predict(x, draws=8)
        lower, upper = prediction.interval()
        assert (lower < upper).all()
        assert np.isfinite(prediction.log_prob(both)).all()
    net = nn.Conv1d(2, as_likelihood(name).width(1), 1)
    steps = x.reshape(4, 6, 2).swapaxes(1, 2)
    dense = quick_fit(steps, y.reshape(4, 6), net=net, likelihood=name).predict(steps, draws=4)
    assert dense.pit(y.reshape(4, 6)).shape == dense.mean.shape == (4, 6)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [FIXED | {"steps": 300}, {"hidden": (4,), "steps": 100}])
@pytest.mark.filterwarnings("ignore:.*went badly")
def test_poisson_on_overdispersed_counts_is_reported(settings):
    x, y, _ = rows("negative-binomial", 300)
    with pytest.warns(
        mcd.Notice, match=r"'poisson' fits .* cover only [2-5]\d%.*'negative-binomial'"
    ):
        mcd.fit(x, y, guide="dropout", likelihood="poisson", **settings)
    poisson = np.random.default_rng(1).poisson(np.exp(2 + x[:, 0]))
    mcd.fit(
        x, poisson, guide="dropout", likelihood="poisson", **settings
    )  # A notice would be an error.


def test_noise_of_the_wrong_shape_is_reported():
    x, y, _ = rows("log-normal", 400)
    with pytest.warns(mcd.Notice, match="'gaussian' fits these targets poorly: its quantiles"):
        mcd.fit(x, y, guide="dropout", likelihood="gaussian", hidden=(4,), steps=100)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log-normal", "mixture-density"])
def test_the_search_finds_the_shape_and_its_settings_repeat_the_fit(name):
    x, y, _ = rows(name, 300)
    posterior = mcd.fit(x, y, guide="dropout", steps=400, **FIXED)
    assert posterior.settings.likelihood.endswith(name)
    # A search is compiled however short it is, and an eager step would round differently.
    again = mcd.fit(x, y, compile=True, **vars(posterior.settings))
    np.testing.assert_allclose(again.predict(x, 8).std, posterior.predict(x, 8).std, rtol=1e-6)


@pytest.mark.slow
def test_one_zero_keeps_every_split_of_a_comparison_from_logarithms():
    x, y, _ = rows("log-normal", 60)
    y[5] = 0
    comparison = mcd.compare(x, y, ["dropout"], splits=2, **FIXED | {"steps": 100})
    assert np.isfinite(comparison.table.log_density).all()
