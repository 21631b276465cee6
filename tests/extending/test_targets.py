"""Priors, likelihoods, temperatures and losses of the user's, against known posteriors."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import optimize, stats
from torch import nn

import pyro_mcd as mcd

GRID = np.linspace(-4, 4, 2001)
GAUSSIAN = ["mean-field", "laplace", "mclmc"]


def moments(log_density, grid=GRID):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    return mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5


@pytest.mark.parametrize("guide", GAUSSIAN)
def test_one_temperature_and_prior_are_one_target(slope, guide):
    posterior = slope.fit(guide=guide, temperature=3.0, prior=dist.Normal(-1.0, 0.7))
    assert slope.found(posterior) == pytest.approx(slope.exact(3.0, -1.0, 0.7), abs=0.035)
    assert posterior.predict(slope.x).aleatoric_std == pytest.approx(1.0)


@pytest.mark.slow
@pytest.mark.parametrize("guide", GAUSSIAN)
def test_a_pyro_model_takes_a_temperature(slope, guide):
    def model(x, y=None):
        weight = pyro.sample("weight", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(weight * x[:, 0], 1.0), obs=y)

    options = {"chains": 4, "samples": 500, "thinning": 8} if guide == "mclmc" else {}
    posterior = mcd.fit(slope.x, slope.y, model=model, guide=guide, temperature=0.25, **options)
    assert slope.found(posterior) == pytest.approx(slope.exact(0.25), abs=0.02)


def test_the_history_has_the_likelihood_as_it_is(slope):
    posterior = slope.fit(guide="map", temperature=0.1, steps=500)
    weight = slope.exact(0.1)[0]
    expected = stats.norm.logpdf(slope.y, weight * slope.x[:, 0]).sum()
    assert posterior.history["log_likelihood"].iloc[-1] == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_a_scale_around_a_guide_weights_its_whole_kl(slope):
    posterior = slope.fit(guide=lambda m: poutine.scale(AutoNormal(m), scale=0.1), steps=1500)
    assert slope.found(posterior) == pytest.approx(slope.exact(0.1), abs=0.03)


def test_a_laplace_prior_holds_for_guides_and_samplers(slope):
    prior, log_prior = dist.Laplace(0.0, 0.3), stats.laplace(0, 0.3).logpdf
    log_joint = slope.log_likelihood(GRID) + log_prior(GRID)

    def kl(values):
        q = stats.norm(values[0], np.exp(values[1]))
        return -np.average(log_joint, weights=q.pdf(GRID)) - q.entropy()

    mean, log_sd = optimize.minimize(kl, [0.5, -1.0]).x
    expected = {
        "map": (GRID[log_joint.argmax()], 0),
        "mean-field": (mean, np.exp(log_sd)),
        "mclmc": moments(log_joint),
    }
    for guide, each in expected.items():
        assert slope.found(slope.fit(guide=guide, prior=prior)) == pytest.approx(each, abs=0.03)


def test_dropouts_sampled_kl_is_gals(slope):
    prior = dist.StudentT(3.0, 0.0, 0.5)
    posterior = slope.fit(guide="dropout", drop_rate=0.25, prior=prior)
    kept = posterior.guide.quantiles([0.7])["net.weight"].item()
    log_prior = stats.t(3, 0, 0.5).logpdf
    assert kept == pytest.approx(
        GRID[(slope.log_likelihood(GRID) + log_prior(GRID)).argmax()], 0.05
    )
    entropy = stats.norm(0, 1e-3).entropy() + stats.bernoulli(0.25).entropy()
    kl = -entropy - 0.75 * log_prior(kept) - 0.25 * log_prior(0)
    assert posterior.history["kl"][-1000:].mean() == pytest.approx(kl, abs=0.06)


def test_curvature_takes_the_priors_own(slope):
    log_joint = slope.log_likelihood(GRID) + stats.logistic(0, 0.2).logpdf(GRID)
    mode, bends = log_joint.argmax(), np.gradient(np.gradient(log_joint, GRID), GRID)
    posterior = slope.fit(guide="laplace", prior=dist.Logistic(0.0, 0.2))
    assert slope.found(posterior) == pytest.approx((GRID[mode], (-bends[mode]) ** -0.5), abs=0.01)


@pytest.mark.parametrize("prior", [dist.Laplace(0.0, 0.5), dist.Cauchy(0.0, 1.0)])
def test_curvature_is_refused_without_one_unless_it_was_a_default(line, prior):
    options = {"hidden": (4,), "likelihood": "gaussian", "steps": 2, "prior": prior}
    with pytest.raises(ValueError, match=r"at site 'net.0.weight' does not"):
        mcd.fit(*line(30), guide="laplace", **options)
    posterior = mcd.fit(*line(30), drop_rate=0.01, **options)
    assert posterior.settings.curvature_prior == "evidence"
    with pytest.raises(ValueError, match="bends down"):
        posterior.with_curvature(*line(30))


def test_the_search_leaves_a_prior_as_it_is(line):
    posterior = mcd.fit(*line(30), prior=dist.Normal(0.0, 0.5), likelihood="gaussian", steps=2)
    assert not {"lengthscale", "gate"} & {*posterior.tuning.table, *posterior.settings.names_set}
    assert posterior.settings.curvature_prior == "lengthscale"


def by_fan_in(site):
    return dist.Normal(0.0, site.start.shape[-1] ** -0.5 if site.row_dim else 3.0)


def test_a_function_gives_each_site_its_prior_and_they_follow_the_model():
    net = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1))
    model = mcd.BNN(net, prior=by_fan_in, layers="last", data_size=3).double()
    x, y = torch.randn(3, 4).double(), torch.zeros(3).double()
    trace = poutine.trace(model).get_trace(x, y)
    values = [net[0].weight, net[0].bias, *(trace.nodes[site]["value"] for site in model.sites)]
    pairs = zip(values, [0.5, 3.0, 2**-0.5, 3.0], strict=True)
    expected = sum(stats.norm.logpdf(value.detach(), 0, sd).sum() for value, sd in pairs)
    assert trace.log_prob_sum(lambda name, _: name != "y").item() == pytest.approx(expected)
    assert values[-1].dtype == torch.float64


def test_a_prior_may_be_a_transformed_distribution(slope):
    posterior = slope.fit(guide="map", prior=dist.Gumbel(-1.0, 0.5), steps=500)
    log_joint = slope.log_likelihood(GRID) + stats.gumbel_r.logpdf(GRID, -1.0, 0.5)
    assert slope.found(posterior)[0] == pytest.approx(GRID[log_joint.argmax()], abs=0.02)


def test_pyros_guides_take_a_scale_mixture():
    scales = dist.Normal(torch.zeros(2), torch.tensor([1.0, 0.1]))
    prior = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), scales)
    model = mcd.BNN(nn.Linear(2, 1), prior=prior, data_size=3)
    with pyro.get_param_store().scope():
        assert AutoNormal(model)(torch.randn(3, 2), torch.randn(3))["net.weight"].shape == (1, 2)


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        (dist.HalfNormal(1.0), "site 'net.0.weight' leaves the prior's support"),
        (dist.Uniform(-9.0, 9.0), "site 'net.0.weight' leaves the prior's support"),
        (dist.Normal(torch.zeros(7), 1.0), "site 'net.0.weight' has the shape"),
        (dist.Poisson(1.0), "site 'net.0.weight' must be continuous"),
        (lambda site: 1.0, "site 'net.0.weight' must be a torch or Pyro distribution"),
        (dist.Laplace, "must be a distribution"),
    ],
)
def test_a_bad_prior_names_its_site(line, prior, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        mcd.fit(*line(30), guide="mean-field", hidden=(4,), prior=prior, steps=1)


def test_a_file_keeps_the_prior_the_temperature_and_the_loss(line, tmp_path):
    (x, y), path = line(30), tmp_path / "model"
    options = {"hidden": (4,), "likelihood": "gaussian", "steps": 2, "guide": "dropout"}
    options |= {"drop_rate": 0.1, "temperature": 0.5, "loss": RenyiELBO(alpha=0.5)}
    for prior, passed in [(dist.StudentT(3.0, 0.0, 0.5), {}), (by_fan_in, {"prior": by_fan_in})]:
        (posterior := mcd.fit(x, y, prior=prior, **options)).save(path)
        loaded = mcd.load(path, **passed)
        assert repr(loaded) == repr(posterior)
        first, second = (each.train_further(x, y, steps=2) for each in (posterior, loaded))
        np.testing.assert_allclose(first.history, second.history, rtol=1e-6)
        np.testing.assert_array_equal(first.predict_prior(x).std, second.predict_prior(x).std)
    with pytest.raises(ValueError, match=r"prior of your own \(by_fan_in\)"):
        mcd.load(path)
    with pytest.raises(ValueError, match="prior is not the saved one"):
        mcd.load(path, prior=dist.Normal(0.0, 1.0))


class Spiked(mcd.Likelihood):
    def __init__(self):
        super().__init__()
        self.log_width = nn.Parameter(torch.zeros(1))

    def forward(self, output):
        return dist.Logistic(output, self.log_width.exp())

    def priors(self):
        return {"log_width": dist.Normal(0.5, 0.3)}


class Smooth(mcd.LocationScale):
    def family(self, location, scale):
        return dist.Logistic(location, scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("likelihood", "prior"), [(Spiked(), stats.norm(0.5, 0.3)), (Smooth(), stats.norm(-1.204, 2))]
)
def test_a_likelihoods_parameters_have_an_exact_reference(slope, likelihood, prior):
    weights, logs = np.meshgrid(GRID[::10], GRID[::10])
    errors = slope.y - weights[..., None] * slope.x[:, 0]
    log_joint = stats.logistic.logpdf(errors, 0, np.exp(logs[..., None])).sum(-1)
    log_joint += stats.norm.logpdf(weights) + prior.logpdf(logs)
    posterior = slope.fit(guide="mclmc", likelihood=likelihood)
    assert slope.found(posterior) == pytest.approx(moments(log_joint, weights), abs=0.04)
    if isinstance(likelihood, Spiked):
        mode = slope.fit(guide="map", likelihood=likelihood).model.likelihood.log_width.item()
        assert mode == pytest.approx(logs.flat[log_joint.argmax()], abs=0.03)


@pytest.mark.parametrize(
    ("priors", "cause"),
    [
        ({}, "priors method"),
        ({"log_width": dist.HalfNormal(1.0)}, "'log_width' must cover all real numbers"),
        ({"width": dist.Normal(0.0, 1.0)}, "unknown sites"),
        ({"log_width": 1.0}, "'log_width' must be a distribution"),
    ],
)
def test_a_likelihoods_bad_priors_are_named(slope, priors, cause):
    likelihood = type("Bad", (Spiked,), {"priors": lambda self: priors})()
    with pytest.raises((ValueError, TypeError), match=cause):
        slope.fit(guide="mclmc", likelihood=likelihood)


def test_a_likelihoods_own_parameter_enters_its_predictions(slope):
    class Tailed(mcd.LocationScale):
        def __init__(self):
            super().__init__()
            self.log_df = nn.Parameter(torch.tensor(1.0))

        def family(self, location, scale):
            return dist.StudentT(2 + self.log_df.exp(), location, scale)

    posterior = slope.fit(guide="map", likelihood=Tailed(), steps=5)
    own = posterior.model.likelihood
    expected = stats.t(2 + own.log_df.exp().item(), scale=own.noise().item()).std()
    assert posterior.predict(slope.x, draws=2).aleatoric_std == pytest.approx(expected, rel=1e-4)


def test_a_jit_loss_is_refused(slope):
    with pytest.raises(TypeError, match="the one without Jit"):
        slope.fit(guide="mean-field", loss=pyro.infer.JitTrace_ELBO())


@pytest.mark.slow
@pytest.mark.parametrize("loss", [Trace_ELBO(), RenyiELBO(alpha=0.5, num_particles=8)])
def test_any_bound_is_tight_at_the_exact_posterior(slope, loss):
    posterior = slope.fit(guide="mean-field", loss=loss, temperature=2.0, steps=1200)
    assert slope.found(posterior) == pytest.approx(slope.exact(2.0), abs=0.06)


@pytest.mark.slow
def test_an_importance_weighted_bound_covers_more_than_the_elbo():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 1)) + 0.2 * rng.normal(size=(20, 2))
    y, precision = x.sum(1) + rng.normal(size=20), x.T @ x + np.eye(2)
    options = {"net": nn.Linear(2, 1, bias=False), "likelihood": mcd.Gaussian(tau=1.0)}
    options |= {"lengthscale": 1.0, "standardise": False, "steps": 800, "learning_rate": 0.05}
    narrow, wide = (
        mcd.fit(x, y, guide="mean-field", loss=loss, **options).predict(np.eye(2)).epistemic_std
        for loss in (TraceMeanField_ELBO(), RenyiELBO(alpha=0, num_particles=32))
    )
    assert narrow == pytest.approx(np.diag(precision) ** -0.5, rel=0.2)
    assert (wide > 0.8 * np.diag(np.linalg.inv(precision)) ** 0.5).all()
    assert (wide > 2 * narrow).all()


def test_a_bnn_without_a_size_refuses_minibatches():
    x, y, model = torch.randn(20, 2), torch.randn(20), mcd.BNN(nn.Linear(2, 1))
    svi = SVI(model, mcd.AutoMeanField(model), pyro.optim.Adam({}), TraceMeanField_ELBO())
    for start in range(6):
        rows = torch.randperm(20)
        svi.step(x[rows], y[rows])
        svi.evaluate_loss(x[start:], y[start:])
    with pytest.raises(ValueError, match="Pass data_size="):
        [svi.step(*batch) for batch in zip(x.split(5), y.split(5), strict=True)]


@pytest.mark.parametrize(
    "other",
    [{"temperature": 0.6}, {"prior": dist.Laplace(0.0, 0.6)}, {"loss": RenyiELBO(alpha=0.6)}],
)
def test_a_checkpoint_belongs_to_its_target_and_loss(slope, tmp_path, other):
    options = {"temperature": 0.5, "prior": dist.Laplace(0.0, 0.5), "loss": RenyiELBO(alpha=0.5)}
    options |= {"guide": "mean-field", "steps": 2, "checkpoint": tmp_path / "progress"}
    torch.manual_seed(0)
    options["net"] = nn.Linear(1, 1)
    assert slope.found(slope.fit(**options)) == slope.found(slope.fit(**options))
    with pytest.raises(ValueError, match="belongs to a fit"):
        slope.fit(**options | other)


def test_no_distance_is_given_between_two_targets(slope):
    cold, plain = (slope.fit(guide="mean-field", steps=1, temperature=t) for t in (0.5, None))
    with pytest.raises(ValueError, match="must share a target"):
        mcd.distance(cold, plain)


def test_adopted_networks_have_one_architecture(slope):
    nets = [nn.Sequential(nn.Linear(1, 1), activation) for activation in (nn.Tanh(), nn.SiLU())]
    with pytest.raises(ValueError, match="same shapes and layers"):
        mcd.adopt(nets, slope.x, slope.y)
