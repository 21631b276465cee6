import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Predictive
from scipy import integrate, special, stats

import pyro_mcd as mcd
from pyro_mcd.models.mlp import MLP

FEATURES = {"relu": lambda z: np.maximum(z, 0), "erf": special.erf, "tanh": np.tanh}
X = np.array([[0.3, -1.2], [2.0, 0.5], [-0.7, 0.1], [0.0, 0.0]])


@pytest.mark.parametrize("activation", FEATURES)
@pytest.mark.parametrize("size", [0.1, 1.0, 10.0])
def test_the_kernel_is_its_integral(activation, size):
    """With one input a unit has two weights, which a fine grid integrates."""
    x, grid = size * np.array([0.4, -1.3]), np.linspace(-7, 7, 1401)
    first, second = (FEATURES[activation](grid[:, None] * v / 2 + 0.7 * grid) for v in x)
    density = np.outer(stats.norm.pdf(grid), stats.norm.pdf(grid))
    expected = [
        integrate.simpson(integrate.simpson(first * other * density, x=grid), x=grid)
        for other in (first, second)
    ]
    kernel = mcd.network_kernel(x[:1], x, activation=activation, lengthscale=2.0, bias_std=0.7)
    np.testing.assert_allclose(kernel[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("activation", FEATURES)
def test_prior_draws_of_a_bnn_have_no_mean_and_this_covariance(activation):
    width, draws = 20, 40_000
    lengthscales = {"0.weight": 1.5, "0.bias": 2.0, "2.weight": width**0.5, "2.bias": 2.0}
    model = mcd.BNN(
        MLP([2, width, 1], activation), {f"net.{k}": v for k, v in lengthscales.items()}
    )
    prior = Predictive(model, num_samples=draws, return_sites=["_RETURN"], parallel=True)
    outputs = prior(torch.tensor(X, dtype=torch.float32))["_RETURN"].reshape(draws, -1).numpy()
    expected = mcd.network_kernel(X, activation=activation, lengthscale=1.5, bias_std=0.5) + 0.25
    assert (np.abs(outputs.mean(0)) < 4 * np.sqrt(expected.diagonal() / draws)).all()
    np.testing.assert_allclose(np.cov(outputs.T), expected, atol=0.02, rtol=0.03)


@pytest.mark.parametrize("activation", FEATURES)
def test_the_finite_estimate_converges_as_the_root_of_the_width(activation):
    exact, widths = mcd.network_kernel(X, activation=activation), [16, 256, 5000]

    def error(width):
        drawn = [
            mcd.network_kernel(X, activation=activation, width=width, seed=s) for s in range(60)
        ]
        return np.sqrt(np.mean((np.array(drawn) - exact) ** 2))

    slope = np.polyfit(np.log(widths), np.log([error(width) for width in widths]), 1)[0]
    assert slope == pytest.approx(-0.5, abs=0.06)


@given(st.sampled_from(list(FEATURES)), st.integers(0, 100), st.floats(-3, 3), st.booleans())
def test_it_is_a_covariance(activation, seed, log_size, biased):
    x = 10**log_size * np.random.default_rng(seed).integers(-2, 3, (12, 2))
    kernel = mcd.network_kernel(x, activation=activation, bias_std=float(biased))
    np.testing.assert_allclose(kernel, kernel.T, atol=1e-9 * kernel.max())
    assert np.linalg.eigvalsh(kernel).min() > -1e-7 * kernel.max()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x2": np.ones((2, 3))}, "2 columns, but x2 has 3"),
        ({"x2": np.full((2, 2), np.nan)}, "finite"),
        ({"activation": "silu"}, "activation"),
        ({"lengthscale": 0}, "lengthscale"),
        ({"width": 0}, "width"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.network_kernel(X, **options)
