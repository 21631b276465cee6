"""Two processes under torchrun against one. Run as a script, this file is the workers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyro_mcd as mcd


def fits(rank=0, **options):
    x = torch.randn(37, 2, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = x.sum((1, 2))
    options |= {"lengthscale": 3.0, "steps": 30, "device": "cpu"}
    torch.manual_seed(rank)  # The first process's starting weights count.
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(9, 1)).double()
    data = TensorDataset(x, y)
    even = TensorDataset(x[:36], y[:36])
    whole = DataLoader(even, 36, shuffle=True)
    if "distributed" in options:
        whole = DataLoader(even, 18, sampler=DistributedSampler(even))
    posteriors = [
        mcd.fit(x, y, net=net, drop_rate=0.2, batch_size=11, **options),
        mcd.fit(x, y, net=net, guide="mean-field", batch_size=11, ensemble=2, **options),
        mcd.fit(DataLoader(data, 12, shuffle=True), net=net, drop_rate=0.2, **options),
        mcd.fit(whole, net=net, guide="map", **options),
    ]
    return {
        f"{name} {index}": values
        for index, posterior in enumerate(posteriors)
        for name, values in [("mean", posterior.predict(x, 9).mean), ("elbo", posterior.history)]
    }


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launch, "--local-addr=127.0.0.1", __file__, tmp_path], check=True, timeout=300)
    for name, expected in fits().items():
        for rank in range(2):
            found = np.load(tmp_path / f"{rank}.npz")[name]
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8, err_msg=name)


def test_it_needs_torchrun(quick_fit, line):
    with pytest.raises(ValueError, match="torchrun"):
        quick_fit(*line(), distributed=True)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    np.savez(f"{sys.argv[1]}/{rank}.npz", **fits(rank, distributed=True))
    with pytest.raises(ValueError, match="same rows"):
        mcd.fit(np.eye(30) + rank, np.ones(30), distributed=True)
    torch.distributed.destroy_process_group()
