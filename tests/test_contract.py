"""One set of checks over every kind of model, likelihood and method.

A combination passes them all, or the manual's table says that it is refused, and then it is.
"""

import copy
import itertools
import pickle
import re
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import RenyiELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets
from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd.likelihoods.base import as_likelihood
from pyro_mcd.likelihoods.named import LIKELIHOODS
from pyro_mcd.methods.sampling.potentials import ModelPotential, NetworkPotential

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(fits these targets poorly|not converged|Training ended|collapsed|too few to tune)"
)
ROWS = 24


class Pointed(mcd.Family):
    def __init__(self, site):
        super().__init__(site)
        self.loc = nn.Parameter(site.start)

    def forward(self):
        return dist.Laplace(self.loc, 0.02)


MODELS = "built-in network", "your network", "dense output", "Pyro model"
METHODS = {
    "dropout": {"guide": "dropout", "drop_rate": 0.1, "ensemble": 2},
    "mean-field": {"guide": "mean-field"},
    "map": {"guide": "map"},
    "a Pyro autoguide": {"guide": AutoNormal},
    "your own family": {"guide": Pointed},
    "your own prior": {"guide": "mean-field", "prior": dist.StudentT(4.0), "temperature": 0.5},
    "your own loss": {"guide": "mean-field", "loss": RenyiELBO(alpha=0.5)},
    "curvature": {"guide": "dropout+curvature", "drop_rate": 0.1},
    "nuts": {"guide": "nuts", "chains": 2, "samples": 6, "tree_depth": 2},
    "mclmc": {"guide": "mclmc", "chains": 2, "samples": 6, "thinning": 2},
    "gp": {"guide": "gp"},
    "high effort": {
        "effort": "high",
        "drop_rate": 0.1,
        "ensemble": 1,
        "chains": 2,
        "samples": 6,
        "thinning": 2,
    },
}


class Waiting(mcd.Likelihood):
    """It has no formula for its quantiles."""

    def forward(self, output):
        return dist.Beta(output.exp(), 2.0)


# What stands for each likelihood in a hand-written model, given f of shape (rows, 2).
BY_HAND = {
    "gaussian": lambda f, s: dist.Normal(f, s),
    "heteroscedastic": lambda f, s: dist.Normal(f, s * f.sigmoid()),
    "student-t": lambda f, s: dist.StudentT(4.0, f, s),
    "log-normal": lambda f, s: dist.LogNormal(f, s),
    "categorical": lambda f, s: dist.Categorical(logits=torch.cat([f, s * f[:, :1] ** 2], -1)),
    "bernoulli": lambda f, s: dist.Bernoulli(logits=s * f),
    "poisson": lambda f, s: dist.Poisson(s * f.exp()),
    "negative-binomial": lambda f, s: dist.NegativeBinomial(s, logits=f),
    "your own": lambda f, s: dist.Beta(f.exp(), 1 + s),
}


def refused():
    """The manual's table, as the pairs of a model and a method for which it says "no"."""
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")
    table = re.search(r"^\| Method \|.*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
    head, _, *rows = (
        [c.strip(" `") for c in r.split("|")[1:-1]] for r in table.strip().split("\n")
    )
    assert (tuple(head[1:]), {row[0] for row in rows}) == (MODELS, set(METHODS))
    return {
        (m, row[0]) for row in rows for m, cell in zip(MODELS, row[1:], strict=True) if cell == "no"
    }


def targets(likelihood, shape):
    """A fifth of the elements are missing, where a row has several."""
    rng = np.random.default_rng(0)
    kind = "real" if likelihood == "your own" else as_likelihood(likelihood).kind
    if kind == "class":
        shape = shape[:-1] if len(shape) == 2 else shape
    y = {
        "real": rng.uniform(0.1, 0.9, shape) * (1 if likelihood == "your own" else 100),
        "count": rng.poisson(3.0, shape).astype(float),
        "binary": rng.integers(2, size=shape),
        "class": np.arange(np.prod(shape)).reshape(shape) % 3,
    }[kind]
    if y.ndim > 1:
        y.flat[::5] = np.nan if y.dtype.kind == "f" else -100
    return y


def hand_written(observation):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))
        distribution = observation(x @ w, pyro.sample("s", dist.LogNormal(0.0, 0.3)))
        with pyro.plate("data", len(x)):
            pyro.sample("y", distribution.to_event(len(distribution.batch_shape) - 1), obs=y)

    return model


def problem(model, likelihood):
    """The rows, and the user's own code."""
    x = np.random.default_rng(1).normal(size=(ROWS, 3, 1, 4)).astype(np.float32)
    if model == "Pyro model":
        return (
            x[..., 0, 0],
            targets(likelihood, (ROWS, 2)),
            {"model": hand_written(BY_HAND[likelihood])},
        )
    code = {"likelihood": Waiting()} if likelihood == "your own" else {}
    width = as_likelihood(code.get("likelihood", likelihood)).width
    if model == "dense output":
        net = nn.Conv2d(3, 3 if likelihood == "categorical" else width(1), 1)
        return x, targets(likelihood, (ROWS, 1, 4)), code | {"net": net}
    if model == "your network":
        outputs = 3 if likelihood == "categorical" else width(2)
        code["net"] = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs))
    return x[..., 0, 0], targets(likelihood, (ROWS, 2)), code


def fit(model, likelihood, method, x, y, code):
    options = METHODS[method] | {"compile": False}
    if model != "Pyro model":
        options |= {"likelihood": likelihood, "lengthscale": None if "prior" in options else 1.0}
    if method not in ("gp", "nuts", "mclmc"):
        options |= {"steps": 4, "learning_rate": 0.02}
    if model == "built-in network" and method != "gp":
        options["hidden"] = (4,)
    return mcd.fit(x, y, **options | code)


def check_scores_are_trainings_terms(posterior, x, y):
    """Stock Pyro's trace of the model that was trained, at one draw's weights."""
    groups = datasets(posterior.to_arviz(x, y, draws=2, weights=True))
    scores = groups["log_likelihood"]["y"].values.reshape(2, -1).sum(1)
    observed = posterior.targets.like_targets(posterior.targets.encode(y))
    found = []
    for (model, guide), draw in itertools.product(posterior.members, range(2)):
        model = copy.deepcopy(model)
        for name, values in guide.likelihood_draws(2, spawn_seed(0, 0)).items():
            model.get_parameter(name).data = values[draw]
        each = {s: groups["posterior"][s].values for s in model.sites}
        values = {s: v.reshape(2, *v.shape[2:])[draw] for s, v in each.items()}
        values = {s: torch.tensor(v, device=model.device) for s, v in values.items()}
        model.temperature = 1.0  # Scores keep the likelihood as it is.
        with pyro.validation_enabled(False):
            run = poutine.trace(poutine.condition(model, values))
            trace = run.get_trace(posterior.encode(x), observed.to(model.device))
            found.append(trace.log_prob_sum(lambda name, _: name == "y").item())
    # An ensemble's draws are shuffled, so each is some member's.
    assert all(np.isclose(found, score, rtol=1e-4).any() for score in scores)


def check_a_row_alone_is_that_row_in_a_batch(posterior, x, y, is_sampled):
    whole, alone = posterior.predict(x[:6], 12), posterior.predict(x[4:5], 12)
    results = [lambda p, y: p.mean, lambda p, y: p.std, lambda p, y: p.log_prob(y)]
    results.append(lambda p, y: p.log_prob(y, joint=False))
    if posterior.classes is not None:
        results += [lambda p, y: p.probs, lambda p, y: p.mutual_information]
    elif not is_sampled:
        results.append(lambda p, y: p.interval()[0])
    for result in results:
        expected = result(whole, y[:6])[4:5]
        np.testing.assert_allclose(result(alone, y[4:5]), expected, 1e-3, 1e-5, strict=True)


def check_intervals_hold_the_samples(posterior, x, likelihood, draws):
    prediction = posterior.predict(x, draws)
    samples = prediction.sample()
    if posterior.classes is not None:
        probs = prediction.mean if likelihood == "bernoulli" else prediction.probs[:, 1]
        assert (samples == 1).mean() == pytest.approx(probs.mean(), abs=2 * samples.size**-0.5)
        return
    (lower, upper), chance = prediction.interval(0.8), 0.02 + 1.6 * samples.size**-0.5
    assert ((lower <= samples) & (samples <= upper)).mean() > 0.8 - chance
    assert ((lower < samples) & (samples < upper)).mean() < 0.8 + chance
    if posterior.targets.kind == "count":
        assert ((lower >= 0) & (lower % 1 == 0)).all()
    if "log-normal" in likelihood or likelihood == "your own":
        assert (lower > 0).all()


def check_saving_changes_nothing(posterior, x, y, code, method, path):
    posterior.save(path)
    own = code | ({"guide": guide} if callable(guide := METHODS[method].get("guide")) else {})
    own["device"] = "cuda" if torch.cuda.is_available() else "cpu"
    first, *copies = [each.predict(x[:3], 4) for each in (posterior, mcd.load(path, **own))]
    if not {"model", "likelihood"} & set(code):  # Pickle cannot name this file's code.
        copies.append(pickle.loads(pickle.dumps(first)))
    for other in copies:
        np.testing.assert_array_equal(other.sample(), first.sample())
        np.testing.assert_array_equal(other.log_prob(y[:3]), first.log_prob(y[:3]))


def combinations():
    """The quick tests cross the models with each of the other two, and the slow ones all three."""
    for model, likelihood, method in itertools.product(MODELS, [*LIKELIHOODS, "your own"], METHODS):
        is_quick = (method, model in MODELS[2:]) == ("dropout", True) or likelihood == "gaussian"
        is_slow = method in ("dropout", "curvature") or likelihood in ("categorical", "poisson")
        is_quick &= not method.startswith("your own") or model == "your network"
        is_slow |= likelihood == "gaussian" or (method, model) == ("high effort", MODELS[0])
        if (is_quick or is_slow) and (model != "Pyro model" or likelihood in BY_HAND):
            yield pytest.param(model, likelihood, method, marks=[pytest.mark.slow] * (not is_quick))


@pytest.mark.parametrize(("model", "likelihood", "method"), list(combinations()))
def test_a_combination_passes_or_is_refused_by_name(
    model, likelihood, method, tmp_path, monkeypatch
):
    for potential in (NetworkPotential, ModelPotential):
        monkeypatch.setitem(potential.START, "steps", 3)
    x, y, code = problem(model, likelihood)
    has_no_location = (model, likelihood, method) == ("Pyro model", "your own", "curvature")
    if (
        (model, method) in refused()
        or has_no_location
        or (method == "gp" and likelihood != "gaussian")
    ):
        with pytest.raises(ValueError, match=f"(?i){method.split()[-1]}"):
            fit(model, likelihood, method, x, y, code)
        return
    posterior = fit(model, likelihood, method, x, y, code)
    if posterior.members and posterior.curvature is None:
        check_scores_are_trainings_terms(posterior, x, y)
    has_formula = ("gaussian", "heteroscedastic", "student-t", "poisson")
    is_sampled = likelihood == "your own" or (
        model == "Pyro model" and likelihood not in has_formula
    )
    check_a_row_alone_is_that_row_in_a_batch(posterior, x, y, is_sampled)
    check_intervals_hold_the_samples(posterior, x, likelihood, 100 if model == MODELS[0] else 40)
    check_saving_changes_nothing(posterior, x, y, code, method, tmp_path / "model")
