"""Never rewrite the files in format_2/: they stand for what users have saved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.inference.engine.trainer import Trainer

FOLDER = Path(__file__).with_name("format_2")
X = np.arange(90).reshape(30, 3) ** 2 % 97 / 32
Y = X[:, 0] - X[:, 1] * X[:, 2]
# The checkpoint was written after 100 of these steps.
HALF_FINISHED = {"hidden": (4,), "steps": 130, "ensemble": 2, "compile": False}
HALF_FINISHED |= {"groups": np.arange(30) // 3}


def check(posterior, name, rtol=1e-4):
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    found = posterior.predict(2 * X[:4], draws=50).to_frame()
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected), rtol=rtol, atol=1e-6)


@pytest.mark.parametrize("structure", ["full", "low-rank", "diagonal"])
def test_a_model_with_curvature_loads(structure):
    posterior = mcd.load(FOLDER / f"{structure}.safetensors")
    assert posterior.curvature.structure == structure
    check(posterior, structure)


def test_a_checkpoint_resumes_and_gets_its_curvature(tmp_path, monkeypatch):
    resumed, resume = [], Trainer.resume
    monkeypatch.setattr(Trainer, "resume", lambda *a: resumed.append(len(a[1])) or resume(*a))
    path = shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path)
    check(mcd.fit(X, Y, checkpoint=path, **HALF_FINISHED), "checkpoint", rtol=1e-3)
    assert resumed == [100]


def hand_written(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))
    with pyro.plate("group", 4):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    noise = pyro.param("noise", torch.ones(()), constraint=dist.constraints.positive)
    mean = (x @ w).tanh().sum(-1) + effect[x[:, 0].long() % 4]
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


def test_a_hand_written_model_loads():
    check(mcd.load(FOLDER / "hand_written.safetensors", model=hand_written), "hand_written")


def test_a_dense_model_loads_with_its_validation_scores():
    posterior = mcd.load(FOLDER / "dense.safetensors", net=torch.nn.Conv1d(3, 4, 1))
    expected = json.loads((FOLDER / "expected.json").read_text())["dense"]
    np.testing.assert_allclose(posterior.predict(X.reshape(6, 3, 5), 20).entropy, expected, 1e-4)
    assert posterior.history.validation_log_density.count() == 1


@pytest.mark.parametrize("name", ["mixture-density", "log-normal", "negative-binomial"])
def test_a_model_with_bins_and_an_outlying_input_loads(name):
    posterior = mcd.load(FOLDER / f"{name}.safetensors")
    expected = json.loads((FOLDER / "expected_shapes.json").read_text())[name]
    found = posterior.predict([*X[:2], [9999, 1, 1]], draws=50).to_frame()
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected), rtol=1e-4)


def test_a_dense_mixture_density_says_that_it_was_trained_wrongly():
    path = FOLDER / "released" / "dense_mixture.safetensors"
    with pytest.warns(mcd.Notice, match="mixed up"):
        posterior = mcd.load(path, net=torch.nn.Conv1d(3, 13, 1))
    # As c340e9d reads it, with each element's components in their right places.
    expected = [1.740892, 1.541896, 1.310376, 1.037399, 2.050446]
    np.testing.assert_allclose(posterior.predict(X.reshape(6, 3, 5), 20).mean[0], expected, 1e-4)
