"""What is scored is what was trained: masks, factors, several sites and missing elements."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.reparam import LocScaleReparam
from scipy import optimize, special, stats

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets

pytestmark = pytest.mark.filterwarnings("ignore:(Pareto k|Training ended)")
U = np.random.default_rng(0).normal(size=300)
HIDDEN = np.arange(300) % 30 < 13
SLOW = pytest.mark.slow
QUICK = {"guide": "mean-field", "steps": 600, "learning_rate": 0.05}


def line(x):
    a, b = (pyro.sample(name, dist.Normal(0.0, 2.0)) for name in "ab")
    return a + b * x[:, 0]


def exported(data):
    """The groups, and each draw's line."""
    groups = datasets(data)
    a, b = (groups["posterior"][name].values[0, :, None].astype(float) for name in "ab")
    return groups, a + b * U


def both_ways(model, x, y, **options):
    """From `fit` and from the user's own loop."""
    posterior = mcd.fit(x, y, model=model, **QUICK | options)
    args, guide = (torch.tensor(x).float(), torch.tensor(y).float()), AutoNormal(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    with pyro.validation_enabled(False):
        for _ in range(30):
            svi.step(*args)
    return posterior, [
        posterior.to_arviz(x, y, draws=60),
        mcd.from_svi(model, guide, *args, draws=60),
    ]


def survival(x, y=None):
    time, censored = dist.Exponential(line(x).exp()), x[:, 1] > 0
    with pyro.plate("data", len(x)):
        with poutine.mask(mask=~censored):
            pyro.sample("y", time, obs=y)
        if y is not None:
            with poutine.mask(mask=censored):
                pyro.factor("survived", -time.rate * y)


@SLOW
def test_censored_times_are_scored_by_their_survival(rng):
    event, end = rng.exponential(np.exp(-U)), rng.exponential(1.5, 300)
    x, y = np.c_[U, end < event], np.minimum(event, end)
    posterior, exports = both_ways(survival, x, y, batch_size=100)
    for data in exports:
        groups, f = exported(data)
        time = stats.expon(scale=np.exp(-f))
        expected = np.where(end < event, time.logsf(y), time.logpdf(y))
        np.testing.assert_allclose(groups["log_likelihood"]["y"][0], expected, 1e-4, 1e-4)

    def loss(weights):
        time = stats.expon(scale=np.exp(-np.polyval(weights, U)))
        return -np.where(end < event, time.logsf(y), time.logpdf(y)).sum()

    f, likeliest = exported(exports[0])[1], optimize.minimize(loss, [0, 0]).x
    assert np.polyfit(U, f.mean(0), 1) == pytest.approx(likeliest, abs=0.05)
    scores = posterior.predict(x, 60).log_prob(y)
    assert posterior.history.log_likelihood[-100:].mean() == pytest.approx(scores.sum(), rel=0.03)

    def one_rate(x, y=None):
        survival(x * torch.tensor([0, 1]), y)

    models = {"one rate": {"model": one_rate}, "right": {"model": survival}}
    comparison = mcd.compare(x, y, models, splits=2, draws=40, steps=600)
    assert comparison.best == "right"
    assert comparison.table.log_density["right"] == pytest.approx(scores.mean(), abs=0.03)


def by_handler(distribution, shown, y):
    with poutine.mask(mask=shown):
        pyro.sample("y", distribution, obs=y)


MASKS = {
    "handler": by_handler,
    "method": lambda distribution, shown, y: pyro.sample("y", distribution.mask(shown), obs=y),
    "obs_mask": lambda d, shown, y: pyro.sample(
        "y", d, obs=y, obs_mask=None if y is None else shown
    ),
}


@pytest.mark.parametrize(
    ("mask", "placeholder"),
    [
        ("handler", 0.0),
        pytest.param("method", -999.0, marks=SLOW),
        pytest.param("obs_mask", 50.0, marks=SLOW),
    ],
)
@pytest.mark.filterwarnings("ignore:.*repeats, far from")
def test_a_masked_row_counts_in_no_average(mask, placeholder, rng):
    def model(x, y=None):
        mean = line(x)
        with pyro.plate("data", len(x)):
            MASKS[mask](dist.Normal(mean, 0.3), x[:, 1] == 0, y)

    x, y = np.c_[U, HIDDEN], np.where(HIDDEN, placeholder, 2 * U + 0.3 * rng.normal(size=300))
    posterior, exports = both_ways(model, x, y)
    for data in exports:
        groups, f = exported(data)
        (terms,) = groups["log_likelihood"].values()
        expected = np.where(HIDDEN, 0, stats.norm.logpdf(y, f, 0.3))
        np.testing.assert_allclose(terms[0], expected, 1e-3, 1e-3)
        assert np.array_equal(np.isnan(mcd.loo(data).pareto_k), HIDDEN)
    exact = stats.norm.logpdf(y, 2 * U, 0.3)[~HIDDEN].mean()
    assert mcd.loo(exports[0]).log_density == pytest.approx(exact, abs=0.03)
    assert np.array_equal(np.isnan(datasets(exports[0])["observed_data"]["y"]), HIDDEN)
    assert np.array_equal(np.isnan(posterior.predict(x, 9).pit(y)), HIDDEN)
    if mask == "obs_mask":
        noise = (y - 2 * U)[~HIDDEN].std()
        row = mcd.compare(x, y, {"only": QUICK}, model=model, splits=2, draws=20).table.loc["only"]
        assert [row.log_density, row.rmse] == pytest.approx([exact, noise], abs=0.03)


@pytest.mark.parametrize(
    ("distribution", "y"),
    [
        (lambda f: dist.LogNormal(f, 0.3), np.exp(U)),
        (lambda f: dist.Poisson(f.exp()), np.exp(U).round()),
        (lambda f: dist.Categorical(logits=torch.stack([0 * f, f], -1)), 1 * (U > 0)),
    ],
)
def test_a_placeholder_need_not_be_in_the_support(distribution, y):
    def model(x, y=None):
        f = line(x)
        with pyro.plate("data", len(x)):
            by_handler(distribution(f), x[:, 1] == 0, y)

    x, found = np.c_[U, HIDDEN], []
    for hidden in (np.where(HIDDEN, 1, y), np.where(HIDDEN, -1, y)):
        found.append(
            mcd.fit(x, hidden, model=model, guide="map", steps=20).predict(x, 5).log_prob(hidden)
        )
    np.testing.assert_array_equal(*found)
    with pytest.raises(ValueError, match=r"-1.* at row 0, which the"):
        mcd.fit(x * [1, 0], hidden, model=model)


def hurdle(x, y=None):
    f, buys = line(x), True if y is None else y > 0
    with pyro.plate("data", len(x)):
        pyro.sample("buys", dist.Bernoulli(logits=f), obs=None if y is None else buys.float())
        with poutine.mask(mask=buys):
            pyro.sample("amount", dist.LogNormal(f, 0.5), obs=y if y is None else y.where(buys, 1))


def test_a_hurdle_has_both_its_sites_in_each_row(rng):
    buys = rng.random(300) < special.expit(U)
    x, y = U[:, None], buys * rng.lognormal(U, 0.5)
    posterior, exports = both_ways(hurdle, x, y, batch_size=100)
    for data in exports:
        groups, f = exported(data)
        amount = np.where(buys, stats.lognorm(0.5, scale=np.exp(f)).logpdf(y), 0)
        expected = stats.bernoulli.logpmf(buys, special.expit(f)) + amount
        np.testing.assert_allclose(sum(groups["log_likelihood"].values())[0], expected, 1e-3, 1e-3)
    assert mcd.loo(exports[0]).log_density == pytest.approx(
        posterior.predict(x, 60).log_prob(y).mean(), abs=0.02
    )
    assert mcd.loo(exports[1]).pareto_k.shape == (300,)
    lower = posterior.predict([[0.0]], 60).interval(0.9)[0]
    assert lower == pytest.approx(stats.lognorm(0.5).ppf(0.05), rel=0.15)
    refused = pytest.raises(ValueError, match=r"still have the terms \['buys'\]")
    with pytest.warns(mcd.Notice, match="set aside"), refused:
        mcd.fit(x, np.where(HIDDEN, np.nan, y), model=hurdle)


@SLOW
def test_a_physics_term_outside_the_rows_trains_and_is_not_scored():
    def model(x, y=None):
        a, b = (pyro.sample(name, dist.Normal(0.0, 2.0)) for name in "ab")
        grid = torch.linspace(-1, 1, 7, requires_grad=True)
        (slope,) = torch.autograd.grad((a + b * grid).sum(), grid, create_graph=True)
        with pyro.plate("collocation", 7):
            pyro.sample("residual", dist.Normal(slope - 3, 0.01), obs=torch.zeros(7))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(a + b * x[:, 0], 1.0), obs=y)

    _, exports = both_ways(model, U[:, None], U, batch_size=30)
    groups, f = exported(exports[0])
    slope = (U @ U + 7e4 * 3) / (U @ U + 7e4)
    assert groups["posterior"]["b"].mean() == pytest.approx(slope, abs=0.01)
    np.testing.assert_allclose(groups["log_likelihood"]["y"][0], stats.norm.logpdf(U, f), 1e-4)
    assert mcd.loo(exports[1]).pareto_k.shape == (300,)


def test_a_rows_scale_is_scored_and_a_batchs_is_not():
    def scaled(scale):
        def model(x, y=None):
            mean = line(x)
            with pyro.plate("data", len(x)), poutine.scale(scale=scale(x)):
                pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

        return model

    for scale, weights in [(lambda x: 1 + x[:, 1], 1 + HIDDEN), (lambda x: 900 / len(x), 1)]:
        posterior = mcd.fit(x := np.c_[U, HIDDEN], U, model=scaled(scale), guide="map", steps=5)
        groups, f = exported(posterior.to_arviz(x, U, draws=5))
        expected = weights * stats.norm.logpdf(U, f)
        np.testing.assert_allclose(groups["log_likelihood"]["y"][0], expected, 1e-4)


def test_a_term_that_sums_over_the_rows_is_reported():
    def model(x, y=None):
        mean = line(x)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
        if y is not None:
            pyro.factor("summed", -(mean - y).abs().sum())

    with pytest.warns(mcd.Notice, match=r"\['summed'\] depend on the rows, but not row by row"):
        assert mcd.fit(U[:, None], U, model=model, guide="map", steps=2).settings.batch_size == 300


def test_a_non_centred_models_effects_are_in_the_posterior(tmp_path):
    @poutine.reparam(config={"effect": LocScaleReparam(0.0)})
    def model(x, y=None):
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("group", 3):
            effect = pyro.sample("effect", dist.Normal(0.0, spread))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(effect[x[:, 0].long()], 0.3), obs=y)

    x = np.arange(300.0)[:, None] % 3
    posterior, exports = both_ways(model, x, x[:, 0] - 1 + 0.3 * U)
    posterior.save(tmp_path / "model")
    for data in (*exports, mcd.load(tmp_path / "model", model=model).to_arviz(x, x[:, 0], draws=5)):
        groups = datasets(data)
        drawn = groups["posterior"]
        assert (list(groups["observed_data"]), drawn["effect"].dims[2]) == (["y"], "group")
        np.testing.assert_allclose(
            drawn["effect"], drawn["spread"] * drawn["effect_decentered"], 1e-5
        )
    effects = datasets(exports[0])["posterior"]["effect"].mean(["chain", "draw"])
    np.testing.assert_allclose(effects, [-1, 0, 1], atol=0.1)


def test_soft_labels_are_exported_as_given():
    def model(y):
        logit = pyro.sample("logit", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Bernoulli(logits=logit, validate_args=False), obs=y)

    y = torch.tensor([0.2, 0.9])
    data = mcd.from_svi(model, mcd.AutoMeanField(model).setup(y), y, draws=2)
    np.testing.assert_array_equal(datasets(data)["observed_data"]["y"], y)


@pytest.mark.parametrize("table", [np.asarray, pd.DataFrame])
def test_each_column_learns_from_the_rows_that_have_it(quick_fit, line, table, rng):
    x = line(300)[0]
    truth = x * [1, 10, 100]
    y = truth + [0.1, 1, 10] * rng.normal(size=x.shape)
    y[rng.random(x.shape) < 0.5] = np.nan
    empty = np.isnan(y).all(1).sum()
    with pytest.warns(mcd.Notice, match=f"{empty} of 300 rows have no target"):
        posterior = quick_fit(table(x), table(y), hidden=(), drop_rate=0.0, steps=600)
    prediction = posterior.predict(table(x), 40)
    assert posterior.tau**-0.5 == pytest.approx([0.1, 1, 10], rel=0.2)
    # The curvature of a linear model's own rows: three slopes and an intercept.
    expected = (4 / (~np.isnan(y)).sum(0) / posterior.tau) ** 0.5
    assert (prediction.epistemic_std**2).mean(0) ** 0.5 == pytest.approx(expected, rel=0.2)
    by_element = prediction.log_prob(y, joint=False)
    assert np.array_equal(np.isnan(by_element), np.isnan(y))
    total = posterior.history.log_likelihood[-100:].mean()
    assert total == pytest.approx(np.nansum(by_element), rel=0.03)


def test_pixels_get_the_mixture_density_of_a_tables_rows(quick_fit):
    x, y = torch.randn(20, 2, 3, 4), torch.randn(20, 3, 4)
    dense, flat = torch.nn.Conv2d(2, 13, 1), torch.nn.Linear(2, 13)
    flat.load_state_dict({name: value.squeeze() for name, value in dense.state_dict().items()})
    options = {"guide": "map", "likelihood": "mixture-density", "learning_rate": 0.02}
    rows = x.movedim(1, -1).reshape(-1, 2)
    images = quick_fit(x, y, net=dense, batch_size=20, **options).predict(x, 1)
    table = quick_fit(rows, y.flatten(), net=flat, batch_size=240, **options).predict(rows, 1)
    np.testing.assert_allclose(np.reshape(images.interval(), (2, -1)), table.interval(), atol=1e-3)
