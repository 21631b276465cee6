"""A network whose rows see each other is refused, and one that only seems to is not."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

X = torch.randn(30, 5, 2, generator=torch.Generator().manual_seed(0))
Y = X.mean((1, 2))
QUICK = {"guide": "map", "lengthscale": 1.0, "steps": 1, "compile": False}
LEAK = "changes with the rows beside it"


class Sequences(nn.Module):
    """Its last layer starts at zero, so at first it gives every row the same output."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(2, 4), middle, nn.Linear(4, 1)
        nn.init.zeros_(self.last.weight)

    def forward(self, x):
        states = self.middle(self.first(x))
        return self.last((states[0] if isinstance(states, tuple) else states).mean(1))


def trimmed_and_packed(lstm=nn.LSTM(4, 4, batch_first=True)):  # noqa: B008
    def run(states):
        lengths = 1 + (states[:, :4, 0] > 0).sum(1)
        packed = pack_padded_sequence(states, lengths, batch_first=True, enforce_sorted=False)
        return lstm(packed)[1][0].transpose(0, 1)

    return run


def in_bfloat16(layer=nn.Linear(4, 4)):  # noqa: B008
    return torch.autocast("cpu", torch.bfloat16)(lambda states: layer(states).float())


LEAKING = {
    "lstm": lambda: nn.LSTM(4, 4),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0),
    "batch mean": lambda: lambda h: h - h.mean(0),
    "a faint mean": lambda: lambda h: h - 0.02 * h.mean(0),
    "batch maximum": lambda: lambda h: h / h.abs().max(),
    "softmax": lambda: nn.Softmax(0),
    "position": lambda: lambda h: h + torch.arange(len(h)).sin()[:, None, None],
    "batch size": lambda: lambda h: h / len(h),
    "no running statistics": lambda: nn.BatchNorm1d(5, track_running_stats=False),
    "noise and a mean": lambda: lambda h: h - h.mean(0) + torch.randn_like(h),
}
SOUND = {
    "lstm": lambda: nn.LSTM(4, 4, batch_first=True),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True),
    "batch normalisation": lambda: nn.BatchNorm1d(5),
    "dropout": lambda: lambda h: nn.functional.dropout(h, 0.5),
    "padding": trimmed_and_packed,
    "quantised": lambda: lambda h: (100 * h).round() / 100,
    "bfloat16": in_bfloat16,
    "chaos": lambda: lambda h: (300 * (300 * h).sin()).sin(),
    "noise": lambda: lambda h: h + torch.randn_like(h),
    "rejection sampling": lambda: lambda h: h * torch.poisson(h.detach().abs() * 9),
    "NumPy's noise": lambda: lambda h: h + torch.tensor(np.random.randn(*h.shape)).float(),
}


@pytest.mark.parametrize("name", LEAKING)
def test_rows_that_see_each_other_are_refused(name):
    with pytest.raises(ValueError, match=f"{LEAK}.* batch_first=True"):
        mcd.fit(X, Y, net=Sequences(LEAKING[name]()), **QUICK)


@pytest.mark.filterwarnings("ignore:The network's own dropout")
@pytest.mark.parametrize("name", SOUND)
def test_rows_that_do_not_are_fitted(name):
    assert len(mcd.fit(X, Y, net=Sequences(SOUND[name]()), **QUICK).history) == 1


def test_large_inputs_do_not_hide_a_leak():
    for _ in range(5):
        with pytest.raises(ValueError, match=LEAK):
            mcd.fit(1e4 + 1e3 * X, Y, net=Sequences(nn.LSTM(4, 4)), standardise=False, **QUICK)


def test_every_way_in_refuses_them():
    net = Sequences(nn.LSTM(4, 4))
    model, rows = mcd.BNN(net, data_size=len(X)), TensorDataset(X, Y)
    for way in [
        lambda: mcd.fit(DataLoader(rows, 8, shuffle=True), net=net, **QUICK),
        lambda: mcd.fit(DataLoader(rows, 1, shuffle=True), net=net, **QUICK),
        lambda: mcd.adopt(net, X, Y, curvature=True, tau=1.0),
        lambda: mcd.as_posterior(model, mcd.AutoMeanField(model), X, Y),
        lambda: mcd.compare(X, Y, ["dropout"], net=net, splits=2, steps=1),
    ]:
        with pytest.raises(ValueError, match=LEAK):
            way()


def test_a_parameter_at_zero_does_not_hide_a_models_leak():
    def model(x, y=None):
        slope, level = pyro.param("slope", torch.zeros(())), pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(level + slope * (x - x.mean()), 1.0), obs=y)

    with pytest.raises(ValueError, match=LEAK):
        mcd.fit(X[:, 0, 0], Y, model=model, guide="map", steps=1)
