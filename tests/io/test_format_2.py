"""Never rewrite the files in format_2/: they stand for what users have saved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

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
