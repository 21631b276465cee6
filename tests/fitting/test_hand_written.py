import copy
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal
from pyro.nn import PyroModule, PyroParam, PyroSample
from scipy import stats
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets

RNG = np.random.default_rng(0)
X = np.c_[np.arange(240) % 6, RNG.normal(size=(240, 2))]
EFFECTS = np.array([-1.0, -0.5, 0.0, 0.2, 0.5, 0.8])
Y = np.sin(X[:, 1]) + 0.5 * X[:, 2] + EFFECTS[X[:, 0].astype(int)] + 0.4 * RNG.normal(size=240)
FIXED = {"guide": "mean-field", "learning_rate": 0.05, "steps": 600}
unsettled = pytest.mark.filterwarnings("ignore:Training ended before")


def normal(*shape, scale=1.0):
    return dist.Normal(0.0, scale).expand(shape).to_event(len(shape))


def hierarchical(x, y=None):
    w1, b1 = pyro.sample("w1", normal(2, 8)), pyro.sample("b1", normal(8))
    w2, noise = pyro.sample("w2", normal(8, 1)), pyro.sample("noise", dist.HalfCauchy(1.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("group", 6):
        effect = pyro.sample("effect", dist.Normal(0.0, spread))
    mean = ((x[:, 1:] @ w1 + b1).tanh() @ w2).squeeze(-1) + effect[x[:, 0].long()]
    with pyro.plate("data", len(x)):
        pyro.sample("obs", dist.Normal(mean, noise), obs=y)


def linear(observation=lambda mean: dist.Normal(mean, 0.5), scale=1.0, **plate):
    def model(x, y=None):
        beta = pyro.sample("beta", normal(x.shape[1], scale=scale))
        with pyro.plate("data", len(x), **plate) as rows:
            pyro.sample("y", observation(x[rows] @ beta), obs=None if y is None else y[rows])

    return model


def draws_of(posterior, site, x):
    values = datasets(posterior.to_arviz(x[:2], draws=800))["posterior"][site].values
    return values.reshape(-1, *values.shape[2:])


@pytest.fixture(scope="module")
def fitted():
    return mcd.fit(X, Y, model=hierarchical, drop_rate=(0.0, 0.005), learning_rate=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:NUTS has not")
@pytest.mark.parametrize(
    ("unit", "options"),
    [
        (1.0, {}),
        (1.0, {"guide": "dropout"}),
        (1.0, {"batch_size": 24}),
        (1.0, {"guide": "mean-field", "compile": False, "steps": 1200}),
        (1e5, {}),
        (1e5, {"guide": "dropout"}),
        (1e5, {"guide": "nuts", "chains": 2}),
        (1e5, {"guide": "mclmc", "thinning": 10}),
    ],
)
def test_a_conjugate_model_has_its_closed_form(unit, options):
    x, y = np.linalg.qr(X).Q * [2.0, 5.0, 15.0], Y * unit  # Orthogonal, so mean-field is exact.
    model = linear(lambda mean: dist.Normal(mean, 0.5 * unit), unit)
    posterior = mcd.fit(x, y, model=model, **options)
    precision = 1 + (x**2).sum(0) / 0.25
    mean, std = x.T @ y / 0.25 / precision, unit * precision**-0.5
    draws = draws_of(posterior, "beta", x)
    assert (draws.mean(0) - mean) / std == pytest.approx(0, abs=0.35)
    assert draws.std(0) == pytest.approx(std, rel=0.15)
    exact = stats.norm(x[:20] @ mean, np.sqrt(x[:20] ** 2 @ std**2 + 0.25 * unit**2))
    prediction = posterior.predict(x[:20])
    assert prediction.log_prob(y[:20]) == pytest.approx(exact.logpdf(y[:20]), abs=0.1)
    assert prediction.interval()[1] == pytest.approx(exact.ppf(0.95), abs=0.03 * unit)


def test_map_is_the_mode_under_any_prior():
    def model(x, y=None):
        rate = pyro.sample("rate", dist.Gamma(3.0, 2.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson(rate * x), obs=y)

    x, y = np.array([1.0, 2.0, 0.5]), np.array([2, 5, 0])
    posterior = mcd.fit(x, y, model=model, guide="map")
    assert posterior.predict(x).mean == pytest.approx(x * (3 + 7 - 1) / (2 + 3.5), rel=1e-3)


def test_a_fit_that_has_not_settled_says_so():
    with pytest.warns(mcd.Notice, match=r"before the sites \['beta'\] had settled"):
        mcd.fit(X, 1e4 * X[:, 1], model=linear(scale=1e4), steps=50)


@pytest.mark.slow
def test_group_effects_have_a_learned_spread_under_dropout(fitted):
    assert fitted.curvature is None
    assert fitted.summary().role.to_dict() == {"w1": "weight", "b1": "bias", "w2": "weight"} | (
        dict.fromkeys(["noise", "spread", "effect"], "latent")
    )
    assert fitted.guide.drop_rates() == pytest.approx({"w1": 0, "w2": 0.005})
    assert draws_of(fitted, "effect", X).std(0) == pytest.approx(0.4 / 40**0.5, rel=0.2)


@pytest.mark.slow
def test_the_differences_between_groups_match_a_samplers(fitted):
    sampled = mcd.fit(X, Y, model=hierarchical, guide="mclmc", chains=4)
    exact, found = (np.diff(draws_of(each, "effect", X)) for each in (sampled, fitted))
    assert found.mean(0) == pytest.approx(exact.mean(0), abs=0.05)
    assert found.std(0) == pytest.approx(exact.std(0), rel=0.25)


@unsettled
@pytest.mark.parametrize(
    ("observation", "reference"),
    [
        (lambda f: dist.LogNormal(f, 0.5), lambda f: stats.lognorm(0.5, scale=np.exp(f))),
        (lambda f: dist.Beta(f.exp(), 2.0), lambda f: stats.beta(np.exp(f), 2)),
        (lambda f: dist.Cauchy(f, 0.5), lambda f: stats.cauchy(f, 0.5)),
        (lambda f: dist.StudentT(4.0, f, 0.5), lambda f: stats.t(4, f, 0.5)),
        (lambda f: dist.Poisson(f.exp()), lambda f: stats.poisson(np.exp(f))),
        (
            lambda f: dist.NegativeBinomial(3.0, logits=f),
            lambda f: stats.nbinom(3, 1 / (1 + np.exp(f))),
        ),
        (
            lambda f: dist.TransformedDistribution(
                dist.Normal(f, 0.5), dist.transforms.ExpTransform()
            ),
            lambda f: stats.lognorm(0.5, scale=np.exp(f)),
        ),
    ],
)
def test_any_distribution_predicts_as_scipys_mixture(observation, reference):
    x = X[:30, 1:]
    y = reference(0.5 * x[:, 0]).rvs(random_state=0)
    posterior = mcd.fit(x, y, model=linear(observation), guide="mean-field", steps=40)
    data, prediction = datasets(posterior.to_arviz(x, y, draws=50)), posterior.predict(x, 50)
    parts = reference(data["posterior"]["beta"].values[0].astype(float) @ x.T)
    density = parts.pmf(y) if y.dtype.kind == "i" else parts.pdf(y)
    assert prediction.log_prob(y) == pytest.approx(np.log(density.mean(0)), abs=1e-4)
    upper = prediction.interval(0.8)[1]
    assert (parts.cdf(upper).mean(0) > 0.885).all()
    assert (parts.cdf(upper - 1e-6).mean(0) < 0.915).all()
    if np.isfinite(mean := parts.mean().mean(0)).all():
        assert prediction.mean == pytest.approx(mean, rel=0.03, abs=1e-5)


@unsettled
def test_several_targets_may_be_one_event():
    covariance = torch.tensor([[1.0, 0.8], [0.8, 1.0]])
    model = linear(lambda f: dist.MultivariateNormal(torch.stack([f, -f], -1), covariance))
    posterior = mcd.fit(X, X[:, 1:], model=model, guide="map", steps=20)
    prediction = posterior.predict(X[:5], 3)
    exact = stats.multivariate_normal([0, 0], covariance).logpdf(X[:5, 1:] - prediction.mean)
    assert prediction.log_prob(X[:5, 1:]) == pytest.approx(exact, abs=1e-4)
    assert posterior.predict(X[:1], 3).interval()[0].shape == (1, 2)


@unsettled
def test_numbers_are_the_models_own_classes_and_text_is_sorted():
    model = linear(lambda f: dist.Categorical(logits=torch.stack([-f, 0 * f - 9, f], -1)), 5.0)
    y = 2 * (X[:, 1] > 0)
    posterior = mcd.fit(X, y, model=model, steps=200)
    assert posterior.classes.tolist() == [0, 1, 2]
    assert (posterior.predict(X, 20).labels == y).mean() > 0.9
    with pytest.raises(ValueError, match="label 3"):
        mcd.fit(X, y + 1, model=model)
    words = np.where(y, "yes", "no")
    posterior = mcd.fit(X, words, model=linear(lambda f: dist.Bernoulli(logits=f)), steps=200)
    assert (posterior.predict(X, 20).labels == words).mean() > 0.9
    with pytest.raises(ValueError, match="y has 2 classes, but the model has 3"):
        mcd.fit(X, words, model=model)


@unsettled
@pytest.mark.parametrize("x", [X[:, 1] + 100, X[:, 0].astype(int), pd.DataFrame(X + 100)])
def test_the_model_gets_the_rows_as_they_are(x):
    seen = []

    def model(x, y=None):
        seen.append((x, y))
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    posterior = mcd.fit(x, Y + 7, model=model, guide="map", steps=2)
    assert seen[-1][1].mean() > 5
    assert posterior.predict(x, 2).mean.shape == Y.shape
    np.testing.assert_allclose(seen[-1][0], x, rtol=1e-6)
    assert seen[-1][0].is_floating_point() == (np.asarray(x).dtype.kind == "f")


def test_a_plates_own_subsampling_gives_way_to_ours():
    plain, own = (mcd.fit(X, Y, model=linear(**p), **FIXED) for p in ({}, {"subsample_size": 16}))
    assert own.predict(X, 20).mean == pytest.approx(plain.predict(X, 20).mean)


def test_terms_that_depend_on_the_rows_rule_out_minibatches():
    def model(x, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, len(x) ** -0.5))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x, y = np.zeros(900), np.full(900, 4.0)
    assert mcd.fit(x, y, model=model, **FIXED).predict(x[:1]).mean == pytest.approx(2, abs=0.02)
    with pytest.raises(ValueError, match="cannot be scaled correctly"):
        mcd.fit(x, y, model=model, batch_size=32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reads", "mode"), [(lambda x: x, "compiled"), (lambda x: torch.tensor(x.tolist()), "eager")]
)
def test_a_step_is_replayed_only_where_that_changes_nothing(reads, mode):
    def model(x, y=None):
        hierarchical(reads(x), y)

    options = FIXED | {"steps": 500, "batch_size": 32, "learning_rate": 0.01}
    posterior = mcd.fit(X, Y, model=model, **options)
    assert posterior.records[0].mode == mode
    assert posterior.predict(X, 20).log_prob(Y).mean() > -0.9


def observing(statement):
    def model(x, y=None):
        statement(x, y, x @ pyro.sample("beta", normal(3)))

    return model


def per_row(x, y, mean):
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 1.0), obs=y)


def counts_groups(x, y, mean):
    effect = pyro.sample("effect", normal(int(x[:, 0].max()) + 1))
    pyro.sample("y", dist.Normal(mean + effect[x[:, 0].long()], 1.0), obs=y)


def fixed_size(x, y, mean):
    with pyro.plate("data", 240):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def one_by_one(x, y, mean):
    for row in pyro.plate("data", len(x)):
        pyro.sample(f"y{row}", dist.Normal(mean[row], 1.0), obs=y[row])


def at(distribution, change=lambda y: y):
    return lambda x, y, f: pyro.sample("y", distribution(f, y), obs=y if y is None else change(y))


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (per_row, "latent variable for each row"),
        (counts_groups, "write it as a constant"),
        (fixed_size, "fails on fewer rows"),
        (one_by_one, "at one site"),
        (lambda x, y, mean: pyro.factor("y", -(y - mean).square()), "observes nothing"),
        (at(lambda f, y: dist.Normal(f - f.mean(), 1.0)), "changes with the rows beside it"),
        (at(lambda f, y: dist.Normal(f + torch.rand(()), 1.0)), "from call to call"),
        (at(lambda f, y: dist.Normal(f[:, None], 1.0)), "broadcast against each other"),
        (at(lambda f, y: dist.Normal(f, 1.0), torch.exp), "must observe y itself"),
        (at(lambda f, y: dist.Normal(f + y, 1.0)), "fails without y"),
        (at(lambda f, y: dist.Normal(f if y is None else f + y, 1.0)), "depends on y"),
        (at(lambda f, y: dist.MultivariateNormal(f, torch.eye(len(f)))), "joint over the rows"),
        (at(lambda f, y: dist.LogNormal(f, 1.0)), "at row 0, which the LogNormal"),
        (lambda x, y, mean: x[:, 7], "fails on x as floats.*IndexError"),
    ],
)
def test_a_model_that_cannot_be_served_is_told_why(statement, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.fit(X, Y, model=observing(statement))


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": (4,)},
        {"lengthscale": 2.0},
        {"guide": "laplace", "curvature_prior": 1.0},
        {"guide": "gp"},
        {"standardise": True},
    ],
)
def test_keywords_that_would_be_ignored_are_refused(options):
    with pytest.raises(ValueError, match="model"):
        mcd.fit(X, Y, model=hierarchical, **options)


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(3, 4)
        self.last = PyroModule[nn.Linear](4, 1)
        self.last.weight = PyroSample(normal(1, 4))
        self.noise = PyroParam(torch.tensor(3.0), dist.constraints.positive)

    def forward(self, x, y=None):
        mean = self.last(self.features(x)).squeeze(-1)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


def closure():
    features = nn.Linear(3, 4)

    def model(x, y=None):
        mean = pyro.module("features", features)(x) @ pyro.sample("w", normal(4, 1))
        noise = pyro.param("noise", torch.tensor(3.0), constraint=dist.constraints.positive)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean[:, 0], noise), obs=y)

    return model, features


@pytest.mark.parametrize("make", [lambda: (Module(),) * 2, closure])
def test_a_models_parameters_are_trained_and_saved_and_the_users_are_untouched(make, tmp_path):
    (model, module), y = make(), X @ [0.5, -1.0, 2.0] + 3 + 0.2 * np.sin(np.arange(240) ** 2)
    before = copy.deepcopy(module.state_dict())
    posterior = mcd.fit(X, y, model=model, **FIXED)
    prediction = posterior.predict(X, 20)
    assert prediction.aleatoric_std == pytest.approx(0.15, abs=0.07)
    assert np.std(prediction.mean - y) < 0.2
    torch.testing.assert_close(pickle.loads(pickle.dumps(module)).state_dict(), before)
    assert not pyro.get_param_store().keys()
    posterior.save(tmp_path / "model")
    loaded = mcd.load(tmp_path / "model", model=make()[0])
    assert loaded.predict(X, 20).mean == pytest.approx(prediction.mean)
    with pytest.raises(ValueError, match="NUTS needs a prior on every parameter"):
        mcd.fit(X, y, model=model, guide="nuts")


def mixed_guide(model):
    guide = AutoGuideList(model)
    guide.append(mcd.AutoDropout(poutine.block(model, expose=["w1", "b1", "w2"])))
    guide.append(AutoNormal(poutine.block(model, hide=["w1", "b1", "w2"])))
    return guide


@unsettled
@pytest.mark.filterwarnings("ignore:NUTS has not")
@pytest.mark.parametrize("guide", ["map", "mixture", "nuts", AutoNormal, mixed_guide])
def test_every_kind_of_guide_saves(guide, tmp_path):
    options = {"learning_rate": 0.05, "steps": 5, "ensemble": 2}
    options = {"chains": 2, "samples": 4, "tree_depth": 2} if guide == "nuts" else options
    posterior = mcd.fit(X, Y, model=hierarchical, guide=guide, **options)
    posterior.save(tmp_path / "model")
    loaded = mcd.load(
        tmp_path / "model", model=hierarchical, guide=guide if callable(guide) else None
    )
    pd.testing.assert_frame_equal(*(p.predict(X, 8).to_frame() for p in (loaded, posterior)))
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())


def test_a_file_needs_its_own_model(fitted, tmp_path):
    fitted.save(path := tmp_path / "model")
    for model, cause in [
        (None, r"load\(path, model="),
        (linear(), "'beta' is .* absent in the file"),
        (lambda x, y: hierarchical(x * torch.tensor([1, 2, 2]), y), "computes something else"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mcd.load(path, model=model)
    further = mcd.load(path, model=hierarchical).train_further(X, Y + 0.5, steps=500)
    assert (further.predict(X, 50).mean - Y).mean() == pytest.approx(0.5, abs=0.1)


def test_the_pyro_objects_replay_and_never_echo(fitted):
    x, y = fitted.encode(X), torch.tensor(Y)
    draws = Predictive(fitted.model, guide=fitted.guide, num_samples=50)(x, y)["obs"]
    assert draws.std(0).mean() == pytest.approx(0.42, abs=0.06)
    with pytest.raises(ValueError, match="not for model="):
        fitted.with_curvature(X, Y, layers="last")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(NUTS has not|Training ended|collapsed)")
def test_a_comparison_gives_equal_budgets_and_a_reference():
    guides = ["dropout", "mean-field", "map", "concrete-dropout", "nuts"]
    options = {"steps": 125, "chains": 2, "samples": 4, "tree_depth": 2, "draws": 20}
    frame = pd.DataFrame(np.c_[X, Y], columns=["shop", "a", "b", "sales"])[:60]
    comparison = mcd.compare(
        frame, "sales", guides, model=hierarchical, splits=[(range(48), range(48, 60))], **options
    )
    assert comparison.table.candidates.tolist() == [8, 8, 8, 8, 0]
    assert comparison.table.tuning_steps[:4].nunique() == 1
    assert list(comparison.distances().index) == guides[:4]
    assert set(datasets(comparison.to_arviz("nuts", draws=8))["posterior"]) == {"mean"}


@pytest.mark.slow
def test_a_comparison_on_workers_has_a_report():
    def model(x, y=None):  # Workers cannot import this file, so it names nothing of it.
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        pyro.sample("y", dist.Normal(x @ beta, 0.5), obs=y)

    options = {"learning_rate": 0.02, "splits": 2, "draws": 50}
    serial, parallel = (mcd.compare(X, Y, model=model, n_jobs=n, **options) for n in (1, 2))
    assert parallel.table.log_density.tolist() == pytest.approx(serial.table.log_density.tolist())
    assert parallel.verdict.split(" ")[0] in parallel.report().html


def with_svi(model, guide, *args):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(40):
        svi.step(*args)


def with_torch(model, guide, *args):
    loss = Trace_ELBO()(model, guide)
    loss(*args)
    optimiser = torch.optim.Adam(loss.parameters(), 0.05)
    for _ in range(40):
        optimiser.zero_grad()
        loss(*args).backward()
        optimiser.step()


@pytest.mark.slow
@pytest.mark.parametrize("train", [with_svi, with_torch])
@pytest.mark.parametrize("make_guide", [mcd.AutoDropout, AutoNormal])
@pytest.mark.parametrize("make", [lambda: hierarchical, Module, lambda: mcd.BNN(nn.Linear(3, 1))])
def test_the_users_own_loop_becomes_a_posterior(make, make_guide, train, tmp_path):
    model, x, y = make(), torch.tensor(X).float(), torch.tensor(Y).float()
    guide = make_guide(model)
    train(model, guide, x, y)
    posterior = mcd.as_posterior(model, guide, x, y, draws=100)
    prediction = posterior.predict(x[:50], 100)
    site = "obs" if model is hierarchical else "y"
    draws = Predictive(model, guide=guide, num_samples=100)(x[:50])[site].reshape(100, -1).numpy()
    assert np.mean((draws - prediction.mean) ** 2 / prediction.std**2) == pytest.approx(1, abs=0.25)
    train(model, guide, x, y + 3)
    posterior.save(tmp_path / "model")
    code = {"net": nn.Linear(3, 1)} if isinstance(model, mcd.BNN) else {"model": make()}
    for each in (posterior, mcd.load(tmp_path / "model", **code)):
        assert each.predict(x[:50], 100).mean == pytest.approx(prediction.mean)
