"""The posterior of a user's own Pyro model, against closed forms, SciPy and a sampler."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro_models import FIXED, X, Y, hierarchical, linear
from scipy import stats

import pyro_mcd as mcd
from pyro_mcd._utils.arviz_versions import datasets

unsettled = pytest.mark.filterwarnings("ignore:Training ended before")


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
