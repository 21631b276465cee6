import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from scipy import stats
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets

X = torch.linspace(-1, 1, 30)
Y, COUNTS = 2 * X + 0.3 * (40 * X).sin(), torch.tensor([[1.0, 0.0, 4.0], [2.0, 2.0, 0.0]])


def model(x, y=None, *, counts=None, batch=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
    with pyro.plate("site", 2, dim=-2):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        with pyro.plate("day", 3, dim=-1):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)
    pyro.factor("penalty", -slope.abs() / 100)
    with pyro.plate("patient", len(x), subsample_size=batch) as rows:
        mean = pyro.deterministic("mean", slope * x[rows])
        pyro.sample("y", dist.Normal(mean, 0.3), obs=None if y is None else y[rows])


def by_hand(*args, **kwargs):
    pyro.sample("slope", dist.Normal(pyro.param("centre", torch.ones(())), 0.1))
    with pyro.plate("site", 2, dim=-2):
        pyro.sample("rate", dist.LogNormal(0.0, 0.1))


def trained(model, guide, *args, elbo=Trace_ELBO, **kwargs):
    svi = SVI(model, guide, Adam({"lr": 0.1}), elbo())
    for _ in range(30):
        svi.step(*args, **kwargs)
    return guide


@pytest.mark.parametrize("make_guide", [mcd.AutoMeanField, AutoNormal, lambda _: by_hand])
@pytest.mark.parametrize("batch", [None, 8])
def test_every_group_is_there_with_the_plates_as_dimensions(make_guide, batch):
    guide = trained(model, make_guide(model), X, Y, counts=COUNTS, batch=batch)
    state, names = torch.get_rng_state(), set(pyro.get_param_store().keys())
    data = mcd.from_svi(model, guide, X, Y, counts=COUNTS, batch=batch, draws=60)
    assert torch.equal(state, torch.get_rng_state())
    assert names == set(pyro.get_param_store().keys())
    groups = datasets(data)
    for name in ("posterior", "prior"):
        assert set(groups[name]) == {"slope", "rate", "mean"}
        assert groups[name]["mean"].dims == ("chain", "draw", "patient")
        assert groups[name]["rate"].dims[2] == "site"
    for name in ("posterior_predictive", "prior_predictive", "log_likelihood", "observed_data"):
        assert set(groups[name]) == {"y", "counts"}
        assert groups[name]["counts"].dims[-2:] == ("site", "day")
    mean, rate = (groups["posterior"][name].values for name in ("mean", "rate"))
    terms = groups["log_likelihood"]
    np.testing.assert_allclose(terms["y"], stats.norm.logpdf(Y, mean, 0.3), atol=1e-4)
    np.testing.assert_allclose(terms["counts"], stats.poisson.logpmf(COUNTS, rate), atol=1e-4)
    for name, centre in [("posterior", mean), ("prior", groups["prior"]["mean"].values)]:
        assert (groups[f"{name}_predictive"]["y"] - centre).std() == pytest.approx(0.3, rel=0.06)
    assert groups["prior"]["slope"].std() == pytest.approx(3, rel=0.3)


def test_a_bnn_gives_new_draws_and_unscaled_terms_that_arviz_can_use():
    x, bnn = X[:, None], mcd.BNN(nn.Linear(1, 1), likelihood=mcd.Gaussian(4.0), data_size=900)
    data = mcd.from_svi(bnn, trained(bnn, mcd.AutoMeanField(bnn), x, Y), x, Y, draws=200)
    groups = datasets(data)
    w, b = (groups["posterior"][f"net.{n}"].values.reshape(1, -1, 1) for n in ("weight", "bias"))
    exact = stats.norm.logpdf(Y, w * X.numpy() + b, 0.5)
    np.testing.assert_allclose(groups["log_likelihood"]["y"], exact, atol=1e-4)
    assert groups["posterior_predictive"]["y"].std("draw").min() > 0.4
    assert mcd.loo(data).log_density == pytest.approx(exact.mean(), abs=0.05)
    assert mcd.plot_ppc(data).axes
    assert mcd.plot_pit(data).axes


def test_without_observations_it_predicts():
    guide = trained(model, mcd.AutoMeanField(model), X, Y, counts=COUNTS)
    groups = datasets(mcd.from_svi(model, guide, X[:4], draws=5))
    assert groups["posterior_predictive"]["y"].shape == (1, 5, 4)
    assert "observed_data" not in groups


def test_an_event_over_the_rows_is_still_pointwise():
    def joint(y):
        mean = pyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("y", dist.Normal(mean, 1.0).expand([30]).to_event(1), obs=y)

    with pytest.warns(mcd.Notice, match="prior is left out"):
        groups = datasets(mcd.from_svi(joint, mcd.AutoMeanField(joint).setup(Y), Y, draws=3))
    assert groups["log_likelihood"]["y"].shape == (1, 3, 30)


def test_enumerated_sites_are_drawn_given_the_data():
    def mixture(y):
        gap = pyro.sample("gap", dist.LogNormal(2.0, 0.1))
        with pyro.plate("row", len(y)):
            side = pyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(gap * side, 1.0), obs=y)

    y, guide = torch.tensor([0.0, 8.0, 7.0]), AutoNormal(poutine.block(mixture, hide=["side"]))
    data = mcd.from_svi(mixture, trained(mixture, guide, y, elbo=TraceEnum_ELBO), y, draws=20)
    assert datasets(data)["posterior"]["side"].mean("draw").values.tolist() == [[0, 1, 1]]
    gap = datasets(data)["posterior"]["gap"].values[..., None].astype(float)
    exact = np.log((stats.norm.pdf(y) + stats.norm.pdf(y, gap)) / 2)
    np.testing.assert_allclose(datasets(data)["log_likelihood"]["y"], exact, atol=1e-4)


@pytest.mark.parametrize("gap", [1.0, 100.0])
def test_a_row_whose_sites_share_a_class_has_their_joint_marginal(gap):
    def mixture(y, other):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 0.1))
        with pyro.plate("row", len(y)):
            side = pyro.sample("side", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(gap * side, noise), obs=y)
            pyro.sample("other", dist.Normal(-side, 1.0), obs=other)

    y, other = torch.tensor([0.0, gap, gap - 1]), torch.tensor([0.5, -1.0, 2.0])
    guide = mcd.AutoMeanField(poutine.block(mixture, hide=["side"])).setup(y, other)
    groups = datasets(mcd.from_svi(mixture, guide, y, other, draws=3))
    noise = groups["posterior"]["noise"].values[..., None].astype(float)
    exact = sum(
        share * stats.norm.pdf(y, gap * side, noise) * stats.norm.pdf(other, -side)
        for side, share in enumerate([0.7, 0.3])
    )
    np.testing.assert_allclose(sum(groups["log_likelihood"].values()), np.log(exact), atol=1e-4)


def test_a_class_that_rows_share_is_summed_out_given_the_others():
    def classes(y):
        gap = pyro.sample("gap", dist.LogNormal(0.0, 0.1))
        with pyro.plate("person", 2, dim=-2):
            side = pyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            with pyro.plate("item", 3, dim=-1):
                pyro.sample("y", dist.Normal(gap * side, 1.0), obs=y)

    guide = mcd.AutoMeanField(poutine.block(classes, hide=["side"])).setup(COUNTS)
    groups = datasets(mcd.from_svi(classes, guide, COUNTS, draws=1))
    each = stats.norm.pdf(COUNTS, np.reshape([0, groups["posterior"]["gap"].item()], (2, 1, 1)))
    whole = each.prod(-1, keepdims=True)
    exact = np.log(whole.sum(0) / (whole / each).sum(0))
    np.testing.assert_allclose(groups["log_likelihood"]["y"][0, 0], exact, atol=1e-4)


@pytest.mark.parametrize("make_guide", [mcd.AutoMeanField, AutoNormal, lambda _: by_hand])
def test_an_untrained_guide_is_refused(make_guide):
    with pytest.raises(ValueError, match="has not been trained"):
        mcd.from_svi(model, make_guide(model), X, Y, counts=COUNTS)
    assert not pyro.get_param_store().keys()


def test_a_site_that_the_guide_lacks_is_not_drawn_from_the_prior():
    guide = mcd.AutoMeanField(poutine.block(model, hide=["rate"])).setup(X, Y, counts=COUNTS)
    with pytest.raises(ValueError, match=r"does not sample the model's sites \['rate'\]"):
        mcd.from_svi(model, guide, X, Y, counts=COUNTS)
