"""Files that f5547bb wrote, and all that it predicted from them. Never rewrite them."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import pyro_mcd as mcd

FOLDER = Path(__file__).with_name("format_2") / "released"
X = np.arange(120).reshape(40, 3) ** 2 % 97 / 32 - 1.5
Y = X[:, 0] - X[:, 1] * X[:, 2]
LABELS, COUNTS = np.digitize(Y, [-0.5, 0.5]), np.round(np.exp(Y))
STEPS = X.reshape(8, 3, 5)


def perceptron(outputs):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs))


def convolutions(outputs, dropout=0.0):
    return nn.Sequential(nn.Conv1d(3, 4, 1), nn.Dropout(dropout), nn.Conv1d(4, outputs, 1))


def linear(observation):
    def model(x, y=None):
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        spread = pyro.sample("spread", dist.LogNormal(0.0, 0.5))
        with pyro.plate("data", len(x)):
            pyro.sample("y", observation(x @ beta, spread), obs=y)

    return {"model": model}


# The rows, and the user's own code, of each file.
CASES = {
    "ensemble": (X, Y, {}),
    "two_columns": (X, np.c_[Y, X[:, 0]], {}),
    "student_t": (X, Y, {}),
    "log_normal": (X, np.exp(Y), {}),
    "mixture_density": (X, Y, {}),
    "counts": (X, COUNTS, {}),
    "binary": (X, Y > 0, {}),
    "network": (X, LABELS, {"net": perceptron(3)}),
    "gp": (X, Y, {}),
    "nuts": (X, Y, {}),
    "dense_classes": (STEPS, LABELS.reshape(8, 5), {"net": convolutions(3)}),
    "dense_binary": (STEPS, (Y > 0).reshape(8, 5).astype(int), {"net": convolutions(1)}),
    "dense_numbers": (STEPS, Y.reshape(8, 5), {"net": convolutions(2)}),
    "dense_adopted": (STEPS, LABELS.reshape(8, 5), {"net": convolutions(3, 0.3)}),
    "model_normal": (X, Y, linear(dist.Normal)),
    "model_gamma": (X, np.exp(Y), linear(lambda f, s: dist.Gamma(s, (-f).exp()))),
    "model_classes": (
        X,
        LABELS,
        linear(lambda f, s: dist.Categorical(logits=torch.stack([-f, s + 0 * f, f], -1))),
    ),
}
# Each was stopped after 100 steps.
HALF_FINISHED = {
    "network": {"guide": "dropout+curvature", "drop_rate": 0.1, "lengthscale": 1.0},
    "dense_numbers": {"likelihood": "heteroscedastic", "drop_rate": 0.1, "lengthscale": 1.0},
    "model_normal": {"guide": "mean-field"},
}


def results(posterior, x, y):
    x, y = 1.5 * x[:5], y[:5]
    prediction = posterior.predict(x, draws=12, seed=3)
    found = {name: getattr(prediction, name)(y) for name in ("log_prob", "log_likelihoods")}
    found |= {name: getattr(prediction, name)() for name in ("mean_draws", "sample")}
    found["prior"] = posterior.predict_prior(x, draws=12).mean
    if posterior.classes is None:
        names = "mean", "epistemic_std", "aleatoric_std"
        found |= {"pit": prediction.pit(y), "crps": prediction.crps(y)}
        found |= {f"interval_{n}": prediction.interval(0.8, noise=n) for n in (True, False)}
    else:
        names = "probs", "entropy", "mutual_information"
    found |= {name: getattr(prediction, name) for name in names}
    if getattr(posterior.members and posterior.model, "replaced_dropout", None) is None:
        found["functions"] = posterior.sample_functions(4)(posterior.encode(x)).numpy()
    return {name: np.array(values, dtype=float, order="C") for name, values in found.items()}


def check(posterior, case, name, tolerance):
    expected = load_file(FOLDER / "predictions.safetensors")
    for result, values in results(posterior, *CASES[case][:2]).items():
        np.testing.assert_allclose(
            values, expected[f"{name}/{result}"], tolerance, tolerance, err_msg=result, strict=True
        )


def without_link(posterior):
    """As the release left a classifier's curvature, which bent its probabilities."""
    (member,), scale = posterior._fit.members, posterior.settings.curvature_scale
    curvature = replace(member.curvature, links={}).scaled(1 / scale)
    return mcd.Posterior(replace(posterior._fit, members=[replace(member, curvature=curvature)]))


@pytest.mark.parametrize("case", CASES)
def test_a_file_predicts_what_it_did(case):
    check(mcd.load(FOLDER / f"{case}.safetensors", **CASES[case][2]), case, case, 1e-4)


@pytest.mark.filterwarnings("ignore:(Training ended before|y holds 3 distinct)")
@pytest.mark.parametrize("case", HALF_FINISHED)
def test_a_half_finished_checkpoint_ends_as_it_did(case, tmp_path):
    (x, y, code), steps = CASES[case], []
    path = shutil.copy(FOLDER / f"{case}.checkpoint", tmp_path)
    options = code | HALF_FINISHED[case] | {"steps": 130, "compile": False, "checkpoint": path}
    if "net" in code:  # It starts from the weights that it had then.
        start = load_file(FOLDER / f"{case}.start")
        code["net"].load_state_dict({name: torch.tensor(v) for name, v in start.items()})
    posterior = mcd.fit(x, y, callback=lambda step, _: steps.append(step), **options)
    assert steps == [130]
    if "curvature" in options.get("guide", ""):
        posterior = without_link(posterior)
    check(posterior, case, f"resumed_{case}", 2e-3)
