import numpy as np
import pytest
import torch
from scipy import special, stats

import pyro_mcd as mcd
from pyro_mcd.evaluation.neighbours import neighbour_groups

GROUPS = np.array(list("bacbbacb"))


def test_without_curvature_it_averages_each_draws_product(quick_fit, line):
    x, y = line(8)
    prediction = quick_fit(*line(), guide="dropout").predict(x, 30)
    terms = prediction.log_likelihoods(y)
    expected = [special.logsumexp(terms[:, g == GROUPS].sum(1), b=1 / 30) for g in "abc"]
    np.testing.assert_allclose(prediction.joint_log_prob(y, GROUPS), expected)
    with pytest.raises(ValueError, match="one label for each of 8 rows"):
        prediction.joint_log_prob(y, [0, 1])


def test_curvature_that_dwarfs_the_noise_is_integrated_out(quick_fit, line):
    """A linear model's is its exact posterior. Plain draws would score thousands of nats lower."""
    (x, y), (far, y_far) = line(20), line(8, seed=1)
    far, y_far = 300 * far, 300 * (far @ [1.0, -2.0, 0.5]) + y_far - far @ [1.0, -2.0, 0.5]
    options = {"hidden": (), "standardise": False, "likelihood": mcd.Gaussian(tau=4.0)}
    prediction = quick_fit(x, y, guide="laplace", steps=300, **options).predict(far, 8000)
    design, new = np.c_[x, np.ones(20)], np.c_[far, np.ones(8)]
    covariance = new @ np.linalg.inv(4 * design.T @ design + np.eye(4)) @ new.T + np.eye(8) / 4
    expected = stats.multivariate_normal(prediction.mean, covariance).logpdf(y_far)
    assert prediction.joint_log_prob(y_far, np.zeros(8)) == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("likelihood", ["student-t", "mixture-density", "log-normal"])
def test_a_pairs_density_has_each_rows_own_as_its_margin(quick_fit, line, likelihood):
    x, y = line(30)
    posterior = quick_fit(x, np.exp(y / 8), likelihood=likelihood, ensemble=2, curvature=True)
    grid = np.sinh(np.linspace(-5, 5, 600)) / 3 + 1
    grid = np.exp(np.linspace(-6, 6, 600)) if likelihood == "log-normal" else grid
    pairs = posterior.predict(np.tile(x[:1] + np.c_[[0, 0.1]], (600, 1)), 16)
    targets = np.c_[np.ones(600), grid].ravel()
    density = np.exp(pairs.joint_log_prob(targets, np.arange(1200) // 2))
    alone = np.exp(pairs.log_prob(targets))
    assert np.trapezoid(density, grid) == pytest.approx(alone[0], rel=0.01)
    assert np.abs(density / alone[0] - alone[1::2]).max() > 0.1 * alone.max()


def test_the_gps_is_a_ratio_of_marginal_likelihoods_and_passes_over_what_is_missing(line):
    x, y = line(28)
    posterior = mcd.fit(x[:20], y[:20], guide="gp", standardise=False)
    prediction, process = posterior.predict(x[20:]), posterior._fit.gp.processes[0]
    whole = type(process)(torch.tensor(x), torch.tensor(y), "relu", process.hyperparameters)
    expected = whole.log_marginal_likelihood - process.log_marginal_likelihood
    assert prediction.joint_log_prob(y[20:], np.zeros(8)) == pytest.approx(expected)
    gappy = prediction.joint_log_prob(np.r_[y[20:26], np.nan, np.nan], np.zeros(8))
    assert gappy == pytest.approx(posterior.predict(x[20:26]).joint_log_prob(y[20:26], [0] * 6))


@pytest.mark.parametrize("rows", [1, 14, 15, 333])
def test_each_row_is_in_one_group_of_about_ten(rows):
    groups = neighbour_groups(torch.randn(rows, 2).round())
    assert sorted(np.concatenate(groups)) == list(range(rows))
    assert all(min(rows, 7) <= len(group) <= 14 for group in groups)


def test_groups_are_neighbours_in_any_units():
    cluster = torch.randperm(80) // 10
    x = torch.stack([1e6 * (cluster % 2), 1e-3 * (cluster // 2)], 1) * (1 + torch.rand(80, 2) / 99)
    assert all(len(cluster[group].unique()) == 1 for group in neighbour_groups(x))
