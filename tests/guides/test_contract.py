"""What Pyro's users expect of a guide. `AutoNormal` runs beside ours, to keep these honest."""

import copy
import gc

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal, init_to_median, init_to_value
from pyro.nn import PyroModule, PyroSample
from pyro.optim import Adam
from scipy import optimize, stats
from torch import nn

import pyro_mcd as mcd

OURS = [mcd.AutoDropout, mcd.AutoMeanField, mcd.AutoConcreteDropout, mcd.AutoMixture]
every_guide = pytest.mark.parametrize("make_guide", [*OURS, AutoNormal])
X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
GROUP, Y = torch.arange(24) % 4, X[:, 0]
SHAPES = {"w": (3, 2), "b": (2,), "spread": (), "effect": (4,)}


def normal(*shape):
    return dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape))


def model(x, y=None):
    w, b = pyro.sample("w", normal(3, 2)), pyro.sample("b", normal(2))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    with pyro.plate("group", 4):
        effect = pyro.sample("effect", dist.Normal(0.0, spread))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal((x @ w + b).tanh().sum(-1) + effect[GROUP], 0.5), obs=y)


def train(guide, optimiser=None, steps=3, model=model, args=(X, Y)):
    svi = SVI(model, guide, optimiser or Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(steps):
        svi.step(*args)
    return guide


def shapes(values):
    return {name: tuple(value.shape) for name, value in values.items()}


@every_guide
def test_quantiles_are_those_of_the_draws(make_guide):
    guide = train(make_guide(model))
    levels = [0.02, 0.3, 0.5, 0.9]
    with pyro.plate("draws", 20_000, dim=-2):
        draws = guide(X, Y)
    quantiles = guide.quantiles(levels)
    assert shapes(guide.median()) == shapes(guide.median(X, Y)) == SHAPES
    for name, values in quantiles.items():
        below = draws[name].reshape(-1, 1, *SHAPES[name]) <= values
        for share, level in zip(below.float().mean(0), levels, strict=True):
            torch.testing.assert_close(share, torch.full_like(share, level), atol=0.015, rtol=0)
        torch.testing.assert_close(values[2], guide.median()[name])


@pytest.mark.parametrize("level", [0.01, 0.25, 0.5, 0.95])
def test_a_mixtures_quantile_matches_scipy(level):
    loc = torch.tensor([[-2.0, 0.1, 3.0]], dtype=torch.float64)

    def excess(w, m):
        return 0.7 * stats.norm.cdf(w, m, 0.4) + 0.3 * stats.norm.cdf(w, 0, 0.4) - level

    exact = [optimize.brentq(excess, -9, 9, (m,)) for m in loc[0].tolist()]
    assert mcd.RowMixture(loc, 0.4, 0.3).quantile(level)[0].tolist() == pytest.approx(exact)


def test_quantiles_rise_on_a_support_that_is_bounded_above():
    def negative():
        pyro.sample("z", dist.ImproperUniform(dist.constraints.less_than(0.0), (), ()))

    low, high = mcd.AutoMeanField(negative).setup().quantiles([0.1, 0.9])["z"]
    assert low < high < 0


@every_guide
@pytest.mark.parametrize("ours", [["w", "b"], ["w", "b", "spread", "effect"], ["w", "effect"]])
def test_a_list_of_guides_answers_for_every_site(make_guide, ours):
    guide = AutoGuideList(model)
    guide.append(make_guide(poutine.block(model, expose=ours)))
    guide.append(AutoNormal(poutine.block(model, hide=ours)))
    before = train(guide, steps=1).median()
    assert shapes(before) == SHAPES
    assert shapes(guide.quantiles([0.1, 0.9])) == {n: (2, *s) for n, s in SHAPES.items()}
    after = train(guide).median()
    assert all((after[name] != before[name]).any() for name in SHAPES)


@every_guide
def test_init_loc_fn_sets_the_start(make_guide):
    values = {
        "w": torch.full((3, 2), 0.7),
        "spread": torch.tensor(3.0),
        "effect": torch.arange(4.0),
    }
    guide = make_guide(model, init_loc_fn=init_to_value(values=values, fallback=init_to_median))
    guide(X, Y)
    for name, value in values.items():
        torch.testing.assert_close(guide.median()[name], value, atol=1e-3, rtol=0)


def test_init_loc_fn_reaches_a_bnn_and_a_wrong_value_is_named():
    start = init_to_value(values={"net.bias": torch.tensor([5.0])})
    assert mcd.AutoDropout(mcd.BNN(nn.Linear(3, 1)), init_loc_fn=start).median()["net.bias"] == 5
    for value, fault in [(-torch.ones(()), "outside its support"), (torch.ones(2), "the shape")]:
        with pytest.raises(ValueError, match=f"'spread' .*{fault}"):
            mcd.AutoDropout(model, init_loc_fn=init_to_value(values={"spread": value}))(X, Y)


@every_guide
@pytest.mark.parametrize("in_list", [False, True])
def test_create_plates_trains_only_the_rows_given(make_guide, in_list):
    def local(rows):
        w = pyro.sample("w", normal(3, 1))
        with pyro.plate("data", 24, subsample=rows):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal((X[rows] @ w)[:, 0] + z, 0.5), obs=Y[rows])

    def plates(rows):
        return pyro.plate("data", 24, subsample=rows)

    guide = (AutoGuideList if in_list else make_guide)(local, create_plates=plates)
    if in_list:
        guide.append(make_guide(local))
    rows = torch.arange(8)
    guide(rows)
    before = guide.median()["z"].clone()
    moved = train(guide, model=local, args=(rows,)).median()["z"] != before
    assert moved.tolist() == [True] * 8 + [False] * 16


@every_guide
def test_learning_rates_go_by_name(make_guide):
    guide = make_guide(model)
    guide(X, Y)
    before = copy.deepcopy(guide.median())
    after = train(guide, Adam(lambda name: {"lr": 0.1 * ("effect" in name)})).median()
    assert [name for name in SHAPES if (after[name] != before[name]).any()] == ["effect"]


@every_guide
def test_an_optimisers_state_resumes_a_fit(make_guide):
    optimiser = Adam({"lr": 0.05})
    guide = train(make_guide(model), optimiser)
    saved = copy.deepcopy((guide.state_dict(), optimiser.get_state()))
    assert len(saved[1]) == len(list(guide.parameters()))
    pyro.set_rng_seed(1)
    unbroken = copy.deepcopy(train(guide, optimiser).median())
    pyro.clear_param_store()
    guide, optimiser = make_guide(model), Adam({"lr": 0.05})
    guide(X, Y)
    guide.load_state_dict(saved[0])
    optimiser.set_state(saved[1])
    pyro.set_rng_seed(1)
    torch.testing.assert_close(train(guide, optimiser).median(), unbroken)


def test_the_store_keeps_nothing_of_a_guide_that_is_gone():
    train(mcd.AutoDropout(model))
    gc.collect()
    assert not pyro.get_param_store()._param_to_name


@pytest.mark.slow
@every_guide
def test_the_model_of_pyros_tutorial_works(make_guide):
    class Regression(PyroModule):
        def __init__(self):
            super().__init__()
            self.linear = PyroModule[nn.Linear](3, 1)
            self.linear.weight = PyroSample(normal(1, 3))
            self.linear.bias = PyroSample(normal(1))

        def forward(self, x, y=None):
            sigma = pyro.sample("sigma", dist.Uniform(0.0, 10.0))
            mean = self.linear(x).squeeze(-1)
            with pyro.plate("data", x.shape[0]):
                pyro.sample("obs", dist.Normal(mean, sigma), obs=y)
            return mean

    regression = Regression()
    guide = train(make_guide(regression), steps=100, model=regression).requires_grad_(False)
    assert guide.median()["linear.weight"][0].tolist() == pytest.approx([1, 0, 0], abs=0.3)
    draws = Predictive(regression, guide=guide, num_samples=5, return_sites=("obs", "_RETURN"))(X)
    assert shapes(draws) == {"obs": (5, 24), "_RETURN": (5, 24)}
