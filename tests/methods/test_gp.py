import numpy as np
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Kernel

import pyro_mcd as mcd
from pyro_mcd._utils import arviz_versions


class NetworkKernel(Kernel):
    def __init__(self, activation, lengthscale, bias_std, output_std):
        self.activation, self.lengthscale = activation, lengthscale
        self.bias_std, self.output_std = bias_std, output_std

    def __call__(self, X, Y=None, eval_gradient=False):
        options = {name: getattr(self, name) for name in ("activation", "lengthscale", "bias_std")}
        return self.output_std**2 * mcd.network_kernel(X, Y, **options) + 1

    def diag(self, X):
        return self(X).diagonal().copy()

    def is_stationary(self):
        return False


def independent(x, y, activation, lengthscale, bias_std, output_std, noise_std):
    kernel = NetworkKernel(activation, lengthscale, bias_std, output_std)
    gp = GaussianProcessRegressor(kernel, alpha=noise_std**2, optimizer=None, normalize_y=True)
    return gp.fit((x - x.mean(0)) / x.std(0), y)


@pytest.fixture(scope="module")
def wave():
    rng = np.random.default_rng(0)
    x = rng.normal(5, 3, size=(70, 2))
    y = 100 + 20 * np.sin(x[:, 0] / 2) + x[:, 1] + 2 * rng.normal(size=70)
    return x[:50], y[:50], x[50:], y[50:]


@pytest.mark.parametrize("activation", ["relu", "erf", "tanh"])
def test_it_matches_scikit_learn_given_the_same_kernel(wave, activation):
    x, y, x_new, y_new = wave
    posterior = mcd.fit(x, y, guide="gp", activation=activation)
    fitted = posterior.summary().iloc[0]
    theirs = independent(x, y, activation, **fitted)
    mean, covariance = theirs.predict((x_new - x.mean(0)) / x.std(0), return_cov=True)
    whole = stats.norm(mean, np.sqrt(covariance.diagonal() + (fitted.noise_std * y.std()) ** 2))

    prediction = posterior.predict(x_new, draws=20_000)
    np.testing.assert_allclose(prediction.mean, mean, rtol=1e-7)
    np.testing.assert_allclose(prediction.epistemic_std**2, covariance.diagonal(), rtol=1e-5)
    np.testing.assert_allclose(prediction.log_prob(y_new), whole.logpdf(y_new), rtol=1e-5)
    np.testing.assert_allclose(prediction.interval(0.8), whole.interval(0.8), rtol=1e-5)
    drawn = np.cov(prediction.mean_draws().T)
    np.testing.assert_allclose(drawn, covariance, atol=0.04 * covariance.max())
    evidence = theirs.log_marginal_likelihood_value_
    assert posterior.log_marginal_likelihood == pytest.approx(evidence - 50 * np.log(y.std()))

    for name in fitted.index:
        for factor in (0.9, 1.1):
            nearby = independent(x, y, activation, **dict(fitted) | {name: factor * fitted[name]})
            assert nearby.log_marginal_likelihood_value_ < evidence + 0.01


def test_what_is_given_stays_fixed(wave):
    posterior = mcd.fit(*wave[:2], guide="gp", lengthscale=3.0, likelihood=mcd.Gaussian(tau=0.25))
    assert posterior.summary().lengthscale[0] == 3
    np.testing.assert_allclose(posterior.predict(wave[2]).aleatoric_std, 2)


def test_each_target_has_its_own_process(wave):
    x, y, x_new, _ = wave
    both = mcd.fit(x, np.c_[y, x[:, 0] ** 2], guide="gp").predict(x_new)
    np.testing.assert_allclose(both.std[:, 0], mcd.fit(x, y, guide="gp").predict(x_new).std, 1e-4)
    assert both.mean_draws().shape == (500, 20, 2)


def test_it_exports_to_arviz(wave):
    data = mcd.fit(*wave[:2], guide="gp").to_arviz(*wave[2:], draws=30)
    groups = arviz_versions.datasets(data)
    assert groups["log_likelihood"]["y"].shape == (1, 30, 20)
    assert groups["prior"]["mean"].std() > groups["posterior"]["mean"].std("draw").max()


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (4001, {}, "at most 4,000 training rows"),
        (30, {"likelihood": "student-t"}, "Gaussian likelihood"),
        (30, {"activation": "silu"}, "activation"),
        (30, {"hidden": (5,)}, "no meaning"),
    ],
)
def test_what_it_cannot_do_is_refused(line, rows, options, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.fit(*line(rows), guide="gp", **options)
