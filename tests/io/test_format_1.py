"""Never rewrite the files in format_1/: they stand for what users have saved."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.inference.engine.trainer import Trainer

FOLDER = Path(__file__).with_name("format_1")
EXPECTED = {
    name: values
    for path in FOLDER.glob("expected*.json")
    for name, values in json.loads(path.read_text()).items()
}
ROWS = np.arange(60).reshape(10, 2, 3) % 7 / 4
X = np.arange(90).reshape(30, 3) ** 2 % 97 / 32
Y = X[:, 0] - X[:, 1] * X[:, 2]
INTERRUPTED = {
    "hidden": (4,),
    "drop_rate": 0.1,
    "lengthscale": 1.0,
    "likelihood": "gaussian",
    "steps": 130,
}


def network():
    torch.manual_seed(1)
    layers = nn.Conv1d(2, 4, 2, groups=2), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 1))


def half_finished():
    """The fits whose checkpoints were written after 100 of 130 steps."""
    ensemble = {"guide": "mean-field", "lengthscale": "learned", "likelihood": "heteroscedastic-t"}
    return {
        "checkpoint_tuned": (X, Y, {"hidden": (4,), "steps": 130, "ensemble": 1, "compile": False}),
        "checkpoint_ensemble": (X, Y, {"hidden": (4,), "steps": 130, "ensemble": 2, **ensemble}),
        "checkpoint_network": (
            ROWS,
            ROWS[:, 1, 0],
            {"net": network(), "drop_rate": 0.1, "lengthscale": 2.0, "steps": 130, "seed": 3},
        ),
    }


def hierarchical(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))
    bias = pyro.sample("bias", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("groups", 6):
        effects = pyro.sample("effects", dist.Normal(0.0, 1.0))
    mean = (x @ weights + bias).tanh().sum(-1) + effects[torch.arange(len(x)) % 6]
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


def guides():
    torch.manual_seed(0)
    bnn = mcd.BNN(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    return {
        "state_dropout": (bnn, lambda model: mcd.AutoDropout(model, 0.2)),
        "state_mean_field": (bnn, mcd.AutoMeanField),
        "state_concrete": (bnn, mcd.AutoConcreteDropout),
        "state_mixture": (bnn, mcd.AutoMixture),
        "state_hand_written": (hierarchical, mcd.AutoDropout),
    }


def seeded_draw(guide):
    arguments = torch.tensor(X).float(), torch.tensor(Y).float()
    guide.setup(*arguments)
    torch.manual_seed(5)
    return {site: value.flatten().tolist() for site, value in guide(*arguments).items()}


def check(posterior, x, name):
    found = posterior.predict(x, draws=50).to_frame()
    pd.testing.assert_frame_equal(found, pd.DataFrame(EXPECTED[name]), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["regression", "classes", "gp", "nuts"])
def test_a_model_of_a_table_loads(name):
    check(mcd.load(FOLDER / f"{name}.safetensors"), pd.DataFrame(EXPECTED["x"]), name)


@pytest.mark.parametrize("name", ["interrupted_early", "interrupted_late"])
def test_a_model_from_an_interrupted_search_loads(name):
    posterior = mcd.load(FOLDER / f"{name}.safetensors")
    assert posterior.interrupted
    check(posterior, X[:5], name)


def test_a_model_with_the_users_network_loads():
    check(mcd.load(FOLDER / "network.safetensors", net=network()), ROWS, "network")


@pytest.mark.parametrize("name", ["checkpoint", *half_finished()])
def test_a_checkpoint_resumes(tmp_path, monkeypatch, name):
    # The release knew a network by how it printed, which differs between torch's versions.
    printed = "4, eps=1e-05, momentum=0.1, affine=True, bias=True, track_running_stats=True"
    monkeypatch.setattr(nn.BatchNorm1d, "extra_repr", lambda _: printed)
    resumed, resume = [], Trainer.resume

    def spy(self, terms, state):
        resumed.append(len(terms))
        resume(self, terms, state)

    monkeypatch.setattr(Trainer, "resume", spy)
    x, y, options = half_finished().get(name, (ROWS[:, 0], ROWS[:, 1, 0], INTERRUPTED))
    path = shutil.copy(FOLDER / f"{name}.safetensors", tmp_path)
    posterior = mcd.fit(x, y, checkpoint=path, device="cpu", **options)
    assert resumed == [100]
    check(posterior, x[: len(EXPECTED[name]["mean"])], name)


def test_a_checkpoint_from_before_the_curvature_ends_without_it_however_often_it_resumes(tmp_path):
    path = shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path)
    for _ in range(2):
        assert mcd.fit(ROWS[:, 0], ROWS[:, 1, 0], checkpoint=path, **INTERRUPTED).curvature is None


def test_a_loaded_model_takes_curvature():
    posterior = mcd.load(FOLDER / "network.safetensors", net=network())
    with warnings.catch_warnings(action="ignore", category=mcd.Notice):
        curved = posterior.with_curvature(ROWS, ROWS[:, 1, 0])
    assert (curved.predict(ROWS).epistemic_std > posterior.predict(ROWS).epistemic_std).all()


@pytest.mark.parametrize("name", guides())
def test_a_guides_state_dict_loads(name):
    model, make = guides()[name]
    guide = make(model)
    guide.load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
    found = seeded_draw(guide)
    assert found.keys() == EXPECTED[name].keys()
    for site, values in found.items():
        np.testing.assert_allclose(values, EXPECTED[name][site], rtol=1e-5, atol=1e-7)
