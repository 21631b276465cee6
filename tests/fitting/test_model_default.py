"""What a model gets when no guide is named."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4000, 3)) @ [[1, 0.9, 0], [0, 0.4, 0], [0, 0, 2]] + 1
Y = X @ [1.0, -2.0, 0.5] + 0.5 * RNG.normal(size=4000)
unsettled = pytest.mark.filterwarnings("ignore:Training ended before")


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[nn.Linear](3, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 3.0).expand([1, 3]).to_event(2))
        self.linear.bias = PyroSample(dist.Normal(0.0, 3.0).expand([1]).to_event(1))

    def forward(self, x, y=None):
        mean = self.linear(x)[:, 0]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def check_spread(posterior, rows):
    design = np.c_[X[:rows], np.ones(rows)]
    exact = np.diag(np.linalg.inv(design.T @ design / 0.25 + np.eye(4) / 9)) ** 0.5
    found = datasets(posterior.to_arviz(X[:2], draws=400))["posterior"]
    draws = [found[f"linear.{name}"].values.reshape(400, -1) for name in ("weight", "bias")]
    np.testing.assert_allclose(np.hstack(draws).std(0), exact, rtol=0.15)


def used(posterior):
    return posterior.settings.guide, posterior.settings.curvature


@pytest.mark.slow
def test_a_small_model_is_sampled():
    posterior = mcd.fit(X[:30], Y[:30], model=Regression())
    assert used(posterior) == ("mclmc", None)
    check_spread(posterior, 30)


@unsettled
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (30, {"steps": 20}),
        pytest.param(4000, {}, marks=pytest.mark.slow),
        pytest.param(30, {"callback": lambda *_: False}, marks=pytest.mark.slow),
    ],
)
def test_any_other_gets_a_full_covariance(rows, options):
    posterior = mcd.fit(X[:rows], Y[:rows], model=Regression(), **options)
    assert used(posterior) == ("mean-field", "full")
    check_spread(posterior, rows)


@unsettled
def test_a_linear_layer_is_dropped_only_at_a_rate_that_is_given():
    options = {"model": Regression(), "steps": 2, "learning_rate": 0.01}
    named = mcd.fit(X[:30], Y[:30], guide="dropout", **options)
    assert used(named) == ("dropout", None)
    assert set(named.summary().scale) == {"learned"}
    assert used(mcd.fit(X[:30], Y[:30], curvature=False, **options)) == ("dropout", None)
    dropped = mcd.fit(X[:30], Y[:30], drop_rate=0.25, **options)
    assert dropped.guide.drop_rates() == {"linear.weight": 0.25}


@pytest.mark.slow
def test_a_sampled_default_resumes_and_does_all_that_a_trained_one_does(tmp_path, monkeypatch):
    x, y, options = X[:30], Y[:30], {"model": Regression(), "checkpoint": tmp_path / "progress"}
    first = mcd.fit(x, y, **options)
    with monkeypatch.context() as patch:
        patch.delattr("pyro_mcd.methods.sampling.mclmc.short_fits")  # It cannot start anew.
        np.testing.assert_allclose(mcd.fit(x, y, **options).predict(x).mean, first.predict(x).mean)
    with pytest.raises(ValueError, match="its guide was None"):
        mcd.fit(x, y, guide="dropout", **options)
    first.save(tmp_path / "file")
    longer = mcd.load(tmp_path / "file", model=Regression()).train_further(x, y)
    assert longer.settings.samples == 2 * first.settings.samples
    further = longer.train_further(X[:60], Y[:60], steps=300, learning_rate=0.002)
    for posterior, rows in (further, 60), (first.with_curvature(x, y), 30):
        assert used(posterior) == ("mean-field", "full")
        check_spread(posterior, rows)
