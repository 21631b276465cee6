"""Never rewrite the files in format_1/: they stand for what users have saved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.inference.trainer import Trainer

FOLDER = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
ROWS = np.arange(60).reshape(10, 2, 3) % 7 / 4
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


def check(posterior, x, name):
    found = posterior.predict(x, draws=50).to_frame()
    pd.testing.assert_frame_equal(found, pd.DataFrame(EXPECTED[name]), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["regression", "classes", "gp", "nuts"])
def test_a_model_of_a_table_loads(name):
    check(mcd.load(FOLDER / f"{name}.safetensors"), pd.DataFrame(EXPECTED["x"]), name)


def test_a_model_with_the_users_network_loads():
    check(mcd.load(FOLDER / "network.safetensors", net=network()), ROWS, "network")


def test_a_checkpoint_resumes(tmp_path, monkeypatch):
    resumed, resume = [], Trainer.resume

    def spy(self, terms, state):
        resumed.append(len(terms))
        resume(self, terms, state)

    monkeypatch.setattr(Trainer, "resume", spy)
    path = shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path)
    posterior = mcd.fit(ROWS[:, 0], ROWS[:, 1, 0], checkpoint=path, device="cpu", **INTERRUPTED)
    assert resumed == [100]
    check(posterior, ROWS[:, 0], "checkpoint")
