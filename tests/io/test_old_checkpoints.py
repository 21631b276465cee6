"""Half-finished fits that c340e9d wrote, and how it ended them. Never rewrite the files.

Rows and starting weights are binary fractions, so that no machine's rounding changes their digests.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

FOLDER = Path(__file__).with_name("format_3") / "checkpoints"
X = np.arange(120).reshape(40, 3) ** 2 % 97 / 32 - 1.5
Y = X[:, 0] - X[:, 1] * X[:, 2]
TABLE = pd.DataFrame(
    {"size": X[:, 0], "kind": np.array(["a", "b", "c"])[np.arange(40) % 3], "wet": X[:, 1] > 0}
)
GIVEN = {"drop_rate": 0.1, "lengthscale": 1.0}
BUILT_IN = GIVEN | {"hidden": (4,), "activation": "tanh", "likelihood": "gaussian"}


class Network(nn.Module):
    def __init__(self, level=0):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.level = level
        for weights in (*self.first.parameters(), *self.last.parameters()):
            weights.data = (torch.arange(weights.numel()) * 5 % 7 - 3).view_as(weights) / 8
        self.first.bias.requires_grad_(False)

    def forward(self, x):
        return self.level + self.last(self.norm(self.first(x)).tanh())

    def __repr__(self):
        """The release knew a network by this text, which torch's versions write differently."""
        return "Network()"


def regression(x, y=None):
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.5))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ slopes, noise), obs=y)


def loader():
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 16, shuffle=True)


# Each was cut off after 100 of 130 steps.
CASES = {
    "built_in": (X, Y, BUILT_IN | {"sample_weight": 0.5 + np.arange(40) % 3}),
    "tuned": (X, Y, {"hidden": (4,), "activation": "tanh", "groups": np.arange(40) // 4}),
    "ensemble": (X, Y > 0, {"guide": "mean-field", "hidden": (4,), "ensemble": 2}),
    "network": (X, Y, GIVEN | {"net": Network(), "validation": (X[:9] / 2, Y[:9])}),
    "own_units": (X, 64 + 4 * Y, GIVEN | {"net": Network(level=64)}),
    "loader": (loader(), None, BUILT_IN | {"guide": "dropout"}),
    "table": (TABLE, Y, BUILT_IN | {"guide": "dropout"}),
    "model": (X, Y, {"model": regression, "guide": "mean-field", "learning_rate": 0.05}),
}
# This was cut off two draws before its end.
SAMPLER = {"guide": "mclmc", "hidden": (), "chains": 2, "samples": 8, "thinning": 3}


def fit(case, path, **more):
    x, y, options = CASES.get(case, (X, Y, SAMPLER))
    steps = {"steps": 130} if case in CASES else {}
    return mcd.fit(x, y, checkpoint=path, compile=False, **options | steps | more)


def results(posterior, case):
    prediction = posterior.predict(TABLE[:5] if case == "table" else 1.5 * X[:5], draws=16)
    if posterior.classes is not None:
        return np.stack([prediction.probs[:, 0], prediction.entropy])
    return np.stack([prediction.mean, prediction.epistemic_std, prediction.aleatoric_std])


def check(posterior, case):
    expected = load_file(FOLDER / "results.safetensors")[case]
    np.testing.assert_allclose(results(posterior, case), expected, rtol=2e-3, atol=2e-3)


pytestmark = pytest.mark.filterwarnings(
    "ignore:(Training ended before|Your network's outputs are already|MCLMC has not converged)"
)


@pytest.mark.parametrize("case", CASES)
def test_a_fit_ends_as_it_did(case, tmp_path):
    path, steps = shutil.copy(FOLDER / f"{case}.checkpoint", tmp_path), []
    check(fit(case, path, callback=lambda step, _: steps.append(step)), case)
    assert steps == [130]


def test_every_layer_goes_on_drawing_for_each_example(tmp_path, monkeypatch):
    monkeypatch.setattr("pyro_mcd.inference.layer_uses.SHARED_DRAW_MULTIPLICATIONS", 1)
    posterior = fit("ensemble", shutil.copy(FOLDER / "ensemble.checkpoint", tmp_path))
    assert set(posterior.summary()["noise"]) == {"per example"}


def test_chains_end_as_they_did(tmp_path, monkeypatch):
    monkeypatch.delattr("pyro_mcd.methods.sampling.mclmc.short_fits")  # They cannot start anew.
    check(fit("sampler", shutil.copy(FOLDER / "sampler.checkpoint", tmp_path)), "sampler")
