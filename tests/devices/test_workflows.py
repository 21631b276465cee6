"""Whole uses of the library on the stand-in's GPU, beyond those of the contract."""

import numpy as np
import pytest
import torch
from cuda_stand_in import cuda_stand_in
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.methods.sampling.potentials import NetworkPotential

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")]


@pytest.fixture(autouse=True)
def _gpus():
    with cuda_stand_in():
        yield


def check_a_cpu_agrees(posterior, x, path, **own):
    assert all(model.device.type == "cuda" for model, _ in posterior.members)
    posterior.save(path / "model")
    moved = mcd.load(path / "model", device="cpu", **own)
    for rows in (x[:1], x):  # A few rows take a shorter path.
        found, expected = (each.predict(rows, 12) for each in (posterior, moved))
        np.testing.assert_allclose(found.mean, expected.mean, 1e-3, 1e-4)
        np.testing.assert_allclose(found.std, expected.std, 1e-3, 1e-4)
    rows = moved.encode(x)
    found, expected = (each.sample_functions(4)(rows) for each in (posterior, moved))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_high_effort(line, tmp_path, monkeypatch):
    monkeypatch.setitem(NetworkPotential.START, "steps", 3)
    x, y = line(18)
    short = {"steps": 4, "ensemble": 1, "chains": 2, "samples": 6, "thinning": 2}
    posterior = mcd.fit(x, y, effort="high", compile=False, **short)
    check_a_cpu_agrees(posterior, x, tmp_path)


@pytest.mark.parametrize("guide", ["mean-field", "dropout+curvature"])
def test_fine_tuning_a_head_on_a_frozen_trunk(line, tmp_path, guide):
    x, y = line(20)
    trunk = nn.Sequential(nn.Linear(3, 4), nn.Tanh()).requires_grad_(False)
    net = nn.Sequential(trunk, nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    rate = {} if guide == "mean-field" else {"drop_rate": 0.1}
    posterior = mcd.fit(x, y, net=net, guide=guide, steps=3, lengthscale=1.0, ensemble=1, **rate)
    assert all(weight.is_cpu for weight in net.parameters())
    check_a_cpu_agrees(posterior, x, tmp_path, net=net)


@pytest.mark.parametrize("guide", ["dropout", "mean-field"])
@pytest.mark.parametrize("moved_first", [False, True])
def test_a_loop_of_your_own(line, tmp_path, guide, moved_first):
    def make():
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    x, y = (torch.tensor(each).float().cuda() for each in line(20))
    net = mcd.bayesian(make().cuda(), guide) if moved_first else mcd.bayesian(make(), guide).cuda()
    optimiser = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(2):
        optimiser.zero_grad()
        ((net(x)[:, 0] - y).square().mean() + net.kl() / 20).backward()
        optimiser.step()
        torch.cuda.set_sync_debug_mode("error")  # Only the first call tries the network out.
    torch.cuda.set_sync_debug_mode("default")
    assert net.sample(x, draws=3).is_cuda
    check_a_cpu_agrees(net.posterior(x, y, curvature=True), x, tmp_path, net=make())


def test_a_search_with_a_checkpoint(orchard, tmp_path):
    table = orchard(60)
    posterior = mcd.fit(table, "crop", steps=4, checkpoint=tmp_path / "state")
    assert posterior.tuning is not None
    check_a_cpu_agrees(posterior, table.drop(columns="crop"), tmp_path)
