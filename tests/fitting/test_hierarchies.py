"""Hierarchies, against quadrature over their scale and against published draws."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from scipy import stats

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets

# The eight schools of Rubin (1981), as in posteriordb.
SCHOOLS = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
# Groups whose effects the rows nearly settle.
CLEAR = np.array([3 * stats.norm.ppf(np.arange(0.5, 12) / 12), np.ones(12)])
CURVED = "mean-field+curvature"


def hierarchy(groups, centred):
    def model(x, y=None):
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("group", groups):
            if centred:
                theta = pyro.sample("theta", dist.Normal(mu, tau))
            else:
                theta = mu + tau * pyro.sample("eta", dist.Normal(0.0, 1.0))
                pyro.deterministic("theta", theta)
        with pyro.plate("data", len(x["group"])):
            pyro.sample("y", dist.Normal(theta[x["group"]], x["error"]), obs=y)

    return model


def draws_of(y, errors, centred, guide):
    """Of θ, μ and τ, as columns."""
    x = {"group": np.arange(len(y)), "error": errors}
    posterior = mcd.fit(x, y, model=hierarchy(len(y), centred), guide=guide)
    found = datasets(posterior.to_arviz(x, draws=1000))["posterior"]
    return np.dstack([found[name].values for name in ("theta", "mu", "tau")]).reshape(1000, -1)


def by_quadrature(y, errors):
    """The same means and standard deviations. Given τ, all the rest is Gaussian."""
    count, terms = len(y), []
    for tau in np.arange(0.025, 80, 0.05):
        prior = 25 + np.diag(np.r_[np.full(count, tau**2), 0])
        total = prior[:count, :count] + np.diag(errors**2)
        gain = prior[:, :count] @ np.linalg.inv(total)
        mean, variance = gain @ y, np.diag(prior - gain @ prior[:count])
        density = np.exp(-(y @ np.linalg.solve(total, y) + np.linalg.slogdet(total)[1]) / 2)
        terms.append([density / (25 + tau**2), *mean, tau, *(variance + mean**2), tau**2])
    weights, moments = np.split(np.array(terms), [1], 1)
    mean, square = np.split(np.average(moments, 0, weights[:, 0]), 2)
    return mean, np.sqrt(square - mean**2)


def check(draws, mean, spread, guide):
    ratios, error = draws.std(0) / spread, np.abs(draws.mean(0) - mean) / spread
    lowest, highest, furthest = (0.7, 1.4, 1.5) if guide else (0.85, 1.15, 0.2)
    assert lowest < ratios.min() <= ratios.max() < highest
    assert error.max() < furthest


pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("rows", "centred", "guide"),
    [
        (SCHOOLS, False, CURVED),
        (SCHOOLS, True, CURVED),
        (CLEAR, False, CURVED),
        (CLEAR, True, CURVED),
        (SCHOOLS, False, None),
        (CLEAR, True, None),
    ],
)
def test_every_spread_is_near_the_exact_one(rows, centred, guide):
    check(draws_of(*rows, centred, guide), *by_quadrature(*rows), guide)


@pytest.mark.filterwarnings("ignore:Training ended before")
@pytest.mark.parametrize(("rows", "centred"), [(SCHOOLS, False), (SCHOOLS, True), (CLEAR, False)])
def test_a_mode_that_is_far_from_the_posterior_is_refused(rows, centred):
    with pytest.raises(ValueError, match=r"\['tau'\].*For a hierarchy, leave guide out"):
        draws_of(*rows, centred, "laplace")
