"""The curvature of hand-written models, against closed forms, quadrature and reference draws."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoLaplaceApproximation, AutoNormal
from scipy import optimize

import pyro_mcd as mcd
from pyro_mcd.curvature import own_prior

NOISE, PRIOR = 2.0, 50.0


def unscaled(rows=300):
    """An intercept, heights in inches, a flag, and the product of the last two."""
    rng = np.random.default_rng(0)
    height, flag = rng.normal(67, 4, rows), rng.integers(2, size=rows)
    x = np.column_stack([np.ones(rows), height, flag, height * flag])
    return x, x @ [8, 0.3, -4, 0.1] + rng.normal(0, NOISE, rows)


def regression(x, y=None):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(x.shape[1]), PRIOR).to_event(1))
    pyro.deterministic("at_67", beta[0] + 67 * beta[1])
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ beta, NOISE), obs=y)


def exact(x, y, weights=1.0):
    covariance = np.linalg.inv((x.T * weights) @ x / NOISE**2 + np.eye(x.shape[1]) / PRIOR**2)
    return covariance @ (x.T * weights) @ y / NOISE**2, covariance


def fit(x, y, model, guide="laplace", **options):
    """Few steps of Adam, finished as a default fit is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyro_mcd.tuning.plan.MODEL_STEPS", 20)
        return mcd.fit(x, y, model=model, guide=guide, compile=False, **options)


def covariance_of(draws):
    """Draws that outnumber the latent numbers have exactly the curvature's."""
    return np.cov(draws.T, bias=True)


def draws_of(posterior, x, site, count=40):
    return posterior.to_arviz(x[:2], draws=count, weights=True).posterior[site].values[0]


@pytest.fixture(scope="module")
def settled():
    return {guide: fit(*unscaled(), regression, guide) for guide in ("map", "mean-field")}


@pytest.mark.parametrize("guide", ["map", "mean-field"])
def test_a_linear_regression_is_exact_in_predictions_and_in_arviz(settled, guide, tmp_path):
    x, y = unscaled()
    mean, covariance = exact(x, y)
    settled[guide].with_curvature(x, y).save(tmp_path / "file")
    posterior = mcd.load(tmp_path / "file", model=regression)
    new = np.array([[1, 90, 1, 90], [1, 67, 0, 0.0]])
    data = posterior.to_arviz(new, draws=40).posterior
    beta, spread = data["beta"].values[0], np.sqrt(np.diag(new @ covariance @ new.T))
    assert (np.abs(beta.mean(0) - mean) < 0.05 * np.sqrt(np.diag(covariance))).all()
    np.testing.assert_allclose(covariance_of(beta), covariance, rtol=0.01)
    np.testing.assert_allclose(posterior.predict(new, 40).epistemic_std, spread, rtol=0.01)
    np.testing.assert_allclose(data["mean"].values[0], beta @ new.T, atol=1e-3)
    np.testing.assert_allclose(data["at_67"].values[0], beta @ new[1], atol=2e-3)
    functions = posterior.sample_functions(40)(posterior.encode(new))
    np.testing.assert_allclose(functions.std(0, correction=0), spread, rtol=0.02)


def test_mean_field_reaches_its_own_optimum_and_stays_mean_field(settled):
    mean, covariance = exact(*unscaled())
    q = settled["mean-field"].guide.distributions()["beta"]
    assert (np.abs(q.mean.detach().numpy() - mean) < 0.05 * np.sqrt(np.diag(covariance))).all()
    np.testing.assert_allclose(q.stddev.detach(), np.diag(np.linalg.inv(covariance)) ** -0.5, 0.03)


@pytest.mark.parametrize("guide", ["mean-field", "map", AutoNormal])
def test_a_fit_that_is_cut_short_says_so(guide):
    with pytest.warns(mcd.Notice, match=r"before the sites \['beta'\] had settled"):
        fit(*unscaled(), regression, guide, steps=50)


def test_weights_masks_and_scales_count_as_in_training(settled):
    x, y = unscaled()
    weights = np.random.default_rng(1).uniform(0.1, 1.9, len(y))
    weights *= len(y) / weights.sum()
    weighted = settled["map"].with_curvature(x, y, sample_weight=weights)
    np.testing.assert_allclose(
        covariance_of(draws_of(weighted, x, "beta")), exact(x, y, weights)[1], 0.01
    )

    def tall_only(x, y=None):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(4), PRIOR).to_event(1))
        with pyro.plate("rows", len(x)), poutine.mask(mask=x[:, 1] > 67), poutine.scale(scale=3.0):
            pyro.sample("y", dist.Normal(x @ beta, NOISE), obs=y)

    found = draws_of(fit(x, y, tall_only), x, "beta")
    np.testing.assert_allclose(covariance_of(found), exact(x, y, 3.0 * (x[:, 1] > 67))[1], 0.01)


FAMILIES = {
    "Normal": lambda eta, s: dist.Normal(eta, s),
    "StudentT": lambda eta, s: dist.StudentT(5.0, eta, s),
    "LogNormal": lambda eta, s: dist.LogNormal(eta, s),
    "Exponential": lambda eta, s: dist.Exponential((-eta).exp()),
    "Gamma": lambda eta, s: dist.Gamma(4 * s, 4 * s / eta.exp()),
    "Poisson": lambda eta, s: dist.Poisson(eta.exp()),
    "NegativeBinomial": lambda eta, s: dist.NegativeBinomial(s, logits=eta - s.log()),
    "Binomial": lambda eta, s: dist.Binomial(7, logits=eta),
    "Bernoulli": lambda eta, s: dist.Bernoulli(logits=eta),
    "Categorical": lambda eta, s: dist.Categorical(logits=torch.stack([eta, -eta, 0 * eta], -1)),
}


QUICK = "Normal", "Gamma", "NegativeBinomial"


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAMILIES],
)
def test_every_family_has_the_hessian_of_its_log_joint(family):
    def model(x, y=None):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", FAMILIES[family](beta[0] + beta[1] * x, noise), obs=y)

    x = torch.randn(1500) + 1
    y = poutine.condition(model, {"beta": torch.tensor([0.3, 0.5]), "noise": torch.tensor(1.0)})(x)

    def loss(free):
        values = {"beta": free[:2], "noise": free[2].exp()}
        return -poutine.trace(poutine.condition(model, values)).get_trace(x, y).log_prob_sum()

    def with_gradient(free):
        return [each.numpy() for each in torch.func.grad_and_value(loss)(torch.tensor(free))[::-1]]

    with pyro.validation_enabled(False):
        mode = optimize.minimize(with_gradient, np.zeros(3), jac=True, method="L-BFGS-B").x
    spread = torch.autograd.functional.hessian(loss, torch.tensor(mode)).inverse().diag().sqrt()
    posterior = fit(x, y, model)
    data = posterior.to_arviz(x[:2], y[:2], draws=40).posterior
    found = np.column_stack([data["beta"].values[0], np.log(data["noise"].values[0])])
    assert (np.abs(found.mean(0) - mode) < 0.15 * spread.numpy()).all()
    np.testing.assert_allclose(found.std(0), spread, rtol=0.06)


def test_laplace_noise_has_its_fisher_information():
    def model(x, y=None):
        centre = pyro.sample("centre", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Laplace(centre, 2.0), obs=y)

    y = dist.Laplace(0.0, 2.0).sample((400,))
    posterior = fit(torch.randn(400), y, model)
    assert posterior.predict(torch.zeros(1), 40).epistemic_std == pytest.approx(
        2 / 400**0.5, rel=0.01
    )


def test_censored_times_have_the_hessian_of_their_log_joint():
    def model(x, y=None):
        rate, censored = (pyro.sample("slope", dist.Normal(0.0, 1.0)) * x[:, 0]).exp(), x[:, 1] > 0
        with pyro.plate("rows", len(x)):
            with poutine.mask(mask=~censored):
                pyro.sample("y", dist.Exponential(rate), obs=y)
            if y is not None:
                pyro.factor("survived", -rate * y * censored)

    dose = torch.randn(100)
    time = dist.Exponential(dose.exp()).sample()
    x, y = torch.stack([dose, time > 1], 1), time.clamp(max=1)
    plain = fit(x, y, model, "map")
    with torch.inference_mode():
        slope = draws_of(plain.with_curvature(x.clone(), y.clone()), x, "slope")
    precision = 1 + (dose**2 * (slope.mean() * dose).exp() * y).sum()
    assert slope.std() == pytest.approx(precision.item() ** -0.5, rel=0.01)


def test_another_distribution_is_refused_by_name_before_training():
    def model(x, y=None):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Weibull(scale, 2.0), obs=y)

    with pytest.raises(ValueError, match=r"cannot serve the Weibull at 'y'\. It takes Normal"):
        fit(torch.randn(30), torch.rand(30) + 0.1, model, steps=10**6)
    # Pyro's own covariance needs nothing of the distribution.
    own = fit(torch.randn(30), torch.rand(30) + 0.5, model, AutoLaplaceApproximation, steps=150)
    assert own.predict(torch.zeros(1), 10).epistemic_std > 0.01


def test_a_direction_that_nothing_limits_is_named():
    def model(x, y=None):
        beta = pyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(beta.sum() * x, 1.0), obs=y)

    with pytest.raises(ValueError, match=r"neither the prior nor the rows limit .*'beta'"):
        fit(torch.randn(30), torch.randn(30), model)


GROUPS, SPREAD = 6, 1.5


def hierarchy(group, y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    with pyro.plate("groups", GROUPS + 1):
        effect = pyro.sample("effect", dist.Normal(mean, SPREAD))
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)


def test_a_spare_group_predicts_a_new_one_and_an_unknown_index_says_how():
    group = torch.arange(60) % GROUPS
    posterior = fit(group, torch.randn(GROUPS)[group] + torch.randn(60), hierarchy)
    of_mean = 1 / (GROUPS / (SPREAD**2 + 1 / 10) + 1 / 100)
    found = posterior.predict(torch.tensor([GROUPS]), 40).epistemic_std
    assert found == pytest.approx((SPREAD**2 + of_mean) ** 0.5, rel=0.01)
    with pytest.raises(IndexError, match="a group that it has not seen"):
        _ = posterior.predict(torch.tensor([GROUPS + 1])).mean


@pytest.mark.parametrize("structure", ["low-rank", "diagonal"])
def test_the_cheaper_structures_take_the_models_own_prior(structure):
    x = np.repeat(np.eye(4), 5, 0) * [1, 0.1, 0.01, 0.001]
    y = np.zeros(20)
    posterior = fit(x, y, regression, curvature=structure)
    found = draws_of(posterior, x, "beta").std(0)
    np.testing.assert_allclose(found, np.diag(exact(x, y)[1]) ** 0.5, rtol=0.01)


@pytest.mark.slow
def test_a_dropped_network_keeps_its_masks_and_grows_cautious_far_away():
    def network(x, y=None):
        first = pyro.sample("first", dist.Normal(torch.zeros(1, 16), 1.0).to_event(2))
        bias = pyro.sample("bias", dist.Normal(torch.zeros(16), 1.0).to_event(1))
        second = pyro.sample("second", dist.Normal(torch.zeros(16, 1), 1.0).to_event(2))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(((x @ first + bias).relu() @ second)[:, 0], noise), obs=y)

    x = torch.rand(100, 1) * 2 - 1
    y = x[:, 0].square() + 0.1 * torch.randn(100)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training ended")
        plain = fit(x, y, network, "dropout", drop_rate=(0, 0.01), steps=100)
    curved = plain.with_curvature(x, y)
    uses = {"first": "linear", "bias": "linear", "second": "added", "noise": "direct"}
    assert curved.curvature.sites == uses
    far = [each.predict([[5.0]], 100).epistemic_std for each in (plain, curved)]
    assert far[1] > 2 * far[0]


def test_as_posterior_and_compare_take_curvature(settled):
    x, y = unscaled()
    guide = mcd.AutoMeanField(regression).setup(torch.tensor(x).float(), torch.tensor(y).float())
    guide.load_state_dict(settled["mean-field"].guide.state_dict())
    posterior = mcd.as_posterior(regression, guide, x, y, curvature=True)
    np.testing.assert_allclose(covariance_of(draws_of(posterior, x, "beta")), exact(x, y)[1], 0.01)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Training ended")
        options = {"model": regression, "steps": 20, "splits": 2, "draws": 40, "compile": False}
        table = mcd.compare(x, y, guides=["map", "laplace"], **options).table
    assert table.loc["laplace", "log_density"] > table.loc["map", "log_density"]


@pytest.mark.slow
def test_pyros_laplace_guide_has_its_covariance(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2)) @ [[1, 0.8], [0, 0.6]]
    y = x[:, 0] + rng.normal(0, NOISE, 40)
    fitted = fit(x, y, regression, AutoLaplaceApproximation, learning_rate=0.5, steps=200)
    fitted.save(tmp_path / "file")
    loaded = mcd.load(tmp_path / "file", model=regression, guide=AutoLaplaceApproximation)
    guide = AutoLaplaceApproximation(regression)
    rows = torch.tensor(x).float(), torch.tensor(y).float()
    guide(*rows)
    own = mcd.as_posterior(regression, guide, x, y, draws=2)
    for posterior in fitted, loaded, fitted.train_further(x, y, steps=200), own:
        np.testing.assert_allclose(
            covariance_of(draws_of(posterior, x, "beta")), exact(x, y)[1], 0.01
        )


def test_pyros_laplace_guide_says_when_it_is_only_a_point(line, quick_fit):
    with pytest.warns(mcd.Notice, match="only a point estimate here, since the Hessian"):
        quick_fit(*line(), guide=AutoLaplaceApproximation, activation="tanh")


@pytest.mark.slow
def test_rounding_never_makes_a_shape_part_of_the_location(monkeypatch):
    """The shape cancels out of a negative binomial's log mean, but only up to rounding."""

    def model(x, y=None):
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0))
        shape = pyro.sample("shape", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", FAMILIES["NegativeBinomial"](beta * x, shape), obs=y)

    located, found = own_prior._located, []

    def many_times(*args):
        found.extend(located(*args) for _ in range(300))
        return found[0]

    monkeypatch.setattr(own_prior, "_located", many_times)
    x = torch.randn(300)
    fit(x, poutine.condition(model, {"beta": 0.5, "shape": torch.tensor(1.7)})(x), model)
    assert set().union(*found) == {"beta"}
