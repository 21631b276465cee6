"""Each feature of training, held to what it is for."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import pyro_mcd as mcd


def test_epistemic_std_is_that_of_the_exact_posterior():
    # With orthogonal, centred inputs the exact posterior is one that mean-field can reach.
    rng = np.random.default_rng(0)
    design = np.linalg.qr(np.c_[np.ones(16), rng.normal(size=(16, 2))])[0] * [4, 2, 6]
    x, y = design[:, 1:], design[:, 1:] @ [1.0, -1.0] + 0.5 * rng.normal(size=16)
    posterior = mcd.fit(
        x,
        y,
        guide="mean-field",
        hidden=(),
        likelihood=mcd.Gaussian(tau=4.0),
        lengthscale=2.0,
        standardise=False,
        steps=1500,
        learning_rate=0.05,
    )
    new = np.array([[1, 0.0, 0], [1, 4, 0], [1, 0, -9]])
    covariance = np.linalg.inv(4.0 * design.T @ design + 2.0**2 * np.eye(3))
    exact = np.sqrt(np.diag(new @ covariance @ new.T))
    np.testing.assert_allclose(posterior.predict(new[:, 1:], 8000).epistemic_std, exact, rtol=0.08)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_the_kls_weight_rises_over_its_warmup(share):
    x, y, net = torch.randn(8, 3), torch.randn(8, 1), nn.Linear(3, 1)
    model = {"net": net, "likelihood": mcd.Gaussian(1.0), "lengthscale": 3.0, "standardise": False}
    posterior = mcd.fit(x, y, guide="map", steps=30, learning_rate=0.1, kl_warmup=share, **model)
    adam = torch.optim.Adam(net.parameters(), 0.1, (0.9, 0.99))
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 30)
    for step in range(1, 31):
        weight = min(1, step / (30 * share)) if share else 1
        penalty = sum(9 * parameter.square().sum() / 2 for parameter in net.parameters())
        adam.zero_grad()
        ((net(x) - y).square().sum() / 2 + weight * penalty).backward()
        adam.step()
        decay.step()
    torch.testing.assert_close(posterior.mean_network()(x), net(x), atol=1e-5, rtol=0)


def test_uneven_noise_is_constant_for_half_the_steps_and_released_over_a_quarter():
    x, y, net = torch.randn(8, 3), torch.randn(8), nn.Linear(3, 2)
    still = {"learning_rate": 1e-12, "lengthscale": 1.0, "standardise": False}
    posterior = mcd.fit(x, y, net=net, guide="map", likelihood="heteroscedastic", steps=40, **still)
    mean, spread = net(x).detach().numpy().T
    released = np.interp(np.arange(1, 41), [20, 30], [0, 1])[:, None]
    scales = 0.3001 * np.exp(released * 4 * np.tanh(spread / 4))
    expected = stats.norm.logpdf(y, mean, scales).sum(1)
    np.testing.assert_allclose(posterior.history.log_likelihood, expected, rtol=1e-4)
    np.testing.assert_allclose(posterior.predict(x).aleatoric_std, scales[-1], rtol=1e-4)


def test_the_gate_switches_off_inputs_that_do_not_matter(quick_fit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 8))
    y = 2 * x[:, 0] + rng.normal(size=80)

    def slopes(gate):
        posterior = quick_fit(x, y, guide="map", hidden=(), gate=gate, steps=500)
        return np.abs(posterior.predict(np.eye(8)).mean - posterior.predict(np.zeros((1, 8))).mean)

    weak, strong = slopes(0.1), slopes(30.0)
    assert np.median(weak[1:]) > 0.03
    assert np.median(strong[1:]) < 0.003
    assert strong[0] > 1


def test_noise_scale_multiplies_the_noise_and_nothing_else(quick_fit, line):
    x, y = line()
    plain, wide = (quick_fit(x, y, guide="dropout", noise_scale=s) for s in (None, 2.0))
    for pair in [(plain, wide), [p.train_further(x, y, steps=3) for p in (plain, wide)]]:
        before, after = (posterior.predict(x) for posterior in pair)
        np.testing.assert_allclose(after.aleatoric_std, 2 * before.aleatoric_std, rtol=1e-3)
        np.testing.assert_allclose(after.mean_draws(), before.mean_draws(), atol=1e-5)


def test_the_search_widens_the_noise_of_a_network_that_overfits():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 12)), rng.normal(size=40)
    options = {"hidden": (), "likelihood": "gaussian", "learning_rate": 0.05, "ensemble": 1}
    posterior = mcd.fit(x, y, guide="dropout", lengthscale=0.1, steps=100, **options)
    assert posterior.settings.noise_scale >= 1.3
