"""`to_pyro` under stock Pyro, against `predict`."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from scipy import stats
from torch import nn

import pyro_mcd as mcd

FAR = np.array([[0.0, 0.0, 0.0], [6.0, -6.0, 6.0]])


def regression(x, y=None):
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    with pyro.plate("columns", 3):
        beta = pyro.sample("beta", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ beta, scale), obs=y)


@pytest.fixture(scope="module")
def ensemble(line, quick_fit):
    return quick_fit(*line(), ensemble=3, steps=100)


@pytest.fixture(
    scope="module", params=["ensemble", "own model", pytest.param("nuts", marks=pytest.mark.slow)]
)
def posterior(request, line):
    if request.param == "ensemble":
        return request.getfixturevalue("ensemble")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mcd.Notice)
        if request.param == "own model":
            return mcd.fit(*line(), model=regression, guide="laplace", steps=200, compile=False)
        options = {"hidden": (), "samples": 30, "chains": 2, "tree_depth": 3, "lengthscale": 1.0}
        return mcd.fit(*line(10), guide="nuts", likelihood="gaussian", **options)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_agrees_with_predict(posterior, parallel):
    model, guide = posterior.to_pyro()
    count = 400 if parallel else 100
    predictive = Predictive(model, guide=guide, num_samples=count, parallel=parallel)
    drawn = predictive(posterior.encode(FAR), torch.zeros(2))
    expected = posterior.predict(FAR, draws=400)
    assert drawn["y"].shape == drawn["mean"].shape == (count, 2)
    for row in range(2):
        assert stats.ks_2samp(drawn["y"][:, row], expected.sample()[:, row]).pvalue > 0.002
    np.testing.assert_allclose(drawn["mean"].std(0), expected.epistemic_std, rtol=5 / count**0.5)


def test_the_site_y_has_the_density_of_predict(posterior):
    model, guide = posterior.to_pyro()
    x, y = posterior.encode(FAR[:1]), torch.tensor(posterior.predict(FAR[:1], 200).mean).float()
    with pyro.plate("draws", 200, dim=-2):
        trace = poutine.trace(poutine.replay(model, poutine.trace(guide).get_trace(x)))
        site = trace.get_trace(x, y).nodes["y"]
    found = site["fn"].log_prob(y).logsumexp(0) - np.log(200)
    np.testing.assert_allclose(found, posterior.predict(FAR[:1], 200).log_prob(y), atol=0.15)


def test_it_serves_inside_a_larger_model_whose_inputs_are_learned(ensemble):
    model, guide = ensemble.to_pyro()
    wanted = torch.tensor(ensemble.predict([[1.0, 0.0, 0.0]]).mean).float()

    def larger():
        first = pyro.sample("first", dist.Normal(0.0, 3.0))
        mean = model(torch.stack([first, torch.zeros(()), torch.zeros(())])[None])
        pyro.sample("reading", dist.Normal(mean, 0.1).to_event(1), obs=wanted)

    def larger_guide():
        guide()
        pyro.sample("first", dist.Delta(pyro.param("place", torch.tensor(0.0))))

    svi = SVI(
        poutine.block(larger, hide=["y"]), larger_guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO()
    )
    losses = [svi.step() for _ in range(80)]
    assert np.isfinite(losses).all()
    assert pyro.param("place").item() == pytest.approx(1.0, abs=0.3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Training ended")
def test_a_models_functions_export_with_their_curvature(line):
    x, y = line()
    posterior = mcd.fit(x, y, model=regression, guide="laplace", steps=200, compile=False)
    functions, rows = posterior.sample_functions(2), posterior.encode(FAR)
    torch.testing.assert_close(
        torch.export.export(functions, (rows,)).module()(rows), functions(rows)
    )


def test_dense_classes_have_the_targets_shape():
    x, y = torch.randn(6, 2, 3, 4), torch.randint(5, (6, 3, 4))
    posterior = mcd.adopt(nn.Conv2d(2, 5, 1), x, y, loss="cross-entropy", curvature=True)
    model, guide = posterior.to_pyro()
    drawn = Predictive(model, guide=guide, num_samples=400, parallel=True)(x[:2])
    assert (drawn["y"].shape, drawn["mean"].shape) == ((400, 2, 3, 4), (400, 2, 5, 3, 4))
    expected = posterior.predict(x[:2], draws=200).probs
    np.testing.assert_allclose(drawn["mean"].softmax(2).mean(0), expected, atol=0.04)


def test_a_part_of_the_posterior_says_that_it_is_one(ensemble, line, quick_fit):
    x = ensemble.encode(FAR)
    with pytest.warns(mcd.Notice, match="lack the curvature and the other members.*to_pyro"):
        Predictive(ensemble.model, guide=ensemble.guide, num_samples=2)(x)
    whole = quick_fit(*line(), guide="dropout")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Predictive(whole.model, guide=whole.guide, num_samples=2)(x)


def test_the_gaussian_process_has_no_weights(line):
    with pytest.raises(AttributeError, match="the GP has no network"):
        mcd.fit(*line(20), guide="gp").to_pyro()
