"""A training row that the network does not fit says little about its weights."""

import numpy as np
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.curvature.fisher import Fisher
from pyro_mcd.likelihoods.densities import LeanLogNormal

LINEAR = {"hidden": (), "lengthscale": 1.0, "standardise": False, "steps": 600, "ensemble": 1}


@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
@pytest.mark.parametrize(
    ("guide", "discounts"),
    [
        ({"guide": "dropout", "drop_rate": 1e-9, "curvature": True}, True),
        ({"guide": "laplace"}, False),
    ],
)
def test_a_missed_row_counts_as_if_its_error_were_its_noise(line, guide, discounts):
    """Only six rows show the last input, and no line comes near them. Laplace stays Laplace."""
    x, y = line(60)
    x = np.c_[x, np.arange(60) < 6]
    y[:6] += [8, -8] * 3
    posterior = mcd.fit(x, y, likelihood=mcd.Gaussian(tau=4.0), **LINEAR, **guide)
    errors = np.abs(posterior.predict(x, 400).mean - y)
    noise = np.where(discounts & (errors > 4 * 0.5), errors, 0.5)
    design, new = np.c_[x, np.ones(60)], np.array([0, 0, 0, 5.0])
    covariance = np.linalg.inv(design.T / noise**2 @ design + np.eye(5))
    exact = np.sqrt(np.r_[new, 1] @ covariance @ np.r_[new, 1])
    assert posterior.predict(new[None], 400).epistemic_std == pytest.approx(exact, rel=0.02)


def test_each_column_is_judged_alone_and_on_its_own_scale():
    logs = torch.tensor([[0.5, -3.0, torch.nan]])
    fisher = Fisher(lambda f: LeanLogNormal(f, 0.25), torch.zeros(1, 3), targets=logs.exp())
    np.testing.assert_allclose(fisher.root_times(torch.ones(1, 3)), [[4, 1 / 3, 4]], rtol=1e-6)
