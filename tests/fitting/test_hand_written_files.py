"""A Pyro model's own parameters and guides, through training and a file."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal
from pyro.nn import PyroModule, PyroParam, PyroSample
from pyro_models import FIXED, X, Y, hierarchical, normal
from torch import nn

import pyro_mcd as mcd


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(3, 4)
        self.last = PyroModule[nn.Linear](4, 1)
        self.last.weight = PyroSample(normal(1, 4))
        self.noise = PyroParam(torch.tensor(3.0), dist.constraints.positive)

    def forward(self, x, y=None):
        mean = self.last(self.features(x)).squeeze(-1)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


def closure():
    features = nn.Linear(3, 4)

    def model(x, y=None):
        mean = pyro.module("features", features)(x) @ pyro.sample("w", normal(4, 1))
        noise = pyro.param("noise", torch.tensor(3.0), constraint=dist.constraints.positive)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean[:, 0], noise), obs=y)

    return model, features


@pytest.mark.parametrize("make", [lambda: (Module(),) * 2, closure])
def test_a_models_parameters_are_trained_and_saved_and_the_users_are_untouched(make, tmp_path):
    (model, module), y = make(), X @ [0.5, -1.0, 2.0] + 3 + 0.2 * np.sin(np.arange(240) ** 2)
    before = copy.deepcopy(module.state_dict())
    posterior = mcd.fit(X, y, model=model, **FIXED)
    prediction = posterior.predict(X, 20)
    assert prediction.aleatoric_std == pytest.approx(0.15, abs=0.07)
    assert np.std(prediction.mean - y) < 0.2
    torch.testing.assert_close(pickle.loads(pickle.dumps(module)).state_dict(), before)
    assert not pyro.get_param_store().keys()
    posterior.save(tmp_path / "model")
    loaded = mcd.load(tmp_path / "model", model=make()[0])
    assert loaded.predict(X, 20).mean == pytest.approx(prediction.mean)
    with pytest.raises(ValueError, match="NUTS needs a prior on every parameter"):
        mcd.fit(X, y, model=model, guide="nuts")


def mixed_guide(model):
    guide = AutoGuideList(model)
    guide.append(mcd.AutoDropout(poutine.block(model, expose=["w1", "b1", "w2"])))
    guide.append(AutoNormal(poutine.block(model, hide=["w1", "b1", "w2"])))
    return guide


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Training ended before")
@pytest.mark.filterwarnings("ignore:NUTS has not")
@pytest.mark.parametrize("guide", ["map", "mixture", "nuts", AutoNormal, mixed_guide])
def test_every_kind_of_guide_saves(guide, tmp_path):
    options = {"learning_rate": 0.05, "steps": 5, "ensemble": 2}
    options = {"chains": 2, "samples": 4, "tree_depth": 2} if guide == "nuts" else options
    posterior = mcd.fit(X, Y, model=hierarchical, guide=guide, **options)
    posterior.save(tmp_path / "model")
    loaded = mcd.load(
        tmp_path / "model", model=hierarchical, guide=guide if callable(guide) else None
    )
    pd.testing.assert_frame_equal(*(p.predict(X, 8).to_frame() for p in (loaded, posterior)))
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())


def with_svi(model, guide, *args):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(40):
        svi.step(*args)


def with_torch(model, guide, *args):
    loss = Trace_ELBO()(model, guide)
    loss(*args)
    optimiser = torch.optim.Adam(loss.parameters(), 0.05)
    for _ in range(40):
        optimiser.zero_grad()
        loss(*args).backward()
        optimiser.step()


@pytest.mark.slow
@pytest.mark.parametrize("train", [with_svi, with_torch])
@pytest.mark.parametrize("make_guide", [mcd.AutoDropout, AutoNormal])
@pytest.mark.parametrize("make", [lambda: hierarchical, Module, lambda: mcd.BNN(nn.Linear(3, 1))])
def test_the_users_own_loop_becomes_a_posterior(make, make_guide, train, tmp_path):
    model, x, y = make(), torch.tensor(X).float(), torch.tensor(Y).float()
    guide = make_guide(model)
    train(model, guide, x, y)
    posterior = mcd.as_posterior(model, guide, x, y, draws=100)
    prediction = posterior.predict(x[:50], 100)
    site = "obs" if model is hierarchical else "y"
    draws = Predictive(model, guide=guide, num_samples=100)(x[:50])[site].reshape(100, -1).numpy()
    assert np.mean((draws - prediction.mean) ** 2 / prediction.std**2) == pytest.approx(1, abs=0.25)
    train(model, guide, x, y + 3)
    posterior.save(tmp_path / "model")
    code = {"net": nn.Linear(3, 1)} if isinstance(model, mcd.BNN) else {"model": make()}
    for each in (posterior, mcd.load(tmp_path / "model", **code)):
        assert each.predict(x[:50], 100).mean == pytest.approx(prediction.mean)
