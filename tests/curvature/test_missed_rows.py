"""A training row that the network does not fit says little about its weights."""

import numpy as np
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.curvature.fisher import Fisher
from pyro_mcd.likelihoods.densities import LeanLogNormal

LINEAR = {"hidden": (), "lengthscale": 1.0, "standardise": False, "steps": 600, "ensemble": 1}
DROPOUT = {"guide": "dropout", "drop_rate": 1e-9, "curvature": True}


@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
@pytest.mark.parametrize(
    ("options", "discounts"),
    [
        (DROPOUT | {"likelihood": "gaussian"}, True),
        (DROPOUT | {"likelihood": mcd.Gaussian(tau=4.0)}, False),
        ({"guide": "laplace", "likelihood": "gaussian"}, False),
    ],
)
def test_a_missed_row_counts_as_if_its_error_were_its_noise(line, options, discounts):
    """Only two rows show the last input, and no line comes near them both."""
    x, y = line(120)
    x = np.c_[x, np.arange(120) < 2]
    y[:2] += [8, -8]
    posterior = mcd.fit(x, y, **LINEAR, **options)
    fitted = posterior.predict(x, 400)
    errors, noise = np.abs(fitted.mean - y), fitted.aleatoric_std
    assert (errors > 4 * noise)[:2].all()
    noise = np.where(discounts & (errors > 4 * noise), errors, noise)
    design, new = np.c_[x, np.ones(120)], np.array([0, 0, 0, 5.0])
    covariance = np.linalg.inv(design.T / noise**2 @ design + np.eye(5))
    exact = np.sqrt(np.r_[new, 1] @ covariance @ np.r_[new, 1])
    assert posterior.predict(new[None], 400).epistemic_std == pytest.approx(exact, rel=0.02)


def test_each_column_is_judged_alone_and_on_its_own_scale():
    logs = torch.tensor([[0.5, -3.0, torch.nan]])
    fisher = Fisher(lambda f: LeanLogNormal(f, 0.25), torch.zeros(1, 3), targets=logs.exp())
    np.testing.assert_allclose(fisher.root_times(torch.ones(1, 3)), [[4, 1 / 3, 4]], rtol=1e-6)
