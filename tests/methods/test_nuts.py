import arviz
import numpy as np
import pytest
import torch
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils import arviz_versions
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.reading import read_rows
from pyro_mcd.data.scaling import Scaling
from pyro_mcd.methods.sampling.convergence import judge, judged_values
from pyro_mcd.methods.sampling.potentials import LIKELIHOOD_PRIOR_STD, NetworkPotential

pytestmark = pytest.mark.filterwarnings("ignore:NUTS has not converged")
LINEAR = {"guide": "nuts", "hidden": (), "standardise": False, "chains": 2, "tree_depth": 4}


@pytest.fixture(autouse=True)
def _short_start(monkeypatch):
    monkeypatch.setitem(NetworkPotential.START, "steps", 30)


@pytest.mark.slow
def test_it_finds_the_conjugate_posterior(line):
    x, y = line(12)
    options = {"lengthscale": 2.0, "likelihood": mcd.Gaussian(tau=1.0), "samples": 400}
    posterior = mcd.fit(x, y, **LINEAR | options)
    design = np.c_[x, np.ones(12)]
    covariance = np.linalg.inv(design.T @ design + 4 * np.eye(4))
    spread = np.sqrt((design @ covariance @ design.T).diagonal())
    prediction = posterior.predict(x, draws=800)
    assert (np.abs(prediction.mean - design @ covariance @ design.T @ y) < 0.2 * spread).all()
    np.testing.assert_allclose(prediction.epistemic_std, spread, rtol=0.15)
    assert posterior.convergence.converged

    groups = arviz_versions.datasets(posterior.to_arviz(x, y, draws=5000))
    means, stats = groups["posterior"], groups["sample_stats"]
    assert set(stats) == {"lp", "diverging", "step_size", "n_steps"}
    assert 1 <= stats["n_steps"].min() <= stats["n_steps"].max() <= 2**4 + 1
    assert means["mean"].shape == (2, 400, 12)
    r_hat = float(arviz.rhat(means)["mean"].max())
    assert posterior.convergence.r_hat == pytest.approx(r_hat, abs=1e-3)


@pytest.mark.slow
def test_the_noise_is_sampled_too(line):
    """Against a grid over the noise, with the weights integrated out."""
    x, y = line(10)
    posterior = mcd.fit(x, y, **LINEAR, samples=400)
    design, logs = np.c_[x, np.ones(10)], np.linspace(-4, 3, 400)
    start = float(mcd.Gaussian()(torch.zeros(1)).scale.log().detach())
    matrices = design @ design.T + np.exp(2 * logs)[:, None, None] * np.eye(10)
    energy = np.linalg.slogdet(matrices)[1] + np.linalg.inv(matrices) @ y @ y
    weights = np.exp(-energy / 2 - ((logs - start) / LIKELIHOOD_PRIOR_STD) ** 2 / 2)
    expected = np.sqrt(np.average(np.exp(2 * logs), weights=weights))
    assert posterior.predict(x, 800).aleatoric_std[0] == pytest.approx(expected, rel=0.1)


def test_convergence_is_judged_on_predictions_and_not_on_weights(line):
    """Negating both layers of a tanh unit leaves its function alone."""
    x = torch.tensor(line(20)[0], dtype=torch.float32)
    model = mcd.BNN(nn.Sequential(nn.Linear(3, 1, False), nn.Tanh(), nn.Linear(1, 1, False)))
    model.likelihood = mcd.Gaussian(1.0)
    problem = Problem(read_rows(x, x[:, :1]), None, Scaling.unchanged(), x)
    values, potential = 1 + 0.1 * torch.randn(2, 300, 4), NetworkPotential(model, problem)

    def judged():
        return judge(judged_values(model, potential.guide_of(values), x, x[:, :1]), 0, "NUTS", "")

    values[1] *= -1
    assert judged().converged
    values[1, :, 3] *= -1
    with pytest.warns(mcd.Notice, match="not converged"):
        assert judged().r_hat > 1.5


@pytest.mark.slow
def test_it_classifies_and_a_seed_repeats_it(line):
    x, y = line(40)
    first, second = (mcd.fit(x, y > 0, **LINEAR, samples=20).predict(x) for _ in range(2))
    np.testing.assert_array_equal(first.probs, second.probs)
    assert (first.labels == (y > 0)).mean() > 0.85


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (30, {"hidden": (200, 200)}, "would not finish"),
        (50_000, {}, "would not finish"),
        (30, {"net": nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 1))}, "prior on every"),
        (30, {"chains": 1}, "chains"),
    ],
)
def test_what_it_cannot_do_is_refused(line, rows, options, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.fit(*line(rows), guide="nuts", **options)
