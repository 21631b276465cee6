"""An ensemble's members differ in their curvature's scale, so its tails are heavy far from data."""

import away
import numpy as np
import pytest
from scipy import stats

import pyro_mcd as mcd

# The midpoints of four equal parts of the range from 1/4 to 4, in the logarithm.
FACTORS = 2 ** np.array([-1.5, -0.5, 0.5, 1.5])
FAR = np.array([[300.0, -200.0, 100.0]])
LINEAR = {
    "guide": "laplace",
    "hidden": (),
    "likelihood": mcd.Gaussian(tau=4.0),
    "lengthscale": 1.0,
    "standardise": False,
    "steps": 1500,
    "ensemble": 4,
}


@pytest.fixture(scope="module")
def doubtful(line):
    return mcd.fit(*line(40), curvature_doubt=4, **LINEAR)


@pytest.fixture(scope="module")
def exact(line):
    """The mean and standard deviation of a linear model's function at `FAR`."""
    x, y = line(40)
    design, far = np.c_[x, np.ones(40)], np.append(FAR, 1)
    covariance = np.linalg.inv(4 * design.T @ design + np.eye(4))
    return far @ covariance @ design.T @ (4 * y), np.sqrt(far @ covariance @ far)


def test_a_linear_model_gives_a_scale_mixture_of_its_exact_posterior(doubtful, exact):
    mean, std = exact
    y = mean + std * np.array([-6, -2, -0.3, 0.5, 3])
    prediction = doubtful.predict(FAR.repeat(5, 0), 400)
    parts = stats.norm(mean, np.hypot(FACTORS * std, 0.5)[:, None])
    np.testing.assert_allclose(prediction.pit(y), parts.cdf(y).mean(0), atol=0.005)
    np.testing.assert_allclose(prediction.log_prob(y), np.log(parts.pdf(y).mean(0)), atol=0.02)


def test_lone_draws_come_from_all_the_members(doubtful, exact):
    mean, std = exact
    draws = [doubtful.predict(FAR, 1, seed=seed).mean.item() for seed in range(200)]
    found = stats.kstest(draws, lambda y: stats.norm(mean, FACTORS[:, None] * std).cdf(y).mean(0))
    assert found.pvalue > 0.01


def test_a_file_keeps_it_and_new_curvature_replaces_it(doubtful, exact, line, tmp_path):
    doubtful.save(tmp_path / "model")
    loaded = mcd.load(tmp_path / "model")
    assert loaded.settings.curvature_doubt == 4
    replaced = loaded.with_curvature(*line(40))
    spreads = [p.predict(FAR, 400).epistemic_std.item() / exact[1] for p in (loaded, replaced)]
    np.testing.assert_allclose(spreads, [np.sqrt(np.mean(FACTORS**2)), 1], rtol=0.03)


@pytest.mark.slow
def test_no_member_loosens_the_bounds_of_a_logarithm(quick_fit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 3))
    y = np.exp(x[:, 0] + 0.5 * rng.normal(size=100))
    options = {"likelihood": "log-normal", "steps": 150, "learning_rate": 0.03, "ensemble": 4}
    options |= {"curvature": True, "curvature_prior": "evidence"}
    far = 8 * x[x[:, 0] > 1]
    plain, doubted = (
        quick_fit(x, y, curvature_doubt=doubt, **options).predict(far, 2000).mean.sum()
        for doubt in (1, 16)
    )
    assert doubted < 1.2 * plain


@pytest.mark.parametrize("likelihood", ["poisson", "categorical"])
def test_labels_and_counts_are_refused(line, likelihood):
    x, y = line(40)
    with pytest.raises(ValueError, match="curvature_doubt is for real targets"):
        mcd.fit(x, (y > 0).astype(int), likelihood=likelihood, curvature_doubt=4)


@pytest.mark.slow
def test_plain_fit_survives_a_step_that_a_gap_hides():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(500, 4))
    y = np.tanh(15 * (x[:, 0] - 0.45)) + np.sin(5 * x[:, 1]) * x[:, 2] + rng.normal(0, 0.03, 500)
    gap = (x[:, 0] > 0.4) & (x[:, 0] < 0.73)
    posterior = mcd.fit(x[~gap], y[~gap])
    same = vars(posterior.settings) | {"curvature_doubt": 1}
    doubted, sure = (
        each.predict(x[gap]).log_prob(y[gap]).mean()
        for each in (posterior, mcd.fit(x[~gap], y[~gap], **same))
    )
    assert doubted > sure + 0.3


@pytest.mark.slow
def test_the_settings_of_a_search_repeat_its_widths():
    (x, y), (gap, _) = away.sine_gap(np.random.default_rng(0))
    posterior = mcd.fit(x, y, steps=300)
    again = mcd.fit(x, y, **vars(posterior.settings))
    assert posterior.settings.curvature_doubt > 1
    spreads = [each.predict(gap).std.mean() for each in (again, posterior)]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.1)  # Without it, the ratio would be 0.6.
