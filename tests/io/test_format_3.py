"""Never rewrite the files in format_3/: they stand for what users have saved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch import nn

import pyro_mcd as mcd

FOLDER = Path(__file__).with_name("format_3")
X = np.arange(90).reshape(30, 3) ** 2 % 97 / 32
CODED = pd.DataFrame(np.where(X < 0.5, -200, X), columns=["a", "b", "c"])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, x):
        return x[:, :1] + self.linear(x)


def stopped_fit(checkpoint, callback):
    """The checkpoint's callback stopped it after 100 steps."""
    rows = X, X[:, 0] + X[:, 1] / 4
    options = {"drop_rate": 0.1, "lengthscale": 1.0, "steps": 130, "validation": rows}
    with pytest.warns(mcd.Notice, match="already in the units of y"):
        return mcd.fit(*rows, net=Residual(), checkpoint=checkpoint, callback=callback, **options)


def check(posterior, x, name):
    expected = pd.DataFrame(json.loads((FOLDER / "expected.json").read_text())[name])
    pd.testing.assert_frame_equal(posterior.predict(x[:4], 50).to_frame(), expected, rtol=1e-4)


def test_a_model_remembers_its_codes_for_missing_values():
    check(mcd.load(FOLDER / "missing.safetensors"), CODED, "missing")


def test_a_classifier_remembers_the_offsets_of_its_curvature():
    posterior = mcd.load(FOLDER / "link.safetensors")
    expected = json.loads((FOLDER / "later.json").read_text())["link"]
    np.testing.assert_allclose(posterior.predict(X[:4], 50).probs, expected, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:MCLMC has not converged")
def test_chains_remember_their_draws_and_where_they_stand():
    posterior = mcd.load(FOLDER / "chains.safetensors")
    expected = json.loads((FOLDER / "later.json").read_text())["chains"]
    np.testing.assert_allclose(posterior.predict(X[:4], 50).std, expected, rtol=1e-4)
    assert posterior.train_further(X, X[:, 0] + np.cos(X[:, 1]), steps=8).settings.samples == 14


def test_a_checkpoint_remembers_its_units_its_scores_and_its_stop(tmp_path):
    path = shutil.copy(FOLDER / "stopped.safetensors", tmp_path)
    posterior = stopped_fit(path, lambda step, scores: False)
    assert posterior.history.dropna().step.tolist() == [100] == [len(posterior.history)]
    check(posterior, X, "stopped")
