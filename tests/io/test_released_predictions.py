"""Files that f5547bb and c340e9d wrote, and all that they predicted. Never rewrite them."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from safetensors.numpy import load_file
from torch import nn

import pyro_mcd as mcd

FOLDER, THIRD = (Path(__file__).with_name(f"format_{n}") / "released" for n in (2, 3))
X = np.arange(120).reshape(40, 3) ** 2 % 97 / 32 - 1.5
Y = X[:, 0] - X[:, 1] * X[:, 2]
LABELS, COUNTS = np.digitize(Y, [-0.5, 0.5]), np.round(np.exp(Y))
STEPS, ROW = X.reshape(8, 3, 5), np.arange(40)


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


def hidden_layer(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 0.5))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal((x @ weights).tanh().sum(-1), spread), obs=y)


class Laplace(mcd.Likelihood):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, output):
        return dist.Laplace(output, self.log_scale.exp())


class Wide(mcd.AutoMeanField):
    def __init__(self, model):
        super().__init__(model, init_scale=0.1)


def table(**columns):
    return pd.DataFrame({"size": np.where(ROW % 6 == 1, np.nan, X[:, 0]), **columns})


TIMES = pd.Timestamp("2024-03-20") + pd.to_timedelta(11 * ROW, "h")
TABLES = {
    "labels": table(
        answer=np.array(["Yes", "no", "yes", "NO", None])[ROW % 5],
        town=np.array(["Leeds", "leeds ", "York", "YORK", None, "Hull.", "hull"])[ROW % 7],
        maker=np.where(ROW % 3, [f"maker {chr(65 + n % 4)}" for n in ROW], [f"x{n}y" for n in ROW]),
        grade=pd.Categorical(np.array(["a", "A", "b"])[ROW % 3]),
        sold=ROW % 4 == 0,
    ),
    "names": table(name=[f"{chr(97 + n % 26)}{chr(97 + n // 26)}q" for n in ROW]),
    "dates": table(
        plain=TIMES.where(ROW % 8 != 2),
        zoned=TIMES.tz_localize("UTC").tz_convert("Europe/Berlin"),
        spelled=(TIMES + pd.to_timedelta(23 * ROW, "D")).strftime("%d %B %Y"),
        offset=TIMES.strftime("%Y-%m-%dT%H:%M:%S+02:00"),
    ),
    "clocks": table(
        opens=[None if n % 9 == 3 else f"{n % 24:02}:{7 * n % 60:02}" for n in ROW],
        lasts=[f"{n}:{11 * n % 60:02}:{13 * n % 60:02}" for n in ROW],
        waits=pd.to_timedelta(ROW**2, "s"),
        price=[f"USD {n * n % 17}.50" for n in ROW],
    ),
}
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
OF_GUIDES = "dropout", "mean-field", "concrete-dropout", "mixture", "map", "laplace", "mclmc"
THIRD_CASES = CASES | {
    **dict.fromkeys([*OF_GUIDES, "low_rank", "diagonal", "tuned", "learned_prior"], (X, Y, {})),
    **{f"table_{name}": (rows, Y, {}) for name, rows in TABLES.items()},
    "table_classes": (TABLES["labels"], np.array(["low", "Mid", "HIGH"])[LABELS], {}),
    "adopted": (X, Y, {"net": nn.Sequential(perceptron(4), nn.Dropout(0.2), nn.Linear(4, 1))}),
    "model_nuts": (X, Y, linear(dist.Normal)),
    "model_auto_normal": (X, Y, linear(dist.Normal) | {"guide": AutoNormal}),
    "auto_normal": (X, Y, {"guide": AutoNormal}),
    "own_likelihood": (X, Y, {"likelihood": Laplace()}),
    "own_guide": (X, Y, {}),
    "own_guide_passed": (X, Y, {"guide": Wide}),
}
GUIDES = {
    "dropout": lambda model: mcd.AutoDropout(model, 0.2),
    "mean_field": mcd.AutoMeanField,
    "concrete": mcd.AutoConcreteDropout,
    "mixture": mcd.AutoMixture,
    "subclass": Wide,
}
MODELS = {
    "network": lambda: mcd.BNN(perceptron(1), "learned", "student-t"),
    "model": lambda: hidden_layer,
}
# Each was stopped after 100 steps.
HALF_FINISHED = {
    "network": {"guide": "dropout+curvature", "drop_rate": 0.1, "lengthscale": 1.0},
    "dense_numbers": {"likelihood": "heteroscedastic", "drop_rate": 0.1, "lengthscale": 1.0},
    "model_normal": {"guide": "mean-field"},
}


def results(posterior, x, y):
    if not isinstance(x, pd.DataFrame):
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


def seeded_run(model, guide):
    """A draw of the guide, and the log joint there."""
    rows = torch.tensor(X).float(), torch.tensor(Y).float()
    guide.setup(*rows)
    torch.manual_seed(5)
    trace = pyro.poutine.trace(guide).get_trace(*rows)
    found = {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}
    replayed = pyro.poutine.trace(pyro.poutine.replay(model, trace)).get_trace(*rows)
    found["log_joint"] = replayed.log_prob_sum()[None]
    return {name: value.detach().numpy() for name, value in found.items() if name != "data"}


def check(posterior, case, name, tolerance, folder=FOLDER):
    compare(results(posterior, *THIRD_CASES[case][:2]), folder, name, tolerance)


def compare(found, folder, name, tolerance):
    expected = load_file(folder / "predictions.safetensors")
    assert set(found) == {key.split("/")[1] for key in expected if key.startswith(f"{name}/")}
    for result, values in found.items():
        np.testing.assert_allclose(
            values, expected[f"{name}/{result}"], tolerance, tolerance, err_msg=result, strict=True
        )


def without_link(posterior):
    """As the release left a classifier's curvature, which bent its probabilities."""
    (member,), scale = posterior._fit.members, posterior.settings.curvature_scale
    curvature = replace(member.curvature, links={}).scaled(1 / scale)
    return mcd.Posterior(replace(posterior._fit, members=[replace(member, curvature=curvature)]))


@pytest.mark.parametrize(
    ("version", "case"), [*((2, case) for case in CASES), *((3, case) for case in THIRD_CASES)]
)
def test_a_file_predicts_what_it_did_and_again_once_saved_anew(version, case, tmp_path):
    folder, code = {2: FOLDER, 3: THIRD}[version], THIRD_CASES[case][2]
    posterior = mcd.load(folder / f"{case}.safetensors", **code)
    posterior.save(tmp_path / "anew")
    with warnings.catch_warnings(action="ignore" if case.startswith("table") else None):
        check(posterior, case, case, 1e-4, folder)
        check(mcd.load(tmp_path / "anew", **code), case, case, 1e-4, folder)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", GUIDES)
def test_a_state_dict_gives_the_draws_and_the_density_that_it_did(name, kind):
    def state(file):
        return {key: torch.tensor(v) for key, v in load_file(THIRD / f"{file}.state").items()}

    model = MODELS[kind]()
    if kind == "network":
        model.load_state_dict(state("bnn"))
    guide = GUIDES[name](model)
    guide.load_state_dict(state(f"{kind}_{name}"))
    compare(seeded_run(model, guide), THIRD, f"state_{kind}_{name}", 1e-4)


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


@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
def test_an_old_file_integrates_over_a_gap_in_a_column_that_had_none():
    """It has no quantiles, so a Gaussian within the column's range stands for them."""
    posterior, rows = mcd.load(THIRD / "table_clocks.safetensors"), TABLES["clocks"]
    unknown = posterior.predict(rows[:1].assign(lasts=None))
    each = posterior.predict(rows.iloc[[0] * len(rows)].assign(lasts=rows.lasts.to_numpy()))
    spread = each.mean_draws().std()
    assert spread > 1.15 * each.epistemic_std.mean()
    assert unknown.epistemic_std[0] == pytest.approx(spread, rel=0.1)
