"""Networks and loaders as people write them for forecasting, physics, images and graphs."""

import numpy as np
import pytest
import torch
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.inference.engine.trainer import Engine
from pyro_mcd.inference.loop import train
from pyro_mcd.inference.replica import Replica
from pyro_mcd.inference.schedule import Schedule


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
    with torch.inference_mode():
        prediction = curved.predict(x, 400)
        assert prediction.mean.shape == x.shape
    np.testing.assert_allclose(prediction.mean, np.sin(x) * [1, 2], atol=0.06)
    # Bayesian linear regression, whose prior is negligible here.
    exact = np.abs(np.sin(x)) / np.sqrt(np.asarray(curved.tau) * (np.sin(x) ** 2).sum(0))
    np.testing.assert_allclose(prediction.epistemic_std, exact, rtol=0.15)


def test_each_examples_own_noise_gives_such_a_network_its_true_elbo():
    torch.manual_seed(0)
    net = ForceField()
    net.energy = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Tanh())
    model = mcd.BNN(net, likelihood=mcd.Gaussian(tau=1.0, outputs=2))
    guide = mcd.AutoMeanField(model, init_scale=1.0)
    x, y = torch.tensor([[1.0, 2.0]]).expand(100, 2), torch.zeros(100, 2)
    model(x)  # Its first run shows that it takes gradients.
    schedule = Schedule(steps=300, batch_size=100, learning_rate=1e-9, kl_warmup=0.0)
    (record,) = train([Replica(model, guide, x, y, 0)], schedule, Engine(compile=False))
    weights = net.energy[0].weight.detach() + torch.randn(10**5, 2)
    forces = weights * x[0].sin() / (weights @ x[0].cos()).cosh()[:, None] ** 2
    expected = torch.distributions.Normal(forces, 1).log_prob(y[0]).sum(1).mean()
    assert record.per_example
    assert record.terms[:, 0].mean() / 100 == pytest.approx(expected.item(), abs=0.08)
