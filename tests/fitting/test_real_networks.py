"""Networks and loaders as people write them for forecasting, physics, images and graphs."""

import numpy as np
import pytest
import torch
from torch import nn

import pyro_mcd as mcd


class ForceField(nn.Module):
    """Its energy is linear in its weights, so its forces are too."""

    def __init__(self, marks_inputs=True):
        super().__init__()
        self.energy, self.marks_inputs = nn.Linear(2, 1), marks_inputs

    def forward(self, x):
        if self.marks_inputs:
            x = x.view(-1, 2)
            x.requires_grad = True
        energy = self.energy(x.cos()).sum()
        return -torch.autograd.grad(energy, x, create_graph=self.training)[0]


@pytest.mark.parametrize("marks_inputs", [True, False])
def test_a_network_that_takes_gradients_fits_and_predicts(quick_fit, marks_inputs, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 2))
    y = np.sin(x) * [1, 2] + 0.1 * rng.normal(size=x.shape)
    options = {"steps": 150, "learning_rate": 0.1, "standardise": False, "guide": "map"}
    posterior = quick_fit(x, y, net=ForceField(marks_inputs), **options)
    posterior.save(tmp_path / "m")
    curved = mcd.load(tmp_path / "m", net=ForceField(marks_inputs)).with_curvature(x, y)
    prediction = curved.predict(x, 400)
    np.testing.assert_allclose(prediction.mean, np.sin(x) * [1, 2], atol=0.06)
    # Bayesian linear regression, whose prior is negligible here.
    exact = np.abs(np.sin(x)) / np.sqrt(np.asarray(curved.tau) * (np.sin(x) ** 2).sum(0))
    np.testing.assert_allclose(prediction.epistemic_std, exact, rtol=0.15)
