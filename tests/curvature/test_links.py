"""Curvature through a softmax or an exponential, near the data and far from them."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from scipy import stats
from scipy.special import expit
from torch import nn

import pyro_mcd as mcd

EVIDENCE = {"curvature_prior": "evidence"}
LONG = {
    "hidden": (50,),
    "steps": 1000,
    "compile": "auto",
    "learning_rate": None,
    "batch_size": None,
}
# The centre of the data, and then ten standard deviations from it.
PLACES = np.r_[np.zeros((1, 3)), 10 * np.eye(3), -10 * np.eye(3)]


def rare(rows, seed=0):
    """About 1.4% of the labels are positive. The last result is their true probability."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 5))
    truth = expit(x[:, 0] + 0.5 * x[:, 1] - 4.85)
    return x, rng.random(rows) < truth, truth


def positive(likelihood, rows=500):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    if "log-normal" in likelihood:
        return x, np.exp(x[:, 0] + 0.5 * rng.normal(size=rows))
    return x, rng.poisson(np.exp(1 + 0.7 * x[:, 0]))


@pytest.mark.slow
def test_a_rare_class_keeps_its_rate_and_its_log_loss():
    """On new rows the network's own rate is off by chance, so that is averaged over three fits."""
    (new, _, truth), ratios = rare(4000, 100), []

    def log_loss(classifier):
        return -(np.log(classifier.predict_proba(new)) * np.c_[1 - truth, truth]).sum(1).mean()

    for x, y, _ in (rare(1000, seed) for seed in range(3)):
        curved, plain = (mcd.MCDClassifier(curvature=c).fit(x, y) for c in (None, False))
        assert curved.predict_proba(x)[:, 1].mean() == pytest.approx(y.mean(), rel=0.1)
        ratios.append(curved.predict_proba(new)[:, 1].mean() / y.mean())
        assert log_loss(curved) <= log_loss(plain)
        near, far = (curved.posterior_.predict(k * new[:500]).mutual_information for k in (1, 10))
        assert far.mean() > 3 * near.mean()
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_plain_fit_keeps_the_rate_of_a_rare_class():
    x, y, _ = rare(1000, 1)
    assert mcd.fit(x, y).predict(rare(4000)[0]).probs[:, 1].mean() == pytest.approx(y.mean(), 0.15)


@pytest.mark.slow
def test_many_classes_keep_their_log_loss_unless_the_curvature_is_named(quick_fit):
    rng = np.random.default_rng(0)
    codes = rng.integers(50, size=4000)
    x = rng.normal(size=(50, 10))[codes] + 0.6 * rng.normal(size=(4000, 10))
    y = np.array([f"class {code}" for code in codes])

    def log_loss(**options):
        posterior = quick_fit(x[:2000], y[:2000], drop_rate=(0, 0.05), **LONG, **options)
        return -posterior.predict(x[2000:], 200).log_prob(y[2000:]).mean()

    plain = log_loss(curvature=False)
    assert log_loss() < plain + 0.05
    with pytest.warns(mcd.Notice, match="flattens the class probabilities"):
        assert log_loss(curvature_prior="lengthscale") > plain + 0.5


def network_model(x, y=None):
    def weight(name, *shape):
        return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))

    logits = (x @ weight("first", 5, 8)).tanh() @ weight("second", 8, 1) + weight("bias", 1)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=logits[:, 0]), obs=y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
@pytest.mark.parametrize("kind", ["classes", "columns", "counts", "sequence", "model"])
def test_the_mean_over_the_training_rows_stays_where_it_was(quick_fit, kind):
    x, _, truth = rare(400)
    y = np.random.default_rng(0).random(400) < 4 * truth
    options = {"guide": "dropout", "steps": 150, "learning_rate": 0.03}
    if kind == "columns":
        y, options["likelihood"] = np.c_[y, ~y], "bernoulli"
    if kind == "counts":
        y, options["likelihood"] = y.astype(int), "poisson"
    if kind == "sequence":
        x, y = x.reshape(100, 4, 5).transpose(0, 2, 1), y.reshape(100, 4).astype(int)
        options["net"] = nn.Sequential(nn.Conv1d(5, 8, 1), nn.Tanh(), nn.Conv1d(8, 2, 1))
    if kind == "model":
        plain = mcd.fit(x, y, model=network_model, drop_rate=0.01, compile=False, **options)
    else:
        plain = quick_fit(x, y, **options)
    curved = plain.with_curvature(x, y, curvature_scale=1.0)

    def rate(posterior):
        """That of the second class, or of the first column."""
        means = posterior.predict(x, 200).mean
        return (means if means.ndim == 1 else means[:, int(kind != "columns")]).mean()

    assert rate(curved) == pytest.approx(rate(plain), rel=0.03)
    curved.curvature.link.offset.zero_()
    assert rate(curved) > 1.05 * rate(plain)


def test_the_laplace_approximation_of_a_stated_model_is_left_as_it_is(quick_fit):
    x, y, _ = rare(200)
    posterior = quick_fit(x, y | (x[:, 0] > 1), guide="laplace", hidden=(), steps=100)
    assert (posterior.curvature.link, posterior.settings.curvature_scale) == (None, 1)


class Softplus(mcd.Likelihood):
    kind = "count"

    def forward(self, output):
        return dist.Poisson(nn.functional.softplus(output))


def test_outputs_that_are_not_logarithms_get_no_link(quick_fit):
    x, y = positive("poisson", 50)
    with pytest.warns(mcd.Notice, match="fits these targets poorly"):
        assert quick_fit(x, 9 * y, likelihood=Softplus()).curvature.link is None


@pytest.mark.slow
@pytest.mark.parametrize("network", [{}, {"hidden": (64, 64), "activation": "silu", **EVIDENCE}])
@pytest.mark.parametrize(
    "likelihood", ["poisson", "negative-binomial", "log-normal", "heteroscedastic-log-normal"]
)
def test_far_means_are_bounded_and_far_intervals_wider_for_their_size(
    quick_fit, likelihood, network
):
    options = LONG | network | {"likelihood": likelihood, "drop_rate": (0, 0.01)}
    x, y = positive(likelihood)
    prediction = quick_fit(x, y, **options).predict(PLACES)
    assert np.isfinite(prediction.interval()).all()
    assert prediction.mean.max() < 10 * y.max()
    doubt = prediction.epistemic_std / prediction.mean
    assert doubt[1:].min() > 3 * doubt[0]


@pytest.fixture(scope="module", params=["poisson", "log-normal", "categorical"])
def linked(request, quick_fit):
    x, y = positive(request.param, 100)
    y = y > 6 if request.param == "categorical" else y
    options = {"likelihood": request.param, "steps": 150, "learning_rate": 0.03}
    return quick_fit(x, y, **options, **EVIDENCE)


def test_every_path_takes_the_link(linked, tmp_path):
    """Functions, a loaded file and Pyro's `Predictive` all agree with `predict`."""
    x, expected = linked.encode(PLACES), linked.predict(PLACES, 1000).mean_draws()

    def means(values):
        return (values if linked.classes is None else values.softmax(-1)).detach().numpy()

    np.testing.assert_allclose(means(linked.sample_functions(1000)(x)), expected, 1e-3, 1e-5)
    linked.save(tmp_path / "model")
    loaded = mcd.load(tmp_path / "model").predict(PLACES, 1000).mean_draws()
    np.testing.assert_array_equal(loaded, expected)
    model, guide = linked.to_pyro()
    drawn = means(Predictive(model, guide=guide, num_samples=1000, parallel=True)(x)["mean"])
    # Many draws lie at a bound, which the two precisions round differently.
    blurred = np.stack([drawn, expected]).reshape(2, 1000, -1).round(5)
    blurred = blurred * np.random.default_rng(0).lognormal(0, 1e-3, blurred.shape)
    columns = blurred.transpose(2, 0, 1)
    assert min(stats.ks_2samp(*pair).pvalue for pair in columns) > 1e-3


def test_a_function_with_a_link_exports(linked):
    functions, x = linked.sample_functions(4), linked.encode(PLACES)
    exported = torch.export.export(functions, (x,)).module()
    # The answer is in float64, but the network runs in float32.
    torch.testing.assert_close(exported(x), functions(x), rtol=1e-4, atol=1e-5)


def test_limited_intervals_are_those_of_the_samples(quick_fit):
    options = {"likelihood": "log-normal", "steps": 150, "learning_rate": 0.03}
    prediction = quick_fit(*positive("log-normal", 100), **options).predict(PLACES, 10_000)
    samples, (lower, upper) = prediction.sample(), prediction.interval(0.8)
    outside = [(samples < lower).mean(0), (samples > upper).mean(0)]
    np.testing.assert_allclose(outside, 0.1, atol=0.025)
